"""`train_deepspeed.py RANKS FOLDER` has DeepSpeed train a small model on the CPU, and write checkpoints.

FOLDER/<case> gets the tags `before` and `after`, one step apart, with `latest` at `before`. That step's gradients
are in gradients.json.
"""

import json
import os
import pathlib
import sys

import torch

ADAM = {"lr": 1e-2, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}
SECOND_GROUP = {"lr": 3e-3, "betas": (0.7, 0.9), "eps": 1e-7, "weight_decay": 0.02}
CASES = {
    "stage1": {"zero": {"stage": 1}},
    "stage2": {"zero": {"stage": 2}},
    "stage3": {"zero": {"stage": 3}},
    "stage1-bf16": {"zero": {"stage": 1}, "bf16": True},
    "stage2-bf16": {"zero": {"stage": 2, "round_robin_gradients": True}, "bf16": True},
    "stage3-bf16": {"zero": {"stage": 3, "sub_group_size": 10}, "bf16": True},
    "aligned": {"zero": {"stage": 2, "parameter_alignment": True}},
    "l2": {"zero": {"stage": 2}, "optimizer": torch.optim.Adam},
    "untrained": {"zero": {"stage": 2}, "steps": 0},
    "large": {"zero": {"stage": 3}, "width": 60_001},  # its files have several checksum blocks
}
REFUSED_CASES = {
    "radam": {"zero": {"stage": 2}, "optimizer": torch.optim.RAdam},
    "elastic": {"zero": {"stage": 2, "elastic_checkpoint": True}},
}


class Layer(torch.nn.Module):
    """The gradient of its output by each weight is what `gradients` holds, exactly."""

    def __init__(self, **shapes):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, torch.nn.Parameter(torch.randn(shape)))

    def forward(self, gradients):
        return sum((weight * gradients[name]).sum() for name, weight in self.named_parameters() if name in gradients)


class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = Layer(table=(11, 7))
        self.block = Layer(weight=(5, width), bias=(13,), fixed=(5, 5), gain=(1,))
        self.head = Layer(table=(11, 7), offset=(5,))
        self.head.table = self.embed.table
        self.block.fixed.requires_grad = False
        self.register_buffer("mean", torch.randn(7))
        self.register_buffer("seen", torch.tensor(41))

    def forward(self, gradients):
        return sum(layer(gradients) for layer in self.children())


def train(folder, zero, bf16=False, optimizer=torch.optim.AdamW, steps=3, width=7):
    import deepspeed

    torch.manual_seed(1)
    net = Net(width)
    trained = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    shapes = {name: weight.shape for name, weight in trained.items()}
    groups = [
        {"params": [weight for weight in trained.values() if weight.dim() == 2]},
        {"params": [weight for weight in trained.values() if weight.dim() == 1], **SECOND_GROUP},
    ]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"reduce_bucket_size": 1_000_000, "allgather_bucket_size": 1_000_000, **zero},
        "bf16": {"enabled": bf16},
    }
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer(groups, **ADAM), config=config)

    def step():
        # So few bits, times the number of ranks, that bf16 holds every sum and mean of them.
        ranks = torch.distributed.get_world_size()
        given = {name: torch.randint(-8, 9, shape) * ranks / 64 for name, shape in shapes.items()}
        dtype = torch.bfloat16 if bf16 else torch.float32
        engine.backward(engine({name.split(".")[1]: values.to(dtype) for name, values in given.items()}))
        engine.step()
        return given | {"embed.table": 2 * given["embed.table"]}  # it is used twice

    for _ in range(steps):
        step()
    engine.save_checkpoint(folder, "before")
    gradients = step()
    engine.save_checkpoint(folder, "after", save_latest=False)
    if torch.distributed.get_rank() == 0:
        (folder / "gradients.json").write_text(json.dumps({k: v.flatten().tolist() for k, v in gradients.items()}))


def run_rank(rank, ranks, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    for name, case in (CASES | REFUSED_CASES).items():
        train(folder / name, **case)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    count, out = int(sys.argv[1]), pathlib.Path(sys.argv[2]).absolute()
    out.mkdir()
    torch.multiprocessing.spawn(run_rank, args=(count, out), nprocs=count)
