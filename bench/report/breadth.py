"""Every interface and feature, on shapes of very different kinds, and in settings that need a simulation."""

import re
import statistics

from runner import ROOT, Runner, output_of, seconds_of, table

VARIANTS = {
    "`AnyOptimizer`, in place": [],
    "`PartitionedOptimizer`": ["--interface=typed"],
    "C": ["--interface=c"],
    "pushed": ["--push"],
    "two micro-batches": ["--accumulate=2"],
    "stage 1": ["--stage=1"],
    "stage 1, two micro-batches, `OncePerStep`": ["--stage=1", "--accumulate=2", "--once-per-step"],
    "stage 3": ["--stage=3"],
    "`NvmeOffload`": ["--offload=nvme"],
    "`Fp16`": ["--precision=fp16"],
    "`Bf16Compact`": ["--precision=bf16-compact"],
    "SGD": ["--rule=sgd"],
    "Lion": ["--rule=lion"],
    "moments turning subnormal": ["--idle"],
}


def small_tensors(count: int) -> list[list[list[int]]]:
    return [[[1 + 61 * index % 997] for index in range(first, first + 50)] for first in range(0, count, 50)]


def wide(runner: Runner) -> str:
    shapes = {
        "1 x 1,000": [[[1000]]],
        "10,000 x 500": small_tensors(10_000),
        "100,000 x 500": small_tensors(100_000),
        "1 x 50M": [[[50_021, 1000]]],
        "1 x 500M": [[[500_210, 1000]]],
    }
    rows: dict[str, list[float]] = {}
    for layers in shapes.values():
        job = {"model": runner.model_file("wide", layers), "ranks": 2, "repeats": 5}
        found = {}
        for title, flags in VARIANTS.items():
            precision = [] if any("precision" in flag for flag in flags) else ["--precision=bf16"]
            line = runner.ours("shardopt_cycle", *precision, *flags, offload_directory=runner.scratch, **job)
            found[f"Cycle: {title}"] = line["median_ms"]
        found["Cycle: libtorch"] = runner.ours("shardopt_cycle_in_torch", precision="bf16", **job)["median_ms"]
        found["Construction"] = line["construct_ms"]
        files = runner.ours(
            "shardopt_checkpoint", "--calls", model=job["model"], folder=runner.scratch / "run", repeats=3
        )
        found |= {name.title(): files[f"{name}_ms"] for name in ("save", "load", "consolidate")}
        found |= {"`start_saving`": files["start_saving_ms"], "`load_pretrained`": files["pretrained_ms"]}
        found |= {f"`{name}` of all masters": files[f"{name}_ms"] for name in ("read", "write")}
        for title, milliseconds in found.items():
            rows.setdefault(title, []).append(milliseconds)
    return table(["Tensors x elements", *shapes], [[title, *times] for title, times in rows.items()])


def overlap(runner: Runner) -> str:
    rows = []
    for stage in (1, 2, 3):
        for compute in (0.3, 1, 3):
            line = runner.ours("shardopt_overlap", stage=stage, compute=compute)
            rows.append(
                [
                    stage,
                    f"{compute:g}",
                    *(line[key] for key in ("step_ms", "limit_ms", "without_overlap_ms", "model_sizes_sent")),
                ]
            )
    return table(
        ["Stage", "Forward over its gathers", "Step, ms", "Limit", "Sum of the parts", "Model sizes sent"], rows
    )


def large(runner: Runner) -> str:
    lines = [runner.ours("shardopt_large_job", stage=stage) for stage in (1, 2, 3)]
    keys = ("stage", "plan_ms", "construct_ms", "initialize_ms", "step_ms")
    return table(
        ["Stage", "Plan, ms", "Construction", "`initialize`", "Step"], [[line[key] for key in keys] for line in lines]
    )


def loss(runner: Runner) -> str:
    def final_loss(precision: str, seed: int) -> str:
        output = output_of(runner.programs / "train_gpt", "--precision", precision, "--seed", seed)
        return str(re.findall(r"(?m)^loss (\S+) weights", output)[-1])

    seeds = (1, 2, 3)
    rows = [[precision, *(final_loss(precision, seed) for seed in seeds)] for precision in ("bf16", "bf16-compact")]
    return table(["Precision", *(f"Seed {seed}" for seed in seeds)], rows)


def compiling(runner: Runner) -> str:
    command = ["g++", "-std=c++20", f"-I{ROOT}/include", f"-I{ROOT}/kernels", "-c", "-o", runner.scratch / "minimal.o"]
    choices = (["-fsyntax-only"], ["-O0"], ["-O2"], ["-O2", "-DSHARDOPT_COMPILED_ENGINE"])
    rows = [
        [
            f"`{' '.join(flags)}`",
            statistics.median(seconds_of(*command, *flags, ROOT / "examples/minimal/main.cpp") for _ in range(3)),
        ]
        for flags in choices
    ]
    return table(["Flags", "Seconds"], rows)
