"""Runs the examples and benchmarks as a user would. PROGRAMS is their folder, and TRANSPORTS what they can use."""

import json
import math
import os
import pathlib
import re
import struct
import subprocess
import tempfile
import unittest

PROGRAMS = pathlib.Path(os.environ["PROGRAMS"])
TRANSPORTS = os.environ["TRANSPORTS"].split(",")
BRIEFLY = ["--steps", 3, "--sample", 2]


def run(program, *arguments, status=0, stderr=False):
    command = [PROGRAMS / program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=240, check=False)
    assert result.returncode == status, f"{command} ended with {result.returncode}:\n{result.stdout}{result.stderr}"
    return result.stdout if status == 0 and not stderr else result.stderr


def loss_and_hash(output):
    loss, weights = re.fullmatch(r"loss (\S+) weights ([0-9a-f]{16})", output.splitlines()[-1]).groups()
    return float(loss), weights


def write_safetensors(path, tensors):
    """`tensors` maps each name to a dtype and a shape. All bytes are zero."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + math.prod(shape) * int(re.search(r"\d+", dtype)[0]) // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(end))


class Examples(unittest.TestCase):
    def test_minimal_fits_its_line(self):
        self.assertLess(float(re.findall(r"loss (\S+)", run("minimal"))[-1]), 1e-2)

    def test_the_c99_example_fits_its_line(self):
        self.assertLess(float(re.findall(r"loss (\S+)", run("train_c99"))[-1]), 1e-2)

    def test_a_pipeline_matches_the_run_without_one(self):
        def losses_and_norms(*flags):
            return [float(number) for number in re.findall(r"\d+\.\d+", run("pipeline", "--steps", 6, *flags))]

        expected = losses_and_norms("--schedule", "none")
        self.assertLess(expected[10], expected[0] - 0.5)
        for stage in (1, 2, 3):
            for schedule in ("gpipe", "1f1b"):
                for found, wanted in zip(
                    losses_and_norms("--schedule", schedule, "--stage", stage), expected, strict=True
                ):
                    self.assertAlmostEqual(found, wanted, delta=2e-5 * wanted)

    def test_train_gpt_learns_more_than_byte_frequencies(self):
        output = run("train_gpt")
        entropy = float(re.search(r"alone has loss (\S+)", output).group(1))
        self.assertLess(loss_and_hash(output)[0], 0.6 * entropy)
        self.assertRegex(output, r"(?s)memory per rank .* unpartitioned.* tokens/s.*sample:")

    def test_train_gpt_has_one_hash_for_every_stage_and_transport(self):
        hashes = set()
        for precision in ("fp32", "bf16", "fp16"):
            for accumulate in (1, 2):
                flags = ["--precision", precision, "--accumulate", accumulate, *BRIEFLY]
                results = [
                    loss_and_hash(run("train_gpt", *flags, "--stage", stage, "--transport", transport))
                    for stage in (1, 2, 3)
                    for transport in TRANSPORTS
                ]
                self.assertEqual(results, [results[0]] * 3 * len(TRANSPORTS), flags)
                hashes.add(results[0][1])
        self.assertEqual(len(hashes), 6)

    def test_train_gpt_has_one_hash_under_every_offload_policy(self):
        flags = ["--precision", "bf16", "--accumulate", 2, *BRIEFLY]
        choices = [(1, "none"), (2, "none"), (2, "cpu"), (2, "nvme")]
        results = {
            loss_and_hash(run("train_gpt", *flags, "--stage", stage, "--offload", offload))
            for stage, offload in choices
        }
        results.add(loss_and_hash(run("train_gpt", *flags, "--offload", "nvme", "--transport", TRANSPORTS[-1])))
        self.assertEqual(len(results), 1)

    def test_train_gpt_has_one_hash_in_the_compact_precision(self):
        flags = ["--precision", "bf16-compact", "--accumulate", 2, *BRIEFLY]
        choices = (["--stage", 1], ["--offload", "nvme"], ["--stage", 3, "--transport", TRANSPORTS[-1]])
        self.assertEqual(len({loss_and_hash(run("train_gpt", *flags, *more)) for more in choices}), 1)

    def test_train_gpt_names_a_file_that_it_cannot_read(self):
        for transport in TRANSPORTS:
            message = run("train_gpt", "--data", "no such; file", "--transport", transport, status=1)
            self.assertIn("cannot read no such; file", message)


class Tool(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(prefix="shardopt 'tool' ")
        self.addCleanup(folder.cleanup)
        self.folder = pathlib.Path(folder.name)

    def test_a_resumed_run_ends_as_one_that_never_stopped_and_its_checkpoints_can_be_used(self):
        folder, flags = self.folder / "run", ["--precision", "fp16", "--sample", 2]
        run("train_gpt", *flags, "--steps", 5, "--save", folder, "--save-every", 2, "--stage", 1)
        resumed = run(
            "train_gpt", *flags, "--steps", 8, "--resume", folder, "--stage", 3, "--transport", TRANSPORTS[-1]
        )
        self.assertEqual(loss_and_hash(resumed), loss_and_hash(run("train_gpt", *flags, "--steps", 8)))
        self.assertEqual(len(list(folder.iterdir())), 2)

        summary = json.loads(run("shardopt", "inspect", folder, "--json"))
        self.assertEqual(summary["metadata"], [{"step": 5}] * 2)
        self.assertIn(summary["tensors"][0]["name"], run("shardopt", "inspect", folder))
        self.assertIn("is whole", run("shardopt", "verify", folder))
        flags = ["--dtype", "bf16", "--max-shard-size", "100KB", "--json"]
        *shards, index = json.loads(run("shardopt", "consolidate", folder, self.folder / "model", *flags))["files"]
        weight_map = json.loads(pathlib.Path(index).read_text())["weight_map"]
        self.assertEqual({str(self.folder / "model" / name) for name in weight_map.values()}, set(shards))
        self.assertEqual(json.loads(run("shardopt", "plan", folder, "--json"))["parameters"], summary["parameters"])
        self.assertEqual(json.loads(run("shardopt", "plan", index, "--json"))["parameters"], summary["parameters"])

        damaged = pathlib.Path(summary["checkpoint"], "moment1-00001.safetensors")
        damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
        self.assertIn(f"{damaged} is damaged", run("shardopt", "verify", folder, status=1))

    def list_saved_steps(self, name):
        return sorted(int(path.name.split("-")[-1]) for path in (self.folder / name).glob("checkpoint-*"))

    def test_a_launch_that_would_delete_another_runs_checkpoints_is_refused(self):
        first, second = self.folder / "first", self.folder / "second"
        run("train_gpt", *BRIEFLY, "--save-every", 2, "--save", first)
        run("train_gpt", *BRIEFLY, "--save", second)
        for resume in ([], ["--resume", second]):
            message = run("train_gpt", "--steps", 5, "--save-every", 1, "--save", first, *resume, status=1)
            self.assertIn(f"continue them with --resume {first}", message)
        self.assertEqual(self.list_saved_steps("first"), [2, 3])
        run("train_gpt", "--steps", 4, "--sample", 2, "--save", first, "--resume", first / "checkpoint-000001-step-2")
        self.assertEqual(self.list_saved_steps("first"), [3, 4])

    def test_one_command_starts_and_resumes_a_run(self):
        flags = ["--sample", 2, "--save", self.folder / "run", "--transport", TRANSPORTS[-1], "--resume"]
        self.assertIn("no complete checkpoint", run("train_gpt", *flags, self.folder / "misspelled", status=1))
        self.assertIn("starting from step 0", run("train_gpt", *flags, self.folder / "run", "--steps", 2))
        for _ in range(2):
            resumed = run("train_gpt", *flags, self.folder / "run", "--steps", 3)
            self.assertEqual(loss_and_hash(resumed), loss_and_hash(run("train_gpt", *BRIEFLY)))
            self.assertEqual(self.list_saved_steps("run"), [2, 3])

    def test_a_finished_run_is_saved_to_a_new_directory_by_the_new_ranks(self):
        run("train_gpt", *BRIEFLY, "--save", self.folder / "first")
        run("train_gpt", *BRIEFLY, "--resume", self.folder / "first", "--save", self.folder / "second", "--ranks", 3)
        summary = json.loads(run("shardopt", "inspect", self.folder / "second", "--json"))
        self.assertEqual(summary["metadata"], [{"step": 3}] * 3)

    def test_an_unusable_save_path_is_reported_before_training(self):
        flags = ["--steps", 10**9, "--save-every", 10**9, "--save", "/dev/null/run"]
        self.assertIn("Not a directory", run("train_gpt", *flags, status=1))

    def test_a_fine_tune_follows_config_json_and_exports_it(self):
        run("train_gpt", *BRIEFLY, "--save", self.folder / "base")
        model, tokens = self.folder / "model", self.folder / "tokens"
        flags = ["consolidate", self.folder / "base", model, "--duplicate-tied"]
        self.assertIn("has no config.json", run("shardopt", *flags, stderr=True))
        tokens.write_bytes(struct.pack("<200i", *range(200)))
        config = {"n_positions": 64, "n_embd": 64, "n_head": 4, "n_layer": 6, "vocab_size": 256}

        def fine_tune(*flags, status=0, **settings):
            (model / "config.json").write_text(json.dumps({**config, "activation_function": "gelu_new", **settings}))
            return run("train_gpt", "--pretrained", model, "--tokens", tokens, "--steps", 1, *flags, status=status)

        tied, untied = fine_tune("--save", self.folder / "run"), fine_tune(tie_word_embeddings=False)
        self.assertEqual(int(untied.split()[0]) - int(tied.split()[0]), 256 * 64)
        self.assertEqual(loss_and_hash(fine_tune(layer_norm_epsilon=1e-5)), loss_and_hash(tied))
        self.assertNotEqual(loss_and_hash(fine_tune(layer_norm_epsilon=0.1))[0], loss_and_hash(tied)[0])
        self.assertIn("scale_attn_weights", fine_tune(scale_attn_weights=False, status=1))
        self.assertEqual(run("shardopt", "consolidate", self.folder / "run", self.folder / "tuned", stderr=True), "")
        self.assertEqual(json.loads((self.folder / "tuned/config.json").read_text())["n_layer"], 6)
        flags = ["--save", self.folder / "run", "--resume", self.folder / "run"]
        self.assertIn("config.json differs from", fine_tune(*flags, layer_norm_epsilon=0.1, status=1))
        run("shardopt", "consolidate", self.folder / "base", self.folder / "other", "--config", model)
        self.assertEqual((self.folder / "other/config.json").read_text(), (model / "config.json").read_text())

    def test_inspect_lists_the_tensors_of_a_published_model_or_an_adapter(self):
        for name in ("model", "adapter_model"):
            directory = self.folder / name
            directory.mkdir()
            write_safetensors(directory / f"{name}.safetensors", {"weight": ("BF16", [3, 4])})
            tensors = json.loads(run("shardopt", "inspect", directory, "--json"))["tensors"]
            self.assertEqual(tensors, [{"name": "weight", "aliases": [], "shape": [3, 4], "dtype": "BF16"}])
            self.assertRegex(run("shardopt", "inspect", directory), r'"weight" +\[3, 4\] +BF16')
            self.assertEqual(json.loads(run("shardopt", "plan", directory, "--json"))["parameters"], 12)

    def test_the_plan_counts_weights_of_every_float_dtype_and_no_moments_for_buffers(self):
        path = self.folder / "model.safetensors"

        def make_plan(tensors):
            write_safetensors(path, tensors)
            result = json.loads(run("shardopt", "plan", path, "--json"))
            return result["parameters"], result["plans"][0]["device_parts"]["moments"]

        weights = {"h.0.attn.c_attn.bias": ("F32", [1000])}
        expected = make_plan(weights)
        self.assertEqual(expected[0], 1000)
        for dtype in ("F8_E4M3", "F64"):
            self.assertEqual(make_plan({"weight": (dtype, [1000])}), expected)
        self.assertEqual(make_plan({**weights, "h.0.norm.running_var": ("F32", [5000])}), (6000, expected[1]))
        omitted = {"h.0.attn.bias": ("F32", [1, 1, 128, 128]), "h.0.attn.masked_bias": ("F32", []), "ids": ("I64", [9])}
        self.assertEqual(make_plan({**weights, **omitted}), expected)
        self.assertIn(json.dumps(list(omitted), separators=(",", ":")), run("shardopt", "plan", path, stderr=True))

    def test_the_plan_for_the_zero_papers_model_is_the_one_in_the_docs(self):
        plans = json.loads(run("shardopt", "plan", "--params", "7.5e9", "--ranks", 64, "--json"))["plans"]
        self.assertEqual(len(plans), 36)
        page = (pathlib.Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
        for plan in plans:
            if (plan["precision"], plan["offload"]) == ("bf16", "none"):
                self.assertRegex(page, rf"\| Stage {plan['stage']} \| [\d.]+ \| {plan['device'] / 1e9:.2f} \|")


class Benchmarks(unittest.TestCase):
    def test_the_cycle_prints_one_json_line(self):
        for transport in TRANSPORTS:
            flags = ["--model", "many", "--stage", 3, "--precision", "bf16", "--ranks", 2, "--repeats", 2]
            line = json.loads(run("shardopt_cycle", *flags, "--transport", transport))
            self.assertEqual([line[key] for key in ("model", "stage", "precision", "ranks", "repeats")], flags[1::2])
            self.assertTrue(0 < line["min_ms"] <= line["median_ms"])
            self.assertTrue(0 < line["plan_mib"] < line["peak_pss_mib"])

    def test_the_cycle_goes_through_each_interface(self):
        for more in (["--interface", "typed"], ["--interface", "c"], ["--interface", "c", "--push"], ["--idle"]):
            line = json.loads(run("shardopt_cycle", "--model", "tiny", "--precision", "bf16", "--ranks", 2, *more))
            self.assertGreater(line["min_ms"], 0)
        self.assertIn("does not go with", run("shardopt_cycle", "--interface", "typed", "--stage", 1, status=1))

    def test_a_step_sends_two_model_sizes_and_at_stage_3_nearly_three(self):
        flags = ["--layers", 20, "--layer-elements", 65536, "--link", 10000, "--repeats", 1]
        sent = [
            json.loads(run("shardopt_overlap", *flags, "--stage", stage))["model_sizes_sent"] for stage in (1, 2, 3)
        ]
        self.assertEqual(sent[:2], [2, 2])
        self.assertTrue(2.5 < sent[2] <= 3)  # the last units are still gathered when the backward pass starts

    def test_the_large_job_has_70_billion_parameters(self):
        self.assertEqual(json.loads(run("shardopt_large_job"))["elements"] // 10**9, 70)

    def test_the_cycle_takes_a_model_file(self):
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, 'my "model".json')
            path.write_text("[[[8, 4], []], [[0], [3]]]")
            self.assertEqual(json.loads(run("shardopt_cycle", "--model", path))["model"], str(path))
            for wrong in ("[[[-1]]]", "[[[1.5]]]", "[[3]]", "[[["):
                path.write_text(wrong)
                self.assertIn("must list layers of shapes", run("shardopt_cycle", "--model", path, status=1))

    def test_the_offload_benchmark_gives_a_step_beside_its_limit(self):
        job = ["shardopt_offload", "--model", "tiny", "--repeats", 1, "--offload"]
        self.assertGreater(json.loads(run(*job, "nvme"))["step"]["share"], 0)
        line = json.loads(run(*job, "cpu"))
        self.assertGreater(min(line["step_ms"], line["limit_ms"]), 0)

    def test_the_checkpoint_benchmark_leaves_nothing_behind(self):
        with tempfile.TemporaryDirectory() as folder:
            job = ["shardopt_checkpoint", "--model", "tiny", "--repeats", 1, "--folder", f"{folder}/run"]
            self.assertGreater(json.loads(run(*job))["save"]["share"], 0)
            self.assertGreater(json.loads(run(*job, "--calls"))["start_saving_ms"], 0)
            self.assertEqual(os.listdir(folder), [])

    def test_the_microbenchmarks_run(self):
        quick = ["--benchmark_min_time=0.001", "--benchmark_format=json"]
        kernels = json.loads(run("bench_kernels", *quick, "--benchmark_filter=/(8192|148)/"))["benchmarks"]
        self.assertEqual(len({each["name"].split("/")[0] for each in kernels}), 8)
        for transport in TRANSPORTS:
            self.assertEqual(
                len(json.loads(run("bench_collectives", *quick, "--transport", transport))["benchmarks"]), 9
            )


class OnCudaDouble(unittest.TestCase):
    """The GPU programs on the double of CUDA, NCCL and cuBLAS, which is not a GPU."""

    def train(self, *flags):
        return run("train_cuda_on_double", "--width", 32, "--blocks", 1, *flags)

    def test_train_cuda_learns_more_than_byte_frequencies(self):
        output = self.train("--steps", 150, "--ranks", 1, "--batch", 128)
        self.assertLess(loss_and_hash(output)[0], 0.8 * float(re.search(r"alone has loss (\S+)", output).group(1)))

    def test_train_cuda_has_one_hash_for_every_stage_and_communicator(self):
        for precision in ("fp32", "bf16", "fp16", "bf16-compact"):
            flags = ["--precision", precision, "--accumulate", 2, "--steps", 4, "--batch", 8]
            results = {
                loss_and_hash(self.train(*flags, "--stage", stage, *more))
                for stage in (1, 2, 3)
                for more in ([], ["--nccl"], ["--offload", "cpu"], ["--offload", "nvme", "--nccl"])
            }
            self.assertEqual(len(results), 1, precision)

    def test_the_gpu_benchmark_prints_its_figures_and_its_shapes(self):
        line = json.loads(run("shardopt_gpu_on_double", "--model", "tiny", "--repeats", 1))
        self.assertEqual(list(line), ["model", "elements", "copy_gbs", "update_gbs", "kernel_gbs", "step_ms"])
        self.assertEqual(sum(map(len, json.loads(run("shardopt_gpu_on_double", "--shapes"))["layers"])), 148)


if __name__ == "__main__":
    unittest.main()
