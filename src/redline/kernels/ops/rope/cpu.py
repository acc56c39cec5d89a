"""Rotary embedding and the cache write on the CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from redline.kernels.batch import Batch, KvPages
from redline.kernels.jit.compiler import Bytes, Floats, Ints, at, given, kernel
from redline.kernels.jit.simd import STORAGE, copy, narrow, rms_norm
from redline.kernels.jit.threads import ThreadTeam
from redline.spec.step import PAGE_TOKENS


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
    positions: Ints
    slots: Ints


@kernel(_Rope)
def rope_kernel(jobs: Any, token: int, x: Any) -> None:
    job = jobs[0]
    dim, half, rotated = job.head_dim, job.rotated_dims // 2, job.heads + job.kv_heads
    cos = at(job.rotations, job.positions[token] * job.rotated_dims)
    sin = at(cos, half)
    page, offset = job.slots[token] // PAGE_TOKENS, job.slots[token] % PAGE_TOKENS
    for head in range(rotated + job.kv_heads):
        copy(x, at(job.qkv, (token * (rotated + job.kv_heads) + head) * dim), dim)
        if head < rotated:
            if given(job.query_gain):
                rms_norm(x, x, job.query_gain if head < job.heads else job.key_gain, dim, job.eps)
            for i in range(half):
                first, second = x[i], x[half + i]
                x[i] = first * cos[i] - second * sin[i]
                x[half + i] = second * cos[i] + first * sin[i]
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
        batch.positions,
        batch.slots,
    )
    team.run(rope_kernel, job, tokens, head_dim)
    return queries
