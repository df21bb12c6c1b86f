"""examples/train_torch on the CPU, against libtorch's own AdamW."""

import re
import unittest

from programs import run


def train(*flags):
    output = run("train_torch", "--steps", 20, "--width", 64, "--layers", 2, "--lr", 1e-3, *flags)
    assert re.search(r"[1-9]\d* tokens/s  peak memory [1-9]\d* MiB", output), output
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


class TrainTorch(unittest.TestCase):
    def assert_losses_near(self, actual, expected, tolerance):
        self.assertEqual(len(actual), 20)
        self.assertLess(expected[-1], expected[0] - 1)
        for loss, reference in zip(actual, expected, strict=True):
            self.assertAlmostEqual(loss, reference, delta=tolerance)

    def test_fp32_has_the_loss_of_the_baseline_at_every_stage(self):
        for ranks in (1, 2):
            expected = train("--ranks", ranks, "--baseline")
            for stage in (1, 2, 3):
                with self.subTest(ranks=ranks, stage=stage):
                    self.assert_losses_near(train("--ranks", ranks, "--stage", stage), expected, 1e-4)

    def test_16_bit_precisions_follow_the_fp32_baseline(self):
        expected = train("--ranks", 2, "--baseline")
        for precision in ("bf16", "bf16-compact", "fp16"):
            with self.subTest(precision=precision):
                self.assert_losses_near(train("--ranks", 2, "--stage", 3, "--precision", precision), expected, 0.02)
