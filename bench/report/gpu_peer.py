"""Times peers on the step of shardopt_gpu: norm, clip, AdamW and new bf16 weights, from bf16 gradients on the GPU.

Usage: shardopt_gpu --model gpt2 --shapes | python3 gpu_peer.py pytorch compiled
Each input line is a model. Each output line is the median time of one peer on one model, from an idle GPU,
or NaN if the peer has failed.
"""

import argparse
import gc
import json
import math
import os
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peer import SETTINGS, Layer, Work

WARM_UPS = 3
BETAS, EPS = (0.9, 0.999), 1e-8
Layers = list[list[list[int]]]


@dataclass
class Peer:
    step: Work
    prepare: Work = lambda: None


def make_random(shape: list[int], deviation: float) -> Any:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=deviation)


def make_pytorch(layers: Layers) -> Peer:
    """Fused AdamW on fp32 masters, between two conversions."""
    weights = [make_random(shape, 0.02) for layer in layers for shape in layer]
    gradients = [make_random(weight.shape, 1e-3) for weight in weights]
    masters = [weight.float() for weight in weights]
    wide_gradients = [gradient.float() for gradient in gradients]
    for master, gradient in zip(masters, wide_gradients, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(masters, fused=True, **SETTINGS)

    def run_step() -> None:
        torch._foreach_copy_(wide_gradients, gradients)
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(weights, masters)

    return Peer(run_step)


def update_flat(gradient: Any, weight: Any, master: Any, mean: Any, square: Any, step: Any) -> None:
    wide = gradient.float()
    wide = wide / (torch.linalg.vector_norm(wide) + 1e-6).clamp(min=1)
    step.add_(1)
    mean.mul_(BETAS[0]).add_(wide * (1 - BETAS[0]))
    square.mul_(BETAS[1]).add_(wide.square() * (1 - BETAS[1]))
    corrections = [1 - beta**step for beta in BETAS]
    direction = mean / corrections[0] / (square.sqrt() * corrections[1].rsqrt() + EPS)
    master.sub_(SETTINGS["lr"] * (direction + SETTINGS["weight_decay"] * master))
    weight.copy_(master)


def make_compiled(layers: Layers) -> Peer:
    """The whole model as one tensor, and the whole step under torch.compile."""
    shape = [sum(math.prod(shape) for layer in layers for shape in layer)]
    weight = make_random(shape, 0.02)
    zeros = [torch.zeros(size, device="cuda") for size in (shape, shape, [])]
    update = torch.compile(update_flat, dynamic=False, fullgraph=True)
    return Peer(partial(update, make_random(shape, 1e-3), weight, weight.float(), *zeros))


def make_deepspeed(layers: Layers, **zero_options: object) -> Peer:
    """engine.step at stage 2. The backward pass is not timed, although under offload it moves the gradients."""
    import deepspeed

    with torch.device("cuda"):
        model = torch.nn.Sequential(*[Layer(shapes, torch.bfloat16) for shapes in layers])
    config = {
        "zero_optimization": {"stage": 2, **zero_options},
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": SETTINGS},
        "gradient_clipping": 1,
        "train_batch_size": 1,
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    return Peer(engine.step, lambda: engine.backward(engine(make_random([1], 1).requires_grad_()).sum()))


PEERS: dict[str, Callable[[Layers], Peer]] = {
    "pytorch": make_pytorch,
    "compiled": make_compiled,
    "deepspeed": make_deepspeed,
    "deepspeed-offload": partial(make_deepspeed, offload_optimizer={"device": "cpu", "pin_memory": True}),
}


def measure_milliseconds(peer: Peer, repeat_count: int) -> float:
    times: list[float] = []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(WARM_UPS + repeat_count):
        peer.prepare()
        torch.cuda.synchronize()
        start.record()
        peer.step()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[WARM_UPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="+", choices=PEERS)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        torch.distributed.init_process_group("nccl", f"file://{directory}/store", rank=0, world_size=1)
        for model in map(json.loads, sys.stdin):
            for name in args.peers:
                try:
                    milliseconds = measure_milliseconds(PEERS[name](model["layers"]), args.repeats)
                except Exception:  # the other peers are still worth timing
                    traceback.print_exc()
                    milliseconds = math.nan
                print(json.dumps({"peer": name, "model": model["model"], "step_ms": milliseconds}), flush=True)
                gc.collect()
                torch.cuda.empty_cache()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
