"""What nvcc makes of the kernels, and what the programs say without a GPU. NVCC is the compiler."""

import os
import pathlib
import re
import subprocess
import tempfile
import unittest

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parent.parent
PROGRAMS = pathlib.Path(os.environ["PROGRAMS"])


def compile_kernels(*flags, source=ROOT / "kernels/shardopt/kernels/cuda/compiled_kernels.cu"):
    with tempfile.TemporaryDirectory() as folder:
        command = [os.environ["NVCC"], "-std=c++20", f"-I{ROOT / 'include'}", f"-I{ROOT / 'kernels'}", *flags]
        result = subprocess.run([*command, source, "-o", f"{folder}/out"], capture_output=True, text=True, check=True)
        return pathlib.Path(folder, "out").read_bytes(), result.stderr


def kernels_in(ptx):
    return dict(re.findall(r"(?s)\.entry \w+?(\w*Grid\w*)\((.*?)(?=\.entry|\Z)", ptx.decode()))


class Compiled(unittest.TestCase):
    def test_no_kernel_spills_or_uses_a_stack(self):
        for architecture in ("sm_80", "sm_90"):
            report = compile_kernels("-cubin", f"-arch={architecture}", "-Xptxas=-v")[1]
            usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
            self.assertGreaterEqual(len(usage), 5)
            self.assertEqual(set(usage), {("0", "0")}, report)

    def test_contraction_has_nothing_to_contract_and_accesses_are_16_bytes(self):
        fused, apart = (
            kernels_in(compile_kernels("-ptx", "-arch=sm_90", f"--fmad={value}")[0]) for value in ("true", "false")
        )
        self.assertGreaterEqual(len(fused), 5)
        for name, code in fused.items():
            # ptxas may still contract a plain product into a plain sum that reads it.
            products = set(re.findall(r"\bmul\.f\d+\s+(%\w+)", code))
            addends = set(re.findall(r"%\w+", " ".join(re.findall(r"\b(?:add|sub)\.f\d+\s+%\w+,(.*);", code))))
            self.assertEqual(products & addends, set(), name)
            self.assertEqual(code.count("fma."), apart[name].count("fma."), name)
            if "TaskGrid" not in name:
                self.assertRegex(code, r"(?s)ld(\.global)?\.v4\.[ufb]32.*st\.global\.v4\.[ufb]32", name)

    def test_the_presets_convert_in_hardware_and_the_reduction_shuffles(self):
        kernels = kernels_in(compile_kernels("-ptx", "-arch=sm_90")[0])
        updates = [code for name, code in kernels.items() if "FixedFormats" in name and "Adam" in name]
        conversions = sorted("".join(set(re.findall(r"cvt\.rn\.(b?f16)x2\.f32", code))) for code in updates)
        self.assertEqual(conversions, ["", "", "bf16", "bf16", "f16", "f16"])  # Bf16Compact splits with shifts
        reductions = [code for name, code in kernels.items() if "ReduceGrid" in name]
        self.assertEqual(["shfl.sync.down" in code for code in reductions], [True] * 3)
        self.assertEqual(sum("cvt.f32.f16" in code for code in reductions), 1)

    def test_the_c_interface_compiles_for_nccl(self):
        source = ROOT / "include/shardopt/adapters/shardopt_c.cpp"
        self.assertIn(
            b"Lion",
            compile_kernels("-ptx", "-x=cu", "-DSHARDOPT_C_NCCL", *os.environ["CUDA_FLAGS"].split(), source=source)[0],
        )

    def test_a_program_that_asks_for_a_missing_gpu_says_so(self):
        program = PROGRAMS / "train_cuda"
        if not program.exists():
            self.skipTest("the examples are not built")
        hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        result = subprocess.run([program], capture_output=True, text=True, env=hidden, check=False)
        self.assertEqual(result.returncode, 1)
        self.assertIn("no CUDA device can be used", result.stderr)


if __name__ == "__main__":
    unittest.main()
