#!/usr/bin/env python3
"""Turns a DeepSpeed ZeRO-1, 2 or 3 checkpoint into a shardopt checkpoint. See docs/deepspeed-import.md."""

import argparse
import dataclasses
import errno
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
import xxhash

WEIGHT_DTYPES = {"torch.float32": "F32", "torch.bfloat16": "BF16", "torch.float16": "F16"}
# By name, since older versions of torch lack some.
DTYPES = {
    **WEIGHT_DTYPES,
    **{f"torch.int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"torch.uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "torch.bool": "BOOL",
    "torch.float64": "F64",
    "torch.complex64": "C64",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e4m3fnuz": "F8_E4M3FNUZ",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.float8_e5m2fnuz": "F8_E5M2FNUZ",
    "torch.float8_e8m0fnu": "F8_E8M0",
}
FILES = [f"{field}-00000.safetensors" for field in ("weights", "moment1", "moment2")]
MOMENTS = ("exp_avg", "exp_avg_sq")
BLOCK = 1 << 20  # bytes under one checksum
CHUNK = BLOCK // 4  # elements copied at once


class Refused(Exception):
    """The input is damaged or not supported."""


class StandIn:
    """Takes the place of each class and function that a pickle names. It only keeps attributes."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class NumpyDtype:
    """Takes the place of numpy.dtype, whose own __setstate__ is not meant for untrusted input."""

    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


def decode_numpy_scalar(dtype: NumpyDtype, data: bytes = b"") -> object:
    """A Python number for a NumPy one, such as the learning rate from a schedule that calls numpy.cos."""
    descriptor = dtype.byte_order + dtype.code
    return numpy.frombuffer(data, descriptor).item() if re.fullmatch(r"[<>|=][biuf]\d+", descriptor) else StandIn()


# The values that a StandIn cannot replace. The safe loader adds items only to plain containers.
REPLACEMENTS: dict[str, Callable[..., object]] = {
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda *_: [],
    "numpy.dtype": NumpyDtype,
    "numpy.core.multiarray.scalar": decode_numpy_scalar,
    "numpy._core.multiarray.scalar": decode_numpy_scalar,
}


@dataclasses.dataclass
class Stored:
    shape: list[int]
    fields: list[Iterable[torch.Tensor]]  # the weights, then any moments, each as flat pieces that are read once
    dtype: torch.dtype = torch.float32
    group: int = 0
    steps: int = 0
    aliases: list[str] = dataclasses.field(default_factory=list)
    is_buffer: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Refused(problem)


def load(path: Path) -> Any:
    require(path.is_file(), f"{path} is missing")
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(REPLACEMENTS.get(name, StandIn), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        cause = error.__context__ or error  # torch wraps it in advice to turn the safe loader off
        raise Refused(f"{path} is damaged, or torch's safe loader refuses it: {cause}") from error


def load_ranks(folder: Path) -> list[Any]:
    """Each rank's optimizer state."""
    names = sorted(path.name for path in folder.iterdir())
    for name in names:
        require(not re.search(r"mp_rank_(?!00_)|^layer_|^expp_", name), f"{name}: model parallelism is not supported")
    require("offloaded_tensors" not in names, "the state was offloaded to NVMe, so the files hold only placeholders")
    found = [name for name in names if re.fullmatch(r"(bf16_)?zero_pp_rank_\d+_mp_rank_00_optim_states\.pt", name)]
    require(found, f"{folder} holds neither `latest` nor ZeRO's *_optim_states.pt files")
    first = load(folder / found[0])["optimizer_state_dict"]
    counts = first["partition_count"] if isinstance(first["partition_count"], list) else [first["partition_count"]]
    require(len(set(counts)) == 1 and "ds_zero_partition_groups" not in first, "expert parallelism is not supported")
    require(len(found) <= counts[0], f"{folder} has {len(found)} optimizer files for {counts[0]} ranks")
    paths = (folder / re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", found[0]) for rank in range(counts[0]))
    return [load(path)["optimizer_state_dict"] for path in paths]


def read_group(group: dict[str, Any], config: Any, decay: str | None) -> dict[str, float]:
    # No class name is saved, so Adam is known by its settings. The config is a path if DeepSpeed was given one.
    named = (config.get("optimizer") if isinstance(config, dict) else None) or {}
    kind = named.get("type", "").lower()
    is_adam = group.keys() & {"amsgrad", "bias_correction"} and not group.keys() & {"max_coeff", "max_grad_norm"}
    require(is_adam and kind in ("", "adam", "adamw"), f"the optimizer is not Adam or AdamW: {kind or sorted(group)}")
    for key, usual in ("amsgrad", False), ("maximize", False), ("bias_correction", True):
        require(group.get(key, usual) == usual, f"Adam with {key}={not usual} is not supported")
    by_config = kind == "adamw" or named.get("params", {}).get("adam_w_mode", True) if kind else None
    decoupled = decay == "decoupled" if decay else group.get("decoupled_weight_decay", by_config)
    require(decoupled is not None or not group["weight_decay"], "the kind of weight decay was not saved; give --decay")
    settings = {key: float(group[key]) for key in ("lr", "eps", "weight_decay")}
    beta1, beta2 = map(float, group["betas"])
    return {**settings, "beta1": beta1, "beta2": beta2, "decay": 0 if decoupled or decoupled is None else 1}


def read_scaler(scaler: Any) -> dict[str, float] | None:
    if not hasattr(scaler, "cur_iter"):  # it is static, and 1 unless the run is in fp16
        scale = getattr(scaler, "cur_scale", 1)
        return None if scale == 1 else {"scale": scale, "clean_steps": 0, "overflows": 0}
    clean_steps = (scaler.cur_iter - scaler.last_overflow_iter - 1) % scaler.scale_window
    overflows = scaler.delayed_shift - scaler.cur_hysteresis
    return {"scale": scaler.cur_scale, "clean_steps": clean_steps, "overflows": overflows}


def cut(slices: Iterable[torch.Tensor], first: int, count: int) -> Iterator[torch.Tensor]:
    """Views of `count` elements from `first` on, as if the slices were joined."""
    for each in slices:
        yield each[max(first, 0) : max(first + count, 0)]
        first -= len(each)


def across(slices: list[torch.Tensor], first: int, count: int) -> Iterator[torch.Tensor]:
    """Views of a stage 3 tensor, of which each rank's slice has an equal share from `first` on."""
    return cut((each[first : first + -(-count // len(slices))] for each in slices), 0, count)


def read_trained(model: Any, ranks: list[Any], optimizers: list[Any], steps: int) -> Iterator[tuple[str, Stored]]:
    """Each rank has a slice of each flat buffer: one for each group, or at stage 3 for each sub-group."""
    is_stage3, world = "fp32_flat_groups" in ranks[0], len(ranks)
    masters = [rank["fp32_flat_groups" if is_stage3 else "single_partition_of_fp32_groups"] for rank in ranks]
    require({len(each) for each in masters} == {len(model["param_shapes"])}, "the files differ in their groups")
    group_of = {flat: index for index, group in enumerate(optimizers[0]["param_groups"]) for flat in group["params"]}
    for flat, shapes in enumerate(model["param_shapes"]):
        fields, group = [[each[flat] for each in masters]], group_of[flat]
        states = [optimizer["state"].get(flat, {}) for optimizer in optimizers]
        if steps == 0 and not any(states):  # Adam makes its moments in its first step
            states = [dict.fromkeys(MOMENTS, torch.zeros(1).expand(len(each))) for each in fields[0]]
        require(all(state.keys() - {"step"} == set(MOMENTS) for state in states), f"group {group} lacks Adam's state")
        fields += [[state[moment] for state in states] for moment in MOMENTS]
        counts = {int(state.get("step", optimizers[0]["param_groups"][group].get("step", 0))) for state in states}
        require(len(counts) == 1, f"the ranks' files are from different steps: {sorted(counts)}")

        sizes = [math.prod(shape) for shape in shapes.values()]
        gaps = all_gaps[flat] if (all_gaps := ranks[0].get("param_alignment_paddings")) else [0] * len(sizes)
        strides = [-(-size // world) if is_stage3 else size + gap for size, gap in zip(sizes, gaps, strict=True)]
        # Stages 1 and 2 pad the whole buffer to a multiple of 2 x ranks, and save it with or without that padding.
        padded = [sum(strides) if is_stage3 else -(-sum(strides) // (2 * world)) * 2] * world
        bare = padded if is_stage3 else [max(0, min(padded[0], sum(strides) - r * padded[0])) for r in range(world)]
        for lengths in ([len(each) for each in slices] for slices in fields):
            require(any(lengths) or not any(sizes), f"group {group} holds only placeholders, as NVMe offload leaves")
            require(lengths in (padded, bare), f"the lengths in group {group} do not add up: {lengths}, not {bare}")
        first = 0
        for (name, shape), size, stride in zip(shapes.items(), sizes, strides, strict=True):
            views = [(across if is_stage3 else cut)(slices, first, size) for slices in fields]
            yield name, Stored(list(shape), list(views), group=group, steps=max(counts))
            first += stride


def read_untrained(name: str, models: list[Any], is_stage3: bool) -> Stored | None:
    """A frozen parameter or a buffer, unless its values were not saved or safetensors lacks its dtype."""
    value = models[0]["module"].get(name)
    if is_stage3 and name in (models[0].get("frozen_param_shapes") or {}):
        shape = list(models[0]["frozen_param_shapes"][name])
        slices = [model["frozen_param_fragments"][name].reshape(-1) for model in models]
        share = -(-math.prod(shape) // len(models))
        require(all(len(each) == share for each in slices), f"the lengths of {name} do not add up")
    elif isinstance(value, torch.Tensor) and (not is_stage3 or name in models[0]["buffer_names"]):
        shape, slices = list(value.shape), [value.detach().reshape(-1)]
    else:
        return None
    dtype = slices[0].dtype
    if str(dtype) not in DTYPES:
        return None
    is_buffer = name in models[0]["buffer_names"] or str(dtype) not in WEIGHT_DTYPES
    return Stored(shape, [across(slices, 0, math.prod(shape))], dtype, is_buffer=is_buffer)


def read_checkpoint(source: Path, decay: str | None) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors, and the manifest's entries for the rest of the state."""
    folder = source / (source / "latest").read_text().strip() if (source / "latest").exists() else source
    ranks = load_ranks(folder)
    is_stage3 = "fp32_flat_groups" in ranks[0]
    prefixes = [f"zero_pp_rank_{rank}_" for rank in range(len(ranks))] if is_stage3 else [""]
    models = [load(folder / f"{prefix}mp_rank_00_model_states.pt") for prefix in prefixes]
    model, steps = models[0], models[0]["global_steps"] - models[0]["skipped_steps"]
    optimizers = [rank["optimizer_state_dict" if is_stage3 else "base_optimizer_state"] for rank in ranks]
    require(isinstance(optimizers[0], dict), "elastic_checkpoint is not supported, as it saves no group settings")
    groups = [read_group(group, model.get("ds_config"), decay) for group in optimizers[0]["param_groups"]]
    tensors = dict(read_trained(model, ranks, optimizers, steps))
    ties = {alias: name for alias, name in (model.get("shared_params") or {}).items() if alias not in tensors}
    for name in [name for name in model["module"] if name not in tensors and name not in ties]:
        if stored := read_untrained(name, models, is_stage3):
            tensors[name] = stored
        else:
            print(f"warning: {name} is left out: it was not saved, or safetensors lacks its dtype", file=sys.stderr)
    for alias, name in ties.items():
        if name in tensors:
            tensors[name].aliases.append(alias)
    metadata = {"deepspeed": {key: model.get(key) for key in ("ds_version", "global_steps", "global_samples")}}
    scaler = read_scaler(ranks[0].get("loss_scaler"))
    return tensors, {"steps": steps, "loss_scaler": scaler, "groups": groups, "metadata": [metadata]}


def write_field(path: Path, field: int, tensors: dict[str, Stored]) -> dict[str, Any]:
    """Writes one safetensors file, and gives its record for the manifest."""
    held = {name: each for name, each in tensors.items() if field < len(each.fields) and each.count}
    entries, end = {}, 0
    for name, tensor in held.items():
        begin, end = end, end + tensor.count * tensor.dtype.itemsize
        entries[name] = {"dtype": DTYPES[str(tensor.dtype)], "shape": [tensor.count], "data_offsets": [begin, end]}

    def header_with(checksums: str) -> bytes:
        text = json.dumps({"__metadata__": {"format": "pt", "xxh3_by_mib": checksums}, **entries}).encode()
        text += b" " * (-(8 + len(text)) % 4096)
        return len(text).to_bytes(8, "little") + text

    with path.open("xb") as file:
        file.seek(len(header_with("0" * 16 * -(-end // BLOCK))))
        checksums, pending = [], bytearray()
        for tensor in held.values():
            for chunk in (
                piece[at : at + CHUNK] for piece in tensor.fields[field] for at in range(0, len(piece), CHUNK)
            ):
                data = torch.empty(len(chunk), dtype=tensor.dtype).copy_(chunk.detach()).view(torch.uint8).numpy().data
                file.write(data)
                pending += data
                if len(pending) >= BLOCK:
                    checksums.append(xxhash.xxh3_64_hexdigest(pending[:BLOCK]))
                    del pending[:BLOCK]
        header = header_with("".join(checksums) + (xxhash.xxh3_64_hexdigest(pending) if pending else ""))
        file.seek(0)
        file.write(header)
    sync(path)
    return {"bytes": len(header) + end, "header_checksum": xxhash.xxh3_64_hexdigest(header)}


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:  # some file systems, such as CIFS, cannot sync a directory
            if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
                raise
        finally:
            os.close(descriptor)


def write_checkpoint(out: Path, tensors: dict[str, Stored], state: dict[str, Any]) -> None:
    manifest = {"format": "shardopt-checkpoint", "version": 2, "ranks": 1, "rule": "adam", "moments": 2, **state}
    manifest |= {"required_features": [], "weight_dtype": None, "rounding_seed": None}
    manifest |= {"consecutive_skips": 0, "tensors": []}
    for name, each in tensors.items():
        entry = {"name": name, "aliases": each.aliases, "shape": each.shape, "dtype": DTYPES[str(each.dtype)]}
        ranges = [[0, 1, each.count]] if each.count else []
        rest = {"has_moments": len(each.fields) > 1, "group": each.group, "steps": each.steps, "ranges": ranges}
        manifest["tensors"].append({**entry, **rest, "keep_fp32": False, "is_buffer": each.is_buffer})
    out.mkdir()
    marker = out / "incomplete.shardopt"
    try:
        marker.touch()
        manifest["files"] = {name: write_field(out / name, field, tensors) for field, name in enumerate(FILES)}
        text = (json.dumps(manifest, allow_nan=False)[1:] + "\n").encode()
        marker.write_bytes(f'{{"checksum":"{xxhash.xxh3_64_hexdigest(text)}",\n'.encode() + text)
        sync(marker, out)
        marker.rename(out / "manifest.json")
        sync(out, out / "..")
    except BaseException:
        for name in "manifest.json", *FILES, marker.name:
            (out / name).unlink(missing_ok=True)
        out.rmdir()
        raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source_dir", type=Path, help="the folder with `latest`, or a tag's folder")
    parser.add_argument("out_dir", type=Path, help="the checkpoint's folder, which must not exist yet")
    parser.add_argument("--decay", choices=("decoupled", "l2"), help="AdamW's or Adam's; overrides what was saved")
    args = parser.parse_args()
    try:
        require(not os.path.lexists(args.out_dir), f"{args.out_dir} exists already; choose a new folder")
        tensors, state = read_checkpoint(args.source_dir, args.decay)
        write_checkpoint(args.out_dir, tensors, state)
    except (Refused, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        sys.exit(f"error: {args.source_dir} is not laid out like a ZeRO checkpoint: {error!r}")
    print(f"{args.out_dir}: {len(tensors)} tensors at step {state['steps']}")


if __name__ == "__main__":
    main()
