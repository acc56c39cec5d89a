"""Sampling on the CPU, without sorting the vocabulary.

The allowed tokens are a prefix of the order by (logit descending, id ascending). So the kernel
first finds the largest logit + noise among all tokens. While that winner is not allowed, it finds
the winner among the tokens before it. Each round is one pass over the vocabulary, and on average
halves the tokens that are left.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype
from torch import Tensor

from redline.kernels.batch import LogitsIndices, Tables
from redline.kernels.jit import simd
from redline.kernels.jit.compiler import (
    INTS,
    Floats,
    Ints,
    at,
    cast,
    given,
    kernel,
    primitive,
    subroutine,
)
from redline.kernels.jit.simd import I8, WIDTH
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.sampling_rows import ROW, ROW_WORDS, Samples
from redline.spec.sampling import MAX_PROBES, MAX_TOP_LOGPROBS, mask_words
from redline.spec.step import NOT_FINITE, PAGE_TOKENS, SAMPLE

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class _Sample(NamedTuple):
    logits: Floats
    vocab: int
    padded: int  # the vocabulary, rounded up to whole vectors
    divisor: float
    parameters: Ints
    rows: Ints
    positions: Ints
    targets: Ints
    pages: Ints
    pages_per_row: int
    history: Ints
    last_tokens: Ints
    tokens: Ints
    logprobs: Floats
    top_ids: Ints
    top_logprobs: Floats
    probe_logprobs: Floats
    masks: Ints
    mask_words: int


@primitive(from_dtype(ROW), INTS)
def _as_row(b: Any, words: Any) -> Any:
    return b.bitcast(words, ir.ArrayType(I8, ROW.itemsize).as_pointer())


@subroutine
def _mix(z: Any) -> Any:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@subroutine
def _uniform(stream: Any, token: int) -> Any:
    """The same uniform number that `noise.gumbel_noise` uses."""
    bits = _mix(stream + np.uint64(token + 1) * _GOLDEN) >> np.uint64(32)
    return min((np.int64(bits) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@subroutine
def _first_largest(x: Any, padded: int) -> int:
    peaks = simd.load(x)
    for i in range(WIDTH, padded, WIDTH):
        peaks = simd.maximum(simd.load(at(x, i)), peaks)
    peak = simd.largest(peaks)
    for i in range(padded):
        if x[i] == peak:
            return i
    return 0


@subroutine
def _exponentiate(odds: Any, x: Any, padded: int, peak: Any, temperature: Any) -> Any:
    """Writes each token's odds, its probability divided by the largest. Returns their sum."""
    mass = 0.0
    for i in range(0, padded, WIDTH):
        gaps = simd.subtract(simd.load(at(x, i)), simd.splat(peak))
        values = simd.exp(simd.divide(gaps, simd.splat(temperature)))
        simd.store(at(odds, i), values)
        mass += simd.total(values)
    return mass


@subroutine
def _top_tokens(ids: Any, x: Any, vocab: int, count: int) -> None:
    for token in range(vocab):
        rank = min(token, count)
        while rank > 0 and x[token] > x[ids[rank - 1]]:
            if rank < count:
                ids[rank] = ids[rank - 1]
            rank -= 1
        if rank < count:
            ids[rank] = token


