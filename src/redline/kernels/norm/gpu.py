import torch
from torch import Tensor

from redline.kernels.batch import Branch
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.routing.gpu import logit_slices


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
    _launch(runtime, residual, branch, weight, count, y, float(multiplier), float(eps))
    return y


def sum_branch(runtime: Runtime, branch: Branch, count: Tensor) -> Tensor:
    """The weighted sum alone: where other engines' expert layers end."""
    assert branch.weights is not None
    y = branch.values.new_empty(len(branch.weights), branch.values.shape[1])
    _launch(runtime, None, branch, None, count, y, 1.0, 0.0)
    return y


def _launch(
    runtime: Runtime,
    residual: Tensor | None,
    branch: Branch | None,
    weight: Tensor | None,
    count: Tensor,
    y: Tensor,
    *numbers: float,
) -> None:
    tokens, hidden = y.shape
    threads = min(768, -(-hidden // 256) * 32)
    values, shares, shared, logits = branch or (None, None, None, None)
    slices, pitch = logit_slices(logits)
    build = kernel(
        "norm/add_norm.cu",
        threads,
        HIDDEN=hidden,
        THREADS=threads,
        PARTS=0 if values is None else len(values) // tokens,
        WEIGHTED=shares is not None,
        SHARED=0 if shared is None else slices,
        NORM=residual is not None,
    )
    tensors = residual, values, shares, shared, logits, weight, count, y
    runtime.launch(build, tokens, *tensors, pitch, *numbers)
