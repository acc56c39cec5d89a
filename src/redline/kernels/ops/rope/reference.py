"""Rotary embedding and the cache write in plain PyTorch."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch, KvPages
from redline.kernels.ops.norm.reference import rms_norm
from redline.spec.step import PAGE_TOKENS


def rope_and_store(
    qkv: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    rotations: Tensor,
    cache: KvPages,
    batch: Batch,
) -> Tensor:
    """The rope and KV write of `Kernels.gqa_attend`, for the real tokens. Returns fp32 queries."""
    count = int(batch.count)
    _, kv_heads, _, head_dim = cache.keys.shape
    heads = qkv[:count].float().unflatten(1, (-1, head_dim))
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if norms is not None:
        queries, keys = rms_norm(queries, norms[0], eps), rms_norm(keys, norms[1], eps)
    angles = rotations[batch.positions[:count], None]
    pages, offsets = batch.slots[:count] // PAGE_TOKENS, batch.slots[:count] % PAGE_TOKENS
    _store(cache.keys, pages, offsets, _rotate(keys, angles), cache.key_scale)
    _store(cache.values, pages, offsets, values, cache.value_scale)
    return _rotate(queries, angles).flatten(1)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x[..., : angles.shape[-1]].double().chunk(2, -1)
    cos, sin = angles.chunk(2, -1)
    rest = x[..., angles.shape[-1] :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).float()


def _store(pool: Tensor, pages: Tensor, offsets: Tensor, x: Tensor, scale: float) -> None:
    if pool.dtype == torch.float8_e4m3fn:
        x = (x / scale).clamp(-448, 448)
    # The write goes through bytes, because not every device can index e4m3 tensors.
    pool.view(torch.uint8)[pages, :, offsets] = x.to(pool.dtype).contiguous().view(torch.uint8)
