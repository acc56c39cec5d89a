"""Launches the kernels that go around a gated residual's two GEMMs."""

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.ops.gemm.packing import Tiled
from redline.kernels.ops.norm.gpu import block_output_arguments
from redline.kernels.ops.routing.gpu import logit_slices

_THREADS = 128  # of activate_streams.cu and read_streams.cu
_SPREAD_TOKENS = 64  # up to this many, each stream of a token is written by a block of its own
_GATING_TOKENS, _SEGMENT, _BARRIER_BYTES = 8, 32, 8  # of gate_streams.cu
_ACTIVATING_TOKENS = 4  # with more, its blocks take longer to activate than a launch does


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
    own = 1 if tokens <= _SPREAD_TOKENS else n
    defines |= {"STREAMS": n, "OWN": own, "NORM": gain is not None}
    build = kernel("ops/gated_residual/write_streams.cu", -(-width // n // 256) * 32, **defines)
    runtime.launch(build, tokens * n // own, streams, given, weights, gain, count, out, float(eps))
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


def gate_streams(
    runtime: Runtime, normed: Tensor, logits: Tensor, up: Tiled, n: int, count: Tensor
) -> tuple[Tensor, Tensor] | None:
    (tokens, columns), (slices, pitch) = logits.shape[:2], logit_slices(logits)
    hidden, token_bytes = normed.shape[1] // n, 2 * up.k + 16 + 2 * n * _SEGMENT
    shared = 2 * n * (up.pieces.stride(1) + _BARRIER_BYTES) + tokens * token_bytes
    if up.format != "bf16" or tokens > _GATING_TOKENS or shared > runtime.card.shared_bytes:
        return None
    low: Tensor | None = None
    if tokens <= _ACTIVATING_TOKENS and pitch % 4 == 0:
        weights = logits.new_empty(tokens, columns - up.k)
    else:
        (low, weights), slices = activate_streams(runtime, logits, n, up.k, count), 0
    out = normed.new_empty(tokens, hidden)
    sizes = {"STREAMS": n, "HIDDEN": hidden, "RANK": up.k, "WRITES": columns - up.k}
    build = kernel(
        "ops/gated_residual/gate_streams.cu", 64 * n, TOKENS=tokens, SLICES=slices, **sizes
    )
    given = logits, low, up.pieces, normed, count, out, weights, pitch
    runtime.launch(build, hidden // _SEGMENT, *given, shared=shared)
    return out, weights
