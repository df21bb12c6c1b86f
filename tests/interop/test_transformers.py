"""A published model is loaded, saved, resharded and exported, and transformers must find it unchanged."""

import copy
import json
import pathlib
import tempfile
import unittest

import torch
from huggingface_hub import hf_hub_download
from programs import run
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageClassification


def describe_tensors(model, path):
    """The file's tensors, which are buffers unless the model has them as parameters."""
    names = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(weight), []).append(name)
    aliases = {first: others for first, *others in names.values()}
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            entry = file.get_slice(name)
            # A file may omit the base model's prefix.
            parameter_aliases = aliases.get(name, aliases.get(f"{model.base_model_prefix}.{name}"))
            if parameter_aliases is None:
                rest = {"dtype": entry.get_dtype(), "bytes": file.get_tensor(name).nbytes}
            else:
                rest = {"aliases": parameter_aliases}
            yield {"name": name, "shape": entry.get_shape(), **rest}


class RoundTrip:
    @classmethod
    def compute_logits(cls, model):
        # The weights may be mapped from the file, and the order of the BLAS's sums depends on their alignment.
        with torch.no_grad():
            return copy.deepcopy(model).eval()(cls.inputs).logits

    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.directory = pathlib.Path(scratch.name)
        cls.config = hf_hub_download(cls.model_name, "config.json")
        cls.published = pathlib.Path(hf_hub_download(cls.model_name, "model.safetensors"))
        original = cls.model_class.from_pretrained(cls.published.parent)
        cls.logits = cls.compute_logits(original)
        cls.parameter_count = original.num_parameters()
        tensors = cls.directory / "tensors.json"
        tensors.write_text(json.dumps(list(describe_tensors(original, cls.published))))
        run("next_step", "resave", 3, cls.published.parent, tensors, cls.directory / "first")
        run("next_step", "resave", 2, cls.directory / "first", tensors, cls.directory / "run")

    def check(self, name, *flags):
        """Gives the names of the files that were written."""
        out = self.directory / name
        run("shardopt", "consolidate", self.directory / "run", out, "--config", self.config, *flags)
        exported = {name: values for path in out.glob("*.safetensors") for name, values in load_file(path).items()}
        torch.testing.assert_close(exported, load_file(self.published), rtol=0, atol=0)
        model, report = self.model_class.from_pretrained(out, output_loading_info=True)
        self.assertFalse(any(report.values()), report)
        self.assertEqual(model.num_parameters(), self.parameter_count)  # so ties are kept
        self.assertTrue(torch.equal(self.compute_logits(model), self.logits))
        return sorted(path.name for path in out.iterdir())

    def test_one_file_gives_the_same_logits(self):
        self.assertEqual(self.check("whole"), ["config.json", "model.safetensors"])

    def test_shards_give_the_same_logits(self):
        _config, *shards, index = self.check("sharded", "--max-shard-size", "40MB")
        self.assertEqual(index, "model.safetensors.index.json")
        self.assertGreater(len(shards), 2)

    def test_the_tool_does_not_count_buffers_as_parameters(self):
        summary = json.loads(run("shardopt", "inspect", self.directory / "run", "--json"))
        self.assertEqual(sum(tensor["is_buffer"] for tensor in summary["tensors"]), self.buffer_count)
        self.assertEqual(summary["parameters"], self.parameter_count)
        plan = json.loads(run("shardopt", "plan", self.directory / "run", "--json"))
        self.assertEqual(plan["parameters"], self.parameter_count)


class Gpt2(RoundTrip, unittest.TestCase):
    model_name, model_class = "openai-community/gpt2", AutoModelForCausalLM
    inputs = torch.arange(0, 50_000, 997)[None]
    buffer_count = 12  # the attention masks


class ResNet(RoundTrip, unittest.TestCase):
    model_name, model_class = "microsoft/resnet-50", AutoModelForImageClassification
    inputs = torch.arange(3 * 224 * 224).sin().view(1, 3, 224, 224)
    buffer_count = 3 * 53  # each BatchNorm's mean, variance and batch count


if __name__ == "__main__":
    unittest.main()
