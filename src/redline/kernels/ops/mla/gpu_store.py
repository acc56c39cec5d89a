"""Launches the kernels that write the cache of MLA and compressed attention."""

from collections.abc import Sequence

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
from redline.kernels.ops.compressor.gpu import NO_COMPRESSOR, Compressor
from redline.spec.layers.cache import Ring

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


def store_latents(
    runtime: Runtime,
    x: Tensor,
    norms: LatentNorms,
    rotations: Tensor,
    cache: SparseCache,
    batch: Batch,
    pooled: Sequence[tuple[Tensor, Compression]] = (),
    slot_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, list[tuple[Ring, Tensor]]]:
    (arena, layer), rank, has_key = cache, len(norms.query_gain), norms.key_gain is not None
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

    compressors = [
        Compressor(*given, arena, *where)
        for given, where in zip(pooled, layer.compressed, strict=False)
    ]
    blocks = len(x) * (1 + len(compressors))
    fused = compressors if batch.decoding and blocks <= 2 * runtime.card.sm_count else []
    of_rows, of_keys = (
        next((each.struct for each in fused if each.pool is pool), NO_COMPRESSOR)
        for pool in (layer.entries, layer.keys)
    )
    defines = {"RANK": rank, "NORMED": len(norms.row_gain), "HAS_KEY": has_key}
    defines |= format_defines("ROW", row) | format_defines("KEY", layer.keys and layer.keys.format)
    defines |= fused[0].defines if fused else {"RATIO": 1, "OVERLAP": 0, "LAYER_NORM": 0}
    defines["COMPRESS_ROWS"] = of_rows is not NO_COMPRESSOR
    defines["COMPRESS_KEYS"] = of_keys is not NO_COMPRESSOR
    warps = -(-rank // 256) + -(-row.width // 256) + has_key + 4 * bool(fused)
    threads = max(32 * warps, row.width * defines["COMPRESS_ROWS"])
    runtime.launch(
        kernel("ops/mla/store_latents.cu", threads, **defines),
        blocks if fused else len(x),
        *(x, norms.query_gain, norms.row_gain, norms.key_gain, norms.key_bias),
        *(
            rotations_of(rotations),
            tokens,
            pool_of(arena, layer.entries),
            pool_of(arena, layer.keys),
        ),
        *(window, of_rows, of_keys, queries, rows),
        *(x.stride(0) // 8, float(norms.eps), float(norms.key_eps)),
    )
    for each in [] if fused else compressors:
        each.launch(runtime, rotations, tokens)
        rings.append((each.tail, each.x))
    return queries, rows, rings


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
    blocks = {True: 0 if batch.decoding else len(arena.snapshots), False: len(batch.rows)}
    for of_snapshots, count in blocks.items():
        if count:
            build = kernel("ops/mla/store_rings.cu", 256, SNAPSHOTS=of_snapshots)
            rest = len(rings), arena.snapshots, arena.snapshot_count
            runtime.launch(build, count * len(rings), tokens_of(batch, slot_tokens), *given, *rest)
