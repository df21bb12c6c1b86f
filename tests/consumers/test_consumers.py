"""Builds against the library as its users do. CXX is the compiler, and MPI_FLAGS and CUDA_FLAGS may be empty."""

import os
import pathlib
import re
import shutil
import subprocess
import tempfile
import unittest

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parent.parent
COMPILE = [os.environ["CXX"], "-std=c++20", f"-I{ROOT / 'include'}", f"-I{ROOT / 'kernels'}"]
MPI_FLAGS = os.environ["MPI_FLAGS"].split()
CUDA_FLAGS = os.environ["CUDA_FLAGS"].split()


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


class Consumers(unittest.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(tempfile.mkdtemp(prefix="shardopt consumer "))
        self.addCleanup(shutil.rmtree, self.folder)

    def build_and_run(self, option):
        source, build = self.folder / "consumer", self.folder / "build"
        shutil.copytree(HERE / "consumer", source)
        shutil.copy(ROOT / "examples/minimal/main.cpp", source)
        run("cmake", "-S", source, "-B", build, option)
        run("cmake", "--build", build)
        self.assertIn("step 500", run(build / "consumer"))
        return build

    def test_install_and_find_package(self):
        only_headers = [f"-DSHARDOPT_{part}=OFF" for part in ("TOOL", "TESTS", "EXAMPLES", "BENCHMARKS")]
        run("cmake", "-S", ROOT, "-B", self.folder / "library", *only_headers)
        run("cmake", "--install", self.folder / "library", "--prefix", self.folder / "installed")
        moved = (self.folder / "installed").rename(self.folder / "moved")
        self.build_and_run(f"-DCMAKE_PREFIX_PATH={moved}")

    def test_fetch_content(self):
        repository = self.folder / "repository"
        shutil.copytree(ROOT, repository, ignore=lambda at, _: ["build", ".git"] if at == str(ROOT) else [])
        git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        run(*git, "init", "--initial-branch=main")
        run(*git, "add", ".")
        run(*git, "commit", "--no-gpg-sign", "--message=Snapshot")
        build = self.build_and_run(f"-DREPOSITORY={repository.as_uri()}")
        self.assertFalse((build / "_deps/shardopt-build/tests").exists())


class Compiler(unittest.TestCase):
    def test_what_cannot_work_does_not_compile_and_gives_the_remedy(self):
        command = [*COMPILE, "-fsyntax-only", HERE / "refused.cpp"]
        errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
        for message in (
            "the communicator must model Communicator; see docs/communicators.md",
            "the offload policy must be NoOffload",
            "the precision must be Fp32, Bf16, Fp16",
            "masters must be float, or SplitFloat",
            r"deleted.*operator.*\[\]",
        ):
            self.assertRegex(errors, f"error: .*{message}")

    @unittest.skipUnless(CUDA_FLAGS, "the CUDA toolkit is not installed")
    def test_a_gpu_optimizer_outside_nvcc_gives_the_remedy(self):
        command = [*COMPILE, *CUDA_FLAGS, "-fsyntax-only", HERE / "refused_cuda.cpp"]
        errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
        self.assertRegex(errors, "error: .*in a file that nvcc compiles")

    def test_the_library_is_a_guest_with_no_globals_that_neither_prints_nor_exits(self):
        include = "shardopt/comm/mpi.hpp" if MPI_FLAGS else "shardopt/shardopt.hpp"
        source = f"""#include <shardopt/shardopt.hpp>
            #include <{include}>
            using namespace shardopt;
            template class shardopt::BasicOptimizer<Float16, Float16>;
            void use(auto& comm) {{ PartitionedOptimizer<Stage::Three, Fp16>(Model(), comm).weights(0).release(); }}
            void on_threads() {{ run_ranks(2, [](auto& comm) {{ use(comm); }}); }}
            {"void on_mpi() { MpiCommunicator comm(MPI_COMM_WORLD); use(comm); }" if MPI_FLAGS else ""}"""
        with tempfile.TemporaryDirectory() as folder:
            run(*COMPILE, *MPI_FLAGS, "-c", "-o", f"{folder}/use.o", "-xc++", "-", input=source)
            symbols = run("objdump", "--syms", "--demangle", f"{folder}/use.o")
        self.assertIn("Coordinator::step", symbols)
        self.assertEqual(re.findall(r".* O \.(?:t?bss|t?data(?!\.rel\.(?:ro|local\.DW))).*shardopt::.*", symbols), [])
        printing = "f?printf|f?puts|fwrite|std::c(?:out|err|log)"
        forbidden = rf"\b(?:_?exit|abort|{printing}|MPI_(?:Init|Init_thread|Abort|Finalize))$"
        self.assertEqual(re.findall(rf"(?m)\*UND\*.*{forbidden}", symbols), [])

    def test_the_code_in_the_docs_compiles(self):
        source, blocks = (HERE / "docs_prelude.hpp").read_text().replace("#pragma once", ""), 0
        for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
            text = page.read_text()
            for block in re.finditer(r"(?ms)^```cpp\n(.*?)^```", text):
                needs_cuda = re.search("cuda|nccl", re.sub("//.*", "", block[1]), re.IGNORECASE)
                if ("MPI_" in block[1] and not MPI_FLAGS) or (needs_cuda and not CUDA_FLAGS):
                    print(f"skipped without MPI or CUDA: a block in {page.name}")
                    continue
                source += f'#line {text.count(chr(10), 0, block.start(1)) + 1} "{page.name}"\n{block[1]}'
                blocks += 1
        self.assertGreater(blocks, 5)
        run(
            *COMPILE,
            *MPI_FLAGS,
            *CUDA_FLAGS,
            "-DSHARDOPT_COMPILED_KERNELS",
            *os.environ["EIGEN_FLAGS"].split(),
            "-fsyntax-only",
            "-Wall",
            "-Werror",
            "-xc++",
            "-",
            input=source,
        )


if __name__ == "__main__":
    unittest.main()
