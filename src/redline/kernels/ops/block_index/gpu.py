"""Launches index_blocks.cu."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu_rows import format_defines, pool_of, ring_of, tokens_of
from redline.kernels.layer_weights import Rope
from redline.kernels.ops.rope.gpu import axes_defines

_MAX_WARPS = 8


def index_blocks(
    runtime: Runtime,
    heads: Tensor,
    rope: Rope,
    keys: SparseCache,
    tail: SparseCache,
    slot_tokens: Tensor,
    batch: Batch,
) -> Tensor:
    pool, ring = keys.layer.keys, tail.layer.key_tail
    assert rope.norms is not None and pool is not None and ring is not None
    (tokens, width), dim = heads.shape, pool.format.width
    queries = heads.new_empty(tokens, width - dim, dtype=torch.bfloat16)
    warps = min(width // dim, _MAX_WARPS)
    defines = {"HEADS": width // dim - 1, "WARPS": warps, "BLOCK_TOKENS": pool.ratio}
    defines |= {"ROTATED": rope.rotations.shape[1]} | format_defines("KEY", pool.format)
    defines, images = defines | axes_defines(batch.tables), batch.tables.images
    runtime.launch(
        kernel("ops/block_index/index_blocks.cu", 32 * warps, **defines),
        tokens,
        *(heads, *rope.norms, rope.rotations, tokens_of(batch, slot_tokens)),
        *(ring_of(tail.arena, ring, heads[:, -dim:]), pool_of(keys.arena, pool), queries),
        *([images.entries] if images else ()),
        float(rope.eps),
    )
    return queries
