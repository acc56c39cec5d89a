"""Launches the GPU's GQA kernels: rope, decode and prefill."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch, KvPages, PickedBlocks
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Argument, Runtime
from redline.kernels.layer_weights import Rope
from redline.kernels.ops.attention import work
from redline.kernels.ops.attention.work import PARTIALS, PREFILL_ROWS
from redline.kernels.ops.rope.gpu import axes_defines
from redline.spec.errors import CheckpointError
from redline.spec.step import PAGE_TOKENS

_HEAD_DIMS = 64, 128, 256
_MAX_GROUP = 16
_ROPE_THREADS = 128
_DECODE_THREADS = 160
# A ring of over half an SM's shared memory keeps two blocks from landing on one SM while another
# idles. The rest lets the next kernel start loading its weights early.
_RING_BYTES = 116_000
_SHARING_STAGES = 3  # blocks share an SM only if each still gets this many stages
_SCORE_BYTES = 2 * 8 * PAGE_TOKENS * 4  # two pages of scores for eight heads
_MAX_STAGES, _BARRIER_BYTES = 16, 16
_STATIC_BYTES = 1024  # one flag, but the ring is aligned to this
_RESERVED_BYTES = 1024  # shared memory that CUDA keeps for each block


class PagedAttention:
    """Launches GQA. It owns the counters that tell a token's blocks which of them finished last."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._arrivals: dict[int, Tensor] = {}  # keyed by PARTS in decode.cu; zero between launches

    def __call__(
        self,
        qkv: Tensor,
        rope: Rope,
        cache: KvPages,
        scale: float,
        batch: Batch,
        picks: PickedBlocks | None = None,
    ) -> Tensor:
        """decode.cu does its own rope and KV write, so a step without picks may be one launch."""
        assert batch.work is not None
        out = qkv.new_empty(len(qkv), _heads(qkv, rope, cache) * cache.keys.shape[3])
        queries = None if batch.work.prefill is None else torch.empty_like(out)
        if batch.work.chained or picks:
            self.store(qkv, rope, cache, batch, queries)
        self._decode(out, qkv, rope, cache, scale, batch, picks)
        if queries is not None:
            self.prefill(out, queries, cache, scale, batch, qkv if rope.gated else None)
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
    ) -> None:
        """Attends for the batch's prompt tokens, which `store` must have rotated and cached."""
        assert batch.work is not None and batch.work.prefill is not None
        card, (_, kv_heads, _, head_dim) = self._runtime.card, cache.keys.shape
        fixed = PREFILL_ROWS * head_dim * 2 + _BARRIER_BYTES
        for keys in (128, 64, 32, 16)[0 if card.has_wgmma and head_dim <= 128 else 1 :]:
            stage_bytes = 2 * (keys * head_dim * 2 + _BARRIER_BYTES)
            if (stages := min(3, (card.shared_bytes - fixed) // stage_bytes)) > 1:
                break  # with a single stage, no copy would overlap the arithmetic
        defines = _defines(out.shape[1] // head_dim, cache, gated_qkv is not None)
        self._runtime.launch(
            kernel("ops/attention/prefill.cu", 384, KEYS=keys, WGMMA=card.has_wgmma, **defines),
            min(len(batch.work.prefill) * kv_heads, card.sm_count),
            *(queries, gated_qkv, cache.keys, cache.values, batch.tables.pages),
            *(batch.work.prefill, batch.work.prefill_count, out),
            *(batch.tables.pages.shape[1], *_scales(scale, cache), stages),
            shared=fixed + stages * stage_bytes,
        )

    def _decode(
        self,
        out: Tensor,
        qkv: Tensor,
        rope: Rope,
        cache: KvPages,
        scale: float,
        batch: Batch,
        picks: PickedBlocks | None,
    ) -> None:
        assert batch.work is not None
        card, items, pages = self._runtime.card, batch.work.decode, batch.tables.pages
        _, kv_heads, _, head_dim = cache.keys.shape
        heads, pitch = out.shape[1] // head_dim, head_dim + 8
        shares = work.head_shares(len(qkv), heads, kv_heads, head_dim)
        if (parts := kv_heads * shares) not in self._arrivals:
            self._arrivals[parts] = pages.new_zeros(PARTIALS * parts)
        partials = out.new_empty(min(PARTIALS, len(items)), heads, pitch, dtype=torch.float32)

        row_bytes, group = head_dim * cache.keys.element_size(), heads // parts
        fixed = group * (head_dim * 2 + 16) + 2 * row_bytes + -(-group // 8) * _SCORE_BYTES
        stage_bytes = PAGE_TOKENS * row_bytes + 4 * 32 + _BARRIER_BYTES
        for resident in range(work.resident_blocks(len(qkv), kv_heads, head_dim), 0, -1):
            mine = (card.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES
            capacity = min(_RING_BYTES, mine - fixed - _STATIC_BYTES)
            if (stages := min(_MAX_STAGES, capacity // stage_bytes)) >= _SHARING_STAGES:
                break
        defines = {"SHARES": shares, "RESIDENT": resident}
        defines |= _rope_defines(qkv, rope, cache, batch)
        if picks:
            defines |= {"PICKS": picks.blocks.shape[1], "BLOCK_TOKENS": picks.size}
        self._runtime.launch(
            kernel("ops/attention/decode.cu", _DECODE_THREADS, **defines),
            min(len(items) * parts, card.sm_count * resident),
            *_rope_arguments(qkv, rope, cache),
            *([images.entries] if (images := batch.tables.images) else ()),
            *([picks.blocks] if picks else ()),
            *(cache.keys, cache.values, pages, items, batch.work.decode_count),
            *(partials, self._arrivals[parts], out),
            *(pages.shape[1], *_scales(scale, cache), stages),
            shared=fixed + stages * stage_bytes,
        )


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
