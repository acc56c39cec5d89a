"""Checks of the kernels that only several ranks use. One GPU plays every rank."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput, LogitsIndices
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.gemm import reference as gemm
from redline.kernels.ops.norm import reference as norm
from redline.kernels.ops.routing import reference as routing
from redline.kernels.ops.sampling import gpu as sampler
from redline.kernels.ops.sampling import reference as sampling
from redline.kernels.sampling_rows import Samples, VocabShare, encode_row
from redline.kernels.selftest.inputs import Inputs, settle
from redline.kernels.selftest.results import (
    FP32_ERROR,
    Result,
    Sizes,
    across_batches,
    same_bits,
    worst_error,
)
from redline.spec.parallel import Part
from redline.spec.sampling import Sampling
from redline.spec.step import SAMPLE

_RANKS = 4


def check_sums(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """Ranks' parts are summed by the norm or before it, by batch size. The bits must agree."""
    tokens, hidden = sizes.batches[-1], sizes.hidden
    residual, gain = inputs.normal(tokens, hidden, dtype=torch.float32), inputs.around_one(hidden)
    parts = inputs.normal(tokens, _RANKS, hidden)

    def run(count: Tensor, residual: Tensor, parts: Tensor) -> Tensor:
        branch = BlockOutput(parts.transpose(0, 1).flatten(0, 1).contiguous(), ranks=_RANKS)
        if len(residual) == tokens:
            branch = BlockOutput(kernels.sum_block_output(branch, count))
        y = kernels.add_norm(residual, branch, 0.7, gain, 1e-6, count)
        return torch.cat([residual, y.float()], 1)

    expected = torch.cat(
        norm.add_norm(residual, BlockOutput(parts.float().sum(1)), 0.7, gain, 1e-6), 1
    )
    yield across_batches(f"norm of {_RANKS} ranks' parts", run, [residual, parts], expected, sizes)


def check_held_experts(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    hidden, width, experts, k = sizes.hidden, sizes.width, sizes.experts, sizes.choices
    gate, up = (inputs.matrix("nvfp4", width, hidden, experts) for _ in range(2))
    down, held = inputs.matrix("nvfp4", hidden, width, experts), range(1, experts - 1)
    own = [each.select(slice(held.start, held.stop)) for each in (gate, up, down)]
    layer = partial(
        kernels.experts, up=kernels.pack(own[:2], gated=True), down=kernels.pack(own[2:])
    )
    x = inputs.normal(sizes.batches[2], hidden)
    logits = inputs.normal(len(x), experts, dtype=torch.float32)

    def run(count: Tensor, x: Tensor, logits: Tensor) -> Tensor:
        chosen = kernels.route(logits, k, True, count, held=held)
        return kernels.sum_block_output(layer(x, routing=chosen), count)

    ids, weights = routing.route(logits, k, True)
    weights = weights * ((held.start <= ids) & (ids < held.stop))
    values = gemm.experts(x, gate, up, down, ids).unflatten(0, ids.shape)
    expected, few = (values * weights[..., None]).sum(1), sizes._replace(batches=sizes.batches[:3])
    yield across_batches("some of the experts", run, [x, logits], expected, few)


def check_candidates(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    logits = 3 * inputs.normal(8, sizes.vocab + -sizes.vocab % 4, dtype=torch.float32)
    requests = [Sampling(temperature=n % 4, seed=n) for n in range(len(logits))]
    yield compare_candidates(kernels, logits[:, : sizes.vocab], requests, _RANKS)


def compare_candidates(
    kernels: GpuKernels, logits: Tensor, requests: list[Sampling], ranks: int
) -> Result:
    """The ranks' candidates must give the bits of the whole logits, and the reference's tokens."""
    inputs, runtime, (count, vocab) = Inputs(kernels.device), kernels.runtime, logits.shape
    order, tables = inputs.ints(range(count)), inputs.tables(count, 64)
    reads = LogitsIndices(inputs.ints([count]), order, order, order, torch.full_like(order, SAMPLE))
    step = 2.0, inputs.ints(np.stack([encode_row(each, 1) for each in requests])), reads
    settle(order)
    candidates = []
    for rank in range(ranks):
        ids = Part(rank, ranks).covering(vocab)
        share = VocabShare(vocab, len(ids), ranks, rank, ids.start)
        own = logits[:, ids.start : ids.stop].contiguous()
        candidates.append(sampler.summarize_shares(runtime, own, *step, share, only_own=True))
    summaries = sampler.summarize_shares(runtime, logits, *step, share, only_own=False)
    few, whole = Samples.empty(count, inputs.device), Samples.empty(count, inputs.device)
    sampler.sample_shares(runtime, None, torch.cat(candidates), *step, tables, few, None, share)
    sampler.sample_shares(runtime, logits, summaries, *step, tables, whole, None, share)

    tokens = [sampling.sample(logits[n] / 2, requests[n], [], n + 1, None) for n in range(count)]
    expected = (logits.double() / 2).log_softmax(1).gather(1, inputs.ints(tokens).long()[:, None])
    error = worst_error(few.logprobs[None], expected.T) + (few.tokens.tolist() != tokens)
    same = all(map(same_bits, few[:2], whole[:2]))
    return Result(f"sampling from {ranks} ranks' candidates", error, FP32_ERROR, same)
