"""Launches hc_post.cu and hc_pre.cu, the two halves of a hyper-connection."""

from typing import NamedTuple

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.layer_weights import HyperConnectionWeights
from redline.kernels.ops.norm.gpu import block_output_arguments

_STREAMS, _SEGMENT, _AT_ONCE = 4, 128, 8  # must match hc_post.cu


class HcCoefficients(NamedTuple):
    """The coefficients as logits. hc_post.cu finishes them while it waits for its input."""

    logits: Tensor | None = None
    rounds: int = 0
    eps: float = 0.0


def hc_mix(
    runtime: Runtime,
    streams: Tensor,
    written: tuple[BlockOutput, HcCoefficients] | None,
    weights: HyperConnectionWeights | None,
    count: Tensor,
) -> tuple[Tensor, HcCoefficients]:
    tokens, hidden = len(streams), streams.shape[1] // _STREAMS
    segments, logits = hidden // _SEGMENT, len(weights.offsets) if weights else 0
    branch, old = written or (None, HcCoefficients())
    given, defines = block_output_arguments(runtime, branch, count, tokens, hidden)
    sums = streams.new_empty(tokens, segments, 32)
    groups = min(-(-tokens // _AT_ONCE), max(1, 2 * runtime.card.sm_count // segments))
    runtime.launch(
        kernel("ops/hyper_connections/hc_post.cu", _SEGMENT, LOGITS=logits, **defines),
        groups * segments,
        *(streams, given, old.logits, weights and weights.projection, count, sums),
        *(old.rounds, old.eps),
    )
    x = streams.new_empty(tokens, hidden if weights else 0, dtype=torch.bfloat16)
    if weights is None:
        return x, HcCoefficients()
    rounds, eps = weights.shape.rounds, float(weights.shape.eps)
    new = HcCoefficients(streams.new_empty(tokens, logits - _STREAMS), rounds, eps)
    threads = -(-hidden // 256) * 32
    runtime.launch(
        kernel("ops/hyper_connections/hc_pre.cu", threads, HIDDEN=hidden, LOGITS=logits),
        tokens,
        *(streams, sums, weights.offsets, weights.scales, weights.gain, count, x, new.logits),
        *(eps, float(weights.norm_eps)),
    )
    return x, new
