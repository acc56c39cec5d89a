"""GEMMs in plain PyTorch: fp64 arithmetic on dequantized weights, fp32 results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from redline.kernels.formats import Matrix


def gemm(x: Tensor, parts: Sequence[Matrix], *, gated: bool = False, expert: int = 0) -> Tensor:
    """`parts` and `gated` are what `Kernels.pack` takes."""
    chosen = slice(expert, expert + 1)
    outputs = [x.double() @ part.select(chosen).dequantize()[0].double().T for part in parts]
    if gated:
        gate, up = outputs
        return (torch.nn.functional.silu(gate) * up).float()
    return torch.cat(outputs, 1).float()


def experts(x: Tensor, gate: Matrix, up: Matrix, down: Matrix, ids: Tensor) -> Tensor:
    """[tokens * k, hidden]: row t * k + j is expert ids[t, j] on token t, not yet weighted."""
    out = torch.zeros(*ids.shape, down.shape[1], device=x.device)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        hidden = gemm(x[tokens], [gate, up], gated=True, expert=expert)
        out[tokens, choices] = gemm(hidden, [down], expert=expert)
    return out.flatten(0, 1)
