"""The compressor on the CPU. The token that ends a block makes its entry, from raw inputs."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from redline.kernels.batch import Arena, Batch
from redline.kernels.jit.compiler import Floats, at, cast, given, kernel
from redline.kernels.jit.rows import (
    PoolRows,
    RingRows,
    Rotations,
    Tokens,
    entry_row,
    pool_rows,
    recent_row,
    ring_rows,
    rotate,
    rotations_of,
    tokens_of,
    write_row,
)
from redline.kernels.jit.simd import layer_norm, rms_norm
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.layer_weights import Compression
from redline.spec.layers.cache import Pool, Ring


class _Compression(NamedTuple):
    offsets: Floats
    gain: Floats
    eps: float
    bias: Floats
    tail: RingRows
    entries: PoolRows
    rotations: Rotations
    tokens: Tokens


@kernel(_Compression)
def compress_kernel(jobs: Any, token: int, sums: Any) -> None:
    job = jobs[0]
    ratio, width, values = job.entries.ratio, job.entries.format.width, job.tail.format.width // 2
    end = job.tokens.positions[token] + 1
    if end % ratio:
        return
    peaks, masses, normed = at(sums, width), at(sums, 2 * width), at(sums, 3 * width)
    for c in range(width):
        sums[c], peaks[c], masses[c] = 0, -np.inf, 0
    start = end - values // width * ratio
    for weighing in range(2):  # the first pass finds each channel's largest logit
        for position in range(max(start, 0), end):
            stored = recent_row(job.tail, job.tokens, job.tokens.rows[token], position)
            part = (position - start) // ratio * width
            x = at(cast(stored, np.float32), part)
            offsets = at(job.offsets, position % ratio * values + part)
            if weighing and given(job.bias):
                layer_norm(normed, x, job.gain, job.bias, width, job.eps)
            for c in range(width):
                logit = x[values + c] + offsets[c]
                if weighing:
                    weight = math.exp(logit - peaks[c])
                    sums[c] += weight * (normed[c] if given(job.bias) else x[c])
                    masses[c] += weight
                else:
                    peaks[c] = max(peaks[c], logit)
    for c in range(width):
        sums[c] /= masses[c]
    if not given(job.bias):
        rms_norm(sums, sums, job.gain, width, job.eps)
    rotate(at(sums, width - job.rotations.dims), job.rotations, end - ratio, 1)
    write_row(entry_row(job.entries, job.tokens, token, end // ratio - 1), sums, job.entries.format)


def compress(
    team: ThreadTeam,
    x: Tensor,
    weights: Compression,
    rotations: Tensor,
    arena: Arena,
    tail: Ring,
    pool: Pool,
    slot_tokens: Tensor,
    batch: Batch,
) -> None:
    ring, tokens = ring_rows(arena, tail, x.contiguous()), tokens_of(batch, slot_tokens)
    if weights.offsets.shape != (pool.ratio, tail.format.width // 2):
        raise ValueError(f"the offsets must match blocks of {pool.ratio} tokens")
    job = _Compression(*weights, ring, pool_rows(arena, pool), rotations_of(rotations), tokens)
    team.run(compress_kernel, job, tokens.size, 4 * pool.format.width)
