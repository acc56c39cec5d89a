"""MLA and compressed attention on the CPU.

A task is one token and some of its heads. It takes the sliding window's rows, oldest first, and
then the entries, a tile at a time with an online softmax. So its arithmetic depends only on the
token's position.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.jit.compiler import Floats, Ints, at, given, kernel, subroutine
from redline.kernels.jit.rows import (
    PoolRows,
    RingRows,
    Rotations,
    Tokens,
    entry_row,
    pool_rows,
    read_row,
    recent_row,
    ring_rows,
    rotate,
    rotations_of,
    tokens_of,
)
from redline.kernels.jit.simd import WIDTH, copy
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.ops.attention.cpu import attend_page

_TILE = WIDTH  # cache rows converted to fp32 at once
_LEAST_HEADS = 4  # a task takes at least this many heads, to pay for converting the rows
_SPARE = 16  # floats after a head's sums


class _Heads(NamedTuple):
    heads: int
    row_width: int
    queries: Floats
    head_dim: int
    absorbed: Floats  # given for MLA, and None for compressed attention
    sinks: Floats
    eps: float
    scale: float


class _Attention(NamedTuple):
    out: Floats
    value_dim: int
    heads: _Heads
    task_heads: int
    padded_dim: int
    picks: Ints
    top_k: int
    picked_at: Ints  # by token: the position that decides which rows it sees
    pool: int  # entries per pick
    entries: PoolRows
    window: int
    ring: RingRows
    rotations: Rotations
    tokens: Tokens


@subroutine
def _load_query(query: Any, job: Any, token: int, head: int) -> None:
    heads, dims = job.heads, job.rotations.dims
    index, width, factor = token * heads.heads + head, heads.row_width, heads.scale
    source = at(heads.queries, index * heads.head_dim)
    if given(heads.absorbed):
        copy(query, at(heads.absorbed, index * job.value_dim), job.value_dim)
        copy(at(query, job.value_dim), at(source, heads.head_dim - dims), dims)
    else:
        copy(query, source, width)
        squares = 0.0
        for d in range(width):
            squares += query[d] * query[d]
        factor /= math.sqrt(squares / width + heads.eps)
    rotate(at(query, width - dims), job.rotations, job.tokens.positions[token], 1)
    for d in range(width):
        query[d] *= np.float32(factor)


@kernel(_Attention)
def attention_kernel(jobs: Any, task: int, scores: Any) -> None:
    job = jobs[0]
    heads, dim, tokens = job.heads.heads, job.padded_dim, job.tokens
    token, group = divmod(task, (heads + job.task_heads - 1) // job.task_heads)
    token = tokens.size - 1 - token  # a prompt's last tokens take longest
    first_head, position = group * job.task_heads, job.picked_at[token]
    count, stride = min(job.task_heads, heads - first_head), 2 * dim + _SPARE
    tile = at(scores, _TILE)
    slots = at(tile, _TILE * dim)  # each head's query, then its state for `attend_page`
    for i in range(count * stride):
        slots[i] = 0
    for head in range(count):
        slot = at(slots, head * stride)
        _load_query(slot, job, token, first_head + head)
        slot[2 * dim] = -np.inf
        if given(job.heads.sinks):
            slot[2 * dim], slot[2 * dim + 1] = job.heads.sinks[first_head + head], 1

    recent = min(job.window, position + 1)
    entries = (position + 1) // job.entries.ratio if given(job.entries.arena) else 0
    picked = unpicked = 0  # of the entries in whole pools; the entries after those always count
    if given(job.picks):
        picked = min(entries // job.pool, job.top_k) * job.pool
        unpicked = entries - entries % job.pool - picked
        entries -= unpicked
    for first in range(0, recent + entries, _TILE):
        size = min(_TILE, recent + entries - first)
        for i in range(size):
            row, entry = at(tile, i * dim), first + i - recent
            if entry < 0:
                stored = recent_row(job.ring, tokens, tokens.rows[token], position + 1 + entry)
                read_row(row, stored, job.ring.format)
            else:
                if entry < picked:
                    pick, within = divmod(entry, job.pool)
                    entry = job.picks[token * job.top_k + pick] * job.pool + within
                else:
                    entry += unpicked
                read_row(row, entry_row(job.entries, tokens, token, entry), job.entries.format)
            for d in range(job.heads.row_width, dim):
                row[d] = 0
        for head in range(count):
            slot = at(slots, head * stride)
            attend_page(at(slot, dim), slot, tile, tile, size, dim, scores)

    for head in range(count):
        state = at(slots, head * stride + dim)
        out = at(job.out, (token * heads + first_head + head) * job.value_dim)
        for d in range(job.value_dim):
            out[d] = state[d] / state[dim + 1]
        if not given(job.heads.absorbed):
            rotate(
                at(out, job.value_dim - job.rotations.dims),
                job.rotations,
                tokens.positions[token],
                -1,
            )


def mla_attend(
    team: ThreadTeam,
    absorbed: Tensor,
    queries: Tensor,
    picks: Tensor,
    scale: float,
    rotations: Tensor,
    cache: SparseCache,
    batch: Batch,
    pool: int = 1,
    picked_at: Tensor | None = None,
) -> Tensor:
    assert cache.layer.entries is not None
    width = cache.layer.entries.format.width
    value_dim = width - rotations.shape[1]
    count, rest = divmod(absorbed.shape[1], value_dim)
    if rest or queries.shape[1] % count:
        raise ValueError(f"both parts of the queries must hold heads for latents of {value_dim}")
    heads = _Heads(count, width, queries, queries.shape[1] // count, absorbed, None, 0.0, scale)
    ring = ring_rows(cache.arena, None, None)
    return _attend(
        team, heads, value_dim, picks, 0, ring, rotations, cache, tokens_of(batch), pool, picked_at
    )


def compressed_attend(
    team: ThreadTeam,
    queries: Tensor,
    rows: Tensor,
    picks: Tensor | None,
    sinks: Tensor,
    window: int,
    eps: float,
    scale: float,
    rotations: Tensor,
    cache: SparseCache,
    slot_tokens: Tensor,
    batch: Batch,
) -> Tensor:
    ring, tokens = ring_rows(cache.arena, cache.layer.window, rows), tokens_of(batch, slot_tokens)
    width = ring.format.width
    if queries.shape[1] != len(sinks) * width or window - batch.block > ring.slots:
        raise ValueError(f"the queries and the window must match {ring.slots} rows of {width}")
    heads = _Heads(len(sinks), width, queries, width, None, sinks, eps, scale)
    size = batch.block
    ends = batch.positions[size - 1 :: size].repeat_interleave(size) if size else None
    return _attend(team, heads, width, picks, window, ring, rotations, cache, tokens, 1, ends)


def _attend(
    team: ThreadTeam,
    heads: _Heads,
    value_dim: int,
    picks: Tensor | None,
    window: int,
    ring: RingRows,
    rotations: Tensor,
    cache: SparseCache,
    tokens: Tokens,
    pool: int = 1,
    picked_at: Tensor | None = None,
) -> Tensor:
    dim = -(-heads.row_width // WIDTH) * WIDTH
    task_heads = min(heads.heads, max(_LEAST_HEADS, tokens.size * heads.heads // (2 * team.size)))
    out = torch.empty(tokens.size, heads.heads * value_dim, dtype=torch.float32)
    job = _Attention(
        out,
        value_dim,
        heads,
        task_heads,
        dim,
        picks,
        0 if picks is None else picks.shape[1],
        tokens.positions if picked_at is None else picked_at,
        pool,
        pool_rows(cache.arena, cache.layer.entries),
        window,
        ring,
        rotations_of(rotations),
        tokens,
    )
    scratch = _TILE * (1 + dim) + task_heads * (2 * dim + _SPARE)
    team.run(attention_kernel, job, tokens.size * -(-heads.heads // task_heads), scratch)
    return out
