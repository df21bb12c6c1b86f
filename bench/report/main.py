"""Runs the benchmarks beside the peers, and rewrites their tables in the docs, and the chart."""

import argparse
import os
import re
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import breadth
import cycles
import disk
from runner import ROOT, Runner

PAGES = [ROOT / "docs/performance.md", ROOT / "README.md"]


def machine(_: Runner) -> str:
    facts = dict(re.findall(r"(?m)^([^:]+): +(.*)", subprocess.check_output(["lscpu"], text=True)))
    vectors = next(
        (name for flag, name in (("avx512f", " with AVX-512"), ("avx2", " with AVX2")) if flag in facts["Flags"]), ""
    )
    compiler = subprocess.check_output(["g++", "-dumpfullversion"], text=True).strip()
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of an {facts['Model name']}{vectors}, with GCC {compiler}, "
        f"PyTorch {version('torch')} and DeepSpeed {version('deepspeed')}."
    )


SECTIONS = {
    measure.__name__: measure
    for measure in (
        *(machine, cycles.cycle, cycles.alone, cycles.kernel, cycles.memory),
        *(breadth.wide, breadth.overlap, breadth.large, breadth.loss, breadth.compiling),
        *(disk.nvme, disk.link, disk.checkpoint, disk.consolidate),
    )
}


def publish(name: str, text: str) -> None:
    for page in PAGES:
        match re.split(rf"(<!-- /?{name} -->)", page.read_text()):
            case [before, start, _, end, after]:
                page.write_text(f"{before}{start}\n{text}\n{end}{after}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the tables to measure")
    parser.add_argument("--folder", type=Path, default=ROOT / "build", help="on the disk to measure; it needs 15 GB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        for name in args.only:
            text = SECTIONS[name](Runner(args.programs, Path(scratch)))
            print(f"\n{text}\n", flush=True)
            publish(name, text)
    cycles.draw()


if __name__ == "__main__":
    main()
