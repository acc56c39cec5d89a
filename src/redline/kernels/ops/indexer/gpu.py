"""Launches the indexer's kernels. Tokens go in rounds, which bounds the memory for their scores."""

import math
from typing import NamedTuple

from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Card, Runtime, Struct
from redline.kernels.gpu_rows import format_defines, pool_of, rotations_of, tokens_of
from redline.spec.layers.cache import RowFormat
from redline.spec.step import PAGE_TOKENS

_SCORES, _MAX_TOKENS = 2**26, 1024  # the most in one round
_WARP_KEYS, _ITEM_KEYS, _TOKEN_BYTES, _STATIC_BYTES = 16, 64, 12, 1024  # see index_scores.cu
_MAX_GROUP, _MAX_QUERY_ROWS, _WGMMA_ROWS = 16, 512, 128
_TOPK, _CAPACITY, _MAX_SLICES = kernel("ops/indexer/topk.cu", 512), 8192, 32  # see topk.cu


class Scores(NamedTuple):
    """One round's buffers; see scores.cuh."""

    all: Tensor
    samples: Tensor
    arrivals: Tensor
    shift: int

    @classmethod
    def empty(cls, like: Tensor, tokens: int, entries: int) -> "Scores":
        shift = max(4, ((entries - 1) // _CAPACITY).bit_length())
        samples = like.new_empty(tokens, -(-entries // (4 << shift)) * 4)
        return cls(like.new_empty(tokens, entries), samples, like.new_empty(tokens), shift)

    @property
    def struct(self) -> Struct:
        return *self[:3], self.all.shape[1], self.samples.shape[1], self.shift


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
    most = _SCORES // (items * _ITEM_KEYS) // _MAX_GROUP * _MAX_GROUP
    at_once = min(tokens, _MAX_TOKENS, max(_MAX_GROUP, most))
    scores = Scores.empty(batch.rows, at_once, items * _ITEM_KEYS)
    picks = batch.rows.new_empty(tokens, k)

    defines, shared = _scoring_block(card, keys.format, heads, batch.work.chained)
    defines |= {"HEADS": heads, "RATIO": keys.ratio, "FRESH": fresh_keys}
    defines |= format_defines("KEY", keys.format)
    for first in range(0, tokens, at_once):
        runtime.launch(
            kernel("ops/indexer/index_scores.cu", 32 * defines["WARPS"], **defines),
            min(card.sm_count, at_once * items),
            *(queries, weights, rotations_of(rotations), tokens_of(batch)),
            *(pool_of(cache.arena, keys), scores.struct, first, min(at_once, tokens - first)),
            *(weights.stride(0), k),
            shared=shared + at_once * _TOKEN_BYTES,
        )
        launch_topk(runtime, scores, batch.count, batch.positions, picks, first, keys.ratio)
    return picks


def _scoring_block(
    card: Card, key: RowFormat, heads: int, chained: bool
) -> tuple[dict[str, int], int]:
    """The shape of a block of index_scores.cu, and the bytes of its queries and stages."""
    rows, stage_bytes = -(-heads // 8) * 8, _WARP_KEYS * key.nbytes
    query_bytes, group, at_once = rows * (2 * key.width + 4), 1, 0
    warps = (8 if chained and not card.has_wgmma else 16) * 128 // key.width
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
    count: Tensor,
    positions: Tensor,
    picks: Tensor,
    first: int,
    ratio: int,
) -> None:
    """Fills in `picks` for one round of tokens, which starts at token `first`."""
    (at_once, entries), (tokens, k) = scores.all.shape, picks.shape
    tokens, filters = min(at_once, tokens - first), entries > _CAPACITY
    slices = max(1, min(_MAX_SLICES, runtime.card.sm_count // tokens)) if filters else 1
    lists = picks.new_empty(tokens * slices * filters, 2 * _CAPACITY + 4)
    # The number of samples among the best k is about Poisson. It reaches `rank`, and so leaves too
    # few candidates, for about one token in 200,000.
    expected = k / 2**scores.shift
    rank = math.ceil(expected + 4.5 * math.sqrt(expected) + 3)
    runtime.launch(
        _TOPK,
        tokens * slices,
        *(scores.struct, lists, count, positions, picks, first, ratio, k, rank, slices),
    )
