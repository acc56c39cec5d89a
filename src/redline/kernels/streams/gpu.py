"""Launches the two halves of a hyper-connection."""

import torch
from torch import Tensor

from redline.kernels.batch import Branch
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.norm.gpu import branch_of
from redline.kernels.sparse import StreamWeights

_STREAMS, _SEGMENT, _AT_ONCE = 4, 128, 16  # as in write_streams.cu


def mix_streams(
    runtime: Runtime,
    streams: Tensor,
    written: tuple[Branch, Tensor] | None,
    weights: StreamWeights | None,
    count: Tensor,
) -> tuple[Tensor, Tensor]:
    tokens, hidden = len(streams), streams.shape[1] // _STREAMS
    segments, logits = hidden // _SEGMENT, len(weights.offsets) if weights else 0
    branch, old_shares = written or (None, None)
    given, defines = branch_of(branch, tokens, hidden)
    sums = streams.new_empty(tokens, segments, 32)
    groups = min(-(-tokens // _AT_ONCE), max(1, 2 * runtime.card.processors // segments))
    runtime.launch(
        kernel("streams/write_streams.cu", 256, LOGITS=logits, **defines),
        groups * segments,
        *(streams, given, old_shares, weights and weights.projection, count, sums),
        shared=4 * logits * _STREAMS * _SEGMENT,
    )
    x = streams.new_empty(tokens, hidden if weights else 0, dtype=torch.bfloat16)
    shares = streams.new_empty(tokens, max(logits - _STREAMS, 0))
    if weights:
        threads = -(-hidden // 256) * 32 + 32
        runtime.launch(
            kernel("streams/read_streams.cu", threads, HIDDEN=hidden, LOGITS=logits),
            tokens,
            *(streams, sums, weights.offsets, weights.scales, weights.gain, count, x, shares),
            *(weights.shape.rounds, float(weights.shape.eps), float(weights.norm_eps)),
        )
    return x, shares
