import math

import torch
from torch import Tensor

from redline.spec.shape import Llama3Scaling, ModelShape, YarnScaling


def rotation_table(shape: ModelShape, positions: int) -> Tensor:
    """fp32 [positions, rotated dims]: the cosines, then the sines.

    DeepSeek-V4 has two such tables, stacked: the second is for its layers with entries.

    Frequencies and angles are rounded to fp32, as they were in training. Exact angles would
    differ from those by up to 0.01 radians at position 100,000.
    """
    dims = shape.rope_dims
    exponents = torch.arange(0, dims, 2, dtype=torch.float32) / dims
    frequencies = 1.0 / shape.rope_theta**exponents
    if shape.rope_scaling:
        frequencies = _stretch(frequencies, shape.rope_scaling)
    if window := shape.window:
        second = 1.0 / window.compressed_theta**exponents
        if window.compressed_scaling:
            second = _yarn(second, window.compressed_theta, window.compressed_scaling)
        frequencies = torch.stack([frequencies, second])
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies[..., None, :]
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _yarn(frequencies: Tensor, theta: float, scaling: YarnScaling) -> Tensor:
    """Without YaRN's factor on the magnitude."""
    pairs = len(frequencies)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(scaling.original_context / (2 * math.pi * turns), theta)

    first = max(math.floor(pair_that_makes(scaling.fast_turns)), 0)
    last = min(math.ceil(pair_that_makes(scaling.slow_turns)), 2 * pairs - 1)
    stretched = ((torch.arange(pairs) - first) / (last - first or 1)).clamp(0, 1)
    return stretched * frequencies / scaling.factor + (1 - stretched) * frequencies


def _stretch(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    turns = scaling.original_context / (2 * math.pi / frequencies)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
