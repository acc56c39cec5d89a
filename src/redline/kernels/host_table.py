"""A table of n-gram embeddings, which stays in host memory whatever the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class HostTable:
    """The rows are in shards of `shard_rows`, each at any byte of one of the `mappings`."""

    mappings: Sequence[np.ndarray]  # uint8; each starts on a page of the system
    shards: Sequence[tuple[int, int]]  # the index of a mapping, and a byte offset into it
    shard_rows: int
    width: int
    dtype: torch.dtype  # fp32, bf16 or e4m3
    scale: float  # multiplies e4m3 values
    multipliers: Sequence[int]  # of a token's id in the hash, the newest token's first
    head_rows: Sequence[int]
    head_offsets: Sequence[int]  # each head's first row

    def constants(self, addresses: Sequence[int]) -> Tensor:
        """int64: the multipliers, the heads' rows and offsets, and the shards' addresses.

        `addresses` are those at which the device sees the mappings.
        """
        shards = (addresses[mapping] + offset for mapping, offset in self.shards)
        return torch.tensor([*self.multipliers, *self.head_rows, *self.head_offsets, *shards])


@dataclass(frozen=True, eq=False)
class PlacedTable:
    """A table that a device can read, for as long as this object lives."""

    host: HostTable
    constants: Tensor  # on the device
