import math

import torch
from torch import Tensor

from redline.spec.shape import Llama3Scaling, ModelShape


def rotation_table(shape: ModelShape, positions: int) -> Tensor:
    """fp32 [positions, rotated dims]: the cosines, then the sines.

    Frequencies and angles are rounded to fp32, as they were in training. Exact angles would
    differ from those by up to 0.01 radians at position 100,000.
    """
    dims = shape.head_dim - shape.unrotated_dims
    exponents = torch.arange(0, dims, 2, dtype=torch.float32) / dims
    frequencies = 1.0 / shape.rope_theta**exponents
    if shape.rope_scaling:
        frequencies = _stretch(frequencies, shape.rope_scaling)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _stretch(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    turns = scaling.original_context / (2 * math.pi / frequencies)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
