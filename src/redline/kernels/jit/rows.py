"""How CPU kernels find, write and read the cache rows of MLA and compressed attention.

The NamedTuples here are the job fields for the types in `spec/layers/cache.py`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import Arena, Batch
from redline.kernels.jit import simd
from redline.kernels.jit.compiler import Bytes, Floats, Ints, at, cast, given, kernel, subroutine
from redline.kernels.jit.simd import BF16, E4M3, FP32
from redline.kernels.jit.threads import ThreadTeam
from redline.spec.layers.cache import Pool, Ring, RowFormat
from redline.spec.step import PAGE_TOKENS

_STORAGE = {4: FP32, 2: BF16, 1: E4M3}
_LEAST_SCALE = 2.0**-40  # the scale of a block of zeros
_NO_ROWS = RowFormat(4, 0)


class Format(NamedTuple):
    storage: int
    width: int
    coded: int
    block: int
    scale_bytes: int
    uncoded_at: int
    nbytes: int


class Tokens(NamedTuple):
    size: int
    rows: Ints
    positions: Ints
    pages: Ints
    pages_per_row: int
    slot_tokens: Ints


class Rotations(NamedTuple):
    table: Floats
    dims: int


class PoolRows(NamedTuple):
    format: Format
    arena: Bytes
    page_bytes: int
    offset: int
    ratio: int
    shift: int


class RingRows(NamedTuple):
    format: Format
    arena: Bytes
    page_bytes: int
    tables: Ints
    table_pages: int
    first: int
    slots: int
    fresh: Bytes  # the rows of this step's tokens, which are not in the ring yet


def format_of(row: RowFormat) -> Format:
    return Format(_STORAGE[row.item_bytes], *row[1:], row.uncoded_at, row.nbytes)


def tokens_of(batch: Batch, slot_tokens: Tensor | None = None) -> Tokens:
    pages = batch.tables.pages
    return Tokens(len(batch.rows), batch.rows, batch.positions, pages, pages.shape[1], slot_tokens)


def rotations_of(table: Tensor) -> Rotations:
    return Rotations(table, table.shape[1])


def pool_rows(arena: Arena, pool: Pool | None) -> PoolRows:
    """The job field for a pool. Without a pool, its `arena` is a null pointer."""
    data, (row, *within) = arena.data, pool or Pool(_NO_ROWS, 0)
    return PoolRows(format_of(row), data if pool else None, data.shape[1], *within)


def ring_rows(arena: Arena, ring: Ring | None, fresh: Tensor | None) -> RingRows:
    row, first, slots = ring or Ring(_NO_ROWS, 0, 0)
    if fresh is not None and fresh.shape[1] * fresh.itemsize != row.nbytes:
        raise ValueError(f"the ring takes rows of {row.nbytes} bytes")
    data, tables = arena.data, arena.state_tables
    return RingRows(
        format_of(row), data, data.shape[1], tables, tables.shape[1], first, slots, fresh
    )


def locate_tokens(batch: Batch) -> Tensor:
    slot_tokens = np.empty(batch.tables.history.numel(), np.int32)
    slot_tokens[batch.slots.numpy()] = np.arange(len(batch.slots))
    return torch.from_numpy(slot_tokens)


@subroutine
def rotate(x: Any, rotations: Any, position: int, direction: int) -> None:
    half = rotations.dims // 2
    cos = at(rotations.table, position * rotations.dims)
    for i in range(half):
        first, second, sin = x[2 * i], x[2 * i + 1], cos[half + i] * np.float32(direction)
        x[2 * i] = first * cos[i] - second * sin
        x[2 * i + 1] = second * cos[i] + first * sin


@subroutine
def write_row(row: Any, x: Any, format: Any) -> None:
    """Encodes the fp32 values `x` as a cache row. It overwrites `x`."""
    if format.storage != E4M3:
        simd.narrow(row, 0, x, format.width, format.storage, 1.0)
        return
    scales = at(row, format.coded)
    for first in range(0, format.coded, format.block):
        size, peak = min(format.block, format.coded - first), np.float32(0)
        for i in range(first, first + size):
            if abs(x[i]) > peak or x[i] != x[i]:
                peak = abs(x[i])
        # A NaN in the block makes its scale NaN, so that it cannot be read back as a number.
        scale = peak / np.float32(448)
        if scale < _LEAST_SCALE:
            scale = np.float32(_LEAST_SCALE)
        if format.scale_bytes == 4:
            cast(scales, np.float32)[first // format.block] = scale
        else:
            fraction, exponent = math.frexp(scale)
            exponent -= fraction == 0.5
            scales[first // format.block] = exponent + 127 if math.isfinite(scale) else 255
            scale = np.float32(2.0**exponent)
        simd.narrow(row, first, at(x, first), size, E4M3, scale)
    uncoded = format.width - format.coded
    simd.narrow(at(row, format.uncoded_at), 0, at(x, format.coded), uncoded, BF16, 1.0)


@subroutine
def read_row(x: Any, row: Any, format: Any) -> None:
    if format.storage != E4M3:
        simd.widen(x, row, 0, format.width, format.storage, 1.0)
        return
    scales = at(row, format.coded)
    for first in range(0, format.coded, format.block):
        if format.scale_bytes == 4:
            scale = cast(scales, np.float32)[first // format.block]
        else:
            cast(at(x, first), np.int32)[0] = scales[first // format.block] << 23
            scale = x[first]
        simd.widen(at(x, first), row, first, min(format.block, format.coded - first), E4M3, scale)
    uncoded = format.width - format.coded
    simd.widen(at(x, format.coded), at(row, format.uncoded_at), 0, uncoded, BF16, 1.0)


@subroutine
def entry_row(pool: Any, tokens: Any, token: int, entry: int) -> Any:
    """The address of entry number `entry` of the token's request."""
    index, within = divmod(entry * pool.ratio, PAGE_TOKENS)
    page = tokens.pages[tokens.rows[token] * tokens.pages_per_row + index + pool.shift]
    start = pool.offset + within // pool.ratio * pool.format.nbytes
    return at(pool.arena, page * pool.page_bytes + start)


