"""Runs the built programs, which are in the folder PROGRAMS."""

import os
import pathlib
import subprocess


def run(program, *arguments):
    command = [pathlib.Path(os.environ["PROGRAMS"]) / program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600, check=False)
    assert result.returncode == 0, f"{command} ended with {result.returncode}:\n{result.stdout}{result.stderr}"
    return result.stdout
