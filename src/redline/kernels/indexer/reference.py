"""The indexer on one whole sequence from position 0, in plain PyTorch: fp64 arithmetic."""

import torch
from torch import Tensor

from redline.kernels.latent.reference import rotate_end, rotate_start


def pick(
    queries: Tensor, weights: Tensor, most: int, rotations: Tensor, keys: Tensor, ratio: int
) -> Tensor:
    """As `SparseKernels.pick`, on the cached `keys`."""
    rotate = rotate_start if ratio == 1 else rotate_end
    heads = rotate(queries.view(*weights.shape, -1), rotations[: len(queries)])
    scores = ((heads @ keys.double().T).relu() * weights[..., None]).sum(1)
    picks = torch.full((len(queries), most), -1, dtype=torch.int32, device=queries.device)
    for position, row in enumerate(scores):
        best = row[: (position + 1) // ratio].argsort(descending=True, stable=True)[:most]
        picks[position, : len(best)] = best.sort().values
    return picks
