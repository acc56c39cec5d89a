"""Launches rope and the two attention kernels."""

import torch
from torch import Tensor

from redline.kernels.attention.work import PARTIALS, PREFILL_ROWS, head_shares
from redline.kernels.batch import Batch, KvPages, Rope
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Argument, Runtime
from redline.spec.errors import CheckpointError
from redline.spec.step import PAGE_TOKENS

_HEAD_DIMS = 64, 128, 256
_MAX_GROUP = 16
_ROPE_THREADS = 128
_DECODE_WARPS = 4
_DECODE_RING_BYTES = 100_000  # leaves room for the next kernel's weights to arrive early
_TWO_TEAMS_BYTES = 200_000  # of shared memory
_MAX_STAGES, _BARRIER_BYTES = 16, 16
_STATIC_BYTES = 1024  # one flag, but the ring is aligned to this


class PagedAttention:
    """Owns the counters by which the blocks of one token find out which finished last."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._arrivals: dict[int, Tensor] = {}  # by parts of a token; zero between launches

    def __call__(
        self, qkv: Tensor, rope: Rope, cache: KvPages, scale: float, batch: Batch
    ) -> Tensor:
        """Generated tokens rotate and cache themselves, so a plain decode step is one launch."""
        assert batch.work is not None
        out = qkv.new_empty(len(qkv), _heads(qkv, rope, cache) * cache.keys.shape[3])
        queries = None if batch.work.prefill is None else torch.empty_like(out)
        if batch.work.chained:
            self.store(qkv, rope, cache, batch, queries)
        self._decode(out, qkv, rope, cache, scale, batch)
        if queries is not None:
            self.prefill(out, queries, cache, scale, batch, qkv if rope.gated else None)
        return out

    def store(
        self, qkv: Tensor, rope: Rope, cache: KvPages, batch: Batch, queries: Tensor | None = None
    ) -> None:
        defines = _rope_defines(qkv, rope, cache)
        values = len(qkv) * (defines["HEADS"] + 2 * defines["KV_HEADS"]) * defines["HEAD_DIM"]
        self._runtime.launch(
            kernel("rope/rope.cu", _ROPE_THREADS, **defines),
            -(-values // (16 * _ROPE_THREADS)),
            *_rope_arguments(qkv, rope, cache),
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
        """For the batch's prompt tokens, once they are rotated and cached."""
        assert batch.work is not None and batch.work.prefill is not None
        card, (_, kv_heads, _, head_dim) = self._runtime.card, cache.keys.shape
        fixed = PREFILL_ROWS * head_dim * 2 + _BARRIER_BYTES
        for keys in (128, 64, 32)[0 if card.has_wgmma and head_dim <= 128 else 1 :]:
            stage_bytes = 2 * (keys * head_dim * 2 + _BARRIER_BYTES)
            if stages := min(3, (card.shared_bytes - fixed) // stage_bytes):
                break
        defines = _defines(out.shape[1] // head_dim, cache, gated_qkv is not None)
        self._runtime.launch(
            kernel("attention/prefill.cu", 384, KEYS=keys, WGMMA=card.has_wgmma, **defines),
            min(len(batch.work.prefill) * kv_heads, card.processors),
            *(queries, gated_qkv, cache.keys, cache.values, batch.tables.pages),
            *(batch.work.prefill, batch.work.prefill_count, out),
            *(batch.tables.pages.shape[1], *_scales(scale, cache), stages),
            shared=fixed + stages * stage_bytes,
        )

    def _decode(
        self, out: Tensor, qkv: Tensor, rope: Rope, cache: KvPages, scale: float, batch: Batch
    ) -> None:
        assert batch.work is not None
        card, work, pages = self._runtime.card, batch.work, batch.tables.pages
        _, kv_heads, _, head_dim = cache.keys.shape
        heads, pitch = out.shape[1] // head_dim, head_dim + 4
        shares = head_shares(len(qkv), heads, kv_heads, head_dim)
        if (parts := kv_heads * shares) not in self._arrivals:
            self._arrivals[parts] = pages.new_zeros(PARTIALS * parts)
        partials = out.new_empty(min(PARTIALS, len(work.decode)), heads, pitch, dtype=torch.float32)

        row_bytes, group = head_dim * cache.keys.element_size(), heads // parts
        fresh = group * (head_dim * 2 + 64) + 2 * row_bytes
        teams = 2 if group > 8 and card.shared_bytes >= _TWO_TEAMS_BYTES else 1
        fixed = min(group, 8) * teams * _DECODE_WARPS * pitch * 4 + fresh
        stage_bytes = PAGE_TOKENS * row_bytes + 4 * 32 + _BARRIER_BYTES
        defines = {"SHARES": shares, "TEAMS": teams, **_rope_defines(qkv, rope, cache)}
        room = min(teams * _DECODE_RING_BYTES, card.shared_bytes - fixed - _STATIC_BYTES)
        stages = max(1, min(_MAX_STAGES, room // stage_bytes))
        self._runtime.launch(
            kernel("attention/decode.cu", (teams * _DECODE_WARPS + 1) * 32, **defines),
            min(len(work.decode) * parts, card.processors),
            *_rope_arguments(qkv, rope, cache),
            *(cache.keys, cache.values, pages, work.decode, work.decode_count),
            *(partials, self._arrivals[parts], out),
            *(pages.shape[1], *_scales(scale, cache), stages),
            shared=fixed + stages * stage_bytes,
        )


def _heads(qkv: Tensor, rope: Rope, cache: KvPages) -> int:
    _, kv_heads, _, head_dim = cache.keys.shape
    return (qkv.shape[1] // head_dim - 2 * kv_heads) // (1 + rope.gated)


def _rope_defines(qkv: Tensor, rope: Rope, cache: KvPages) -> dict[str, int]:
    if (rotated := rope.rotations.shape[1]) % 16:
        raise CheckpointError(
            f"the GPU attention kernels rotate a multiple of 16 dimensions, not {rotated}; serve "
            "this model with --device cpu"
        )
    defines = _defines(_heads(qkv, rope, cache), cache, rope.gated)
    return {"NORM": bool(rope.norms), "ROTATED": rotated, **defines}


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
    """For the scores and for the result."""
    key_scale, value_scale = cache[2:] if _is_fp8(cache) else (1.0, 1.0)
    return float(scale * key_scale), float(value_scale)


def _rope_arguments(qkv: Tensor, rope: Rope, cache: KvPages) -> tuple[Argument, ...]:
    """The fields of `struct Rope`."""
    norms = rope.norms or (None, None)
    return qkv, *norms, rope.rotations, float(rope.eps), 1 / cache.key_scale, 1 / cache.value_scale
