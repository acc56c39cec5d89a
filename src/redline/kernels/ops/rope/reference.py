"""Rotary embedding and the cache write in plain PyTorch."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch, KvPages, Tables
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
    angles = find_angles(rotations, batch.tables, batch.rows[:count], batch.positions[:count])
    angles = angles[:, None]
    pages, offsets = batch.slots[:count] // PAGE_TOKENS, batch.slots[:count] % PAGE_TOKENS
    _store(cache.keys, pages, offsets, _rotate(keys, angles), cache.key_scale)
    _store(cache.values, pages, offsets, values, cache.value_scale)
    return _rotate(queries, angles).flatten(1)


def find_angles(rotations: Tensor, tables: Tables, rows: Tensor, positions: Tensor) -> Tensor:
    """[tokens, dims]: the cosines and sines of these positions, on rope's three axes."""
    if not (images := tables.images):
        return rotations[positions]
    entries = images.entries[rows].long()
    found = (entries[..., 0] <= positions[:, None]).int().argmax(1)
    tokens = torch.arange(len(rows), device=rows.device)
    start, end, columns, shift = entries[tokens, found].T
    time = start - entries.roll(-1, 1)[tokens, found, 3]
    index, columns = positions - start, columns.clamp(min=1)
    in_image = torch.stack([time, time + index // columns, time + index % columns], 1)
    axes = torch.where((positions < end)[:, None], in_image, (positions - shift)[:, None])
    axis_of_pair = axes.new_zeros(rotations.shape[1] // 2)
    for axis, pairs in enumerate(images.axis_pairs, 1):
        axis_of_pair[axis : 3 * pairs : 3] = axis
    return rotations.gather(0, axes[:, axis_of_pair].repeat(1, 2))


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


def rotate_end(x: Tensor, angles: Tensor, direction: int = 1) -> Tensor:
    """`x` is [tokens, ..., width], and `angles` has each token's row of the rotations."""
    if not angles.shape[1]:
        return x.double()
    rest, pairs = x.double().tensor_split([x.shape[-1] - angles.shape[1]], -1)
    cos, sin = angles.double().view(len(x), *[1] * (x.ndim - 2), angles.shape[1]).chunk(2, -1)
    numbers = torch.complex(pairs[..., 0::2], pairs[..., 1::2])
    rotated = torch.view_as_real(numbers * torch.complex(cos, direction * sin))
    return torch.cat([rest, rotated.flatten(-2)], -1)


def rotate_start(x: Tensor, angles: Tensor) -> Tensor:
    start, rest = x.double().tensor_split([angles.shape[1]], -1)
    return torch.cat([rotate_end(start, angles), rest], -1)
