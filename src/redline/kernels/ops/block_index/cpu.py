"""The index heads on the CPU. The token that ends a block makes its key, from raw inputs."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.jit.compiler import Floats, at, cast, kernel, subroutine
from redline.kernels.jit.rows import (
    PoolRows,
    RingRows,
    Rotations,
    Tokens,
    entry_row,
    pool_rows,
    recent_row,
    ring_rows,
    rotations_of,
    tokens_of,
    write_row,
)
from redline.kernels.jit.simd import rms_norm
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.layer_weights import Rope
from redline.kernels.ops.rope.cpu import Axes, axes_of, find_angles, rotate_halves


class _Index(NamedTuple):
    queries: Floats
    x: Floats
    heads: int
    query_gain: Floats
    key_gain: Floats
    eps: float
    tail: RingRows
    keys: PoolRows
    rotations: Rotations
    axes: Axes
    tokens: Tokens


@subroutine
def _rotate(x: Any, job: Any, token: int, position: int, spare: Any) -> None:
    (table, dims), row = job.rotations, job.tokens.rows[token]
    rotate_halves(x, find_angles(table, dims, job.axes, row, position, spare), dims)


@kernel(_Index)
def index_blocks_kernel(jobs: Any, token: int, key: Any) -> None:
    job = jobs[0]
    dim, block, end = job.keys.format.width, job.keys.ratio, job.tokens.positions[token] + 1
    for head in range(job.heads):
        query = at(job.queries, (token * job.heads + head) * dim)
        raw = at(job.x, (token * (job.heads + 1) + head) * dim)
        rms_norm(query, raw, job.query_gain, dim, job.eps)
        _rotate(query, job, token, end - 1, at(key, dim))
    if end % block:
        return
    for i in range(dim):
        key[i] = 0
    for position in range(end - block, end):
        raw = cast(recent_row(job.tail, job.tokens, job.tokens.rows[token], position), np.float32)
        for i in range(dim):
            key[i] += raw[i] / np.float32(block)
    rms_norm(key, key, job.key_gain, dim, job.eps)
    _rotate(key, job, token, end - block, at(key, dim))
    write_row(entry_row(job.keys, job.tokens, token, end // block - 1), key, job.keys.format)


def index_blocks(
    team: ThreadTeam,
    heads: Tensor,
    rope: Rope,
    keys: SparseCache,
    tail: SparseCache,
    slot_tokens: Tensor,
    batch: Batch,
) -> Tensor:
    assert rope.norms is not None
    (tokens, width), dim = heads.shape, len(rope.norms[0])
    queries = heads.new_empty(tokens, width - dim)
    ring = ring_rows(tail.arena, tail.layer.key_tail, heads[:, -dim:].contiguous())
    pool, step = pool_rows(keys.arena, keys.layer.keys), tokens_of(batch, slot_tokens)
    given = queries, heads, width // dim - 1, *rope.norms, rope.eps
    job = _Index(*given, ring, pool, rotations_of(rope.rotations), axes_of(batch.tables), step)
    team.run(index_blocks_kernel, job, tokens, 2 * dim)
    return queries
