"""Launches the attention kernels of MLA and compressed attention."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from redline.kernels.batch import Batch, PickedBlocks, SparseCache
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime, Struct
from redline.kernels.gpu_rows import (
    NO_RING,
    format_defines,
    pool_of,
    ring_of,
    rotations_of,
    tokens_of,
)
from redline.kernels.ops.attention.gpu import mask_picks
from redline.kernels.ops.mla.gpu_store import caches_window_first
from redline.spec.layers.cache import RowFormat
from redline.spec.step import PAGE_TOKENS

_VALUES, _THREADS = 512, 384
# These sizes mirror sparse_attention.cu, splits.cuh and merge_splits.cu.
_KEYS, _SPLIT_KEYS, _MAX_SPLITS, _MERGE_THREADS = 32, 64, 32, 64
_TILE_SCORE_BYTES, _BARRIER_BYTES, _STATIC_BYTES, _MAX_STAGES = 2048, 32, 1024, 5
# These mirror masked_attention.cu. A slot holds the sums of one group of query rows.
_GROUP_ROWS, _SPLIT_ENTRIES, _SLOT_FLOATS, _HANDOVER_BYTES = 64, 2048, 8 * 33 * 128, 9216
_SLOTS_PER_SM = 2
_MASK_STEP = 256  # masks are read 64 bits at a time, and a bit stands for up to four positions


class _Call(NamedTuple):
    """What both kernels take. The structs are those of the CUDA sources."""

    absorbed: Tensor | None
    queries: Tensor
    scale: float
    eps: float
    picks: Tensor | None
    sinks: Tensor | None
    rotations: Struct
    tokens: Struct
    ring: Struct
    entries: Struct
    row: RowFormat
    heads: int
    ratio: int  # 0 in a layer without entries
    window: int = 0
    pool: int = 1

    @property
    def top_k(self) -> int:
        return 0 if self.picks is None else self.picks.shape[1]

    @property
    def query_struct(self) -> Struct:
        return self.absorbed, self.queries, float(self.scale), float(self.eps)

    @property
    def defines(self) -> dict[str, int]:
        sizes = {"HEADS": self.heads, "WINDOW": self.window, "POOL": self.pool}
        query_dim = self.queries.shape[1] // self.heads
        return sizes | {"QUERY_DIM": query_dim} | format_defines("ROW", self.row)


def _masked_reach(call: _Call) -> int:
    """The position from which it is faster to gather a prompt token's picks than to mask them.

    Gathering costs about as much for 8 heads as for 16, but scoring every row costs by the head.
    """
    entries = (call.window + call.top_k * call.pool) * (5 if call.heads <= 8 else 3)
    return -(-entries * call.ratio // _MASK_STEP) * _MASK_STEP


class SparseAttention:
    """Launches sparse_attention.cu, and masked_attention.cu for the prompt tokens that it takes."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._slots = runtime, _SLOTS_PER_SM * runtime.card.sm_count
        counters = 1 + self._slots * _GROUP_ROWS * 8
        self._counters = torch.zeros(counters, dtype=torch.int32, device=runtime.device)

    def mla(
        self,
        absorbed: Tensor,
        queries: Tensor,
        picks: Tensor,
        scale: float,
        rotations: Tensor,
        cache: SparseCache,
        batch: Batch,
        pool: int = 1,
        picked_at: Tensor | None = None,
    ) -> Tensor:
        entries, own_positions = cache.layer.entries, None
        assert entries is not None
        if picked_at is not None:
            own_positions, batch = batch.positions, dataclasses.replace(batch, positions=picked_at)
        call = _Call(
            *(absorbed, queries, scale, 0.0, picks, None),
            *(rotations_of(rotations), tokens_of(batch), NO_RING, pool_of(cache.arena, entries)),
            row=entries.format,
            heads=absorbed.shape[1] // _VALUES,
            ratio=1,
            pool=pool,
        )
        return self._attend(call, batch, own_positions)

    def compressed(
        self,
        queries: Tensor,
        rows: Tensor,
        picks: Tensor | None,
        sinks: Tensor,
        window: int,
        eps: float,
        scale: float,
        rotations: Tensor,
        cache: SparseCache,
        slot_tokens: Tensor,
        batch: Batch,
    ) -> Tensor:
        arena, ring, entries = cache.arena, cache.layer.window, cache.layer.entries
        assert ring is not None
        recent = ring_of(arena, ring, rows)
        if caches_window_first(batch):
            recent = *recent[:2], None, *recent[3:]
        call = _Call(
            *(None, queries, scale, eps, picks, sinks),
            *(rotations_of(rotations), tokens_of(batch, slot_tokens)),
            *(recent, pool_of(arena, entries)),
            row=ring.format,
            heads=len(sinks),
            ratio=entries.ratio if entries else 0,
            window=window,
        )
        return self._attend(call, batch)

    def _attend(self, call: _Call, batch: Batch, own_positions: Tensor | None = None) -> Tensor:
        out = call.queries.new_empty(len(call.queries), call.heads * _VALUES)
        masked: Struct = None, 0
        if batch.prompt_count is not None and self._runtime.card.has_wgmma:
            masked = self._masked(call, batch, out)
        self._gathered(call, masked, batch.block, own_positions, out)
        return out

    def _masked(self, call: _Call, batch: Batch, out: Tensor) -> Struct:
        """Returns the struct that says which tokens it takes."""
        runtime, masks = self._runtime, None
        reach = batch.tables.pages.shape[1] * PAGE_TOKENS
        if call.picks is not None:
            picks = PickedBlocks(call.picks, call.ratio * call.pool)
            reach = _masked_reach(call)
            masks = mask_picks(runtime, picks, reach, batch)
        splits = -(-(reach // call.ratio) // _SPLIT_ENTRIES) if call.ratio else 1
        groups = -(-len(out) * call.heads // _GROUP_ROWS)
        # Blocks share a group's splits only if there are too few groups to fill the GPU.
        pieces = max(splits, 1) if groups <= self._slots else 1
        blocks = min(groups * pieces, runtime.card.sm_count)
        slots = groups if pieces > 1 else blocks
        partials = out.new_empty(slots * _SLOT_FLOATS * (splits > 1), dtype=torch.float32)
        masked, words = (batch.prompt_count, reach), 0 if masks is None else masks.shape[1]
        sizes = {"MASK_WORDS": words, "SPLIT_TILES": _SPLIT_ENTRIES // _GROUP_ROWS}
        rows = call.tokens, call.ring, call.entries
        runtime.launch(
            kernel("ops/mla/masked_attention.cu", _THREADS, **call.defines, **sizes),
            blocks,
            (call.query_struct, call.rotations, *rows, masked, call.ratio),
            *(call.sinks, masks, partials, self._counters, out, pieces),
            shared=3 * _GROUP_ROWS * 2 * call.row.width + _HANDOVER_BYTES,
        )
        return masked

    def _gathered(
        self, call: _Call, masked: Struct, block: int, own_positions: Tensor | None, out: Tensor
    ) -> None:
        runtime, sm_count, tokens = self._runtime, self._runtime.card.sm_count, len(out)
        most_keys = call.window + call.top_k * call.pool + call.pool - 1
        splits = _MAX_SPLITS if call.ratio and not call.top_k else -(-most_keys // _SPLIT_KEYS)
        splits = min(splits, _MAX_SPLITS)
        # A block takes only eight heads if that fills SMs that would be idle.
        eights = tokens * -(-call.heads // 8)
        spare_sms = eights * splits <= sm_count or sm_count // 2 < eights <= sm_count
        tiles = 1 if call.heads <= 8 or spare_sms else 2
        items = tokens * -(-call.heads // (8 * tiles))
        # The merge launch costs as much as a few splits, and half the SMs already use nearly all
        # the memory bandwidth. So splits are shared only among three or more blocks.
        pieces = min(splits, sm_count // items)
        pieces = pieces if pieces > 2 else 1
        stored = out.new_empty(
            tokens * call.heads * _MAX_SPLITS * (_VALUES + 2) * (pieces > 1), dtype=torch.float32
        )
        stage_bytes = _KEYS * 2 * call.row.width + tiles * _TILE_SCORE_BYTES + _BARRIER_BYTES
        stages = min(_MAX_STAGES, (runtime.card.shared_bytes - _STATIC_BYTES) // stage_bytes)
        if pieces == splits:  # few stages leave room for the kernels around this one
            stages = min(stages, 2 if most_keys <= splits * _SPLIT_KEYS and call.top_k else 3)
        options = {"TILES": tiles, "PIECES": pieces > 1, "DRAFT_BLOCK": block}
        options["OWN_POSITIONS"] = own_positions is not None
        runtime.launch(
            kernel("ops/mla/sparse_attention.cu", _THREADS, **call.defines, **options),
            min(items * pieces, sm_count),
            *(call.query_struct, call.picks, call.sinks, call.rotations),
            (call.tokens, masked, tokens, call.ratio, call.top_k, pieces),
            *(call.ring, call.entries, stored, out, stages, own_positions),
            shared=stages * stage_bytes,
        )
        if pieces > 1:
            sizes = {"HEADS": call.heads, "WINDOW": call.window, "POOL": call.pool}
            runtime.launch(
                kernel("ops/mla/merge_splits.cu", _MERGE_THREADS, **sizes, DRAFT_BLOCK=block),
                tokens * call.heads * _VALUES // 2 // _MERGE_THREADS,
                *(stored, call.rotations, call.tokens, masked, out, call.ratio, call.top_k),
            )
