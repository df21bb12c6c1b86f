"""Times PyTorch or DeepSpeed on the CPU, on the work of shardopt_cycle, and prints one JSON line."""

import argparse
import io
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

SETTINGS: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
WARM_UPS = 2
Work = Callable[[], object]


class HandOver(torch.autograd.Function):  # type: ignore[misc]
    """Passes its input through, and gives each of a layer's weights a fresh copy of a prepared gradient."""

    @staticmethod
    def forward(context: Any, prepared: list[torch.Tensor], signal: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        context.prepared = prepared
        return signal + 0

    @staticmethod
    def backward(context: Any, signal: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, signal, *map(torch.clone, context.prepared)


class Layer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, shapes: list[list[int]], dtype: torch.dtype) -> None:
        super().__init__()
        self.prepared = [torch.empty(shape, dtype=dtype).normal_(std=1e-3) for shape in shapes]
        for index, shape in enumerate(shapes):
            setattr(self, f"weight{index}", torch.nn.Parameter(torch.empty(shape).normal_(std=0.02)))

    def forward(self, signal: torch.Tensor) -> torch.Tensor:
        return HandOver.apply(self.prepared, signal, *self._parameters.values())


class Peers:
    """Each public method sets one peer up, and returns its cycle."""

    def __init__(self, job: argparse.Namespace) -> None:
        self._job = job
        self._layers = json.loads(job.layers.read_text())
        self._dtype = torch.bfloat16 if job.precision == "bf16" else torch.float32

    def pytorch_kernel(self) -> Work:
        step: Work = torch.optim.AdamW([self._flat_parameter()], fused=True, **SETTINGS).step
        return step

    def deepspeed_kernel(self) -> Work:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        step: Work = DeepSpeedCPUAdam([self._flat_parameter()], **SETTINGS).step
        return step

    def pytorch(self) -> Work:
        """Plain PyTorch on one rank, and its ZeRO on more."""
        from torch.distributed.optim import ZeroRedundancyOptimizer

        net = self._net()
        if self._job.ranks == 1:
            return self._plain_cycle(net, torch.optim.AdamW(net.parameters(), fused=True, **SETTINGS))
        net = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
        return self._plain_cycle(
            net, ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, fused=True, **SETTINGS)
        )

    def fsdp2(self) -> Work:
        from torch.distributed import fsdp

        net = self._net()
        options = {
            "mesh": dist.init_device_mesh("cpu", [self._job.ranks]),
            "mp_policy": fsdp.MixedPrecisionPolicy(self._dtype, self._dtype),
            "reshard_after_forward": self._job.stage == 3,
        }
        for layer in net:
            fsdp.fully_shard(layer, **options)
        fsdp.fully_shard(net, **options)
        return self._plain_cycle(net, torch.optim.AdamW(net.parameters(), fused=True, **SETTINGS))

    def deepspeed(self, **more: object) -> Work:
        import deepspeed

        bucket = 10_000_000  # its default of 500M elements is much slower on a CPU
        config = {
            "zero_optimization": {
                "stage": self._job.stage,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": bucket,
                **more,
            },
            "bf16": {"enabled": self._job.precision == "bf16"},
            "optimizer": {"type": "AdamW", "params": SETTINGS},
            "gradient_clipping": 1,
            "train_batch_size": self._job.ranks,
        }
        engine = deepspeed.initialize(model=self._net(), config=config)[0]

        def cycle() -> None:
            engine.backward(self._loss(engine))
            engine.step()
            if self._job.save and engine.global_steps == 1:
                engine.save_checkpoint(self._job.save)

        return cycle

    def deepspeed_offload(self) -> Work:
        return self.deepspeed(offload_optimizer={"device": "cpu"})

    def _flat_parameter(self) -> Any:
        count = sum(math.prod(shape) for layer in self._layers for shape in layer)
        parameter = torch.nn.Parameter(torch.empty(count).normal_(std=0.02))
        parameter.grad = torch.empty(count).normal_(std=1e-3)
        return parameter

    def _net(self) -> Any:
        return torch.nn.Sequential(*[Layer(shapes, self._dtype) for shapes in self._layers])

    def _loss(self, net: Any) -> Any:
        return net(torch.zeros(1, dtype=self._dtype).requires_grad_()).sum()

    def _plain_cycle(self, net: Any, optimizer: Any) -> Work:
        def cycle() -> None:
            optimizer.zero_grad()
            self._loss(net).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), max_norm=1)
            optimizer.step()

        return cycle


def seconds_of(cycle: Work) -> float:
    start = time.perf_counter()
    cycle()
    if dist.get_world_size() > 1:
        dist.barrier()
    return time.perf_counter() - start


def time_rank(rank: int, job: argparse.Namespace, rendezvous: str) -> None:
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    dist.init_process_group("gloo", f"file://{rendezvous}/ranks", world_size=job.ranks, rank=rank)
    cycle = getattr(Peers(job), job.peer)()
    for _ in range(WARM_UPS):
        seconds_of(cycle)
    # A spawned process has no input of its own.
    with Path(f"/proc/{os.getppid()}/fd/0").open() if job.turns else io.StringIO("once") as requests:
        for _ in requests:
            median = statistics.median(seconds_of(cycle) for _ in range(job.repeats))
            if rank == 0:
                print(json.dumps({"ms": 1e3 * median}), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=[name for name in vars(Peers) if not name.startswith("_")])
    parser.add_argument("layers", type=Path, help="what `shardopt_cycle --shapes` prints")
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--save", type=Path, help="where DeepSpeed leaves a checkpoint")
    parser.add_argument("--turns", action="store_true", help="on one rank, measure once for each line of input")
    job = parser.parse_args()

    os.environ |= {
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(os.getpid()),  # it only names DeepSpeed's shared memory
        "WORLD_SIZE": str(job.ranks),
        "LOCAL_SIZE": str(job.ranks),
        "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)) // job.ranks or 1),
        # The peers allocate large tensors in every step, and are up to twice as fast if malloc keeps its pages.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**34),
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages, as ours have
    }
    with tempfile.TemporaryDirectory() as rendezvous:
        # Fresh processes even for one rank, as malloc reads its settings only at the start.
        torch.multiprocessing.spawn(time_rank, (job, rendezvous), job.ranks)


if __name__ == "__main__":
    main()
