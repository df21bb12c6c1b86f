"""Follows docs/fine-tuning.md: the published GPT-2 trains as it does in PyTorch, and comes back to transformers."""

import os
import pathlib
import re
import subprocess
import tempfile
import unittest

import numpy
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

PROGRAMS = pathlib.Path(os.environ["PROGRAMS"])
TEXT = pathlib.Path(__file__).parents[2] / "examples/common/data/opticks.txt"
LENGTH, RATE = 64, 1e-4
RANKS_BY_STEP = [2] * 10 + [3] * 2


def run(program, *arguments):
    return subprocess.run(
        [PROGRAMS / program, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def loss_on(model, tokens, step, ranks):
    """On the sequences that Corpus::batch picks."""
    starts = [
        ((step * 1000 + 1) * 1000 + rank) * 1000 * 2654435761 % 2**64 % (len(tokens) - LENGTH) for rank in range(ranks)
    ]
    rows = torch.stack([tokens[start : start + LENGTH + 1] for start in starts])
    return torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def train_in_pytorch(model, tokens):
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == axes], "weight_decay": decay}
        for axes, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.99))
    for step, ranks in enumerate(RANKS_BY_STEP, start=1):
        optimizer.zero_grad()
        loss = loss_on(model, tokens, step, ranks)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


class Gpt2(unittest.TestCase):
    def test_a_fine_tune_matches_pytorch_through_a_resume_on_other_ranks(self):
        temporary = tempfile.TemporaryDirectory()
        self.addCleanup(temporary.cleanup)
        folder = pathlib.Path(temporary.name)
        published = pathlib.Path(
            snapshot_download(
                "openai-community/gpt2",
                allow_patterns=["model.safetensors", "config.json", "tokenizer*.json", "vocab.json", "merges.txt"],
            )
        )
        ids = AutoTokenizer.from_pretrained(published)(TEXT.read_text(), verbose=False).input_ids
        numpy.array(ids, dtype="<u2").tofile(folder / "tokens.bin")

        flags = [
            "--pretrained",
            published,
            "--tokens",
            folder / "tokens.bin",
            "--sequences",
            1,
            "--lr",
            RATE,
            "--report-every",
            1,
        ]
        flags += ["--stage", 3, "--transport", "mpi", "--save", folder / "run"]
        output = run("train_gpt", *flags, "--ranks", 2, "--steps", 10)
        output += run("train_gpt", *flags, "--ranks", 3, "--steps", 12, "--resume", folder / "run")
        run("shardopt", "consolidate", folder / "run", folder / "tuned")

        tokens, reference = torch.tensor(ids), GPT2LMHeadModel.from_pretrained(published).eval()
        found = [float(loss) for loss in re.findall(r"(?m)^step .* loss (\S+)", output)]
        expected = list(train_in_pytorch(reference, tokens))
        print("\nshardopt", found, "\nPyTorch ", [round(loss, 4) for loss in expected])
        numpy.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)

        tuned, report = GPT2LMHeadModel.from_pretrained(folder / "tuned", output_loading_info=True)
        self.assertFalse(any(report.values()), report)
        with torch.no_grad():
            self.assertAlmostEqual(
                loss_on(tuned.eval(), tokens, 99, 2).item(), loss_on(reference, tokens, 99, 2).item(), delta=1e-3
            )

    def test_an_untied_head_another_epsilon_and_int64_ids_match_pytorch(self):
        temporary = tempfile.TemporaryDirectory()
        self.addCleanup(temporary.cleanup)
        directory = pathlib.Path(temporary.name)
        torch.manual_seed(0)
        sizes = {"vocab_size": 300, "n_positions": LENGTH, "n_embd": 16, "n_layer": 2, "n_head": 2}
        config = GPT2Config(**sizes, initializer_range=0.3, layer_norm_epsilon=0.1, tie_word_embeddings=False)
        reference, tokens = GPT2LMHeadModel(config).eval(), torch.randint(300, [1000])
        reference.save_pretrained(directory)
        tokens.numpy().tofile(directory / "tokens.bin")
        flags = ["--pretrained", directory, "--tokens", directory / "tokens.bin", "--sequences", 1, "--lr", RATE]
        output = run("train_gpt", *flags, "--report-every", 1, "--stage", 3, "--steps", 10)
        found = [float(loss) for loss in re.findall(r"(?m)^step .* loss (\S+)", output)]
        numpy.testing.assert_allclose(found, list(train_in_pytorch(reference, tokens))[:10], rtol=0, atol=1e-3)


if __name__ == "__main__":
    unittest.main()
