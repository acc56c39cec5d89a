"""Converts a checkpoint to block FP8 or NVFP4, one matrix at a time."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import redline
from redline.checkpoint.hub import NAMED_TEMPLATES, SMALL_FILES
from redline.checkpoint.output_folder import EXTRA_FILES, new_checkpoint
from redline.checkpoint.progress import show_progress
from redline.checkpoint.quant_methods import hf_quant_config, module_tensors, quantization_config
from redline.checkpoint.rounding import largest_magnitude, to_fp8, to_nvfp4
from redline.checkpoint.stored import StoredWeights
from redline.checkpoint.weight_index import WeightIndex
from redline.checkpoint.writer import ShardWriter, write_json
from redline.spec.errors import CheckpointError
from redline.spec.layers.weights import MatrixSpec, ModelWeights, Role
from redline.spec.model_config import FORMAT_VERSION, read_json, refuse_lfs_pointer
from redline.spec.weight_formats import FORMATS, QuantMethod, WeightFormat

_REWRITTEN = {"config.json", "hf_quant_config.json"}
_COPIED = (*(name for name in SMALL_FILES if name not in _REWRITTEN), *EXTRA_FILES)


@dataclass(frozen=True)
class Written:
    matrices: int  # the number that were quantized
    weight_bytes: int


def quantize_checkpoint(
    folder: Path,
    index: WeightIndex,
    model: ModelWeights,
    out: Path,
    method: QuantMethod,
    roles: Collection[Role],
    shard_bytes: int = 2 * 10**9,
) -> Written:
    """Quantizes the matrices that have one of `roles`, and copies the rest as they are.

    Each expert gets tensors of its own, as in the published quantized checkpoints.
    """
    format: WeightFormat = "fp8" if method == "fp8" else "nvfp4"
    _check_source(folder, index, model, format, roles)
    weights = StoredWeights(index, torch.device("cpu"))
    chosen = ([spec for spec in specs if spec.role in roles] for specs in model.gemms)
    gemms = [specs for specs in chosen if specs]
    others = [spec for spec in model.matrices if spec.role not in roles]
    copied = [spec.name for spec in model.tensors]
    copied += [stored.values.name for spec in others for stored in index.matrices(spec)]
    copied += [n for module in model.kv_scale_modules for n in index.cache_scales(module) if n]
    excluded = ["lm_head" if s.role == "head" else module for s in others for module in s.modules]
    unread = [name for name in index.tensors if name.startswith(model.unread_prefixes)]
    copied += unread
    excluded += [n.removesuffix(".weight") for n in unread if len(index.tensors[n].shape) > 1]

    with new_checkpoint(out) as staging, show_progress("Quantizing", model.size) as advance:
        shards = ShardWriter(staging, shard_bytes)
        for name in dict.fromkeys(copied):
            shards.add({name: weights.raw_tensor(name)})
        advance(model.size - sum(spec.size for specs in gemms for spec in specs))
        for specs in gemms:
            for tensors in _quantize_gemm(weights, specs, format, method):
                shards.add(tensors)
            advance(sum(spec.size for spec in specs))
        shards.finish()
        _write_small_files(folder, staging, method, excluded)
    return Written(sum(len(spec.modules) for specs in gemms for spec in specs), shards.nbytes)


def _check_source(
    folder: Path,
    index: WeightIndex,
    model: ModelWeights,
    format: WeightFormat,
    roles: Collection[Role],
) -> None:
    # A copied Git LFS pointer would give a checkpoint that looks whole and cannot be served.
    for path in *(folder / name for name in SMALL_FILES), *folder.glob(NAMED_TEMPLATES):
        with suppress(OSError), path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
    if not any(spec.role in roles for spec in model.matrices):
        raise CheckpointError(f"{folder} has no {' or '.join(roles)}; choose other --layers")
    for spec in model.matrices:
        stored = index.matrices(spec)[0]
        if stored.scales:
            raise CheckpointError(
                f"{folder} is already quantized ({stored.values.name} is {stored.format}); "
                "start from the original model"
            )
        if spec.role in roles and not FORMATS[format].takes(spec.columns):
            raise CheckpointError(
                f"{spec.modules[0]} has {spec.columns} columns, but {format.upper()} needs a "
                f"multiple of {FORMATS[format].block_columns}; use --format fp8"
            )


def _quantize_gemm(
    weights: StoredWeights, specs: Sequence[MatrixSpec], format: WeightFormat, method: QuantMethod
) -> Iterator[dict[str, Tensor]]:
    """Gate and up, or q, k and v, get one global scale: engines that fuse them keep only one."""
    stacks = [weights.matrix(spec).values for spec in specs]
    for expert in range(len(specs[0].modules)):
        parts = {s.modules[expert]: stack[expert] for s, stack in zip(specs, stacks, strict=True)}
        largest = max(largest_magnitude(module, weight) for module, weight in parts.items())
        for module, weight in parts.items():
            matrix = to_fp8(weight) if format == "fp8" else to_nvfp4(weight, largest)
            yield module_tensors(module, matrix, method)


def _write_small_files(folder: Path, out: Path, method: QuantMethod, excluded: list[str]) -> None:
    templates = (path.relative_to(folder) for path in folder.glob(NAMED_TEMPLATES))
    for name in (*map(Path, _COPIED), *templates):
        if (folder / name).is_file():
            (out / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, out / name)
    if method == "modelopt":
        write_json(out / "hf_quant_config.json", hf_quant_config(excluded))
    config = read_json(folder / "config.json")
    config["quantization_config"] = quantization_config(method, excluded)
    config["redline"] = {"format_version": FORMAT_VERSION, "version": redline.__version__}
    write_json(out / "config.json", config)
