"""Trains examples/train_torch on the GPU."""

import re
from dataclasses import dataclass

from programs import TEXT, Failed, Programs

GPT2 = ["--width=768", "--layers=12", "--heads=12"]
GPT3_6_7B = ["--width=4096", "--layers=32", "--heads=32"]
LOSS_TOLERANCE = 0.05  # bf16 activations against fp32 ones, while the loss falls from 11 to about 3


@dataclass
class Training:
    losses: list[float]
    summary: str


def train(programs: Programs, *flags: str, timeout: float = 60) -> Training:
    output = programs.run(
        [programs.find("train_torch"), "--cuda", TEXT, "--vocabulary=50257", "--context=1024", *flags], timeout
    )
    return Training([float(loss) for loss in re.findall(r"loss (\S+)", output)], output.splitlines()[-1])


def compare_with_baseline(programs: Programs) -> str:
    flags = [*GPT2, "--steps=24", "--lr=1e-4"]
    expected = train(programs, *flags, "--baseline").losses
    lines, has_failed = [], False
    for choice in ("--baseline", "--stage=1", "--stage=2", "--stage=3"):
        actual = train(programs, *flags, "--precision=bf16", choice)
        errors = [abs(a - b) for a, b in zip(actual.losses, expected, strict=True)]
        has_failed |= choice != "--baseline" and not all(error <= LOSS_TOLERANCE for error in errors)
        lines.append(
            f"bf16 {choice}: loss {actual.losses[0]:.3f} to {actual.losses[-1]:.3f}, "
            f"within {max(errors):.4f} of the fp32 baseline's; {actual.summary}"
        )
    if has_failed:
        raise Failed("\n".join(lines))
    return "\n".join(lines)


def train_with_offload(programs: Programs) -> str:
    flags = [*GPT3_6_7B, "--precision=bf16", "--offload=cpu", "--batch=4", "--steps=8", "--lr=1e-5"]
    result = train(programs, *flags, timeout=400)
    if not result.losses[-1] < result.losses[0]:
        raise Failed(f"the loss did not fall: {result.losses}")
    return f"loss {result.losses[0]:.3f} to {result.losses[-1]:.3f}; {result.summary}"
