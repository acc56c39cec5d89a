"""Launches add_norm.cu, with or without its norm, and the kernels that use a mailbox."""

import math

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime, Struct
from redline.kernels.mailbox import Mailbox
from redline.kernels.ops.gemm.activations import attach_quantized
from redline.kernels.ops.routing.gpu import logit_slices

_EXCHANGE_THREADS = 128  # the most in a block that uses a mailbox


def add_norm(
    runtime: Runtime,
    residual: Tensor,
    branch: BlockOutput | None,
    multiplier: float,
    weight: Tensor,
    eps: float,
    count: Tensor,
) -> Tensor:
    y = torch.empty_like(residual, dtype=torch.bfloat16)
    _launch(runtime, residual, branch, weight, count, y, float(multiplier), float(eps))
    return y


def sum_block_output(runtime: Runtime, branch: BlockOutput, count: Tensor) -> Tensor:
    parts = branch.ranks * branch.slices if branch.weights is None else branch.weights.shape[1]
    tokens = len(branch.values) // parts
    y = branch.values.new_empty(tokens, branch.values.shape[1])
    _launch(runtime, None, branch, None, count, y, 1.0, 0.0)
    return y


def gather_ranks(runtime: Runtime, x: Tensor, mailbox: Mailbox) -> Tensor | None:
    """Returns every rank's `x`, as [ranks, *x.shape], or None if the mailbox cannot carry it."""
    if not mailbox.can_gather(x.nbytes):
        return None
    y, vectors, threads = x.new_empty(mailbox.ranks, *x.shape), x.nbytes // 16, _EXCHANGE_THREADS
    build = kernel("ops/norm/gather_ranks.cu", threads, THREADS=threads, **mailbox.defines)
    runtime.launch(
        build, -(-vectors // threads), x.contiguous(), y, mailbox.struct, mailbox.sum_lines, vectors
    )
    return y


def _launch(
    runtime: Runtime,
    residual: Tensor | None,
    branch: BlockOutput | None,
    weight: Tensor | None,
    count: Tensor,
    y: Tensor,
    *numbers: float,
) -> None:
    tokens, hidden = y.shape
    threads = min(768, -(-hidden // 256) * 32)
    given, defines = _own_arguments(branch, tokens, hidden)
    defines |= {"THREADS": threads, "NORM": residual is not None}
    arguments = residual, given, weight, count, y
    if not (branch and (mailbox := branch.mailbox)):
        feeds_gemm = residual is not None and hidden % 256 == 0
        quantized = attach_quantized(y, count) if feeds_gemm else None
        build = kernel("ops/norm/add_norm.cu", threads, **defines, QUANTIZES=quantized is not None)
        runtime.launch(build, tokens, *arguments, quantized, *numbers)
        return
    blocks = threads // math.gcd(threads, _EXCHANGE_THREADS)
    defines |= mailbox.defines | {"BLOCKS": blocks}
    build = kernel("ops/norm/all_reduce.cu", threads // blocks, **defines)
    runtime.launch(build, tokens * blocks, *arguments, mailbox.struct, mailbox.squares, *numbers)


def block_output_arguments(
    runtime: Runtime, branch: BlockOutput | None, count: Tensor, tokens: int, hidden: int
) -> tuple[Struct, dict[str, int]]:
    """The struct and the defines of block_output.cuh, for a kernel other than add_norm.cu.

    Only all_reduce.cu sums over the ranks, so that runs first if the branch has a mailbox.
    """
    if branch and branch.mailbox:
        branch = BlockOutput(sum_block_output(runtime, branch, count))
    return _own_arguments(branch, tokens, hidden)


def _own_arguments(
    branch: BlockOutput | None, tokens: int, hidden: int
) -> tuple[Struct, dict[str, int]]:
    values, factors, shared, logits, ranks = branch[:5] if branch else (None, None, None, None, 1)
    slices, pitch = logit_slices(logits)
    return (values, factors, shared, logits, tokens if ranks > 1 else pitch), {
        "RANKED": ranks > 1,
        "HIDDEN": hidden,
        "PARTS": 0 if values is None else len(values) // tokens,
        "WEIGHTED": factors is not None,
        "SHARED": shared is not None,
        "SLICES": 0 if logits is None else slices,
    }
