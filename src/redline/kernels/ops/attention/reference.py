"""Paged causal attention in plain PyTorch: fp64 arithmetic, fp32 results."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch, KvPages, PickedBlocks
from redline.spec.step import PAGE_TOKENS


def attend(
    queries: Tensor, cache: KvPages, scale: float, batch: Batch, picks: PickedBlocks | None = None
) -> Tensor:
    """The attention part of `Kernels.gqa_attend`, for the batch's real tokens."""
    count = int(batch.count)
    _, kv_heads, _, head_dim = cache.keys.shape
    grouped = queries[:count].double().unflatten(1, (kv_heads, -1, head_dim))
    out = torch.empty_like(grouped)
    for row in batch.rows[:count].unique().tolist():
        (tokens,) = torch.where(batch.rows[:count] == row)
        positions = batch.positions[tokens]
        length = int(positions.max()) + 1
        pages = batch.tables.pages[row, : -(-length // PAGE_TOKENS)]
        keys = _read(cache.keys, pages, cache.key_scale)[:, :length]
        values = _read(cache.values, pages, cache.value_scale)[:, :length]
        scores = torch.einsum("thgd,hpd->hgtp", grouped[tokens], keys) * scale
        at = torch.arange(length, device=queries.device)
        seen = at <= positions[:, None]
        if picks:
            picked = torch.stack([torch.isin(at // picks.size, b) for b in picks.blocks[tokens]])
            seen &= picked | (at // picks.size == (positions[:, None] + 1) // picks.size)
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        out[tokens] = torch.einsum("hgtp,hpd->thgd", weights, values)
    return out.flatten(1).float()


def _read(pool: Tensor, pages: Tensor, scale: float) -> Tensor:
    """A request's keys or values, as [kv heads, positions, head dim]."""
    x = pool.view(torch.uint8)[pages].view(pool.dtype).double().transpose(0, 1).flatten(1, 2)
    return x * scale if pool.dtype == torch.float8_e4m3fn else x
