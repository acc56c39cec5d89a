"""Sparse attention on one whole sequence from position 0, in plain PyTorch: fp64 arithmetic."""

import torch
from torch import Tensor
from torch.nn import functional

from redline.kernels.layer_weights import LatentNorms
from redline.kernels.ops.norm.reference import rms_norm
from redline.kernels.ops.rope.reference import rotate_end, rotate_start
from redline.spec.layers.cache import RowFormat


def to_bytes(x: Tensor, row: RowFormat) -> Tensor:
    """Encodes rows in the cache's format, as uint8 [rows, row bytes]. Padding is zero."""
    x = x.float()
    if row.item_bytes > 1:
        return (x.bfloat16() if row.item_bytes == 2 else x).contiguous().view(torch.uint8)
    blocks = x[:, : row.coded].split(row.block, 1)
    scales = (torch.stack([block.abs().amax(1) for block in blocks], 1) / 448).clamp(min=2**-40)
    stored = scales
    if row.scale_bytes == 1:
        scales = scales.double().log2().ceil().exp2().float()
        stored = scales.to(torch.float8_e8m0fnu)
    scaled = torch.cat([block / scales[:, [i]] for i, block in enumerate(blocks)], 1)
    parts = scaled.clamp(-448, 448).to(torch.float8_e4m3fn), stored
    start = torch.cat([part.view(torch.uint8) for part in parts], 1)
    end = x[:, row.coded :].bfloat16().flatten().view(torch.uint8)
    start = functional.pad(start, (0, row.uncoded_at - start.shape[1]))
    return torch.cat([start, end.view(len(x), row.nbytes - row.uncoded_at)], 1)


def from_bytes(data: Tensor, row: RowFormat) -> Tensor:
    def values(first: int, count: int, dtype: torch.dtype) -> Tensor:
        part = data[:, first : first + count * dtype.itemsize]
        return part.flatten().clone().view(dtype).view(len(data), count).float()

    if row.item_bytes > 1:
        return values(0, row.width, torch.bfloat16 if row.item_bytes == 2 else torch.float32)
    scale_type = torch.float32 if row.scale_bytes == 4 else torch.float8_e8m0fnu
    scales = values(row.coded, -(-row.coded // row.block), scale_type)
    scales = scales.repeat_interleave(row.block, 1)[:, : row.coded]
    uncoded = values(row.uncoded_at, row.width - row.coded, torch.bfloat16)
    return torch.cat([values(0, row.coded, torch.float8_e4m3fn) * scales, uncoded], 1)


def latents(x: Tensor, norms: LatentNorms, width: int, rotations: Tensor) -> list[Tensor]:
    """What `store_latents` makes: the query's latent, the row of `width`, and any index key."""
    angles, rank, normed = rotations[: len(x)], len(norms.query_gain), len(norms.row_gain)
    query, row, plain, key = x.float().tensor_split([rank, rank + normed, rank + width], 1)
    row = torch.cat([rms_norm(row, norms.row_gain, norms.eps), plain], 1)
    results = [rms_norm(query, norms.query_gain, norms.eps), rotate_end(row, angles)]
    if norms.key_gain is not None:
        key = functional.layer_norm(
            key, key.shape[1:], norms.key_gain, norms.key_bias, norms.key_eps
        )
        results.append(rotate_start(key, angles))
    return [result.float() for result in results]


def picked(picks: Tensor, entries: int) -> Tensor:
    """Whether each token picked each entry."""
    marks = picks.new_zeros(len(picks), 1 + entries, dtype=torch.bool)
    return marks.scatter_(1, picks.long() + 1, True)[:, 1:]


def mla_attend(
    absorbed: Tensor,
    queries: Tensor,
    picks: Tensor,
    scale: float,
    rotations: Tensor,
    rows: Tensor,
    pool: int = 1,
) -> Tensor:
    """The result of `Kernels.mla_attend` for the last tokens of the cached `rows`."""
    tokens, dims = len(queries), rotations.shape[1]
    absorbed = absorbed.double().view(tokens, -1, rows.shape[1] - dims)
    heads = queries.view(tokens, absorbed.shape[1], -1)
    ends = rotate_end(heads, rotations[:tokens])[..., heads.shape[2] - dims :]
    numbers = torch.arange(len(rows), device=rows.device)
    lengths = numbers[-tokens:, None] + 1
    in_tail = (numbers >= lengths - lengths % pool) & (numbers < lengths)
    seen = picked(picks, len(rows))[:, numbers // pool] | in_tail
    scores = torch.cat([absorbed, ends], 2) @ rows.double().T * scale
    weights = scores.where(seen[:, None], -torch.inf).softmax(2)
    return (weights @ rows[:, : absorbed.shape[2]].double()).flatten(1).float()


def compressed_attend(
    queries: Tensor,
    rows: Tensor,
    picks: Tensor,
    sinks: Tensor,
    window: int,
    eps: float,
    scale: float,
    rotations: Tensor,
    entries: Tensor,
) -> Tensor:
    """The result of `Kernels.compressed_attend`. Without an indexer, pick all visible entries."""
    (tokens, width), angles = rows.shape, rotations[: len(rows)]
    heads = rms_norm(queries.view(tokens, -1, width), rows.new_ones(width), eps)
    positions = torch.arange(tokens, device=rows.device)
    ages = positions[:, None] - positions
    seen = torch.cat([(ages >= 0) & (ages < window), picked(picks, len(entries))], 1)
    keys = torch.cat([rows, entries]).double()
    scores = (rotate_end(heads, angles) @ keys.T * scale).where(seen[:, None], -torch.inf)
    weights = torch.cat([scores, sinks.expand(tokens, -1)[..., None]], 2).softmax(2)[..., :-1]
    return rotate_end(weights @ keys, angles, -1).flatten(1).float()
