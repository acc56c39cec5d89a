"""Sampling in plain PyTorch, one row of logits at a time, in fp64.

Tokens are ordered by logit, largest first, and then by id. Parameters are first rounded to fp32,
because that is how the kernels get them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from redline.kernels.ops.sampling.noise import gumbel_noise
from redline.spec.sampling import Sampling


def adjust(logits: Tensor, sampling: Sampling, generated: Sequence[int]) -> Tensor:
    """`logits` [vocab] after penalties, bias and the ban on stop ids, but before temperature."""
    x = logits.double().clone()
    tokens = torch.tensor(generated, dtype=torch.int64, device=x.device)
    counts = torch.bincount(tokens, minlength=len(x)).double()
    penalty = _fp32(sampling.repetition_penalty)
    x = torch.where(counts > 0, torch.where(x > 0, x / penalty, x * penalty), x)
    x -= counts * _fp32(sampling.frequency_penalty)
    x -= counts.clamp(max=1) * _fp32(sampling.presence_penalty)
    for token, bias in sampling.logit_bias:
        x[token] += _fp32(bias)
    if len(generated) < sampling.min_new_tokens:
        x[list(sampling.stop_ids)] = -torch.inf
    return x


def allowed(scaled: Tensor, sampling: Sampling) -> Tensor:
    """Which tokens pass top-k, top-p and min-p, given adjusted logits over the temperature."""
    ordered, ids = scaled.sort(descending=True, stable=True)
    probabilities = ordered.softmax(0)
    passes = probabilities >= _fp32(sampling.min_p) * probabilities[0]
    if sampling.top_k:
        passes[sampling.top_k :] = False
    if sampling.top_p < 1:
        passes &= probabilities.cumsum(0) - probabilities < _fp32(sampling.top_p)
    passes[0] = True
    return passes[ids.argsort()]


def sample(
    logits: Tensor,
    sampling: Sampling,
    generated: Sequence[int],
    position: int,
    mask: Tensor | None = None,
) -> int:
    """The token that follows `generated`, and will sit at `position`."""
    x = adjust(logits, sampling, generated)
    if sampling.grammar and mask is not None:
        tokens = torch.arange(len(x), device=x.device)
        x[(mask[tokens // 32] >> tokens % 32) & 1 == 0] = -torch.inf
    if _fp32(sampling.temperature) == 0:
        return int(x.argmax())
    x /= _fp32(sampling.temperature)
    noise = torch.from_numpy(gumbel_noise(sampling.seed, position, len(x))).to(x.device)
    return int((x + noise).masked_fill(~allowed(x, sampling), -torch.inf).argmax())


def logprobs(logits: Tensor) -> Tensor:
    return logits.double().log_softmax(0).float()


def _fp32(value: float) -> float:
    return float(np.float32(value))
