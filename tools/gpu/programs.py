"""Runs the programs of a GPU check, each with a timeout."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
TEXT = "--data=examples/common/data/opticks.txt"
LOOPBACK = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def has_module(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def make_environment() -> dict[str, str]:
    """Where a machine has libtorch, cuBLAS and NCCL only as Python packages, the programs load those."""
    packaged = [
        path for entry in sys.path for name in ("nvidia/*", "torch") for path in Path(entry).glob(f"{name}/lib")
    ]
    directories = [*filter(None, [os.environ.get("LD_LIBRARY_PATH")]), *map(str, packaged)]
    return {**os.environ, **LOOPBACK, "LD_LIBRARY_PATH": ":".join(directories), "NCCL_DEBUG": "WARN"}


class Programs:
    """The built programs as one check sees them. `log` collects every command and its output."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.log: list[str] = []

    def find(self, name: str) -> Path:
        if not (self._directory / name).exists():
            raise Skipped(f"{name} was not built")
        return self._directory / name

    def run(
        self, command: Sequence[str | Path], timeout: float = 120, env: Mapping[str, str] = {}, stdin: str = ""
    ) -> str:
        env = {**make_environment(), **env}
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        # In a process group of its own, so that a timeout leaves no child on the GPU.
        with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, errors="replace", **pipes) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout)
                failure = f"exit status {process.returncode}"
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
                os.killpg(process.pid, signal.SIGKILL)
                if isinstance(error, KeyboardInterrupt):
                    raise
                stdout, stderr = process.communicate()
                failure = f"no end within {timeout:.0f} s"
        self.log.append(f"$ {' '.join(map(str, command))}\n{stdout}{stderr}")
        if process.returncode == 0:
            return str(stdout)
        if reason := re.search("Device not supported|no CUDA device can be used.*", stdout + stderr):
            raise Skipped(reason[0])
        raise Failed(failure)

    def read_json(self, name: str, *flags: str) -> Any:
        return json.loads(self.run([self.find(name), *flags]).splitlines()[-1])
