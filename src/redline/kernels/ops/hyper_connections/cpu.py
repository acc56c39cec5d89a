"""Hyper-connections on the CPU. A task is one token."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.jit import simd
from redline.kernels.jit.compiler import Floats, at, given, kernel, subroutine
from redline.kernels.jit.simd import WIDTH
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.layer_weights import HyperConnectionWeights
from redline.kernels.ops.norm.cpu import sum_block_output


class _Write(NamedTuple):
    output: Floats
    coefficients: Floats


class _Read(NamedTuple):
    logits: int
    rounds: int
    eps: float
    projection: Floats
    offsets: Floats
    scales: Floats
    gain: Floats
    norm_eps: float


class _Mix(NamedTuple):
    out: Floats
    coefficients: Floats
    streams: Floats
    n: int
    hidden: int
    write: _Write
    read: _Read


@subroutine
def _dot(x: Any, y: Any, count: int) -> float:
    whole, sums = count - count % WIDTH, simd.splat(0.0)
    for i in range(0, whole, WIDTH):
        sums = simd.fma(simd.load(at(x, i)), simd.load(at(y, i)), sums)
    total = np.float64(simd.total(sums))
    for i in range(whole, count):
        total += x[i] * y[i]
    return total


@subroutine
def _add_scaled(target: Any, factor: float, x: Any, count: int) -> None:
    for i in range(count):
        target[i] += factor * x[i]


@subroutine
def _write(streams: Any, write: Any, token: int, n: int, hidden: int, old: Any) -> None:
    output = at(write.output, token * hidden)
    coefficients = at(write.coefficients, token * (n + n * n))
    simd.copy(old, streams, n * hidden)
    for target in range(n):
        stream = at(streams, target * hidden)
        for i in range(hidden):
            stream[i] = coefficients[target] * output[i]
        for source in range(n):
            _add_scaled(
                stream, coefficients[n + source * n + target], at(old, source * hidden), hidden
            )


@subroutine
def _normalize(cells: Any, n: int, between: int, along: int, eps: float) -> None:
    for line in range(n):
        total = eps
        for i in range(n):
            total += cells[line * between + i * along]
        for i in range(n):
            cells[line * between + i * along] /= total


@subroutine
def _sinkhorn(cells: Any, n: int, rounds: int, eps: float) -> None:
    """Turns logits, in place, into a matrix whose rows and columns all sum to about one."""
    for first in range(0, n * n, n):
        peak = cells[first]
        for i in range(first, first + n):
            peak = max(peak, cells[i])
        for i in range(first, first + n):
            cells[i] = math.exp(cells[i] - peak)
    _normalize(cells, n, n, 1, 0.0)
    for i in range(n * n):
        cells[i] += eps
    for iteration in range(rounds):
        if iteration:
            _normalize(cells, n, n, 1, eps)
        _normalize(cells, n, 1, n, eps)


@kernel(_Mix)
def mix_kernel(jobs: Any, token: int, scratch: Any) -> None:
    job = jobs[0]
    n, hidden, width, read = job.n, job.hidden, job.n * job.hidden, job.read
    streams = at(job.streams, token * width)
    if given(job.write.output):
        _write(streams, job.write, token, n, hidden, scratch)
    if not read.logits:
        return
    factor = 1 / math.sqrt(_dot(streams, streams, width) / width + read.norm_eps)
    out, coefficients = at(job.out, token * hidden), at(job.coefficients, token * (read.logits - n))
    for i in range(hidden):
        out[i] = 0
    for i in range(read.logits):
        product = factor * _dot(streams, at(read.projection, i * width), width)
        logit = product * read.scales[min(i // n, 2)] + read.offsets[i]
        if i < n:
            read_weight = np.float32(1 / (1 + math.exp(-logit)) + read.eps)
            _add_scaled(out, read_weight, at(streams, i * hidden), hidden)
        else:
            coefficients[i - n] = 2 / (1 + math.exp(-logit)) if i < 2 * n else logit
    if read.logits > n:
        _sinkhorn(at(coefficients, n), n, read.rounds, read.eps)
    simd.rms_norm(out, out, read.gain, hidden, read.norm_eps)


def hc_mix(
    team: ThreadTeam,
    streams: Tensor,
    written: tuple[BlockOutput, Tensor] | None,
    weights: HyperConnectionWeights | None,
) -> tuple[Tensor, Tensor]:
    (tokens, width), hidden = streams.shape, 0
    write, read = _Write(None, None), _Read(0, 0, 0.0, None, None, None, None, 0.0)
    if written:
        branch, coefficients = written
        write, hidden = _Write(sum_block_output(branch), coefficients), branch.values.shape[1]
    if weights:
        hidden = len(weights.gain)
        read = _Read(len(weights.offsets), weights.shape.rounds, weights.shape.eps, *weights[1:])
    if not hidden or width % hidden:
        raise ValueError(f"the branch and the weights must match streams of {width} in all")
    n = width // hidden
    out = torch.empty(tokens, hidden if weights else 0, dtype=torch.float32)
    coefficients = torch.empty(tokens, max(read.logits - n, 0), dtype=torch.float32)
    team.run(mix_kernel, _Mix(out, coefficients, streams, n, hidden, write, read), tokens, width)
    return out, coefficients


def hc_expand(x: Tensor, streams: int, base: Tensor | None) -> Tensor:
    """This uses NumPy, because torch would wake its own threads to spin against ours."""
    if base is None:
        return torch.from_numpy(np.tile(x.numpy(), streams))
    stacked = base.numpy().reshape(len(x), streams, x.shape[1])
    stacked += x.numpy()[:, None]
    return base.view(len(x), streams * x.shape[1])
