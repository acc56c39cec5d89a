"""Rotary embedding and the cache write on the CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from redline.kernels.batch import Batch, KvPages, Tables
from redline.kernels.jit.compiler import Bytes, Floats, Ints, at, given, kernel, subroutine
from redline.kernels.jit.simd import STORAGE, copy, narrow, rms_norm
from redline.kernels.jit.threads import ThreadTeam
from redline.spec.step import PAGE_TOKENS


class Axes(NamedTuple):
    """`ImageTables`, as a field of a job. A model without images has no `entries`."""

    entries: Ints
    slots: int
    row_pairs: int
    column_pairs: int


def axes_of(tables: Tables) -> Axes:
    if not (images := tables.images):
        return Axes(None, 0, 0, 0)
    return Axes(images.entries, images.entries.shape[1], *images.axis_pairs)


@subroutine
def find_angles(rotations: Any, dims: int, axes: Any, row: int, position: int, spare: Any) -> Any:
    """A position's cosines and then its sines. Those of an image's token are written to `spare`."""
    if not given(axes.entries):
        return at(rotations, position * dims)
    entry = at(axes.entries, 4 * row * axes.slots)
    while position < entry[0]:
        entry = at(entry, 4)
    if position >= entry[1]:
        return at(rotations, (position - entry[3]) * dims)
    time, index = entry[0] - entry[4 + 3], position - entry[0]
    for pair in range(dims // 2):
        own = time
        if pair % 3 == 1 and pair < 3 * axes.row_pairs:
            own += index // entry[2]
        elif pair % 3 == 2 and pair < 3 * axes.column_pairs:
            own += index % entry[2]
        spare[pair] = rotations[own * dims + pair]
        spare[dims // 2 + pair] = rotations[own * dims + dims // 2 + pair]
    return spare


@subroutine
def rotate_halves(x: Any, angles: Any, dims: int) -> None:
    """Rotates the first `dims` values in place, by what `find_angles` returned."""
    half = dims // 2
    for i in range(half):
        first, second, cos, sin = x[i], x[half + i], angles[i], angles[half + i]
        x[i], x[half + i] = first * cos - second * sin, second * cos + first * sin


class _Rope(NamedTuple):
    queries: Floats
    qkv: Floats
    query_gain: Floats
    key_gain: Floats
    eps: float
    rotations: Floats
    keys: Bytes
    values: Bytes
    storage: int
    key_scale: float
    value_scale: float
    heads: int
    kv_heads: int
    head_dim: int
    rotated_dims: int
    axes: Axes
    rows: Ints
    positions: Ints
    slots: Ints


@kernel(_Rope)
def rope_kernel(jobs: Any, token: int, x: Any) -> None:
    job = jobs[0]
    dim, rotated = job.head_dim, job.heads + job.kv_heads
    row, position = job.rows[token], job.positions[token]
    angles = find_angles(job.rotations, job.rotated_dims, job.axes, row, position, at(x, dim))
    page, offset = job.slots[token] // PAGE_TOKENS, job.slots[token] % PAGE_TOKENS
    for head in range(rotated + job.kv_heads):
        copy(x, at(job.qkv, (token * (rotated + job.kv_heads) + head) * dim), dim)
        if head < rotated:
            if given(job.query_gain):
                rms_norm(x, x, job.query_gain if head < job.heads else job.key_gain, dim, job.eps)
            rotate_halves(x, angles, job.rotated_dims)
        if head < job.heads:
            copy(at(job.queries, (token * job.heads + head) * dim), x, dim)
        else:
            kv_head = (head - job.heads) % job.kv_heads
            start = ((page * job.kv_heads + kv_head) * PAGE_TOKENS + offset) * dim
            pool = job.keys if head < rotated else job.values
            scale = job.key_scale if head < rotated else job.value_scale
            narrow(pool, start, x, dim, job.storage, scale)


def rope_and_store(
    team: ThreadTeam,
    qkv: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    rotations: Tensor,
    cache: KvPages,
    batch: Batch,
) -> Tensor:
    (tokens, width), (_, kv_heads, _, head_dim) = qkv.shape, cache.keys.shape
    heads = width // head_dim - 2 * kv_heads
    if width % head_dim or heads < 1 or rotations.shape[1] > head_dim:
        raise ValueError(f"qkv and rotations must match {kv_heads} cached heads of {head_dim}")
    queries = torch.empty(tokens, heads * head_dim, dtype=torch.float32)
    query_gain, key_gain = norms or (None, None)
    job = _Rope(
        queries,
        qkv,
        query_gain,
        key_gain,
        eps,
        rotations,
        cache.keys,
        cache.values,
        STORAGE[cache.keys.dtype],
        cache.key_scale,
        cache.value_scale,
        heads,
        kv_heads,
        head_dim,
        rotations.shape[1],
        axes_of(batch.tables),
        batch.rows,
        batch.positions,
        batch.slots,
    )
    team.run(rope_kernel, job, tokens, 2 * head_dim)
    return queries
