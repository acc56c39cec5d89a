"""Launches the indexer, a round of tokens at a time, which bounds the memory for their scores."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu_rows import format_defines, pool_of, rotations_of, tokens_of
from redline.kernels.sparse import SparseCache
from redline.spec.step import PAGE_TOKENS

_SCORES = 2**26  # in a round
_MAX_TOKENS, _STAGE_KEYS, _STATIC_BYTES = 1024, 128, 10 * 1024  # as in rate.cu
_MAX_STAGES = 4
_TOP = kernel("indexer/top.cu", 1024)


def pick(
    runtime: Runtime,
    queries: Tensor,
    weights: Tensor,
    most: int,
    rotations: Tensor,
    cache: SparseCache,
    batch: Batch,
) -> Tensor:
    keys, (tokens, heads), card = cache.layer.keys, weights.shape, runtime.card
    assert keys is not None and batch.work is not None
    entries = batch.tables.pages.shape[1] * PAGE_TOKENS // keys.ratio
    at_once = min(tokens, _MAX_TOKENS, max(8, _SCORES // entries // 8 * 8))
    scores = queries.new_empty(at_once, entries, dtype=torch.float32)
    picks = batch.rows.new_empty(tokens, most)
    defines = {"HEADS": heads, "GROUP": 8 if batch.work.chained else 1}
    rate = kernel("indexer/rate.cu", 256, **defines, **format_defines("KEY", keys.format))
    stage_bytes = _STAGE_KEYS * keys.format.nbytes + 8
    stages = min(_MAX_STAGES, (card.shared_bytes - _STATIC_BYTES) // stage_bytes)
    for first in range(0, tokens, at_once):
        runtime.launch(
            rate,
            min(card.processors, at_once * -(-entries // _STAGE_KEYS)),
            *(queries, weights, rotations_of(rotations), tokens_of(batch)),
            *(pool_of(cache.arena, keys), scores, first, at_once),
            *(weights.stride(0), entries, most, stages),
            shared=stages * stage_bytes,
        )
        step = batch.count, batch.positions, picks, first
        runtime.launch(_TOP, min(at_once, tokens - first), scores, *step, entries, keys.ratio, most)
    return picks
