"""The checks that time nothing, and so can share the GPU."""

import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from programs import TEXT, Failed, Programs, Skipped

# Ranks with different host ids count as different machines, so NCCL lets them share a card.
ONE_CARD = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_MNNVL_ENABLE": "0"}


def run_tests(programs: Programs, selection: str, env: Mapping[str, str] = {}, wrapper: Sequence[str] = ()) -> str:
    output = programs.run([*wrapper, programs.find("gpu_tests"), selection, "--duration"], 240, env)
    if "GPU is too small" in output:
        raise Skipped("this GPU is too small")
    if not (cases := re.search(r"test cases: +([1-9]\d*)", output)):
        raise Failed("no test ran")
    return f"passed {cases[1]} cases"


def run_sanitizer(programs: Programs, tool: str) -> str:
    if shutil.which("compute-sanitizer") is None:
        raise Skipped("compute-sanitizer is not installed")
    wrapper = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    return run_tests(programs, "--test-case=tensors of many blocks*", wrapper=wrapper)


def run_nccl_tests(programs: Programs, rank_count: int) -> str:
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(rank_count) as pool:

        def run_rank(rank: int) -> str:
            env = {"RANK": str(rank), "WORLD_SIZE": str(rank_count), "RENDEZVOUS": f"{directory}/id"}
            return run_tests(programs, "--test-suite=nccl", {**ONE_CARD, **env, "NCCL_HOSTID": f"rank{rank}"})

        return list(pool.map(run_rank, range(rank_count)))[0]


def check_train_cuda(programs: Programs) -> str:
    choices = (["--stage=1"], ["--stage=2", "--offload=cpu"], ["--stage=3"])
    outputs = [programs.run([programs.find("train_cuda"), "--steps=100", TEXT, *flags]) for flags in choices]
    last_lines = {output.splitlines()[-1] for output in outputs}
    if len(last_lines) != 1:
        raise Failed(f"the runs differ: {last_lines}")
    return f"passed: {last_lines.pop()}"
