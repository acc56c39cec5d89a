"""The tables of cosines and sines for rotary position embeddings."""

import math

import torch
from torch import Tensor

from redline.spec.layers.rope import Llama3Scaling, RopeSpec, YarnScaling


def rotation_table(rope: RopeSpec, positions: int) -> Tensor:
    """fp32 [positions, rotated dims]: the cosines, then the sines.

    Frequencies and angles are rounded to fp32, as they were in training. Exact angles would
    differ from those by up to 0.01 radians at position 100,000.
    """
    exponents = torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims
    frequencies = 1.0 / rope.theta**exponents
    if isinstance(rope.scaling, YarnScaling):
        frequencies = _yarn(frequencies, rope.theta, rope.scaling)
    elif rope.scaling:
        frequencies = _llama3(frequencies, rope.scaling)
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    table = torch.cat([angles.cos(), angles.sin()], dim=-1)
    return table.mul_(rope.scaling.magnitude) if isinstance(rope.scaling, YarnScaling) else table


def _yarn(frequencies: Tensor, theta: float, scaling: YarnScaling) -> Tensor:
    pairs = len(frequencies)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(scaling.original_context / (2 * math.pi * turns), theta)

    first, last = pair_that_makes(scaling.fast_turns), pair_that_makes(scaling.slow_turns)
    if scaling.whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    stretched = ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    return stretched * frequencies / scaling.factor + (1 - stretched) * frequencies


def _llama3(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    turns = scaling.original_context / (2 * math.pi / frequencies)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
