"""The indexer on one whole sequence from position 0, in plain PyTorch: fp64 arithmetic."""

import torch
from torch import Tensor

from redline.kernels.ops.rope.reference import rotate_end, rotate_start


def scores(queries: Tensor, weights: Tensor, rotations: Tensor, keys: Tensor, ratio: int) -> Tensor:
    """The scores [tokens, entries], including entries that a token cannot see yet."""
    rotate = rotate_start if ratio == 1 else rotate_end
    heads = rotate(queries.view(*weights.shape, -1), rotations[: len(queries)])
    columns, pairs = keys.double().T, zip(heads, weights.double(), strict=True)
    return torch.stack([weight @ (query @ columns).relu() for query, weight in pairs])


def index_topk(
    queries: Tensor, weights: Tensor, k: int, rotations: Tensor, keys: Tensor, ratio: int
) -> Tensor:
    """The result of `Kernels.index_topk` on the cached `keys`."""
    picks = torch.full((len(queries), k), -1, dtype=torch.int32, device=queries.device)
    for position, row in enumerate(scores(queries, weights, rotations, keys, ratio)):
        best = row[: (position + 1) // ratio].argsort(descending=True, stable=True)[:k]
        picks[position, : len(best)] = best.sort().values
    return picks
