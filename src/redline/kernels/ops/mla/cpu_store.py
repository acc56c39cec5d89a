"""Norms a token's latents on the CPU, and rotates and stores those that are cached."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.jit.compiler import Bytes, Floats, at, given, kernel
from redline.kernels.jit.rows import (
    Format,
    PoolRows,
    Rotations,
    Tokens,
    entry_row,
    format_of,
    pool_rows,
    rotate,
    rotations_of,
    tokens_of,
    write_row,
)
from redline.kernels.jit.simd import copy, layer_norm, rms_norm
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.layer_weights import Compression, LatentNorms
from redline.kernels.ops.compressor.cpu import compress
from redline.spec.layers.cache import Ring


class _Store(NamedTuple):
    queries: Floats
    fresh: Bytes  # if given, the rows go here instead of to `entries`
    x: Floats
    width: int
    query_gain: Floats
    query_rank: int
    row_gain: Floats
    normed: int
    eps: float
    key_gain: Floats
    key_bias: Floats
    key_eps: float
    format: Format
    entries: PoolRows
    keys: PoolRows
    rotations: Rotations
    tokens: Tokens


@kernel(_Store)
def store_kernel(jobs: Any, token: int, row: Any) -> None:
    job = jobs[0]
    x, width = at(job.x, token * job.width), job.format.width
    position = job.tokens.positions[token]
    rms_norm(at(job.queries, token * job.query_rank), x, job.query_gain, job.query_rank, job.eps)

    copy(row, at(x, job.query_rank), width)
    rms_norm(row, row, job.row_gain, job.normed, job.eps)
    rotate(at(row, width - job.rotations.dims), job.rotations, position, 1)
    if given(job.fresh):
        write_row(at(job.fresh, token * job.format.nbytes), row, job.format)
    else:
        write_row(entry_row(job.entries, job.tokens, token, position), row, job.format)

    if given(job.key_gain):
        key, format = at(x, job.query_rank + width), job.keys.format
        layer_norm(row, key, job.key_gain, job.key_bias, format.width, job.key_eps)
        rotate(row, job.rotations, position, 1)
        write_row(entry_row(job.keys, job.tokens, token, position), row, format)


def store_latents(
    team: ThreadTeam,
    x: Tensor,
    norms: LatentNorms,
    rotations: Tensor,
    cache: SparseCache,
    batch: Batch,
    pooled: Sequence[tuple[Tensor, Compression]] = (),
    slot_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, list[tuple[Ring, Tensor]]]:
    (tokens, width), (arena, layer), rank = x.shape, cache, len(norms.query_gain)
    target = layer.window or layer.entries
    assert target is not None
    row, index = target.format, pool_rows(arena, None if norms.key_gain is None else layer.keys)
    if width != rank + row.width + index.format.width:
        raise ValueError(f"{width} values are not a query latent, a row and the layer's index key")
    queries = torch.empty(tokens, rank, dtype=torch.float32)
    fresh = torch.empty(tokens, row.nbytes, dtype=torch.uint8) if layer.window else None
    job = _Store(
        queries,
        fresh,
        x,
        width,
        norms.query_gain,
        rank,
        norms.row_gain,
        len(norms.row_gain),
        norms.eps,
        norms.key_gain,
        norms.key_bias,
        norms.key_eps,
        format_of(row),
        pool_rows(arena, layer.entries),
        index,
        rotations_of(rotations),
        tokens_of(batch),
    )
    team.run(store_kernel, job, tokens, width)
    rings = [(layer.window, fresh)] if layer.window and fresh is not None else []
    for (inputs, weights), (tail, pool) in zip(pooled, layer.compressed, strict=False):
        assert slot_tokens is not None
        compress(team, inputs, weights, rotations, arena, tail, pool, slot_tokens, batch)
        rings.append((tail, inputs))
    return queries, fresh, rings
