"""A delta-net layer on one whole sequence, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from redline.kernels.layer_weights import DeltaWeights
from redline.kernels.ops.norm.reference import rms_norm


def delta_net(inputs: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
    """The result of `Kernels.delta_net` for one request, from position 0.

    The output gates are always at the end of `inputs`, and the decay gates at the start of `gates`.
    """
    shape = weights.shape
    mixed, z = inputs.double().split([shape.channels, shape.values], 1)
    padded = functional.pad(mixed.T, (shape.conv_width - 1, 0))
    mixed = functional.silu(functional.conv1d(padded, weights.conv.double(), groups=len(padded))).T
    width = shape.key_heads * shape.key_dim
    queries, keys, values = mixed.split([width, width, shape.values], 1)

    def unit_heads(x: Tensor) -> Tensor:
        x = x.unflatten(1, (shape.key_heads, -1))
        x = x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        return x.repeat_interleave(shape.value_heads // shape.key_heads, 1)

    queries, keys = unit_heads(queries) * shape.key_dim**-0.5, unit_heads(keys)
    values = values.unflatten(1, (shape.value_heads, -1))
    a, b = gates.double().split([shape.decays, shape.value_heads], 1)
    a = (a + weights.rate_biases).unflatten(1, (shape.value_heads, -1))
    rates = weights.log_rates.double().exp()[:, None]
    if shape.channel_decay:
        kept = (-weights.max_decay * (rates * a).sigmoid()).exp()
    else:
        kept = (-rates * functional.softplus(a)).exp()

    state, outputs = values.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim), []
    for q, k, v, decay, beta in zip(queries, keys, values, kept, b.sigmoid(), strict=True):
        state = state * decay[:, :, None]
        change = beta[:, None] * (v - torch.einsum("hkv,hk->hv", state, k))
        state = state + k[:, :, None] * change[:, None]
        outputs.append(torch.einsum("hkv,hk->hv", state, q))
    normed = rms_norm(torch.stack(outputs), weights.gain, weights.eps).flatten(1)
    return (normed * (z.sigmoid() if weights.sigmoid_gate else functional.silu(z))).float()
