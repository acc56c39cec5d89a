"""Launches the three kernels that go around a gated residual's two GEMMs."""

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.ops.norm.gpu import block_output_arguments
from redline.kernels.ops.routing.gpu import logit_slices

_THREADS = 128  # of activate_streams.cu and read_streams.cu


def write_streams(
    runtime: Runtime,
    streams: Tensor,
    n: int,
    written: tuple[BlockOutput, Tensor] | None,
    gain: Tensor | None,
    eps: float,
    count: Tensor,
) -> Tensor:
    (tokens, width), (branch, weights) = streams.shape, written or (None, None)
    given, defines = block_output_arguments(runtime, branch, count, tokens, width // n)
    out = streams.new_empty(tokens, 0 if gain is None else width, dtype=torch.bfloat16)
    defines |= {"STREAMS": n, "NORM": gain is not None}
    build = kernel("ops/gated_residual/write_streams.cu", -(-width // n // 256) * 32, **defines)
    runtime.launch(build, tokens, streams, given, weights, gain, count, out, float(eps))
    return out


def activate_streams(
    runtime: Runtime, logits: Tensor, n: int, rank: int, count: Tensor
) -> tuple[Tensor, Tensor]:
    (tokens, columns), (slices, pitch) = logits.shape[:2], logit_slices(logits)
    low = logits.new_empty(tokens, rank, dtype=torch.bfloat16)
    weights = logits.new_empty(tokens, columns - rank)
    sizes = {"STREAMS": n, "RANK": rank, "WRITES": columns - rank, "SLICES": slices}
    build = kernel("ops/gated_residual/activate_streams.cu", _THREADS, **sizes)
    runtime.launch(build, -(-tokens * columns // _THREADS), logits, count, low, weights, pitch)
    return low, weights


def read_streams(runtime: Runtime, normed: Tensor, gates: Tensor, n: int, count: Tensor) -> Tensor:
    out = normed.new_empty(len(normed), normed.shape[1] // n)
    build = kernel("ops/gated_residual/read_streams.cu", _THREADS, STREAMS=n, HIDDEN=out.shape[1])
    runtime.launch(build, -(-out.numel() // (8 * _THREADS)), normed, gates, count, out)
    return out
