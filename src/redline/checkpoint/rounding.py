"""Quantizes a matrix [N, K] of finite values to block FP8 or NVFP4: to nearest, ties to even."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from redline.kernels.formats import E2M1_VALUES, FP8_BLOCK, NVFP4_GROUP, Matrix
from redline.spec.errors import CheckpointError

_E4M3_MAX = 448.0
_E4M3_MIN = 2.0**-9
_E2M1_MAX = E2M1_VALUES[-1]
_SMALLEST_SCALE = 2.0**-100  # so that no scale or reciprocal is subnormal or infinite


def largest_magnitude(module: str, weight: Tensor) -> float:
    """Raises CheckpointError if a value is not finite."""
    largest = float(weight.abs().amax())
    if not math.isfinite(largest):
        raise CheckpointError(f"the weights of {module} hold NaN or infinity")
    return largest


def to_fp8(weight: Tensor) -> Matrix:
    """Scales are rounded up to bf16, which is how the GPU kernel holds them."""
    rows, columns = weight.shape
    padded = pad(weight.float(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
    blocks = padded.view(-1, FP8_BLOCK, padded.shape[1] // FP8_BLOCK, FP8_BLOCK)
    exact = (blocks.abs().amax(3).amax(1) / _E4M3_MAX).clamp(min=_SMALLEST_SCALE)
    scales = ((exact.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    values = (blocks / scales[:, None, :, None]).view(padded.shape)[:rows, :columns]
    return Matrix("fp8", values.to(torch.float8_e4m3fn).contiguous()[None], scales[None])


def to_nvfp4(weight: Tensor, largest: float) -> Matrix:
    """`largest` is the greatest magnitude in all the matrices that share the global scale."""
    rows, _ = weight.shape
    groups = weight.float().view(rows, -1, NVFP4_GROUP)
    magnitudes = groups.abs()
    factor = torch.tensor([largest], dtype=torch.float32) / (_E2M1_MAX * _E4M3_MAX)
    factor = factor.clamp(min=_SMALLEST_SCALE)
    scales = magnitudes.amax(2) / (_E2M1_MAX * factor)
    scales = scales.clamp(_E4M3_MIN, _E4M3_MAX).to(torch.float8_e4m3fn)
    magnitudes /= (scales.float() * factor)[..., None]
    # E2M1's values are 0.5 apart up to 2, 1 apart up to 4, and then 2 apart. So the code for a
    # magnitude m is the least of round(2m), round(m) + 2 and round(m / 2) + 4.
    codes = torch.minimum((magnitudes * 2).round_(), magnitudes.round().add_(2))
    codes = torch.minimum(codes, (magnitudes / 2).round_().add_(4)).clamp_(max=7).to(torch.uint8)
    codes = (codes | (groups < 0).to(torch.uint8) << 3).view(rows, -1, 2)
    return Matrix("nvfp4", (codes[..., 0] | codes[..., 1] << 4)[None], scales[None], factor)
