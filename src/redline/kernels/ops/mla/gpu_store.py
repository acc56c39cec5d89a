"""Launches the kernels that write the cache of MLA and compressed attention."""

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
from redline.kernels.layer_weights import Compression, LatentNorms
from redline.kernels.ops.compressor.gpu import NO_COMPRESSOR, NO_DEFINES, Compressor
from redline.spec.layers.cache import Ring
from redline.spec.step import PAGE_TOKENS

_SHARES = 8
_LOCATE = kernel("ops/mla/locate_tokens.cu", 256)


def locate_tokens(runtime: Runtime, batch: Batch) -> Tensor:
    slot_tokens = batch.slots.new_empty(batch.tables.history.numel())
    blocks = -(-len(batch.slots) // 256)
    runtime.launch(_LOCATE, blocks, batch.count, batch.slots, slot_tokens)
    return slot_tokens


def caches_window_first(batch: Batch) -> bool:
    """Whether `store_latents` writes a sliding window's ring, which attention then reads alone.

    Without prompt tokens, a step overwrites only the ring's spare slots.
    """
    return batch.decoding and not batch.block


class LatentStore:
    """Launches store_latents.cu, and compress.cu where a step is too large for one launch."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._arrivals = torch.zeros(
            runtime.card.sm_count, dtype=torch.int32, device=runtime.device
        )

    def __call__(
        self,
        x: Tensor,
        norms: LatentNorms,
        rotations: Tensor,
        cache: SparseCache,
        batch: Batch,
        pooled: Sequence[tuple[Tensor, Compression]] = (),
        slot_tokens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, list[tuple[Ring, Tensor]]]:
        runtime, (arena, layer), rank = self._runtime, cache, len(norms.query_gain)
        target, tokens = layer.window or layer.entries, tokens_of(batch, slot_tokens)
        assert target is not None
        row, queries = target.format, x.new_empty(len(x), rank)
        rows, window, rings = None, NO_RING, []
        if layer.window:
            rows = arena.data.new_empty(len(x), row.nbytes)
            if caches_window_first(batch):
                window = ring_of(arena, layer.window, rows)
            else:
                rings.append((layer.window, rows))

        pairs = zip(pooled, layer.compressed, strict=False)
        compressors = [Compressor(*given, arena, *where) for given, where in pairs]
        is_small = len(x) * (1 + len(compressors)) <= 2 * runtime.card.sm_count
        fused = compressors if batch.decoding and is_small else []
        of_rows, of_keys = (
            next((each for each in fused if each.pool is pool), None)
            for pool in (layer.entries, layer.keys)
        )
        shares = self._shares(of_rows.pool.ratio, len(x)) if of_rows else 0
        means = x.new_empty(len(x) * (shares > 1), row.width, dtype=torch.float32)
        has_key, pools = norms.key_gain is not None, (layer.entries, layer.keys)
        defines = {"RANK": rank, "NORMED": len(norms.row_gain), "HAS_KEY": has_key}
        defines |= format_defines("ROW", row) | {"ROW_SHARES": shares}
        defines |= format_defines("KEY", layer.keys.format if layer.keys else None)
        defines |= {"COMPRESS_KEYS": bool(of_keys)} | (fused[0].defines if fused else NO_DEFINES)
        warps = -(-rank // 256) + -(-row.width // 256) + has_key + 4 * bool(fused)
        runtime.launch(
            kernel(
                "ops/mla/store_latents.cu", max(32 * warps, row.width * bool(shares)), **defines
            ),
            len(x) * (1 + shares + bool(of_keys)),
            *(x, norms.query_gain, norms.row_gain, norms.key_gain, norms.key_bias),
            *(rotations_of(rotations), tokens, *(pool_of(arena, pool) for pool in pools), window),
            *(each.struct if each else NO_COMPRESSOR for each in (of_rows, of_keys)),
            *((means, self._arrivals), queries, rows),
            *(x.stride(0) // 8, float(norms.eps), float(norms.key_eps)),
        )
        for each in [] if fused else compressors:
            each.launch(runtime, rotations, tokens)
            rings.append((each.tail, each.x))
        return queries, rows, rings

    def _shares(self, ratio: int, tokens: int) -> int:
        """One SM takes 15 us to read the inputs of an entry of 128 tokens, so idle SMs help it."""
        fits = tokens * (1 + _SHARES) <= self._runtime.card.sm_count
        return _SHARES if ratio > PAGE_TOKENS and fits else 1


def store_rings(
    runtime: Runtime,
    rings: Sequence[tuple[Ring, Tensor]],
    arena: Arena,
    slot_tokens: Tensor,
    batch: Batch,
) -> None:
    if not rings:
        return
    given = [ring_of(arena, *each) for each in rings] + [NO_RING] * (3 - len(rings))
    counts = {True: 0 if batch.decoding else len(arena.snapshots), False: len(batch.rows)}
    for of_snapshots, count in counts.items():
        if count:
            each = 8 if count > 2 * runtime.card.sm_count and not of_snapshots else 1
            build = kernel("ops/mla/store_rings.cu", 256, TOKENS=each, SNAPSHOTS=of_snapshots)
            blocks, rest = -(-count // each) * len(rings), (arena.snapshots, arena.snapshot_count)
            runtime.launch(build, blocks, tokens_of(batch, slot_tokens), *given, len(rings), *rest)
