"""Makes a `HostTable`, by mapping a checkpoint's files or from random numbers."""

import itertools
import math
import mmap
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from redline.checkpoint.stored import StoredWeights
from redline.checkpoint.weight_index import WeightIndex
from redline.kernels.host_table import HostTable
from redline.spec.errors import CheckpointError
from redline.spec.layers.weights import TableSpec
from redline.spec.weight_formats import FLOAT_DTYPES

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}
_RANDOM_ROWS = 2**20


class StoredTable(NamedTuple):
    """The names of a table's tensors."""

    shards: list[str]
    constants: list[str]  # the hash's multipliers, each head's rows, and each head's first row
    scale: str | None  # of an FP8 table


def find_table(index: WeightIndex, spec: TableSpec) -> StoredTable:
    """A table is stored whole, or in shards that all have one height but for the last."""
    module, expect = f"{spec.module}.ngram_embedding", index.expect
    whole = index.tensors.get(f"{module}.weight")
    first = whole or index.tensors.get(f"{module}.shard_0.weight")
    height = spec.rows if whole or not first else max(math.prod(first.shape[:1]), 1)
    shards: list[str] = []
    for number, start in enumerate(range(0, spec.rows, height)):
        name = f"{module}.weight" if whole else f"{module}.shard_{number}.weight"
        dtypes = (first.dtype,) if number and first else tuple(_DTYPES)
        shards.append(expect(name, dtypes, (min(height, spec.rows - start), spec.width)).name)
    sizes = {"layer_multipliers": spec.order}
    sizes |= dict.fromkeys(["ngram_heads_vocab_sizes", "ngram_heads_offsets"], len(spec.head_rows))
    constants = [expect(f"{spec.module}.{name}", ("I64",), (n,)).name for name, n in sizes.items()]
    scale = None
    if first and first.dtype == "F8_E4M3":
        scale = expect(f"{module}.weight_scale", FLOAT_DTYPES, (1,), ()).name
    return StoredTable(shards, constants, scale)


def map_table(index: WeightIndex, spec: TableSpec) -> HostTable:
    """Reads none of the rows. Processes that map one checkpoint share its memory."""
    names, read = find_table(index, spec), StoredWeights(index, torch.device("cpu")).raw_tensor
    multipliers, sizes, offsets = (read(name).tolist() for name in names.constants)
    if not all(0 <= each * spec.vocab < 2**63 for each in multipliers):
        raise CheckpointError(f"tensor {names.constants[0]} holds a negative or too large number")
    if not all(0 <= at < at + size <= spec.rows for at, size in zip(offsets, sizes, strict=True)):
        raise CheckpointError(f"{spec.module} has a head outside the table's {spec.rows:,} rows")
    scale = float(read(names.scale)) if names.scale else 1.0
    if not 0 < scale < math.inf:
        raise CheckpointError(f"tensor {names.scale} is {scale}, but a scale must be positive")

    shards, page = [index.tensors[name] for name in names.shards], mmap.ALLOCATIONGRANULARITY
    paths = list(dict.fromkeys(shard.path for shard in shards))
    starts, mappings = {}, []
    for path in paths:
        own = [shard for shard in shards if shard.path == path]
        starts[path] = min(shard.offset for shard in own) // page * page
        mappings.append(_map(path, starts[path], max(each.offset + each.nbytes for each in own)))
    places = [(paths.index(shard.path), shard.offset - starts[shard.path]) for shard in shards]
    values = shards[0].shape[0], spec.width, _DTYPES[shards[0].dtype], scale
    return HostTable(mappings, places, *values, multipliers, sizes, offsets)


def random_table(seed: int, spec: TableSpec) -> HostTable:
    """All shards are the same `_RANDOM_ROWS` rows, since a whole table would take minutes."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {spec.module}".encode()))
    rows = min(spec.rows, _RANDOM_ROWS)
    memory = np.frombuffer(mmap.mmap(-1, 2 * rows * spec.width), np.uint8)
    torch.from_numpy(memory).view(torch.bfloat16).normal_(generator=generator)
    halves = torch.randint(2**62 // spec.vocab, (spec.order,), generator=generator)
    offsets = [0, *itertools.accumulate(spec.head_rows[:-1])]
    shards, values = [(0, 0)] * -(-spec.rows // rows), (rows, spec.width, torch.bfloat16, 1.0)
    return HostTable([memory], shards, *values, (2 * halves + 1).tolist(), spec.head_rows, offsets)


def _map(path: Path, start: int, end: int) -> np.ndarray:
    try:
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), end - start, access=mmap.ACCESS_READ, offset=start)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot map {path}: {error}") from None
    return np.frombuffer(mapping, np.uint8)
