import torch
from torch import Tensor

from redline.kernels.batch import Branch
from redline.kernels.cuda.compiler import Kernel, kernel
from redline.kernels.cuda.runtime import Runtime


def add_norm(
    runtime: Runtime,
    residual: Tensor,
    branch: Branch | None,
    multiplier: float,
    weight: Tensor,
    eps: float,
    count: Tensor,
) -> Tensor:
    y = torch.empty_like(residual, dtype=torch.bfloat16)
    tensors = residual, *(branch or (None, None)), weight, count, y
    runtime.launch(_build(y, branch, norm=True), len(y), *tensors, float(multiplier), float(eps))
    return y


def sum_branch(runtime: Runtime, branch: Branch, count: Tensor) -> Tensor:
    """The weighted sum alone: where other engines' expert layers end."""
    assert branch.weights is not None
    y = branch.values.new_empty(len(branch.weights), branch.values.shape[1])
    runtime.launch(_build(y, branch, norm=False), len(y), None, *branch, None, count, y, 1.0, 0.0)
    return y


def _build(y: Tensor, branch: Branch | None, norm: bool) -> Kernel:
    tokens, hidden = y.shape
    threads = min(768, -(-hidden // 256) * 32)
    return kernel(
        "norm/add_norm.cu",
        threads,
        HIDDEN=hidden,
        THREADS=threads,
        PARTS=0 if branch is None else len(branch.values) // tokens,
        WEIGHTED=branch is not None and branch.weights is not None,
        NORM=norm,
    )
