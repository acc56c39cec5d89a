"""Launches the indexer's kernels. Tokens go in rounds, which bounds the memory for their scores."""

from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu_rows import format_defines, pool_of, rotations_of, tokens_of
from redline.spec.step import PAGE_TOKENS

_SCORES = 2**26  # the most scores in one round
_MAX_TOKENS, _STAGE_KEYS, _STATIC_BYTES = 1024, 128, 10 * 1024  # see index_scores.cu
_MAX_STAGES, _MAX_GROUP, _BARRIER_BYTES = 4, 8, 16
_TOPK, _PEAK, _MAX_HELD = kernel("ops/indexer/topk.cu", 512), 8, 8192


def index_topk(
    runtime: Runtime,
    queries: Tensor,
    weights: Tensor,
    k: int,
    rotations: Tensor,
    cache: SparseCache,
    batch: Batch,
    fresh_keys: bool = False,
) -> Tensor:
    keys, (tokens, heads), card = cache.layer.keys, weights.shape, runtime.card
    assert keys is not None and batch.work is not None
    entries = -(-batch.tables.pages.shape[1] * PAGE_TOKENS // keys.ratio // 32) * 32
    at_once = min(tokens, _MAX_TOKENS, max(8, _SCORES // entries // 8 * 8))
    scores, peaks = (batch.rows.new_empty(at_once, size) for size in (entries, entries // _PEAK))
    picks = batch.rows.new_empty(tokens, k)

    capacity, query_bytes = (
        card.shared_bytes - _STATIC_BYTES,
        -(-heads // 8) * 8 * (2 * keys.format.width + 4),
    )
    stage_bytes = _STAGE_KEYS * keys.format.nbytes + _BARRIER_BYTES
    group = _MAX_GROUP if batch.work.chained else 1
    while group > 2 and group * query_bytes + 2 * stage_bytes > capacity:
        group //= 2
    stages = min(_MAX_STAGES, (capacity - group * query_bytes) // stage_bytes)
    defines = {"HEADS": heads, "GROUP": group, "FRESH": fresh_keys} | format_defines(
        "KEY", keys.format
    )
    build = kernel("ops/indexer/index_scores.cu", 32 + (256 if group > 1 else 128), **defines)
    for first in range(0, tokens, at_once):
        runtime.launch(
            build,
            min(card.sm_count, at_once * -(-entries // _STAGE_KEYS)),
            *(queries, weights, rotations_of(rotations), tokens_of(batch)),
            *(pool_of(cache.arena, keys), scores, peaks, first, at_once),
            *(weights.stride(0), entries, k, stages),
            shared=stages * stage_bytes + group * query_bytes,
        )
        launch_topk(runtime, scores, peaks, batch.count, batch.positions, picks, first, keys.ratio)
    return picks


def launch_topk(
    runtime: Runtime,
    scores: Tensor,
    peaks: Tensor,
    count: Tensor,
    positions: Tensor,
    picks: Tensor,
    first: int,
    ratio: int,
) -> None:
    """Fills in `picks` for one round of tokens, which starts at token `first`."""
    (at_once, entries), (tokens, k) = scores.shape, picks.shape
    capacity = min(4 * k, _MAX_HELD)
    runtime.launch(
        _TOPK,
        min(at_once, tokens - first),
        *(scores, peaks, count, positions, picks, first, entries, ratio, k, capacity),
        shared=8 * capacity + 4 * k,
    )
