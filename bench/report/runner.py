"""Runs our programs and the peers, and reads their figures."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    print(*words, file=sys.stderr, flush=True)
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{result.stdout}{result.stderr}That ended with status {result.returncode}.")
    return result.stdout


def seconds_of(*command: object) -> float:
    start = time.perf_counter()
    output_of(*command)
    return time.perf_counter() - start


def next_milliseconds(lines: Iterable[str]) -> float:
    """Skips whatever else a peer prints."""
    for line in lines:
        if line.startswith('{"ms"'):
            return float(json.loads(line)["ms"])
    raise SystemExit("A program ended without giving its time.")


def in_turns(commands: dict[str, list[object]], rounds: int) -> dict[str, list[float]]:
    """The milliseconds, by round, of programs that all stay running and each time their work once per line of input."""

    def turn(program: subprocess.Popen[str]) -> float:
        assert program.stdin and program.stdout
        time.sleep(0.02)  # until the last one's threads have stopped spinning
        for _ in range(2):  # the first only wakes the processors up
            print(file=program.stdin, flush=True)
            milliseconds = next_milliseconds(program.stdout)
        return milliseconds

    with ExitStack() as stack:
        programs = {}
        for name, command in commands.items():
            words = [str(word) for word in command]
            programs[name] = stack.enter_context(subprocess.Popen(words, stdin=PIPE, stdout=PIPE, text=True))
            turn(programs[name])
        times = [{name: turn(program) for name, program in programs.items()} for _ in range(rounds)]
    return {name: [each[name] for each in times] for name in commands}


def flags_of(options: dict[str, object]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value >= 1 else f"{value:.2f}"


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [heading, *([number(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in rows)]
    lines = [f"| {' | '.join(row)} |" for row in cells]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


class Runner:
    def __init__(self, programs: Path, scratch: Path) -> None:
        self.programs = programs
        self.scratch = scratch

    def ours(self, program: str, *flags: object, **options: object) -> Any:
        return json.loads(output_of(self.programs / program, *flags, *flags_of(options)))

    def layers_of(self, model: str) -> Any:
        return self.ours("shardopt_cycle", "--shapes", model=model)

    def elements_of(self, model: str) -> int:
        return sum(math.prod(shape) for layer in self.layers_of(model) for shape in layer)

    def peer_command(self, name: str, model: str, **options: object) -> list[object]:
        layers = self.model_file(model, self.layers_of(model))
        return [sys.executable, Path(__file__).with_name("peer.py"), name, layers, *flags_of(options)]

    def peer(self, name: str, model: str, **options: object) -> float:
        """The median of its cycle, in milliseconds."""
        return next_milliseconds(output_of(*self.peer_command(name, model, **options)).splitlines())

    def model_file(self, name: str, layers: list[list[list[int]]]) -> Path:
        path = self.scratch / f"{name}.json"
        path.write_text(json.dumps(layers))
        return path