@subroutine
def _token_at(tokens: Any, row: int, position: int) -> int:
    """The batch index of a request's position, or -1 if it is not in this step."""
    index, within = divmod(position, PAGE_TOKENS)
    if index >= tokens.pages_per_row:
        return -1
    token = tokens.slot_tokens[
        tokens.pages[row * tokens.pages_per_row + index] * PAGE_TOKENS + within
    ]
    if 0 <= token < tokens.size and tokens.rows[token] == row:
        return token if tokens.positions[token] == position else -1
    return -1


@subroutine
def _slot(ring: Any, table: Any, position: int) -> Any:
    size = ring.format.nbytes
    index, within = divmod(ring.first + position % ring.slots, ring.page_bytes // size)
    return at(ring.arena, table[index] * ring.page_bytes + within * size)


@subroutine
def recent_row(ring: Any, tokens: Any, row: int, position: int) -> Any:
    """A position's row, from this step if it is there, and otherwise from the ring."""
    token = _token_at(tokens, row, position)
    if token >= 0:
        return at(ring.fresh, token * ring.format.nbytes)
    return _slot(ring, at(ring.tables, row * ring.table_pages), position)


class _StoreRings(NamedTuple):
    ring: RingRows
    tokens: Tokens
    snapshots: Ints  # if given, each task makes one snapshot; otherwise it stores one token


@subroutine
def _copy_row(target: Any, source: Any, ring: Any) -> None:
    simd.copy(cast(target, np.float32), cast(source, np.float32), ring.format.nbytes // 4)


@kernel(_StoreRings)
def store_rings_kernel(jobs: Any, task: int, scratch: Any) -> None:
    ring, tokens, snapshots = jobs[0]
    if given(snapshots):
        words = at(snapshots, 3 * task)
        row, end, table = words[0], words[1], at(ring.tables, words[2] * ring.table_pages)
        if _token_at(tokens, row, end - 1) >= 0:
            for position in range(max(end - ring.slots, 0), end):
                source = recent_row(ring, tokens, row, position)
                _copy_row(_slot(ring, table, position), source, ring)
        return
    row, position = tokens.rows[task], tokens.positions[task]
    if _token_at(tokens, row, position + ring.slots) < 0:  # no later token takes this slot
        target = _slot(ring, at(ring.tables, row * ring.table_pages), position)
        _copy_row(target, at(ring.fresh, task * ring.format.nbytes), ring)


def store_rings(
    team: ThreadTeam,
    rings: Sequence[tuple[Ring, Tensor]],
    arena: Arena,
    slot_tokens: Tensor,
    batch: Batch,
) -> None:
    tokens, snapshots = tokens_of(batch, slot_tokens), int(arena.snapshot_count)
    for ring, fresh in rings:
        rows = ring_rows(arena, ring, fresh.contiguous())
        team.run(store_rings_kernel, _StoreRings(rows, tokens, arena.snapshots), snapshots)
        team.run(store_rings_kernel, _StoreRings(rows, tokens, None), tokens.size)
