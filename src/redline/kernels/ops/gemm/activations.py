"""Gives a GEMM its input's prompt tokens in FP8, in the form of activations.cuh.

The kernel that writes the input may write that form too. Otherwise quantize.cu makes it, with the
same bits.
"""

import torch
from torch import Tensor

from redline.kernels.batch import has_prompt_range
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime

_THREADS = 256
_ATTRIBUTE = "_quantized"


def attach_quantized(x: Tensor, count: Tensor) -> Tensor | None:
    """The tensor that the writer of `x` must also fill, or None if no prompt token is in FP8.

    It lives as long as `x`, which must not change afterwards.
    """
    if not has_prompt_range(count):
        return None
    setattr(x, _ATTRIBUTE, attached := torch.empty_like(x))
    return attached


def quantized(runtime: Runtime, x: Tensor, count: Tensor) -> Tensor:
    if (attached := getattr(x, _ATTRIBUTE, None)) is not None:
        return attached
    assert x.is_contiguous() and x.dtype == torch.bfloat16
    y = torch.empty_like(x)
    chunks = 4 if x.numel() > 2**21 else 2  # of eight columns, for each thread
    blocks = -(-x.numel() // (8 * chunks * _THREADS))
    build = kernel("ops/gemm/quantize.cu", _THREADS, THREADS=_THREADS, CHUNKS=chunks)
    runtime.launch(build, blocks, x, y, count, x.shape[1])
    return y
