"""The gated residual on the CPU. A task is one token."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.jit.compiler import Floats, at, given, kernel
from redline.kernels.jit.simd import rms_norm
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.ops.norm.cpu import sum_block_output


class _Write(NamedTuple):
    out: Floats
    streams: Floats
    output: Floats
    weights: Floats
    gain: Floats
    n: int
    hidden: int
    eps: float


@kernel(_Write)
def write_kernel(jobs: Any, token: int, scratch: Any) -> None:
    job = jobs[0]
    for index in range(job.n):
        first = (token * job.n + index) * job.hidden
        stream = at(job.streams, first)
        if given(job.output):
            weight, output = job.weights[token * job.n + index], at(job.output, token * job.hidden)
            for i in range(job.hidden):
                stream[i] += weight * output[i]
        if given(job.gain):
            gain = at(job.gain, index * job.hidden)
            rms_norm(at(job.out, first), stream, gain, job.hidden, job.eps)


def write_streams(
    team: ThreadTeam,
    streams: Tensor,
    n: int,
    written: tuple[BlockOutput, Tensor] | None,
    gain: Tensor | None,
    eps: float,
    count: Tensor,
) -> Tensor:
    tokens, width = streams.shape
    output, weights = (sum_block_output(written[0]), written[1]) if written else (None, None)
    out = torch.empty(tokens, 0 if gain is None else width, dtype=torch.float32)
    team.run(write_kernel, _Write(out, streams, output, weights, gain, n, width // n, eps), tokens)
    return out


class _Activate(NamedTuple):
    low: Floats
    weights: Floats
    logits: Floats
    n: int
    rank: int
    writes: int


@kernel(_Activate)
def activate_kernel(jobs: Any, token: int, scratch: Any) -> None:
    job = jobs[0]
    logits = at(job.logits, token * (job.rank + job.writes))
    for i in range(job.rank + job.writes):
        logit = logits[i] / job.n
        sigmoid = 1 / (1 + math.exp(-logit))
        if i < job.rank:
            job.low[token * job.rank + i] = logit * sigmoid
        else:
            job.weights[token * job.writes + i - job.rank] = 2 * sigmoid


def activate_streams(
    team: ThreadTeam, logits: Tensor, n: int, rank: int, count: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, writes = len(logits), logits.shape[1] - rank
    low, weights = logits.new_empty(tokens, rank), logits.new_empty(tokens, writes)
    team.run(activate_kernel, _Activate(low, weights, logits, n, rank, writes), tokens)
    return low, weights


class _Read(NamedTuple):
    out: Floats
    normed: Floats
    gates: Floats
    n: int
    hidden: int


@kernel(_Read)
def read_kernel(jobs: Any, token: int, scratch: Any) -> None:
    job = jobs[0]
    first, one = token * job.n * job.hidden, np.float32(1)
    for column in range(job.hidden):
        total = np.float32(0)
        for i in range(first + column, first + job.n * job.hidden, job.hidden):
            total += job.normed[i] / (one + np.exp(-job.gates[i]))
        job.out[token * job.hidden + column] = total / np.float32(job.n)


def read_streams(team: ThreadTeam, normed: Tensor, gates: Tensor, n: int, count: Tensor) -> Tensor:
    out = normed.new_empty(len(normed), normed.shape[1] // n)
    team.run(read_kernel, _Read(out, normed, gates, n, out.shape[1]), len(out))
    return out
