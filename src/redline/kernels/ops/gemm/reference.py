"""GEMMs in plain PyTorch: fp64 arithmetic on dequantized weights, fp32 results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from redline.kernels.formats import FP8_BLOCK, Matrix


def in_fp8(x: Tensor, prompts: slice | Tensor) -> Tensor:
    """x in fp32, with the rows `prompts` rounded to e4m3 under one scale for every 128 columns."""
    groups = x[prompts].float().unflatten(1, (-1, FP8_BLOCK))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-10) * (1 / 448)
    codes = (groups * scales.reciprocal()).to(torch.float8_e4m3fn)
    rounded = x.to(torch.float32, copy=True)
    rounded[prompts] = (codes.float() * scales).flatten(1)
    return rounded


def gemm(x: Tensor, parts: Sequence[Matrix], *, gated: bool = False, expert: int = 0) -> Tensor:
    """`parts` and `gated` are what `Kernels.pack` takes."""
    chosen = slice(expert, expert + 1)
    outputs = [x.double() @ part.select(chosen).dequantize()[0].double().T for part in parts]
    if gated:
        gate, up = outputs
        return (torch.nn.functional.silu(gate) * up).float()
    return torch.cat(outputs, 1).float()


def experts(
    x: Tensor, gate: Matrix, up: Matrix, down: Matrix, ids: Tensor, prompts: slice | None = None
) -> Tensor:
    """[tokens * k, hidden]: row t * k + j is expert ids[t, j] on token t, not yet weighted.

    The tokens `prompts` have the inputs of both GEMMs rounded to FP8.
    """
    out = torch.zeros(*ids.shape, down.shape[1], device=x.device)
    x = in_fp8(x, prompts) if prompts else x
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        hidden = gemm(x[tokens], [gate, up], gated=True, expert=expert)
        if prompts:
            hidden = in_fp8(hidden, (prompts.start <= tokens) & (tokens < prompts.stop))
        out[tokens, choices] = gemm(hidden, [down], expert=expert)
    return out.flatten(0, 1)
