"""Imports checkpoints that DeepSpeed writes on the CPU, and compares weights and the next step with DeepSpeed's."""

import collections
import contextlib
import errno
import io
import itertools
import json
import os
import pathlib
import runpy
import shutil
import stat
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

import numpy
import torch
from programs import run
from safetensors.torch import load_file
from train_deepspeed import CASES

HERE = pathlib.Path(__file__).absolute().parent
SCRIPT = HERE.parents[1] / "tools/import_deepspeed.py"
SCRATCH = tempfile.TemporaryDirectory()  # noqa: SIM115
FOLDER = pathlib.Path(SCRATCH.name)
RANKS = (2, 3)
NUMBERS = itertools.count()
MODEL_FILE = "mp_rank_00_model_states.pt"
os.environ["DS_ACCELERATOR"] = "cpu"


def setUpModule():
    unittest.addModuleCleanup(SCRATCH.cleanup)
    for ranks in RANKS:
        command = [sys.executable, "-B", HERE / "train_deepspeed.py", str(ranks), FOLDER / f"{ranks}-ranks"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
        assert result.returncode == 0, result.stdout + result.stderr


def new_path():
    return FOLDER / str(next(NUMBERS))


def optimizer_file(rank):
    return f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def imported(source, *flags, out=None):
    """Runs the script in this process, which has torch loaded already."""
    out = out or new_path()
    with mock.patch("sys.argv", ["", str(source), str(out), *flags]), contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return out


def manifest_of(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())


def weights_of(checkpoint):
    out = new_path()
    run("shardopt", "consolidate", checkpoint, out, "--duplicate-tied")
    return load_file(out / "model.safetensors")


def moment_of(checkpoint, moment):
    manifest = manifest_of(checkpoint)
    files = [load_file(checkpoint / f"moment{moment}-{rank:05}.safetensors") for rank in range(manifest["ranks"])]
    values = {}
    for tensor in (tensor for tensor in manifest["tensors"] if tensor["has_moments"]):
        name, pieces = tensor["name"], []
        for first, ranks, count in tensor["ranges"]:
            for file in files[first : first + ranks]:
                pieces.append(file[name][:count])
                file[name] = file[name][count:]
        values[name] = torch.cat(pieces)
    return values


def deepspeed_weights(source, tag):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        weights = get_fp32_state_dict_from_zero_checkpoint(str(source), tag)
    if CASES[source.name]["zero"]["stage"] == 1:  # there it omits frozen parameters
        weights["block.fixed"] = torch.load(source / tag / MODEL_FILE, weights_only=False)["module"]["block.fixed"]
    return {name: values.detach().float() for name, values in weights.items()}


def copy_of(case):
    return pathlib.Path(shutil.copytree(FOLDER / "3-ranks" / case / "before", new_path()))


@contextlib.contextmanager
def editing(path):
    contents = torch.load(path, weights_only=False)
    yield contents
    torch.save(contents, path)


@contextlib.contextmanager
def editing_groups(source, config=None):
    with editing(source / MODEL_FILE) as model:
        model["ds_config"]["optimizer"] = config
    with editing(source / optimizer_file(0)) as contents:
        yield contents["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]


class Import(unittest.TestCase):
    def test_weights_equal_zero_to_fp32s_bit_for_bit(self):
        for ranks, case in itertools.product(RANKS, CASES):
            with self.subTest(ranks=ranks, case=case):
                source = FOLDER / f"{ranks}-ranks" / case
                checkpoint = imported(source)
                run("shardopt", "verify", checkpoint)
                ours, theirs = (
                    {name: values.float().view(torch.int32) for name, values in weights.items()}
                    for weights in (weights_of(checkpoint), deepspeed_weights(source, "before"))
                )
                self.assertEqual(ours.keys(), theirs.keys())
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    def test_the_next_step_matches(self):
        for ranks, case in itertools.product(RANKS, CASES):
            with self.subTest(ranks=ranks, case=case):
                source, out = FOLDER / f"{ranks}-ranks" / case, new_path()
                run("next_step", "step", 5 - ranks, imported(source), source / "gradients.json", out)
                (ours,), theirs = out.iterdir(), imported(source / "after")
                # A few roundings of fp32; the step itself moves weights by about 1e-3.
                tolerance = {"rtol": 4e-7, "atol": 4e-8}
                torch.testing.assert_close(weights_of(ours), deepspeed_weights(source, "after"), **tolerance)
                for moment in 1, 2:
                    torch.testing.assert_close(moment_of(ours, moment), moment_of(theirs, moment), **tolerance)
                self.assertEqual(manifest_of(ours)["steps"], CASES[case].get("steps", 3) + 1)

    def test_groups_ties_and_untrained_tensors_are_described(self):
        for case in "stage1-bf16", "stage2-bf16", "stage3-bf16":
            manifest = manifest_of(imported(FOLDER / "3-ranks" / case))
            keys = ("aliases", "dtype", "has_moments", "group", "steps")
            tensors = {tensor["name"]: [tensor[key] for key in keys] for tensor in manifest["tensors"]}
            self.assertEqual(tensors["embed.table"], [["head.table"], "F32", True, 0, 3])
            self.assertEqual(tensors["block.gain"], [[], "F32", True, 1, 3])
            self.assertEqual(tensors["block.fixed"], [[], "BF16", False, 0, 0])
            self.assertEqual(tensors["seen"], [[], "I64", False, 0, 0])
            second = {"lr": 3e-3, "beta1": 0.7, "beta2": 0.9, "eps": 1e-7, "weight_decay": 0.02, "decay": 0}
            self.assertEqual(manifest["groups"][1], second)
            self.assertIsNone(manifest["loss_scaler"])

    def test_the_loss_scale_is_kept(self):
        """DeepSpeed refuses fp16 on most CPUs, so its scaler is driven here and put into another checkpoint."""
        from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler

        dynamic = DynamicLossScaler(4096, scale_window=100, min_scale=1, delayed_shift=2, consecutive_hysteresis=False)
        with mock.patch("deepspeed.comm.get_rank", return_value=1):
            for overflow in False, True, True, False, False, False:
                dynamic.update_scale(overflow)
        for scaler, expected in (dynamic, (2048, 3, 1)), (LossScaler(128), (128, 0, 0)):
            source = copy_of("stage2")
            with editing(source / optimizer_file(0)) as contents:
                contents["optimizer_state_dict"]["loss_scaler"] = scaler
            checkpoint = imported(source)
            run("shardopt", "verify", checkpoint)
            kept = manifest_of(checkpoint)["loss_scaler"]
            self.assertEqual((kept["scale"], kept["clean_steps"], kept["overflows"]), expected)

    def test_decay_comes_from_the_config_or_the_flag_if_the_groups_lack_it(self):
        def decay(config, *flags):
            source = copy_of("stage2")
            with editing_groups(source, config) as groups:
                for group in groups:
                    del group["decoupled_weight_decay"]
            return manifest_of(imported(source, *flags))["groups"][0]["decay"]

        self.assertEqual(decay({"type": "Adam"}), 0)
        self.assertEqual(decay({"type": "Adam", "params": {"adam_w_mode": False}}), 1)
        self.assertEqual(decay({"type": "AdamW", "params": {"adam_w_mode": False}}), 0)
        self.assertEqual(decay(None, "--decay", "l2"), 1)
        with self.assertRaisesRegex(SystemExit, "give --decay"):
            decay(None)

    def test_numpy_settings_and_containers_in_the_client_state_are_accepted(self):
        source = copy_of("stage2")
        with editing_groups(source) as groups:
            groups[0] |= {"lr": numpy.float64(0.1) / 3, "betas": (numpy.float32(0.5), 0.75)}
        with editing(source / MODEL_FILE) as model:
            model["global_steps"] = numpy.int64(model["global_steps"])
            model["losses"] = collections.defaultdict(list, train=[1.0], test=[numpy.float64(2)])
            model["counts"] = collections.defaultdict(int, tokens=3)
            model["window"] = collections.deque([1, 2], maxlen=5)
            model["others"] = [numpy.random.get_state(), numpy.str_("text"), pathlib.Path("data"), {1}, range(3)]
        manifest = manifest_of(imported(source))
        self.assertEqual((manifest["groups"][0]["lr"], manifest["groups"][0]["beta1"]), (0.1 / 3, 0.5))
        self.assertEqual(manifest["steps"], 3)

    def test_a_file_system_that_cannot_sync_a_directory_works(self):
        def sync_files_only(descriptor):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "Invalid argument")

        with mock.patch("os.fsync", sync_files_only):
            self.assertIn("is whole", run("shardopt", "verify", imported(FOLDER / "2-ranks/stage2")))

    def test_a_buffer_keeps_its_dtype_and_its_exact_values(self):
        source = copy_of("stage2")
        buffers = {"seen": torch.tensor(2**53 + 1), "mean": torch.tensor([True, False, True])}
        with editing(source / MODEL_FILE) as model:
            model["module"].update(buffers)
        exported = weights_of(imported(source))
        torch.testing.assert_close({name: exported[name] for name in buffers}, buffers, rtol=0, atol=0)

    def test_a_buffer_that_safetensors_cannot_hold_is_left_out_with_a_warning(self):
        source = copy_of("stage2")
        with editing(source / MODEL_FILE) as model:
            model["module"]["seen"] = torch.tensor(1j, dtype=torch.complex128)
        with contextlib.redirect_stderr(io.StringIO()) as warnings:
            self.assertNotIn("seen", weights_of(imported(source)))
        self.assertIn("seen is left out", warnings.getvalue())

    def test_it_needs_no_deepspeed_and_runs_nothing_from_the_file(self):
        source, out, witness, blocker = copy_of("stage2"), new_path(), new_path(), new_path()

        class CreatesWitness:
            def __reduce__(self):
                return shutil.copyfile, (str(SCRIPT), str(witness))

        with editing(source / MODEL_FILE) as model:
            model["client"] = CreatesWitness()
        blocker.mkdir()
        (blocker / "deepspeed.py").write_text("raise SystemExit('DeepSpeed was imported')")
        environment = {**os.environ, "PYTHONPATH": str(blocker)}
        subprocess.run([sys.executable, SCRIPT, source, out], env=environment, stdout=subprocess.DEVNULL, check=True)
        run("shardopt", "verify", out)
        self.assertFalse(witness.exists())


class Refusals(unittest.TestCase):
    def check(self, source, cause):
        out = new_path()
        with self.assertRaisesRegex(SystemExit, rf"\Aerror: .*{cause}.*\Z"):
            imported(source, out=out)
        self.assertFalse(out.exists())

    def test_no_checkpoint(self):
        self.check(new_path(), "No such file")
        self.check(FOLDER, "holds neither `latest` nor")

    def test_a_missing_file(self):
        cases = [("stage2", optimizer_file(0)), ("stage3", optimizer_file(2)), ("stage1", MODEL_FILE)]
        for case, name in *cases, ("stage3", f"zero_pp_rank_1_{MODEL_FILE}"):
            source = copy_of(case)
            (source / name).unlink()
            self.check(source, f"{name} is missing")

    def test_a_truncated_file(self):
        source = copy_of("stage2")
        os.truncate(source / optimizer_file(1), 1000)
        self.check(source, f"{optimizer_file(1)} is damaged")

    def test_files_of_another_save(self):
        for other, name, cause in (
            ("3-ranks/stage2/after", optimizer_file(1), "from different steps"),
            ("2-ranks/stage2/before", optimizer_file(1), "do not add up"),
            ("2-ranks/stage2/before", optimizer_file(0), "3 optimizer files for 2 ranks"),
        ):
            source = copy_of("stage2")
            shutil.copy(FOLDER / other / name, source)
            self.check(source, cause)

    def test_lengths_that_do_not_add_up(self):
        for case, name in ("stage2", MODEL_FILE), ("stage3", f"zero_pp_rank_0_{MODEL_FILE}"):
            source = copy_of(case)
            with editing(source / name) as model:
                model["param_shapes"][1]["block.bias"] = torch.Size([12])
            self.check(source, "lengths in group 1 do not add up")

    def test_nvme_offload(self):
        source = copy_of("stage3")
        for rank in range(3):
            with editing(source / optimizer_file(rank)) as contents:
                contents["optimizer_state_dict"]["fp32_flat_groups"][0] = torch.empty(0)
        self.check(source, "NVMe")
        source = copy_of("stage3")
        (source / "offloaded_tensors").mkdir()
        self.check(source, "NVMe")

    def test_model_parallel_ranks(self):
        source = copy_of("stage1")
        shutil.copy(source / MODEL_FILE, source / "mp_rank_01_model_states.pt")
        self.check(source, "model parallelism")

    def test_other_optimizers(self):
        self.check(FOLDER / "2-ranks/radam", "not Adam")
        source = copy_of("stage2")
        with editing_groups(source) as groups:
            groups[1]["amsgrad"] = True
        self.check(source, "amsgrad=True")
        with editing_groups(source, {"type": "Lamb"}):
            pass
        self.check(source, "not Adam or AdamW: lamb")

    def test_elastic_checkpoints(self):
        self.check(FOLDER / "2-ranks/elastic", "elastic_checkpoint")

    def test_a_failed_write_leaves_nothing(self):
        for good_calls in range(7):
            with mock.patch("os.fsync", side_effect=[None] * good_calls + [OSError("No space left on device")]):
                self.check(FOLDER / "2-ranks/stage2", "No space left")

    def test_nothing_is_overwritten(self):
        out = imported(FOLDER / "2-ranks/stage2")
        before = {path: path.read_bytes() for path in out.iterdir()}
        with self.assertRaisesRegex(SystemExit, "exists already"):
            imported(FOLDER / "2-ranks/l2", out=out)
        self.assertEqual({path: path.read_bytes() for path in out.iterdir()}, before)


if __name__ == "__main__":
    unittest.main()
