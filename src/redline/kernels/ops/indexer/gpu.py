"""Launches the indexer's kernels. Tokens go in rounds, which bounds the memory for their scores."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Card, Runtime
from redline.kernels.gpu_rows import format_defines, pool_of, rotations_of, tokens_of
from redline.spec.layers.cache import RowFormat
from redline.spec.step import PAGE_TOKENS

_SCORES, _MAX_TOKENS = 2**26, 1024  # the most in one round
_WARP_KEYS, _ITEM_KEYS, _TOKEN_BYTES, _STATIC_BYTES = 16, 64, 12, 1024  # see index_scores.cu
_MAX_GROUP, _MAX_QUERY_ROWS, _WGMMA_ROWS = 16, 512, 128
_CAPACITY, _MAX_SLICES, _MAX_SAMPLES, _TOPK_WARPS = 8192, 32, 8192, 16  # see topk.cu
_LEAST_SHIFT, _TOPK = 5, kernel("ops/indexer/topk.cu", 32 * _TOPK_WARPS)


class Scores(NamedTuple):
    """The buffers that all rounds of a step use; see scores.cuh."""

    all: Tensor  # [tokens, entries] of a round that is not enlarged
    samples: Tensor
    arrivals: Tensor
    enlarged: Tensor | None
    sample_pitch: int
    shift: int

    @classmethod
    def empty(cls, like: Tensor, tokens: int, entries: int) -> "Scores":
        least = max(_MAX_GROUP, _SCORES // entries // _MAX_GROUP * _MAX_GROUP)
        most = min(tokens, _MAX_TOKENS)
        shift = max(_LEAST_SHIFT, ((entries - 1) // _MAX_SAMPLES).bit_length())
        samples = like.new_empty(most, -(-entries >> shift + 2) * 4)
        scores, enlarged = like.new_empty(min(least, most), entries), like.new_empty(3)
        given = scores, samples, like.new_empty(most), enlarged if least < most else None
        return cls(*given, samples.shape[1], shift)

    def rounds(self, tokens: int) -> Iterator[tuple[int, int, int]]:
        """Each `Round`, with the most tokens that enlarging can give it."""
        least, pitch = self.all.shape
        for index, first in enumerate(range(0, tokens, least)):
            size = min(least, tokens - first)
            if self.enlarged is not None:
                size = min(len(self.arrivals), max(size, -(-tokens // (index + 1))))
            yield first, size, pitch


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
    items = -(-batch.tables.pages.shape[1] * PAGE_TOKENS // keys.ratio // _ITEM_KEYS)
    scores = Scores.empty(batch.rows, tokens, items * _ITEM_KEYS)
    most = len(scores.arrivals)
    picks = batch.rows.new_empty(tokens, k)

    defines, shared = _scoring_block(card, keys.format, heads, batch.work.chained)
    defines |= {"HEADS": heads, "RATIO": keys.ratio, "FRESH": fresh_keys}
    defines |= format_defines("KEY", keys.format)
    # Two small blocks leave half of an SM to the next kernels when the context is short.
    blocks = card.sm_count * (1 if batch.work.chained else 2)
    for index, each in enumerate(scores.rounds(tokens)):
        runtime.launch(
            kernel("ops/indexer/index_scores.cu", 32 * defines["WARPS"], **defines),
            min(blocks, most * items),
            *(queries, weights, rotations_of(rotations), tokens_of(batch)),
            *(pool_of(cache.arena, keys), scores, each, (index, scores.all.numel(), most)),
            *(weights.stride(0), k),
            shared=shared + most * _TOKEN_BYTES,
        )
        launch_topk(runtime, scores, each, batch.count, batch.positions, picks, keys.ratio)
    return picks


def _scoring_block(
    card: Card, key: RowFormat, heads: int, chained: bool
) -> tuple[dict[str, int], int]:
    """The shape of a block of index_scores.cu, and the bytes of its queries and stages."""
    rows, stage_bytes = -(-heads // 8) * 8, _WARP_KEYS * key.nbytes
    query_bytes, group = rows * (2 * key.width + 4), 1
    at_once = int(card.has_wgmma and rows <= _WGMMA_ROWS)
    warps = (16 if chained and card.has_wgmma else 8) * 128 // key.width
    if chained:
        room = card.shared_bytes - _STATIC_BYTES - _MAX_TOKENS * _TOKEN_BYTES - warps * stage_bytes
        loaders = 32 * warps * 8 // key.width  # a token needs a thread for each chunk of a head
        group = min(_MAX_GROUP, room // query_bytes, _MAX_QUERY_ROWS // rows, loaders)
        if card.has_wgmma and (at_once := min(group, _WGMMA_ROWS // rows) // 2 * 2):
            group -= group % at_once
    defines = {"WARPS": warps, "GROUP": group, "WGMMA_TOKENS": at_once}
    return defines, group * query_bytes + warps * stage_bytes


def launch_topk(
    runtime: Runtime,
    scores: Scores,
    own_round: tuple[int, int, int],
    count: Tensor,
    positions: Tensor,
    picks: Tensor,
    ratio: int,
) -> None:
    """Fills in `picks` for one of `scores.rounds`."""
    (_, tokens, entries), k = own_round, picks.shape[1]
    filters = entries > _CAPACITY
    slices = max(1, min(_MAX_SLICES, runtime.card.sm_count // tokens)) if filters else 1
    lists = picks.new_empty(tokens * slices * filters, 2 * _CAPACITY + 4)
    rank = _bound_rank(k / 2**scores.shift)
    runtime.launch(
        _TOPK,
        tokens * slices,
        *(scores, lists, count, positions, picks, own_round, ratio, k, rank, slices),
        shared=4 * k,
    )


@functools.cache
def _bound_rank(expected: float) -> int:
    """The least `rank` for topk.cu that leaves too few candidates under once in 50,000 tokens.

    `expected` samples are among the picks, and each warp has a Poisson number of those. The bound
    is too high if more than half of the warps have `rank` of them. So each may have that many with
    a probability of 0.11.
    """
    mean, rank, fewer = expected / _TOPK_WARPS, 0, 0.0
    while fewer < 0.89 and rank <= 32:
        fewer += math.exp(-mean) * mean**rank / math.factorial(rank)
        rank += 1
    return rank
