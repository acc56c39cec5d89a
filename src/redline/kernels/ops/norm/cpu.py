"""The residual update and RMS norm on the CPU."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.jit.compiler import Floats, at, given, kernel
from redline.kernels.jit.simd import rms_norm
from redline.kernels.jit.threads import ThreadTeam


class _Norm(NamedTuple):
    out: Floats
    residual: Floats
    values: Floats
    weights: Floats
    gain: Floats
    k: int
    width: int
    multiplier: float
    eps: float


@kernel(_Norm)
def norm_kernel(jobs: Any, token: int, scratch: Any) -> None:
    job = jobs[0]
    residual = at(job.residual, token * job.width)
    if given(job.values):
        for i in range(job.width):
            scratch[i] = 0
        for row in range(token * job.k, (token + 1) * job.k):
            weight = job.weights[row] if given(job.weights) else np.float32(1)
            if weight == 0:
                continue
            values = at(job.values, row * job.width)
            for i in range(job.width):
                scratch[i] += weight * values[i]
        for i in range(job.width):
            residual[i] += np.float32(job.multiplier) * scratch[i]
    rms_norm(at(job.out, token * job.width), residual, job.gain, job.width, job.eps)


def add_norm(
    team: ThreadTeam,
    residual: Tensor,
    branch: BlockOutput | None,
    multiplier: float,
    gain: Tensor,
    eps: float,
) -> Tensor:
    tokens, width = residual.shape
    values, weights = branch[:2] if branch else (None, None)
    k = 1 if weights is None else weights.shape[1]
    if gain.shape != (width,) or (values is not None and values.shape != (tokens * k, width)):
        raise ValueError(f"the branch and the weight must match a residual of {tokens} x {width}")
    out = torch.empty_like(residual)
    job = _Norm(out, residual, values, weights, gain, k, width, multiplier, eps)
    team.run(norm_kernel, job, tokens, width)
    return out


@np.errstate(all="ignore")
def sum_block_output(branch: BlockOutput) -> Tensor:
    """NumPy adds whole parts one by one, so a value's bits do not depend on the batch size."""
    values, width = branch.values.numpy(), branch.values.shape[1]
    if branch.weights is None:
        parts = values.reshape(branch.ranks, len(values) // branch.ranks, width)
    else:
        weights = branch.weights.numpy()[..., None]
        weighted = weights * values.reshape(*weights.shape[:2], width)
        parts = np.where(weights == 0, np.float32(0), weighted).swapaxes(0, 1)
    total = parts[0].copy()
    for part in parts[1:]:
        total += part
    return torch.from_numpy(total)
