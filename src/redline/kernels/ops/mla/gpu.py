"""Launches the kernels of MLA and compressed attention, and those that write their cache."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from redline.kernels.batch import Arena, Batch, SparseCache
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu_rows import (
    NO_RING,
    format_defines,
    pool_of,
    ring_of,
    rotations_of,
    tokens_of,
)
from redline.kernels.layer_weights import LatentNorms
from redline.spec.layers.cache import Ring, RowFormat

# These sizes mirror sparse_attention.cu, splits.cuh and merge_splits.cu.
_KEYS, _VALUES, _SPLIT_KEYS, _MAX_SPLITS, _THREADS = 32, 512, 64, 32, 384
_STORED_FLOATS, _MERGE_THREADS, _MERGE_BLOCKS = 8 * (_VALUES + 2), 128, 8
_MAX_STAGES, _BARRIER_BYTES, _STATIC_BYTES = 4, 16, 1024
_LOCATE = kernel("ops/mla/locate_tokens.cu", 256)


def locate_tokens(runtime: Runtime, batch: Batch) -> Tensor:
    slot_tokens = batch.slots.new_empty(batch.tables.history.numel())
    blocks = -(-len(batch.slots) // 256)
    runtime.launch(_LOCATE, blocks, batch.count, batch.slots, slot_tokens)
    return slot_tokens


def store_latents(
    runtime: Runtime,
    x: Tensor,
    norms: LatentNorms,
    rotations: Tensor,
    cache: SparseCache,
    batch: Batch,
) -> tuple[Tensor, Tensor | None]:
    (arena, layer), rank = cache, len(norms.query_gain)
    target, keys = layer.window or layer.entries, None if norms.key_gain is None else layer.keys
    assert target is not None
    row, queries = target.format, x.new_empty(len(x), rank)
    # sparse_attention.cu copies multiples of 16 bytes, so it may read into one spare row.
    fresh = arena.data.new_empty(len(x) + 1, row.nbytes)[:-1] if layer.window else None
    warps = -(-rank // 256) + -(-row.width // 256) + (keys is not None)
    formats = format_defines("ROW", row) | format_defines("KEY", keys and keys.format)
    runtime.launch(
        kernel(
            "ops/mla/store_latents.cu", warps * 32, RANK=rank, NORMED=len(norms.row_gain), **formats
        ),
        len(x),
        *(x, norms.query_gain, norms.row_gain, norms.key_gain, norms.key_bias),
        *(rotations_of(rotations), tokens_of(batch)),
        *(pool_of(arena, layer.entries), pool_of(arena, keys), queries, fresh),
        *(x.stride(0) // 8, float(norms.eps), float(norms.key_eps)),
    )
    return queries, fresh


def store_rings(
    runtime: Runtime,
    rings: Sequence[tuple[Ring, Tensor]],
    arena: Arena,
    slot_tokens: Tensor,
    batch: Batch,
) -> None:
    given = [ring_of(arena, *each) for each in rings] + [NO_RING] * (3 - len(rings))
    blocks = {True: 0 if batch.decoding else len(arena.snapshots), False: len(batch.rows)}
    for of_snapshots, count in blocks.items():
        if count:
            build = kernel("ops/mla/store_rings.cu", 256, SNAPSHOTS=of_snapshots)
            rest = len(rings), arena.snapshots, arena.snapshot_count
            runtime.launch(build, count * len(rings), tokens_of(batch, slot_tokens), *given, *rest)


class SparseAttention:
    """Launches sparse_attention.cu, and merge_splits.cu when a small step shares its splits."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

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
        assert cache.layer.entries is not None
        heads, row = absorbed.shape[1] // _VALUES, cache.layer.entries.format
        own_positions = None
        if picked_at is not None:
            own_positions, batch = batch.positions, dataclasses.replace(batch, positions=picked_at)
        inputs = absorbed, queries, picks, None, rotations_of(rotations), tokens_of(batch), NO_RING
        return self._attend(inputs, row, heads, 0, scale, 0.0, cache, pool, own_positions)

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
        ring = cache.layer.window
        assert ring is not None
        step = (
            rotations_of(rotations),
            tokens_of(batch, slot_tokens),
            ring_of(cache.arena, ring, rows),
        )
        inputs = None, queries, picks, sinks, *step
        return self._attend(
            inputs, ring.format, len(sinks), window, scale, eps, cache, block=batch.block
        )

    def _attend(
        self,
        inputs: tuple,
        row: RowFormat,
        heads: int,
        window: int,
        scale: float,
        eps: float,
        cache: SparseCache,
        pool: int = 1,
        own_positions: Tensor | None = None,
        block: int = 0,
    ) -> Tensor:
        card, (queries, picks) = self._runtime.card, inputs[1:3]
        tiles, narrow, pitch = 2 if heads > 8 else 1, row.item_bytes == 1, 2 * row.width + 16
        head_tiles = len(queries) * -(-heads // (8 * tiles))
        out = queries.new_empty(len(queries), heads * _VALUES)
        entries, top_k = cache.layer.entries, 0 if picks is None else picks.shape[1]
        most_keys = window + top_k * pool + pool - 1
        splits = _MAX_SPLITS if entries and not top_k else -(-most_keys // _SPLIT_KEYS)
        # The merge launch costs as much as two splits, and half the SMs already use nearly all the
        # memory bandwidth. So splits are shared only among three or more blocks.
        pieces = min(splits, _MAX_SPLITS, card.sm_count // head_tiles)
        pieces = pieces if pieces > 2 else 1
        size = head_tiles * tiles * _MAX_SPLITS * _STORED_FLOATS if pieces > 1 else 0
        stored = queries.new_empty(size, dtype=torch.float32)

        per_head = 4 * (_KEYS + 4) * (4 if narrow else 1) + 2 * (_KEYS + 8) + 12
        fixed = (_KEYS if narrow else 8 * tiles) * pitch + 8 * tiles * per_head
        copied = -(-row.nbytes // 16) * 16 if narrow else pitch
        stage_bytes = _KEYS * (copied + 1) + _BARRIER_BYTES
        stages = min(_MAX_STAGES, (card.shared_bytes - _STATIC_BYTES - fixed) // stage_bytes)
        sizes, cuts = (
            {"HEADS": heads, "WINDOW": window, "POOL": pool, "DRAFT_BLOCK": block},
            (entries.ratio if entries else 0, top_k, pieces),
        )
        defines = {"QUERY_DIM": queries.shape[1] // heads, "PIECES": pieces > 1}
        defines |= format_defines("ROW", row) | {"OWN_POSITIONS": own_positions is not None}
        self._runtime.launch(
            kernel("ops/mla/sparse_attention.cu", _THREADS, **sizes, **defines),
            min(head_tiles * pieces, card.sm_count),
            *(*inputs, pool_of(cache.arena, entries), stored, out),
            *(*cuts, float(scale), float(eps), stages, own_positions),
            shared=fixed + stages * stage_bytes,
        )
        if pieces > 1:
            blocks = head_tiles * tiles * _MERGE_BLOCKS
            # Loading fewer splits at once takes fewer registers, so that all blocks fit on the GPU.
            at_once = _MAX_SPLITS if blocks <= 3 * card.sm_count else 6
            merge = kernel("ops/mla/merge_splits.cu", _MERGE_THREADS, AT_ONCE=at_once, **sizes)
            self._runtime.launch(merge, blocks, stored, *inputs[4:6], out, *cuts)
        return out
