"""Converts a checkpoint to block FP8 or NVFP4, one matrix at a time."""

import math
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import redline
from redline.checkpoint.encodings import encode, hf_quant_config, quantization_config
from redline.checkpoint.hub import NAMED_TEMPLATES, SMALL_FILES
from redline.checkpoint.output_folder import EXTRA_FILES, new_checkpoint
from redline.checkpoint.progress import show_progress
from redline.checkpoint.rounding import to_fp8, to_nvfp4
from redline.checkpoint.stored import StoredWeights
from redline.checkpoint.weight_index import WeightIndex
from redline.checkpoint.writer import ShardWriter, write_json
from redline.kernels.formats import NVFP4_GROUP
from redline.spec.errors import CheckpointError
from redline.spec.model_config import FORMAT_VERSION, read_json, refuse_lfs_pointer
from redline.spec.weight_formats import QuantMethod
from redline.spec.weights import MatrixSpec, ModelWeights, Role

_REWRITTEN = {"config.json", "hf_quant_config.json"}
_COPIED = (*(name for name in SMALL_FILES if name not in _REWRITTEN), *EXTRA_FILES)


@dataclass(frozen=True)
class Written:
    matrices: int  # that were quantized
    weight_bytes: int


def quantize_checkpoint(
    folder: Path,
    layout: WeightIndex,
    model_weights: ModelWeights,
    out: Path,
    encoding: QuantMethod,
    roles: Collection[Role],
    shard_bytes: int = 2 * 10**9,
) -> Written:
    """Quantizes the matrices that have one of `roles`, and copies the rest as they are.

    Experts are written singly, as in the published quantized checkpoints.
    """
    _refuse_unfit(folder, layout, model_weights, encoding, roles)
    weights = StoredWeights(layout, torch.device("cpu"))
    chosen = ([spec for spec in specs if spec.role in roles] for specs in model_weights.gemms)
    products = [specs for specs in chosen if specs]
    others = [spec for spec in model_weights.matrices if spec.role not in roles]
    kept = [spec.name for spec in model_weights.tensors]
    kept += [stored.values.name for spec in others for stored in layout.matrices(spec)]
    kept += [
        name
        for module in model_weights.kv_scale_modules
        for name in layout.cache_scales(module)
        if name
    ]
    excluded = ["lm_head" if s.role == "head" else module for s in others for module in s.modules]
    unread = [name for name in layout.tensors if name.startswith(model_weights.unread_prefixes)]
    kept += unread
    excluded += [n.removesuffix(".weight") for n in unread if len(layout.tensors[n].shape) > 1]

    with new_checkpoint(out) as draft, show_progress("Quantizing", model_weights.size) as advance:
        shards = ShardWriter(draft, shard_bytes)
        for name in dict.fromkeys(kept):
            shards.add({name: weights.whole(name)})
        advance(model_weights.size - sum(spec.size for specs in products for spec in specs))
        for specs in products:
            for tensors in _quantize_product(weights, specs, encoding):
                shards.add(tensors)
            advance(sum(spec.size for spec in specs))
        shards.finish()
        _write_small_files(folder, draft, encoding, excluded)
    return Written(sum(len(spec.modules) for specs in products for spec in specs), shards.nbytes)


def _refuse_unfit(
    folder: Path,
    layout: WeightIndex,
    model_weights: ModelWeights,
    encoding: QuantMethod,
    roles: Collection[Role],
) -> None:
    small_files = *(folder / name for name in SMALL_FILES), *folder.glob(NAMED_TEMPLATES)
    for path in small_files:  # or the copy would only look whole
        with suppress(OSError), path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
    if not any(spec.role in roles for spec in model_weights.matrices):
        raise CheckpointError(f"{folder} has no {' or '.join(roles)}; choose other --layers")
    for spec in model_weights.matrices:
        stored = layout.matrices(spec)[0]
        if stored.scales:
            raise CheckpointError(
                f"{folder} is already quantized ({stored.values.name} is {stored.format}); "
                "start from the original model"
            )
        if encoding != "fp8" and spec.role in roles and spec.columns % NVFP4_GROUP:
            raise CheckpointError(
                f"{spec.modules[0]} has {spec.columns} columns, but NVFP4 needs a multiple of "
                f"{NVFP4_GROUP}; use --format fp8"
            )


def _quantize_product(
    weights: StoredWeights, specs: Sequence[MatrixSpec], encoding: QuantMethod
) -> Iterator[dict[str, Tensor]]:
    """Gate and up, or q, k and v, get one global scale: engines that fuse them keep only one."""
    stacks = [weights.matrix(spec).values for spec in specs]
    for expert in range(len(specs[0].modules)):
        parts = {s.modules[expert]: stack[expert] for s, stack in zip(specs, stacks, strict=True)}
        largest = max(_largest(module, weight) for module, weight in parts.items())
        for module, weight in parts.items():
            matrix = to_fp8(weight) if encoding == "fp8" else to_nvfp4(weight, largest)
            yield encode(module, matrix, encoding)


def _largest(module: str, weight: Tensor) -> float:
    largest = float(weight.abs().amax())
    if not math.isfinite(largest):
        raise CheckpointError(f"the weights of {module} hold NaN or infinity")
    return largest


def _write_small_files(
    folder: Path, draft: Path, encoding: QuantMethod, excluded: list[str]
) -> None:
    templates = (path.relative_to(folder) for path in folder.glob(NAMED_TEMPLATES))
    for name in (*map(Path, _COPIED), *templates):
        if (folder / name).is_file():
            (draft / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, draft / name)
    if encoding == "modelopt":
        write_json(draft / "hf_quant_config.json", hf_quant_config(excluded))
    config = read_json(folder / "config.json")
    config["quantization_config"] = quantization_config(encoding, excluded)
    config["redline"] = {"format_version": FORMAT_VERSION, "version": redline.__version__}
    write_json(draft / "config.json", config)
