"""Launches the GPU's GQA kernels: rope, decode, decode_group and prefill."""

import dataclasses

import torch
from torch import Tensor

from redline.kernels.batch import Batch, KvPages, PickedBlocks
from redline.kernels.cuda.compiler import Kernel, kernel
from redline.kernels.cuda.runtime import Argument, Card, Runtime, TensorMap
from redline.kernels.layer_weights import Rope
from redline.kernels.ops.attention import work
from redline.kernels.ops.attention.work import PREFILL_ROWS
from redline.kernels.ops.gemm.activations import attach_quantized
from redline.kernels.ops.rope.gpu import axes_defines
from redline.spec.errors import CheckpointError
from redline.spec.step import PAGE_TOKENS

_HEAD_DIMS = 64, 128, 256
_MAX_GROUP = 16
_ROPE_THREADS = 128
_BARRIER_BYTES = 16
# A decode ring of over half an SM's shared memory keeps two blocks from landing on one SM while
# another idles. The rest lets the next kernel start loading its weights early.
_RING_BYTES = 135_000
_MAX_STAGES = 12
_WEIGHTS_BYTES, _SOFTMAX_BYTES = 2304, 768  # `Weights`, and `tops` and `totals`: decode_block.cuh
_GROUP_LOADERS, _GROUP_STAGES = 128, 8
_MERGE_THREADS, _MERGE_BLOCKS_PER_SM = 128, 4
_MERGE_OVERREAD = 8  # slots past a token's last that merge_partials.cu may load, and ignores
# Longer splits fill the GPU worse with few tokens, and shorter ones spend more time on their sums.
_PREFILL_SPLIT_KEYS = 8192
_SHARED_ITEMS_PER_SM, _PREFILL_WARPS, _UNIT_QUEUE_BYTES = 2, 8, 256  # see prefill_work.cuh


