"""Paged causal GQA on the CPU.

A query takes one page at a time with an online softmax, so its arithmetic depends only on its
position, and prefill and decode agree bit for bit. Consecutive tokens of a request share only the
work of converting each page to fp32. With picks, the keys that a token sees take the place of
pages, 64 at a time.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from redline.kernels.batch import Batch, KvPages, PickedBlocks
from redline.kernels.jit import simd
from redline.kernels.jit.compiler import (
    FLOATS,
    INT,
    Bytes,
    Floats,
    Ints,
    at,
    given,
    kernel,
    primitive,
    subroutine,
)
from redline.kernels.jit.simd import F32, I64, STORAGE, WIDTH
from redline.kernels.jit.threads import ThreadTeam
from redline.spec.step import PAGE_TOKENS

_RUN_TOKENS = 16  # the most tokens that share one page's conversion to fp32
_DOTS = 8  # keys scored at once; also the SIMD lanes of each key's sum


class _Attention(NamedTuple):
    out: Floats
    queries: Floats
    keys: Bytes
    values: Bytes
    storage: int
    key_scale: float
    value_scale: float
    scale: float
    kv_heads: int
    group: int  # query heads per KV head
    head_dim: int
    padded_dim: int  # a multiple of WIDTH
    tokens: int
    task_tokens: int
    rows: Ints
    positions: Ints
    pages: Ints
    pages_per_row: int
    picks: Ints
    k: int
    block: int  # tokens in a pick


@primitive(None, FLOATS, FLOATS, FLOATS, INT)
def _score(b: Any, scores: Any, query: Any, keys: Any, dim: Any) -> None:
    """The dot products of a query with _DOTS consecutive keys."""
    zero = ir.VectorType(F32, _DOTS)(None)
    chains = [cgutils.alloca_once_value(b, zero) for _ in range(_DOTS)]
    with cgutils.for_range(b, b.udiv(dim, I64(WIDTH))) as loop:
        for part in range(0, WIDTH, _DOTS):
            start = b.add(b.mul(loop.index, I64(WIDTH)), I64(part))
            q = simd.emit_load(b, b.gep(query, [start]), F32, _DOTS)
            for index, chain in enumerate(chains):
                key = b.gep(keys, [b.add(b.mul(dim, I64(index)), start)])
                product = simd.emit_fma(b, q, simd.emit_load(b, key, F32, _DOTS), b.load(chain))
                b.store(product, chain)
    # Three rounds of pairwise sums leave key i's total in lane i. Only the last crosses halves.
    sums = [b.load(chain) for chain in chains]
    neighbours = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
    halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
    for patterns in (neighbours, neighbours, halves):
        sums = [
            b.fadd(*(simd.emit_shuffle(b, x, y, lanes) for lanes in patterns))
            for x, y in zip(sums[::2], sums[1::2], strict=True)
        ]
    simd.emit_store(b, scores, sums[0])


@subroutine
def score_page(scores: Any, query: Any, keys: Any, count: int, dim: int) -> None:
    """Scores `count` keys, rounded up to a multiple of _DOTS."""
    for first in range(0, count, _DOTS):
        _score(at(scores, first), query, at(keys, first * dim), dim)


@subroutine
def attend_page(
    state: Any, query: Any, keys: Any, values: Any, count: int, dim: int, scores: Any
) -> None:
    """Updates an online softmax with one page.

    `state` holds the weighted sum of values [dim], then the largest score and the total weight.
    """
    score_page(scores, query, keys, count, dim)
    logits = simd.head(simd.load(scores), count, -np.inf)  # a page's scores fill one vector
    peak = max(state[dim], simd.largest(logits))
    weights = simd.exp(simd.subtract(logits, simd.splat(peak)))
    simd.store(scores, weights)
    decay = np.float32(1) if peak == state[dim] else np.exp(state[dim] - peak)
    state[dim], state[dim + 1] = peak, state[dim + 1] * decay + simd.total(weights)
    for start in range(0, dim, WIDTH):
        sums = simd.multiply(simd.load(at(state, start)), simd.splat(decay))
        for i in range(count):
            sums = simd.fma(simd.splat(scores[i]), simd.load(at(values, i * dim + start)), sums)
        simd.store(at(state, start), sums)


@subroutine
def _widen_page(target: Any, pool: Any, first: int, count: int, scale: float, job: Any) -> None:
    if job.head_dim == job.padded_dim:
        simd.widen(target, pool, first, count * job.head_dim, job.storage, scale)
        return
    for i in range(count):
        row = at(target, i * job.padded_dim)
        simd.widen(row, pool, first + i * job.head_dim, job.head_dim, job.storage, scale)
        for d in range(job.head_dim, job.padded_dim):
            row[d] = 0


@subroutine
def _skips_keys(job: Any, position: int) -> bool:
    return given(job.picks) and (position + 1) // job.block > job.k


@subroutine
def _attend_run(job: Any, first: int, tokens: int, head: int, scratch: Any) -> None:
    """Attends for tokens at consecutive positions of one request, on one KV head."""
    dim, stride = job.padded_dim, 2 * job.padded_dim + 16
    scores, keys = scratch, at(scratch, PAGE_TOKENS)
    values = at(keys, PAGE_TOKENS * dim)
    slots = at(values, PAGE_TOKENS * dim)  # each query, then its softmax state
    for q in range(tokens * job.group):
        start = (
            ((first + q // job.group) * job.kv_heads + head) * job.group + q % job.group
        ) * job.head_dim
        slot = at(slots, q * stride)
        for d in range(stride):
            slot[d] = 0
        for d in range(job.head_dim):
            slot[d] = job.queries[start + d] * np.float32(job.scale)
        slot[2 * dim] = -np.inf

    table = at(job.pages, job.rows[first] * job.pages_per_row)
    position, own_block = job.positions[first], (job.positions[first] + 1) // job.block
    skips = _skips_keys(job, position)
    if skips:  # from here on, `position` counts only the keys that the token sees
        position -= (own_block - job.k) * job.block
    for base in range(0, position + tokens, PAGE_TOKENS):
        count = min(PAGE_TOKENS, position + tokens - base)
        size = job.block if skips else PAGE_TOKENS
        for i in range(0, count, size):
            number, some = (base + i) // size, min(size, count - i)
            if skips:
                number = job.picks[first * job.k + number] if number < job.k else own_block
            index, within = divmod(number * size, PAGE_TOKENS)
            start = ((table[index] * job.kv_heads + head) * PAGE_TOKENS + within) * job.head_dim
            _widen_page(at(keys, i * dim), job.keys, start, some, job.key_scale, job)
            _widen_page(at(values, i * dim), job.values, start, some, job.value_scale, job)
        for q in range(tokens * job.group):
            seen = min(PAGE_TOKENS, position + q // job.group + 1 - base)
            if seen > 0:
                slot = at(slots, q * stride)
                attend_page(at(slot, dim), slot, keys, values, seen, dim, scores)

    for q in range(tokens * job.group):
        start = (
            ((first + q // job.group) * job.kv_heads + head) * job.group + q % job.group
        ) * job.head_dim
        state = at(slots, q * stride + dim)
        for d in range(job.head_dim):
            job.out[start + d] = state[d] / state[dim + 1]


@kernel(_Attention)
def attention_kernel(jobs: Any, task: int, scratch: Any) -> None:
    job = jobs[0]
    # Tasks start from the last tokens, because those of a prompt take longest.
    end = job.tokens - task // job.kv_heads * job.task_tokens
    first = max(end - job.task_tokens, 0)
    while first < end:
        tokens = 1
        while (
            first + tokens < end
            and job.rows[first + tokens] == job.rows[first]
            and job.positions[first + tokens] == job.positions[first] + tokens
            and not _skips_keys(job, job.positions[first] + tokens)
        ):
            tokens += 1
        _attend_run(job, first, tokens, task % job.kv_heads, scratch)
        first += tokens


def attend(
    team: ThreadTeam,
    queries: Tensor,
    cache: KvPages,
    scale: float,
    batch: Batch,
    picks: PickedBlocks | None = None,
) -> Tensor:
    (tokens, width), (_, kv_heads, _, head_dim) = queries.shape, cache.keys.shape
    group, rest = divmod(width, kv_heads * head_dim)
    if rest:
        raise ValueError(f"queries of width {width} do not fit {kv_heads} heads of {head_dim}")
    padded_dim = -(-head_dim // WIDTH) * WIDTH
    task_tokens = max(1, min(_RUN_TOKENS, tokens * kv_heads // (4 * team.size)))
    out = torch.empty_like(queries)
    job = _Attention(
        out,
        queries,
        cache.keys,
        cache.values,
        STORAGE[cache.keys.dtype],
        cache.key_scale,
        cache.value_scale,
        scale,
        kv_heads,
        group,
        head_dim,
        padded_dim,
        tokens,
        task_tokens,
        batch.rows,
        batch.positions,
        batch.tables.pages,
        batch.tables.pages.shape[1],
        *((picks.blocks, picks.blocks.shape[1], picks.size) if picks else (None, 0, 1)),
    )
    scratch = PAGE_TOKENS * (1 + 2 * padded_dim) + _RUN_TOKENS * group * (2 * padded_dim + 16)
    team.run(attention_kernel, job, -(-tokens // task_tokens) * kv_heads, scratch)
    return out
