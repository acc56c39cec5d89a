import torch
from torch import Tensor

from redline.kernels.attention.work import PARTIALS, PREFILL_ROWS
from redline.kernels.batch import Batch, KvPages
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.spec.errors import CheckpointError
from redline.spec.step import PAGE_TOKENS

_HEAD_DIMS = 64, 128, 256
_MAX_GROUP = 16
_DECODE_WARPS = 4
_DECODE_RING_BYTES = 100_000  # leaves room for the next kernel's weights to arrive early
_MAX_STAGES, _BARRIER_BYTES = 16, 16
_STATIC_BYTES = 1024  # one flag, but the ring is aligned to this


def cache_defines(heads: int, cache: KvPages) -> dict[str, int]:
    _, kv_heads, _, head_dim = cache.keys.shape
    if head_dim not in _HEAD_DIMS or heads // kv_heads > _MAX_GROUP:
        raise CheckpointError(
            f"the GPU attention kernels take heads of size {_HEAD_DIMS} and up to {_MAX_GROUP} "
            f"query heads per key head, not size {head_dim} with {heads // kv_heads}; serve this "
            "model with --device cpu"
        )
    fp8 = cache.keys.dtype == torch.float8_e4m3fn
    return {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_DIM": head_dim, "FP8_CACHE": fp8}


class PagedAttention:
    """Owns the counters by which the blocks of one token find out which finished last."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._arrivals: dict[int, Tensor] = {}  # by key heads; zero between launches

    def __call__(self, queries: Tensor, cache: KvPages, scale: float, batch: Batch) -> Tensor:
        assert batch.work is not None
        runtime, card, work, pages = (
            self._runtime,
            self._runtime.card,
            batch.work,
            batch.tables.pages,
        )
        _, kv_heads, _, head_dim = cache.keys.shape
        heads = queries.shape[1] // head_dim
        defines = cache_defines(heads, cache)
        key_scale, value_scale = cache[2:] if defines["FP8_CACHE"] else (1.0, 1.0)
        inputs = queries, cache.keys, cache.values, pages
        numbers = pages.shape[1], float(scale * key_scale), float(value_scale)
        out = torch.empty_like(queries)

        if kv_heads not in self._arrivals:
            self._arrivals[kv_heads] = pages.new_zeros(PARTIALS * kv_heads)
        pitch = head_dim + 4
        partials = out.new_empty(
            (min(PARTIALS, len(work.decode)), heads, pitch), dtype=torch.float32
        )
        merging = _DECODE_WARPS * heads // kv_heads * pitch * 4
        stage_bytes = PAGE_TOKENS * head_dim * cache.keys.element_size() + 4 * 32 + _BARRIER_BYTES
        room = min(_DECODE_RING_BYTES, card.shared_bytes - merging - _STATIC_BYTES)
        stages = min(_MAX_STAGES, room // stage_bytes)
        runtime.launch(
            kernel("attention/decode.cu", (_DECODE_WARPS + 1) * 32, **defines),
            min(len(work.decode) * kv_heads, card.processors),
            *(*inputs, work.decode, work.decode_count),
            *(partials, self._arrivals[kv_heads], out, *numbers, stages),
            shared=stages * stage_bytes + merging,
        )

        if work.prefill is not None:
            keys = 128 if card.has_wgmma and head_dim <= 128 else 64
            parked = PREFILL_ROWS * head_dim * 2 if card.has_wgmma else 0
            stage_bytes = keys * head_dim * 2 + _BARRIER_BYTES
            stages = min(6, (card.shared_bytes - parked) // stage_bytes)
            runtime.launch(
                kernel("attention/prefill.cu", 384, KEYS=keys, WGMMA=card.has_wgmma, **defines),
                min(len(work.prefill) * kv_heads, card.processors),
                *(*inputs, work.prefill, work.prefill_count, out, *numbers, stages),
                shared=stages * stage_bytes + parked,
            )
        return out