class PagedAttention:
    """Launches GQA. It owns the counters through which the blocks of prefill.cu share work."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._counters: dict[int, Tensor] = {}  # by the number of slots; zero between launches

    def __call__(
        self,
        qkv: Tensor,
        rope: Rope,
        cache: KvPages,
        scale: float,
        batch: Batch,
        picks: PickedBlocks | None = None,
    ) -> Tensor:
        """If no token attends to another of the step, decode.cu does its own rope and KV write."""
        assert batch.work is not None
        out = qkv.new_empty(len(qkv), _heads(qkv, rope, cache) * cache.keys.shape[3])
        if not batch.work.complete:
            out.zero_()
        queries = torch.empty_like(out) if batch.work.chained or picks else None
        if queries is not None:
            self.store(qkv, rope, cache, batch, queries)
        self._decode(out, qkv, queries, rope, cache, scale, batch, picks)
        if batch.work.prefill is not None:
            assert queries is not None
            masks = None
            if picks:
                reach = work.masked_tokens(picks.blocks.shape[1] * picks.size)
                masks = mask_picks(self._runtime, picks, reach, batch)
            self.prefill(out, queries, cache, scale, batch, qkv if rope.gated else None, masks)
        return out

    def store(
        self, qkv: Tensor, rope: Rope, cache: KvPages, batch: Batch, queries: Tensor | None = None
    ) -> None:
        defines, images = _rope_defines(qkv, rope, cache, batch), batch.tables.images
        values = len(qkv) * (defines["HEADS"] + 2 * defines["KV_HEADS"]) * defines["HEAD_DIM"]
        self._runtime.launch(
            kernel("ops/rope/rope.cu", _ROPE_THREADS, **defines),
            -(-values // (16 * _ROPE_THREADS)),
            *_rope_arguments(qkv, rope, cache),
            *((images.entries, batch.rows) if images else ()),
            *(batch.count, batch.positions, batch.slots, queries, cache.keys, cache.values),
        )

    def prefill(
        self,
        out: Tensor,
        queries: Tensor,
        cache: KvPages,
        scale: float,
        batch: Batch,
        gated_qkv: Tensor | None = None,
        masks: Tensor | None = None,
    ) -> None:
        """Attends for the batch's prompt tokens, which `store` must have rotated and cached."""
        assert batch.work is not None and batch.work.prefill is not None
        assert cache.keys.is_contiguous()
        card, (_, kv_heads, _, head_dim) = self._runtime.card, cache.keys.shape
        fixed = PREFILL_ROWS * head_dim * 2 + _BARRIER_BYTES + _UNIT_QUEUE_BYTES
        for keys in (128, 64, 32, 16)[0 if card.has_wgmma and head_dim <= 128 else 1 :]:
            stage_bytes = 2 * (keys * head_dim * 2 + _BARRIER_BYTES)
            spare = keys * head_dim * 2 if card.has_wgmma and _is_fp8(cache) else 0  # SPARE_BYTES
            if (stages := min(3, (card.shared_bytes - fixed - spare) // stage_bytes)) > 1:
                break  # with a single stage, no copy would overlap the arithmetic
        defines = _defines(out.shape[1] // head_dim, cache, gated_qkv is not None)
        defines |= {} if masks is None else {"MASK_WORDS": masks.shape[1]}
        # With picks, or in the last layer, this kernel does not write every prompt token.
        quantizes = masks is None and batch.work.complete and head_dim >= 128
        quantized = attach_quantized(out, batch.count) if quantizes else None
        defines |= {"QUANTIZES": quantized is not None}
        items, pages = batch.work.prefill, batch.tables.pages
        entries = -(-_SHARED_ITEMS_PER_SM * card.sm_count // kv_heads)
        defines |= {"KEYS": keys, "STAGES": stages, "WGMMA": card.has_wgmma}
        defines |= {"SPLIT_KEYS": _PREFILL_SPLIT_KEYS, "SHARED_ENTRIES": entries}
        if (slots := card.sm_count + entries * kv_heads) not in self._counters:
            self._counters[slots] = pages.new_zeros(1 + slots * _PREFILL_WARPS)
        partials = out.new_empty(slots, PREFILL_ROWS, head_dim + 8, dtype=torch.float32)
        box = PAGE_TOKENS, min(128, head_dim * cache.keys.itemsize)  # only Hopper's bf16 uses them
        boxes = (TensorMap.of(pool.view(-1, head_dim), *box, swizzled=True) for pool in cache[:2])
        splits = -(-pages.shape[1] * PAGE_TOKENS // _PREFILL_SPLIT_KEYS)
        self._runtime.launch(
            kernel("ops/attention/prefill.cu", 384, **defines),
            min(len(items) * kv_heads * splits, card.sm_count),
            *(*boxes, cache.keys, cache.values, queries, gated_qkv, pages),
            *(items, batch.work.prefill_count, partials, self._counters[slots], out, quantized),
            *(pages.shape[1], *_scales(scale, cache), masks),
            shared=fixed + spare + stages * stage_bytes,
        )

    def _decode(
        self,
        out: Tensor,
        qkv: Tensor,
        queries: Tensor | None,
        rope: Rope,
        cache: KvPages,
        scale: float,
        batch: Batch,
        picks: PickedBlocks | None,
    ) -> None:
        assert batch.work is not None
        card, items, pages = self._runtime.card, batch.work.decode, batch.tables.pages
        _, kv_heads, _, head_dim = cache.keys.shape
        heads, tokens = out.shape[1] // head_dim, work.places_in(items.shape[1])
        defines = _defines(heads, cache, rope.gated)
        defines |= {"MAX_SPLITS": work.max_splits(kv_heads), "TOKENS": tokens}
        if picks:
            defines |= {"PICKS": picks.blocks.shape[1], "BLOCK_TOKENS": picks.size}
        slots = work.max_partials(len(qkv)) + _MERGE_OVERREAD
        listed = items, batch.work.decode_count
        results = out.new_empty(slots, out.shape[1]), pages.new_empty(slots, heads, 2), out
        scales = _scales(scale, cache)
        blocks = min(len(items), work.decode_width(card.sm_count, kv_heads)) * kv_heads
        common = pages, *listed, *results, pages.shape[1], *scales

        if tokens > 1:
            build, shared = _group_kernel(card, defines)
            pools = cache[:2] if _is_fp8(cache) else map(_transposed_boxes, cache[:2])
            self._runtime.launch(build, blocks, *pools, queries, qkv, *common, shared=shared)
        else:
            fused, images = queries is None, batch.tables.images
            rotary = _rope_defines(qkv, rope, cache, batch) if fused else {"NORM": 0, "ROTATED": 0}
            build, shared, stages = _single_kernel(card, defines | rotary | {"FUSED_ROPE": fused})
            self._runtime.launch(
                build,
                blocks,
                *_rope_arguments(qkv, rope, cache),
                *(images.entries if images else None, queries, picks.blocks if picks else None),
                *(*cache[:2], *common, stages),
                shared=shared,
            )
        self._runtime.launch(  # a thread takes a pair of outputs
            kernel("ops/attention/merge_partials.cu", _MERGE_THREADS, **defines),
            min(-(-out.numel() // (2 * _MERGE_THREADS)), _MERGE_BLOCKS_PER_SM * card.sm_count),
            *(qkv, *listed, *results, len(items), scales[1]),
        )


def _single_kernel(card: Card, defines: dict[str, int]) -> tuple[Kernel, int, int]:
    """decode.cu, its bytes of shared memory, and its stages."""
    head_dim, fp8 = defines["HEAD_DIM"], defines["FP8_CACHE"]
    fixed = 2 * (_WEIGHTS_BYTES + _BARRIER_BYTES) + _SOFTMAX_BYTES
    if defines["FUSED_ROPE"]:
        fixed += defines["HEADS"] // defines["KV_HEADS"] * (2 * head_dim + 16 * (1 + fp8))
    stage_bytes = PAGE_TOKENS * head_dim * (2 - fp8) + 128 + 2 * _BARRIER_BYTES
    stages = min(_MAX_STAGES, min(_RING_BYTES, card.shared_bytes - fixed) // stage_bytes)
    build = kernel("ops/attention/decode.cu", 160 + min(head_dim, 128), **defines)
    return build, fixed + stages * stage_bytes, stages


def _group_kernel(card: Card, defines: dict[str, int]) -> tuple[Kernel, int]:
    """decode_group.cu, and its bytes of shared memory."""
    tokens, row_bytes = defines["TOKENS"], 2 * defines["HEAD_DIM"]
    fixed, stage_bytes = tokens * _MAX_GROUP * row_bytes, PAGE_TOKENS * row_bytes + _BARRIER_BYTES
    stages = min(_GROUP_STAGES, (card.shared_bytes - fixed) // stage_bytes)
    stages -= stages % 2 * defines["FP8_CACHE"]
    own = {"STAGES": stages, "WGMMA": card.has_wgmma}
    build = kernel("ops/attention/decode_group.cu", 32 * tokens + _GROUP_LOADERS, **defines | own)
    return build, fixed + stages * stage_bytes


def _transposed_boxes(pool: Tensor) -> TensorMap:
    boxes = TensorMap.of(pool.view(-1, pool.shape[3]), PAGE_TOKENS, 128, swizzled=True)
    return dataclasses.replace(boxes, transposed=True)


def _heads(qkv: Tensor, rope: Rope, cache: KvPages) -> int:
    _, kv_heads, _, head_dim = cache.keys.shape
    return (qkv.shape[1] // head_dim - 2 * kv_heads) // (1 + rope.gated)


def _rope_defines(qkv: Tensor, rope: Rope, cache: KvPages, batch: Batch) -> dict[str, int]:
    if (rotated := rope.rotations.shape[1]) % 16:
        raise CheckpointError(
            f"the GPU attention kernels rotate a multiple of 16 dimensions, not {rotated}; serve "
            "this model with --device cpu"
        )
    defines = _defines(_heads(qkv, rope, cache), cache, rope.gated)
    return {"NORM": bool(rope.norms), "ROTATED": rotated, **defines, **axes_defines(batch.tables)}


def _defines(heads: int, cache: KvPages, gated: bool) -> dict[str, int]:
    _, kv_heads, _, head_dim = cache.keys.shape
    if head_dim not in _HEAD_DIMS or heads // kv_heads > _MAX_GROUP:
        raise CheckpointError(
            f"the GPU attention kernels take heads of size {_HEAD_DIMS} and up to {_MAX_GROUP} "
            f"query heads per key head, not size {head_dim} with {heads // kv_heads}; serve this "
            "model with --device cpu"
        )
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_DIM": head_dim}
    sizes |= {} if cache.keys.is_contiguous() else {"SPACED": True}
    return {**sizes, "FP8_CACHE": _is_fp8(cache), "GATED": gated}


def _is_fp8(cache: KvPages) -> bool:
    return cache.keys.dtype == torch.float8_e4m3fn


def _scales(scale: float, cache: KvPages) -> tuple[float, float]:
    """The factors for the scores and for the result, including an FP8 cache's scales."""
    key_scale, value_scale = cache[2:] if _is_fp8(cache) else (1.0, 1.0)
    return float(scale * key_scale), float(value_scale)


def _rope_arguments(qkv: Tensor, rope: Rope, cache: KvPages) -> tuple[Argument, ...]:
    """The fields of `struct Rope`."""
    norms = rope.norms or (None, None)
    return qkv, *norms, rope.rotations, float(rope.eps), 1 / cache.key_scale, 1 / cache.value_scale


def mask_picks(runtime: Runtime, picks: PickedBlocks, reach: int, batch: Batch) -> Tensor:
    """int32 [tokens, words], for the tokens at positions below `reach`."""
    (tokens, k), size = picks.blocks.shape, picks.size
    words = -(-reach // (32 * size))
    masks = picks.blocks.new_empty(tokens, max(1, words))
    sizes = {"PICKS": k, "BLOCK_TOKENS": size, "MASK_WORDS": masks.shape[1]}
    build = kernel("ops/attention/mask_picks.cu", 128, **sizes)
    runtime.launch(build, tokens, picks.blocks, batch.count, batch.positions, masks)
    return masks
