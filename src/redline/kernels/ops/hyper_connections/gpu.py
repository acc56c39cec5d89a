"""Launches hc_mix.cu and hc_expand.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.layer_weights import HyperConnectionWeights
from redline.kernels.ops.norm.gpu import block_output_arguments

_STREAMS, _AT_ONCE, _SLOT, _STAGE_BYTES = 4, 8, 288, 128  # see hc_mix.cu

_SM_COLUMNS = 256  # an SM's registers hold this many columns of the projection


class HcCoefficients(NamedTuple):
    """The coefficients as logits. hc_mix.cu finishes them while it waits for its input."""

    logits: Tensor | None = None
    rounds: int = 0
    eps: float = 0.0


def hc_expand(
    runtime: Runtime, x: Tensor, streams: int, base: Tensor | None, count: Tensor
) -> Tensor:
    tokens, hidden = x.shape
    y = x.new_empty(tokens, streams * hidden) if base is None else base.view(tokens, -1)
    build = kernel("ops/hyper_connections/hc_expand.cu", 256, ADDS=base is not None)
    runtime.launch(build, tokens, x, y, count, hidden, streams)
    return y


class HyperConnections:
    """Owns the buffers through which blocks exchange their sums, one for each shape of a group."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._exchanges: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def __call__(
        self,
        streams: Tensor,
        written: tuple[BlockOutput, HcCoefficients] | None,
        weights: HyperConnectionWeights | None,
        count: Tensor,
    ) -> tuple[Tensor, HcCoefficients]:
        runtime, tokens, hidden = self._runtime, len(streams), streams.shape[1] // _STREAMS
        branch, old = written or (None, HcCoefficients())
        given, defines = block_output_arguments(runtime, branch, count, tokens, hidden)
        x = streams.new_empty(tokens, hidden if weights else 0, dtype=torch.bfloat16)
        logits, new = 0, HcCoefficients()
        read: tuple[Tensor | float | None, ...] = None, None, None, None, 0.0, 0.0
        if weights:
            logits, eps = len(weights.offsets), float(weights.shape.eps)
            read = *weights[1:5], eps, float(weights.norm_eps)
            made = streams.new_empty(tokens, logits - _STREAMS)
            new = HcCoefficients(made, weights.shape.rounds, eps)

        most = max(1, runtime.card.sm_count * _SM_COLUMNS // hidden)
        groups = min(-(-tokens // _AT_ONCE), most)
        loops = tokens > groups * _AT_ONCE
        # Narrow blocks fit beside the GEMM before them. Wide ones have less to exchange.
        threads = 256 if loops and hidden % 256 == 0 else 128
        if (hidden, threads) not in self._exchanges:
            turns = streams.new_zeros(most * hidden // threads, dtype=torch.int32)
            slots = turns.new_zeros(len(turns), 2 * _SLOT, dtype=torch.int64)
            self._exchanges[hidden, threads] = slots, turns
        blocks = groups * hidden // threads
        helper = not loops and blocks <= runtime.card.sm_count  # such a block needs an SM alone
        defines |= {"LOGITS": logits, "WARPS": threads // 32, "LOOPS": loops, "HELPER": helper}
        runtime.launch(
            kernel("ops/hyper_connections/hc_mix.cu", threads + 32 * helper, **defines),
            blocks,
            *(streams, given, *old, read, count, x, new.logits, *self._exchanges[hidden, threads]),
            tokens,
            shared=threads * _STAGE_BYTES * loops,
        )
        return x, new
