"""Checks of the kernels that only several ranks use. One GPU plays every rank."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.gemm import reference as gemm
from redline.kernels.ops.norm import reference as norm
from redline.kernels.ops.routing import reference as routing
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import Result, Sizes, across_batches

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
