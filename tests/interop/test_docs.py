"""Compiles the blocks of the docs that need libtorch, which are marked c++ rather than cpp."""

import pathlib
import re
import subprocess
import unittest

import torch

ROOT = pathlib.Path(__file__).parents[2]
PRELUDE = """#include <shardopt/shardopt.hpp>
using namespace shardopt;
void train(auto model, auto& comm, const std::vector<torch::Tensor>& batches) {"""
USE = """}
struct Net : torch::nn::Module { torch::Tensor forward(const torch::Tensor&); };
void use(ThreadCommunicator<>& comm) { train(std::make_shared<Net>(), comm, {}); }"""


class Docs(unittest.TestCase):
    def test_the_libtorch_example_compiles(self):
        (block,) = re.findall(r"(?ms)^```c\+\+\n(.*?)^```", (ROOT / "docs/frameworks.md").read_text())
        include, body = block.split("\n", 1)
        headers = pathlib.Path(torch.__path__[0], "include")
        folders = [ROOT / "include", ROOT / "kernels", headers, headers / "torch/csrc/api/include"]
        command = ["c++", "-std=c++20", "-fsyntax-only", *(f"-I{folder}" for folder in folders), "-xc++", "-"]
        subprocess.run(command, input="\n".join([include, PRELUDE, body, USE]), text=True, check=True)
