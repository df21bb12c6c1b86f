"""The optimizer cycle and its kernel, beside the peers."""

import re
import statistics
from dataclasses import dataclass
from functools import cache
from operator import truediv

from matplotlib import rc_context
from matplotlib.figure import Figure
from runner import ROOT, Runner, in_turns, table

PEER_NAMES = {
    "pytorch": "PyTorch",
    "fsdp2": "FSDP2",
    "deepspeed": "DeepSpeed",
    "deepspeed_offload": "DeepSpeed offload",
}
PEER_STAGES = {"pytorch": [1], "fsdp2": [2, 3], "deepspeed": [1, 2, 3], "deepspeed_offload": [1, 2]}


@dataclass(frozen=True)
class Race:
    model: str
    ranks: int
    stage: int
    precision: str
    peers: tuple[str, ...]  # those with the same precision that shard at least as much
    target: float

    def __str__(self) -> str:
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks, stage {self.stage}"
        return f"{self.model}, {ranks}, {self.precision}" + (", offload" if self.offloads else "")

    @property
    def offloads(self) -> bool:
        return self.peers == ("deepspeed_offload",)


SHARDED = ("fsdp2", "deepspeed")
RACES = [
    Race("gpt2", 2, 1, "fp32", ("pytorch", *SHARDED), 3),
    Race("gpt2", 2, 1, "bf16", SHARDED, 5),
    *(Race("gpt2", 2, stage, precision, SHARDED, 7 - stage) for stage in (2, 3) for precision in ("fp32", "bf16")),
    Race("tiny", 2, 2, "fp32", SHARDED, 10),
    Race("many", 2, 2, "fp32", SHARDED, 10),
]
LONE_RACES = [
    Race("gpt2", 1, 1, "fp32", ("pytorch",), 1.5),
    Race("gpt2", 1, 1, "bf16", SHARDED, 2),
    Race("gpt2", 1, 1, "bf16", ("deepspeed_offload",), 5),
]


def draw() -> None:
    """The chart of the cycle's tables, as they stand in the docs."""
    rows = re.findall(
        r"(?m)^\| ([^|]+ ranks?,[^|]+) \|.*\| ([\d.]+)x \| [\d.]+x \|$", (ROOT / "docs/performance.md").read_text()
    )
    ratios = {name: float(ratio) for name, ratio in rows}
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#2b6cb0"), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
    axes.set_xlim(left=0.5)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed of the optimizer cycle on the CPU, over the fastest peer's")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(ROOT / "docs/cycle.svg", metadata={"Date": None, "Creator": None})


def time_ours(runner: Runner, race: Race) -> float:
    flags = [f"--transport={'mpi' if race.ranks > 1 else 'threads'}", f"--offload={'cpu' if race.offloads else 'none'}"]
    job = {"model": race.model, "stage": race.stage, "precision": race.precision, "ranks": race.ranks}
    return float(runner.ours("shardopt_cycle", *flags, repeats=15, **job)["median_ms"])


def run_races(runner: Runner, races: list[Race], rounds: int) -> str:
    """Finds each race's fastest peer, and then times it and us in turns."""
    rows, first_time = [], cache(runner.peer)
    for race in races:
        job = {"precision": race.precision, "ranks": race.ranks}
        first, peer, stage = min(
            (first_time(peer, race.model, stage=stage, **job), peer, stage)
            for peer in race.peers
            for stage in PEER_STAGES[peer]
            if stage >= race.stage
        )
        turns = [(first, time_ours(runner, race))]
        turns += [
            (runner.peer(peer, race.model, stage=stage, **job), time_ours(runner, race)) for _ in range(rounds - 1)
        ]
        theirs, ours = map(statistics.median, zip(*turns, strict=True))
        name = PEER_NAMES[peer] + f", stage {stage}" * (race.ranks > 1)
        rows.append([race, name, theirs, ours, f"{theirs / ours:.1f}x", f"{race.target:g}x"])
    return table(["Cycle", "Fastest peer", "Its ms", "Our ms", "Ratio", "Target"], rows)


def cycle(runner: Runner) -> str:
    return run_races(runner, RACES, rounds=1)


def alone(runner: Runner) -> str:
    """The gaps are no wider than the machine's noise, hence the rounds."""
    return run_races(runner, LONE_RACES, rounds=3)


def kernel(runner: Runner) -> str:
    """Each ratio is the median of those within a round, since the memory's own speed varies from second to second."""
    elements = runner.elements_of("gpt2")
    commands = {
        peer: [*runner.peer_command(peer, "gpt2", repeats=1), "--turns"]
        for peer in ("deepspeed_kernel", "pytorch_kernel")
    }
    for name in ("touch", "update", "update_compact"):
        commands[name] = [runner.programs / "bench_kernels", "--turns", name, elements]
    times = in_turns(commands, rounds=60)
    median = {name: statistics.median(each) for name, each in times.items()}
    kernels = [
        ("DeepSpeed's CPU Adam", "deepspeed_kernel", 28),
        ("PyTorch's fused AdamW", "pytorch_kernel", 28),
        ("A loop that only touches the bytes", "touch", 28),
        ("shardopt `Fp32`", "update", 28),
        ("shardopt `Bf16Compact`, new weights included", "update_compact", 18),
    ]
    rows = [
        [
            title,
            size,
            median[name],
            size * elements / median[name] / 1e6,
            *(
                f"{statistics.median(map(truediv, times[other], times[name])):.2f}x"
                for other in ("deepspeed_kernel", "touch")
            ),
        ]
        for title, name, size in kernels
    ]
    return table(["Kernel", "Bytes an element", "ms", "GB/s", "Over DeepSpeed's", "Over the loop"], rows)


def memory(runner: Runner) -> str:
    rows = []
    for precision, gradient_bytes in (("fp32", 4), ("bf16", 2), ("bf16-compact", 2)):
        for stage in (1, 2, 3):
            ours = runner.ours("shardopt_cycle", stage=stage, precision=precision, ranks=2, transport="mpi")
            expected = ours["plan_mib"] + gradient_bytes * runner.elements_of("gpt2") / 2**20
            rows.append(
                [precision, stage, ours["median_ms"], expected, float(ours["peak_pss_mib"]), 1.05 * expected + 32]
            )
    return table(["Precision", "Stage", "Cycle, ms", "Plan and gradients, MiB", "Peak, MiB", "Limit, MiB"], rows)
