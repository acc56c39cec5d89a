"""Finds a checkpoint's safetensors files and checks their headers. Needs no torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from redline.spec.errors import CheckpointError
from redline.spec.model_config import read_json, refuse_lfs_pointer
from redline.spec.weight_formats import DTYPE_BYTES

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A header's entry for one tensor, whose bytes are known to lie within the file."""

    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int  # in bytes, from the start of the file
    nbytes: int


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint by name. Only the files' headers are read."""
    tensors: dict[str, StoredTensor] = {}
    for path in _shard_paths(folder):
        for name, tensor in read_header(path).items():
            if name in tensors:
                raise CheckpointError(
                    f"tensor {name} is in both {tensors[name].path} and {path.name}"
                )
            tensors[name] = tensor
    return tensors


def _shard_paths(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        paths = [folder / name for name in indexed_shards(folder / INDEX)]
        for path in paths:
            if not path.is_file():
                raise CheckpointError(f"{path} is missing, though {INDEX} lists it")
        return paths
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if paths := _safetensors_files(folder):
        return paths
    raise no_weights(str(folder), [path.name for path in folder.glob("*")])


def unlisted_files(folder: Path) -> list[Path]:
    """The safetensors files beside the shards, which `list_tensors` leaves out."""
    shards = set(_shard_paths(folder))
    return [path for path in _safetensors_files(folder) if path not in shards]


def _safetensors_files(folder: Path) -> list[Path]:
    # macOS writes a "._NAME" metadata file beside each file that it copies to another file system.
    return sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))


def indexed_shards(index: Path) -> list[str]:
    """The file names in an index, which may not point outside the index's folder."""
    try:
        names = msgspec.convert(read_json(index).get("weight_map"), dict[str, str]).values()
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{index} has a bad weight_map: {error}") from None
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise CheckpointError(f"{index} lists {name!r}, not a safetensors file beside it")
    return sorted(set(names))


def no_weights(model: str, files: list[str]) -> CheckpointError:
    """The error for a model that has these `files` and no safetensors weights."""
    if any(name.endswith(PICKLE_SUFFIXES) for name in files):
        return CheckpointError(
            f"{model} has only pickled weights, which can run code when loaded; "
            "convert them to safetensors"
        )
    return CheckpointError(
        f"{model} has no safetensors weights; `--load-format dummy` serves random ones"
    )


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(64)
            refuse_lfs_pointer(path, start)
            length = int.from_bytes(start[:8], "little")
            if length > _MAX_HEADER_BYTES:
                raise CheckpointError(f"{path} is not a safetensors file")
            if size < 8 + length:
                raise CheckpointError(f"{path} is cut short at {size:,} bytes; download it again")
            file.seek(8)
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        decoder = msgspec.json.Decoder(_Entry)
        entries = {name: decoder.decode(raw) for name, raw in header.items()}
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{path} has a damaged header: {error}") from None

    whole = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size < whole:
        raise CheckpointError(
            f"{path} is cut short at {size:,} of {whole:,} bytes; download it again"
        )
    tensors = {}
    for name, entry in entries.items():
        nbytes = entry.data_offsets[1] - entry.data_offsets[0]
        item_bytes = DTYPE_BYTES.get(entry.dtype)
        if item_bytes and nbytes != item_bytes * math.prod(entry.shape):
            raise CheckpointError(f"{path} has a damaged header: {name} has the wrong size")
        offset = 8 + length + entry.data_offsets[0]
        tensors[name] = StoredTensor(path, entry.dtype, entry.shape, offset, nbytes)
    return tensors
