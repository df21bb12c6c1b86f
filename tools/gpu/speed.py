"""The benchmarks, beside the peers and the bare kernels. A missed target is reported, and fails nothing."""

import json
import math
import sys
from collections.abc import Sequence
from itertools import product

from programs import Programs, Skipped, has_module

BANDWIDTH_TARGETS = {"update": 0.92, "reduce": 0.85}
BF16_TARGETS = {"pytorch": 1.7, "deepspeed": 2.0, "compiled": 1.0}
# By name: shardopt_gpu's flags, and the target ratio over each peer.
STEPS = {
    "Bf16, stage 1": (["--stage=1"], BF16_TARGETS),
    "Bf16, stage 2": (["--stage=2"], BF16_TARGETS),
    "Bf16Compact, stage 1": (["--precision=bf16-compact"], {"pytorch": 2.5}),
}
SMALL_TENSOR_TARGETS = {"pytorch": 10.0}
OFFLOAD_TARGETS = {"deepspeed-offload": 2.0}


def time_kernels(programs: Programs, model: str) -> str:
    line = programs.read_json("shardopt_gpu", f"--model={model}")
    limits = programs.read_json("shardopt_gpu_limits", model)
    rows = [f"{model}: a copy moves {line['copy_gbs']:.0f} GB/s"]
    for name, bandwidth in {"update, bf16": line["update_gbs"], **line["kernel_gbs"]}.items():
        target = BANDWIDTH_TARGETS[name.split(",")[0]]
        rows.append(f"{name}: {bandwidth:.0f} GB/s, {bandwidth / line['copy_gbs']:.1%} (target {target:.0%})")
    for name in ("update", "norm"):
        bandwidth = limits[f"{name}_gbs"]
        rows.append(f"bare {name}: {bandwidth:.0f} GB/s, {bandwidth / limits['copy_gbs']:.1%}")
    return "\n".join([*rows, f"bare step: {limits['step_ms']:.3f} ms; Bf16 step: {line['step_ms']:.3f} ms"])


def time_peers(
    programs: Programs, peers: Sequence[str], models: Sequence[str], *flags: str
) -> dict[tuple[str, str], float]:
    """Returns milliseconds by model and peer."""
    shapes = "".join(programs.run([programs.find("shardopt_gpu"), f"--model={model}", "--shapes"]) for model in models)
    output = programs.run([sys.executable, "-B", "bench/report/gpu_peer.py", *peers, *flags], 240, stdin=shapes)
    lines = [json.loads(line) for line in output.splitlines() if line.startswith('{"peer"')]
    return {(line["model"], line["peer"]): line["step_ms"] for line in lines}


def format_ratios(
    step_ms: float, model: str, peer_times: dict[tuple[str, str], float], targets: dict[str, float]
) -> str:
    def format_ratio(peer: str, peer_ms: float) -> str:
        if math.isnan(peer_ms):
            return f"FAILED to time {peer}"
        target = f", target {targets[peer]}x" if peer in targets else ""
        return f"{peer_ms / step_ms:.2f}x {peer} ({peer_ms:.3f} ms{target})"

    ratios = [format_ratio(peer, peer_ms) for (name, peer), peer_ms in peer_times.items() if name == model]
    return f"{step_ms:.3f} ms, {', '.join(ratios)}"


def time_steps(programs: Programs, models: Sequence[str]) -> str:
    if not has_module("torch"):
        raise Skipped("PyTorch is not installed")
    has_deepspeed = has_module("deepspeed")
    peer_times = time_peers(programs, ["pytorch", "compiled", *(["deepspeed"] if has_deepspeed else [])], models)
    rows = []
    for model, (name, (flags, targets)) in product(models, STEPS.items()):
        line = programs.read_json("shardopt_gpu", f"--model={model}", "--step-only", *flags)
        ratios = format_ratios(line["step_ms"], model, peer_times, SMALL_TENSOR_TARGETS if model == "many" else targets)
        rows.append(f"{model}, {name}: {ratios}")
    return "\n".join(rows if has_deepspeed else [*rows, "skipped: DeepSpeed is not installed"])


def time_offload(programs: Programs, model: str) -> str:
    if not has_module("deepspeed"):
        raise Skipped("DeepSpeed is not installed")
    peer_times = time_peers(programs, ["deepspeed-offload"], [model], "--repeats=7")
    line = programs.read_json(
        "shardopt_gpu", f"--model={model}", "--step-only", "--offload=cpu", "--stage=2", "--repeats=7"
    )
    ratios = format_ratios(line["step_from_host_ms"], model, peer_times, OFFLOAD_TARGETS)
    return f"{model}: {ratios}; {line['step_ms']:.3f} ms with the gradients' transfer, which the peer's time leaves out"


def sweep_tunings(programs: Programs) -> str:
    return programs.run([programs.find("shardopt_gpu_sweep")]).rstrip()
