"""Runs the tests and benchmarks that need a GPU, and ends with their results. A failure does not stop the rest."""

import argparse
import sys
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import correctness
import speed
import training
from programs import Failed, Programs, Skipped

Check = Callable[[Programs], str]

CONCURRENT: dict[str, Check] = {
    "conformance": partial(correctness.run_tests, selection="--test-suite-exclude=nccl,large"),
    "large": partial(correctness.run_tests, selection="--test-suite=large"),
    "nccl-1": partial(correctness.run_nccl_tests, rank_count=1),
    "nccl-2": partial(correctness.run_nccl_tests, rank_count=2),
    "memcheck": partial(correctness.run_sanitizer, tool="memcheck"),
    "racecheck": partial(correctness.run_sanitizer, tool="racecheck"),
    "train-cuda": correctness.check_train_cuda,
}
TIMED: dict[str, Check] = {
    "train-torch": training.compare_with_baseline,
    "kernels": partial(speed.time_kernels, model="gpt2-xl"),
    "steps": partial(speed.time_steps, models=["many", "gpt2"]),
    "offload": partial(speed.time_offload, model="gpt2"),
}
ONLY_BY_NAME: dict[str, Check] = {
    "steps-xl": partial(speed.time_steps, models=["gpt2-xl"]),
    "offload-xl": partial(speed.time_offload, model="gpt2-xl"),
    "train-6.7b": training.train_with_offload,
    "sweep": speed.sweep_tunings,
}
CHECKS = CONCURRENT | TIMED | ONLY_BY_NAME


def run_check(args: argparse.Namespace, name: str) -> str:
    programs, start = Programs(args.programs.resolve()), time.monotonic()
    try:
        result = CHECKS[name](programs)
    except Skipped as reason:
        result = f"skipped: {reason}"
    except (Failed, OSError, ValueError, LookupError) as failure:
        result = f"FAILED: {failure}"
        print(*(entry[-3000:] for entry in programs.log[-2:]), sep="\n")
    if args.log:
        with args.log.open("a") as log:
            log.write("\n".join([f"== {name}: {result}", *programs.log, ""]))
    print(f"{name}, after {time.monotonic() - start:.0f} s: {result}", flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the directory of the built programs")
    parser.add_argument("checks", nargs="*", help=f"of {', '.join(CHECKS)}; the last four run only if they are named")
    parser.add_argument("--log", type=Path, help="a file to append every command and its output to")
    args = parser.parse_intermixed_args()
    names = args.checks or [*CONCURRENT, *TIMED]
    if unknown := [name for name in names if name not in CHECKS]:
        parser.error(f"there is no check named {unknown[0]}; choose from {', '.join(CHECKS)}")
    probe = Programs(args.programs.resolve())
    try:
        probe.run([probe.find("gpu_tests"), "--count"])
    except (Skipped, Failed) as reason:
        print(*probe.log, f"Nothing was run: {reason}", sep="\n")
        return 1

    concurrent = [name for name in names if name in CONCURRENT]
    with ThreadPoolExecutor(len(CONCURRENT)) as pool:
        results = dict(zip(concurrent, pool.map(partial(run_check, args), concurrent), strict=True))
    results |= {name: run_check(args, name) for name in names if name not in CONCURRENT}
    print()
    for name, result in results.items():
        print(f"{name:13}{textwrap.indent(result, ' ' * 13).lstrip()}")
    return int(any("FAILED" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
