"""Offload and checkpoints, beside the link or the disk that limits them."""

import shutil
import statistics
import sys
from typing import Any

from runner import Runner, seconds_of, table

RACE_HEADING = ["ms", "Disk alone", "Share of its speed", "In the middle half of the rounds"]


def race_cells(race: Any) -> list[object]:
    low, _, high = statistics.quantiles(race["shares"])
    return [race["ms"], race["disk_ms"], f"{race['share']:.0%}", f"{low:.0%} to {high:.0%}"]


def nvme(runner: Runner) -> str:
    rows = []
    for model in ("gpt2", "1b"):
        line = runner.ours("shardopt_offload", model=model, offload_directory=runner.scratch, repeats=9)
        rows.append([model, *race_cells(line["step"]), line["peak_rss_mib"] - line["weights_and_gradient_mib"]])
    return table(["Step of", *RACE_HEADING, "MiB beyond weights and gradient shard"], rows)


def link(runner: Runner) -> str:
    rows = []
    for processor, flags, speeds in (("the CPU", [], (1, 3, 10)), ("the device", ["--on-device"], (5, 20, 50))):
        for speed in speeds:
            line = runner.ours("shardopt_offload", *flags, offload="cpu", link=1000 * speed, repeats=9)
            rows.append(
                [processor, speed, *(line[key] for key in ("transfers_ms", "update_ms", "step_ms", "limit_ms"))]
            )
    return table(["Updated by", "Link, GB/s", "Transfers, ms", "Update", "Step", "Limit"], rows)


def checkpoint(runner: Runner) -> str:
    line = runner.ours("shardopt_checkpoint", folder=runner.scratch / "run", repeats=15)
    titles = {"save": "Save", "verify": "Load, first pass: verify", "read": "Load, second pass: read"}
    return table(["", *RACE_HEADING], [[title, *race_cells(line[name])] for name, title in titles.items()])


def consolidate(runner: Runner) -> str:
    ours, theirs, out = (runner.scratch / name for name in ("ours", "theirs", "model"))
    runner.ours("shardopt_checkpoint", "--calls", "--keep", folder=ours, repeats=1)
    runner.peer("deepspeed", "gpt2-medium", precision="bf16", ranks=2, repeats=1, save=theirs)

    def cost_of(*command: object) -> tuple[float, float]:
        """Its median seconds, and its peak memory in MiB."""
        times, peak = [], runner.scratch / "peak"
        for _ in range(3):
            times.append(seconds_of("time", "--format=%M", "--output", peak, *command))
            shutil.rmtree(out)
        return statistics.median(times), int(peak.read_text()) / 1024

    peer = cost_of(sys.executable, theirs / "zero_to_fp32.py", theirs, out, "--safe_serialization")
    start_up = seconds_of(sys.executable, theirs / "zero_to_fp32.py", "--help")
    own = cost_of(runner.programs / "shardopt", "consolidate", ours, out)
    for folder in (ours, theirs):
        shutil.rmtree(folder)
    rows = [["`zero_to_fp32.py`", *peer], ["its start-up alone", start_up, ""], ["`shardopt consolidate`", *own]]
    return table(["", "Seconds", "Peak memory, MiB"], rows)
