"""Hyper-connections in plain PyTorch: fp64 arithmetic, fp32 results."""

import torch
from torch import Tensor

from redline.kernels.layer_weights import HyperConnectionWeights
from redline.kernels.ops.norm.reference import rms_norm


def write(streams: Tensor, output: Tensor, coefficients: Tensor) -> Tensor:
    """The streams after attention or the MLP, whose `output` is [tokens, hidden]."""
    old = streams.double().view(len(streams), -1, output.shape[1])
    n = old.shape[1]
    written, mixed = coefficients.double().split([n, n * n], 1)
    kept = torch.einsum("tjk,tjd->tkd", mixed.unflatten(1, (n, n)), old)
    return (written[:, :, None] * output[:, None] + kept).flatten(1).float()


def read(streams: Tensor, weights: HyperConnectionWeights) -> tuple[Tensor, Tensor]:
    """The input of attention or the MLP, and the coefficients for `write`."""
    n, eps = weights.shape.count, weights.shape.eps
    normed = rms_norm(streams, streams.new_ones(streams.shape[1]), weights.norm_eps).double()
    kinds = (torch.arange(len(weights.offsets), device=streams.device) // n).clamp(max=2)
    logits = normed @ weights.projection.double().T * weights.scales[kinds] + weights.offsets
    taken, written, mixed = logits.tensor_split([n, 2 * n], 1)
    x = ((taken.sigmoid() + eps)[:, :, None] * streams.unflatten(1, (n, -1))).sum(1)
    if mixed.numel():
        mixed = mixed.unflatten(1, (n, n)).softmax(2) + eps
        for dim in [1, *[2, 1] * (weights.shape.rounds - 1)]:
            mixed = mixed / (mixed.sum(dim, keepdim=True) + eps)
    coefficients = torch.cat([2 * written.sigmoid(), mixed.flatten(1)], 1)
    return rms_norm(x, weights.gain, weights.norm_eps), coefficients.float()
