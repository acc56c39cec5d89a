"""The indexer on the CPU. A task is one token, so a thread holds one token's scores at a time."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.jit import simd
from redline.kernels.jit.compiler import Floats, Ints, at, cast, kernel, subroutine
from redline.kernels.jit.rows import (
    PoolRows,
    Rotations,
    Tokens,
    entry_row,
    pool_rows,
    read_row,
    rotate,
    rotations_of,
    tokens_of,
)
from redline.kernels.jit.simd import WIDTH
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.ops.attention.cpu import score_page
from redline.spec.step import PAGE_TOKENS


class _Index(NamedTuple):
    picks: Ints
    k: int
    queries: Floats
    weights: Floats
    heads: int
    padded_dim: int
    rotated_at: int
    keys: PoolRows
    rotations: Rotations
    tokens: Tokens


@subroutine
def _score_entries(job: Any, token: int, visible: int, scratch: Any) -> Any:
    width, dim = job.keys.format.width, job.padded_dim
    dots, tile = scratch, at(scratch, WIDTH)
    queries = at(tile, WIDTH * dim)
    scores = at(queries, job.heads * dim)
    for i in range((WIDTH + job.heads) * dim):
        tile[i] = 0
    for head in range(job.heads):
        query = at(queries, head * dim)
        simd.copy(query, at(job.queries, (token * job.heads + head) * width), width)
        rotate(at(query, job.rotated_at), job.rotations, job.tokens.positions[token], 1)
    for first in range(0, visible, WIDTH):
        size = min(WIDTH, visible - first)
        for i in range(size):
            key = entry_row(job.keys, job.tokens, token, first + i)
            read_row(at(tile, i * dim), key, job.keys.format)
        sums = zero = simd.splat(0.0)
        for head in range(job.heads):
            score_page(dots, at(queries, head * dim), tile, size, dim)
            weight = simd.splat(job.weights[token * job.heads + head])
            sums = simd.fma(weight, simd.maximum(zero, simd.load(dots)), sums)
        simd.store(at(scores, first), sums)
    return scores


@subroutine
def _count_from(keys: Any, count: int, least: int) -> int:
    found = 0
    for i in range(count):
        found += keys[i] >= least
    return found


@subroutine
def _take_best(picks: Any, k: int, scores: Any, count: int) -> None:
    """Selects the top k. It compares scores as integers, so even NaNs give k distinct picks."""
    keys = cast(scores, np.int32)
    for i in range(count):
        keys[i] ^= keys[i] >> 31 & 0x7FFFFFFF
    cut = -(2**31)  # grows to the lowest key that is taken
    for bit in range(31, -1, -1):
        if _count_from(keys, count, cut + (1 << bit)) >= k:
            cut += 1 << bit
    ties, taken = k - _count_from(keys, count, cut + 1), 0
    for i in range(count):
        if keys[i] > cut or (keys[i] == cut and ties > 0):
            ties -= keys[i] == cut
            picks[taken] = i
            taken += 1


@kernel(_Index)
def index_kernel(jobs: Any, task: int, scratch: Any) -> None:
    job = jobs[0]
    token = job.tokens.size - 1 - task  # a prompt's last tokens take longest
    picks = at(job.picks, token * job.k)
    visible = (job.tokens.positions[token] + 1) // job.keys.ratio
    if visible > job.k:
        _take_best(picks, job.k, _score_entries(job, token, visible, scratch), visible)
    else:
        for i in range(job.k):
            picks[i] = i if i < visible else -1


def index_topk(
    team: ThreadTeam,
    queries: Tensor,
    weights: Tensor,
    k: int,
    rotations: Tensor,
    cache: SparseCache,
    batch: Batch,
    fresh_keys: bool = False,
) -> Tensor:
    keys, tokens = pool_rows(cache.arena, cache.layer.keys), tokens_of(batch)
    width, heads = keys.format.width, weights.shape[1]
    if queries.shape != (tokens.size, heads * width):
        raise ValueError(f"the queries must be {tokens.size} tokens of {heads} heads of {width}")
    dim, longest = -(-width // WIDTH) * WIDTH, tokens.pages_per_row * PAGE_TOKENS // keys.ratio
    rotated_at = 0 if keys.ratio == 1 else width - rotations.shape[1]
    picks, weights = torch.empty(tokens.size, k, dtype=torch.int32), weights.contiguous()
    job = _Index(
        picks, k, queries, weights, heads, dim, rotated_at, keys, rotations_of(rotations), tokens
    )
    team.run(index_kernel, job, tokens.size, (WIDTH + heads) * dim + longest + 2 * WIDTH)
    return picks