@subroutine
def _adjust(x: Any, counts: Any, job: Any, row: Any, read: int) -> None:
    """Applies penalties, bias, the stop-id ban and the mask. Unknown token ids change nothing."""
    position = job.positions[read]
    if row.repetition_penalty != 1 or row.frequency_penalty != 0 or row.presence_penalty != 0:
        table = at(job.pages, job.rows[read] * job.pages_per_row)
        for token in range(job.vocab):
            counts[token] = 0
        for p in range(row.prompt_length, position + 1):
            token = job.history[table[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS]
            if 0 <= token < job.vocab:
                counts[token] += 1
        for token in range(job.vocab):
            if counts[token]:
                logit = x[token]
                penalty = row.repetition_penalty
                logit = logit / penalty if logit > 0 else logit * penalty
                logit -= np.float32(counts[token]) * row.frequency_penalty
                x[token] = logit - row.presence_penalty
    for i in range(row.bias_count):
        if 0 <= row.bias_ids[i] < job.vocab:
            x[row.bias_ids[i]] += row.bias_values[i]
    if position + 1 - row.prompt_length < row.min_new_tokens:
        for i in range(row.stop_count):
            if 0 <= row.stop_ids[i] < job.vocab:
                x[row.stop_ids[i]] = -np.inf
    if row.masked and given(job.masks):
        mask = at(job.masks, read * job.mask_words)
        for token in range(job.vocab):
            if not mask[token // 32] >> token % 32 & 1:
                x[token] = -np.inf


@subroutine
def _preceding(x: Any, odds: Any, padded: int, token: int) -> tuple[Any, Any]:
    """How many tokens come before this one in the order, and the sum of their odds."""
    limit, counts, mass = simd.splat(x[token]), simd.splat(0.0), 0.0
    for i in range(0, padded, WIDTH):
        logits = simd.load(at(x, i))
        counts = simd.add(counts, simd.where_above(logits, limit, simd.splat(1.0)))
        mass += simd.total(simd.where_above(logits, limit, simd.load(at(odds, i))))
    ties = 0
    for i in range(token):
        ties += x[i] == x[token]
    return np.int64(simd.total(counts)) + ties, mass + ties * np.float64(odds[token])


@subroutine
def _race(x: Any, odds: Any, vocab: int, row: Any, stream: Any, first: int, bound: int) -> int:
    """The largest logit + noise among tokens that pass min-p and come before `bound`, if any.

    That is the largest odds / e, with e = -log(1 - uniform). Since e >= uniform >= 2**-33, most
    tokens lose without a logarithm, and many without a hash.
    """
    limit = x[bound] if bound >= 0 else np.float32(-np.inf)
    winner, best = first, -1 / math.log1p(-_uniform(stream, first))
    least = max(np.float64(row.min_p), best * 2.0**-34)
    for token in range(vocab):
        if odds[token] >= least and (x[token] > limit or (x[token] == limit and token < bound)):
            uniform = _uniform(stream, token)
            if odds[token] > best * uniform:
                score = odds[token] / -math.log1p(-uniform)
                if score > best:
                    winner, best = token, score
    return winner


@subroutine
def _sample_token(x: Any, odds: Any, job: Any, row: Any, position: int) -> int:
    first = _first_largest(x, job.padded)
    if row.temperature == 0 or row.top_k == 1:
        return first
    mass = _exponentiate(odds, x, job.padded, x[first], row.temperature)
    seed = np.uint64(row.seed_high) << np.uint64(32) | np.uint64(row.seed_low)
    stream = _mix(_mix(seed + _GOLDEN) + np.uint64(position) * _GOLDEN)
    token = np.int64(-1)
    while True:
        token = _race(x, odds, job.vocab, row, stream, first, token)
        if token == first or (row.top_k <= 0 and row.top_p >= 1):
            return int(token)
        count, before = _preceding(x, odds, job.padded, token)
        if (row.top_k <= 0 or count < row.top_k) and (row.top_p >= 1 or before < row.top_p * mass):
            return int(token)


@kernel(_Sample)
def sample_kernel(jobs: Any, read: int, scratch: Any) -> None:
    job = jobs[0]
    row = _as_row(at(job.parameters, job.rows[read] * ROW_WORDS))
    logits, divisor = at(job.logits, read * job.vocab), np.float32(job.divisor)
    x, odds = scratch, at(scratch, job.padded)
    finite = True
    for i in range(job.vocab):
        x[i] = logits[i] / divisor
        finite &= abs(x[i]) < np.float32(np.inf)
    for i in range(job.vocab, job.padded):
        x[i] = -np.inf
    token = job.targets[read]
    if not finite:
        job.tokens[read], job.logprobs[read] = NOT_FINITE, np.nan
        if token == SAMPLE:
            job.last_tokens[job.rows[read]] = 0
        return

    peak = x[_first_largest(x, job.padded)]
    normalizer = peak + math.log(_exponentiate(odds, x, job.padded, peak, np.float32(1)))
    count = min(min(row.top_logprobs, MAX_TOP_LOGPROBS), job.vocab)
    if count > 0:
        ids = at(job.top_ids, read * MAX_TOP_LOGPROBS)
        _top_tokens(ids, x, job.vocab, count)
        for i in range(count):
            job.top_logprobs[read * MAX_TOP_LOGPROBS + i] = x[ids[i]] - normalizer
    for i in range(row.probe_count):
        probe = row.probe_ids[i]
        logit = x[probe] if 0 <= probe < job.vocab else -np.inf
        job.probe_logprobs[read * MAX_PROBES + i] = logit - normalizer

    if token == SAMPLE:
        _adjust(x, cast(odds, np.int32), job, row, read)
        token = _sample_token(x, odds, job, row, job.positions[read] + 1)
        job.last_tokens[job.rows[read]] = token
    job.tokens[read] = token
    job.logprobs[read] = logits[token] / divisor - normalizer if 0 <= token < job.vocab else -np.inf


def sample(
    team: ThreadTeam,
    logits: Tensor,
    divisor: float,
    rows: Tensor,
    reads: LogitsIndices,
    tables: Tables,
    out: Samples,
    masks: Tensor | None = None,
) -> None:
    count, vocab = logits.shape
    if min(tensor.shape[0] for tensor in (reads.rows, *out)) < count:
        raise ValueError(f"{count} rows of logits need as many reads and results")
    padded = -(-vocab // WIDTH) * WIDTH
    job = _Sample(
        logits,
        vocab,
        padded,
        divisor,
        rows,
        reads.rows,
        reads.positions,
        reads.targets,
        tables.pages,
        tables.pages.shape[1],
        tables.history,
        tables.last_tokens,
        *out,
        masks,
        mask_words(vocab),
    )
    team.run(sample_kernel, job, count, 2 * padded)
