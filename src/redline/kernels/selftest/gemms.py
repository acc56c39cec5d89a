"""Checks of the GEMMs, the routing and whole MoE layers."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.gpu import GpuKernels
from redline.kernels.layer_weights import MoeWeights, SharedExpert
from redline.kernels.ops.gemm import reference as gemm
from redline.kernels.ops.gemm.packing import PIECE_BYTES
from redline.kernels.ops.norm import reference as norm
from redline.kernels.ops.routing import reference as routing
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import (
    BF16_ERROR,
    FP32_ERROR,
    Result,
    Sizes,
    across_batches,
    worst_error,
)
from redline.spec.weight_formats import INT4_FORMATS, WeightFormat

_FORMATS: tuple[WeightFormat, ...] = "bf16", "fp8", "nvfp4", "mxfp4"
OTHER_FORMATS = [form for form in PIECE_BYTES if form not in _FORMATS]
_OUTPUTS = "plain", "gated", "fp32"


def check_dense(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    return _dense(kernels, inputs, sizes, itertools.product(_FORMATS, _OUTPUTS))


def check_other_formats(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """INT4 and per-channel FP8 share their epilogues with the others, so each tries only some."""
    group = max(INT4_FORMATS)
    sizes = sizes._replace(
        hidden=sizes.hidden + -sizes.hidden % group, width=max(sizes.width, group)
    )
    yield from _dense(kernels, inputs, sizes, zip(OTHER_FORMATS, itertools.cycle(_OUTPUTS)))
    yield from check_experts(kernels, inputs, sizes, ["fp8_channel", INT4_FORMATS[group]])


def _dense(
    kernels: GpuKernels, inputs: Inputs, sizes: Sizes, cases: Iterable[tuple[WeightFormat, str]]
) -> Iterator[Result]:
    x = inputs.normal(sizes.batches[-1], sizes.hidden)
    for form, kind in cases:
        gated = kind == "gated"
        heights = sizes.width, sizes.width if gated else 35
        parts = [inputs.matrix(form, height, sizes.hidden) for height in heights]
        weights = kernels.pack(parts, gated=gated)

        def run(count: Tensor, x: Tensor) -> Tensor:
            return kernels.gemm(x, weights, count, fp32=kind == "fp32")  # noqa: B023

        expected = gemm.gemm(x, parts, gated=gated)
        yield across_batches(f"dense {form} {kind}", run, [x], expected, sizes)


def check_split_k_router(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """A wide router leaves its logits in split-K slices, which the routing adds."""
    x, k = inputs.normal(sizes.batches[-1], 3072), sizes.choices
    for form in _FORMATS[:2]:
        matrix = inputs.matrix(form, sizes.experts, x.shape[1])
        weights = kernels.pack([matrix])

        def run(count: Tensor, x: Tensor) -> Tensor:
            logits = kernels.router_logits(x, weights, count)  # noqa: B023
            return kernels.route(logits, k, True, count).weights

        _, expected = routing.route(gemm.gemm(x, [matrix]), k, True)
        yield across_batches(f"split-K router {form}", run, [x], expected, sizes)


def check_split_k_output(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """A wide output projection leaves split-K slices, which the norm kernel adds."""
    x = inputs.normal(sizes.batches[-1], 8192)
    for form in _FORMATS[:2]:
        matrix = inputs.matrix(form, sizes.width, x.shape[1])
        weights = kernels.pack([matrix])

        def run(count: Tensor, x: Tensor) -> Tensor:
            return kernels.sum_block_output(kernels.gemm_block_output(x, weights, count), count)  # noqa: B023

        yield across_batches(f"split-K output {form}", run, [x], gemm.gemm(x, [matrix]), sizes)


def check_experts(
    kernels: GpuKernels, inputs: Inputs, sizes: Sizes, formats: Iterable[WeightFormat] = _FORMATS
) -> Iterator[Result]:
    tokens, hidden, width, k = sizes.batches[-1], sizes.hidden, sizes.width, sizes.choices
    x = inputs.normal(tokens, hidden)
    popularity = inputs.normal(sizes.experts, dtype=torch.float32)
    logits = inputs.normal(tokens, sizes.experts, dtype=torch.float32) + popularity
    ids, _ = routing.route(logits, k, True)
    for form in formats:
        gate, up = (inputs.matrix(form, width, hidden, sizes.experts) for _ in range(2))
        down = inputs.matrix(form, hidden, width, sizes.experts)
        packed = kernels.pack([gate, up], gated=True), kernels.pack([down])

        def run(count: Tensor, x: Tensor, logits: Tensor) -> Tensor:
            chosen = kernels.route(logits, k, True, count)
            return kernels.experts(x, *packed, chosen).values.view(len(x), -1)  # noqa: B023

        expected = gemm.experts(x, gate, up, down, ids).view(tokens, -1)
        yield across_batches(f"experts {form}", run, [x, logits], expected, sizes)


def check_routing(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    logits = inputs.normal(sizes.batches[-1], sizes.experts).mul(8).round().float() / 4  # with ties
    for renormalize in False, True:

        def run(count: Tensor, logits: Tensor) -> Tensor:
            chosen = kernels.route(logits, sizes.choices, renormalize, count)  # noqa: B023
            return torch.cat([chosen.ids / sizes.experts, chosen.weights], 1)

        ids, weights = routing.route(logits, sizes.choices, renormalize)
        expected = torch.cat([ids / sizes.experts, weights], 1)
        name = "routing, renormalized" if renormalize else "routing"
        yield across_batches(name, run, [logits], expected, sizes, FP32_ERROR)


def check_oea(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """Opportunistic Expert Activation depends on the batch by design, so no bits are compared."""
    hidden, width, experts, k = sizes.hidden, sizes.width, sizes.experts, sizes.choices
    gate, up = (inputs.matrix("nvfp4", width, hidden, experts) for _ in range(2))
    down = inputs.matrix("nvfp4", hidden, width, experts)
    packed = kernels.pack([gate, up], gated=True), kernels.pack([down])
    for tokens in 1, 3, sizes.batches[2]:
        x, count = inputs.normal(tokens, hidden), inputs.ints([tokens])
        logits = inputs.normal(tokens, experts, dtype=torch.float32)
        chosen = kernels.route(logits, k, True, count, baseline=1)
        actual = kernels.sum_block_output(kernels.experts(x, *packed, chosen), count)
        ids, weights = routing.route(logits, k, True, baseline=1)
        values = gemm.experts(x, gate, up, down, ids).unflatten(0, ids.shape)
        error = worst_error(actual, (values * weights[..., None]).sum(1))
        yield Result(f"opportunistic experts, {tokens}", error, BF16_ERROR, True)


def check_shared_expert(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """Checks a shared expert that has its own format, and overlaps the routed experts.

    The layer is wider, so that at full size its router is split along K. A batch of one token uses
    `moe_single_token`, on a GPU that has it.
    """
    hidden, width = sizes.hidden * 3 // 2 // 256 * 256, sizes.width
    experts, k = sizes.experts, sizes.choices
    matrices, packed = [], []
    counts: dict[WeightFormat, int] = {"nvfp4": experts, "bf16": 1}
    for form, count in counts.items():
        gate, up = (inputs.matrix(form, width, hidden, count) for _ in range(2))
        down = inputs.matrix(form, hidden, width, count)
        matrices.append((gate, up, down))
        packed += [kernels.pack([gate, up], gated=True), kernels.pack([down])]
    router = kernels.pack([inputs.matrix("bf16", rows, hidden) for rows in (experts, 1)])
    residual, gain = inputs.normal(sizes.batches[-1], hidden).float(), inputs.around_one(hidden)
    layer = MoeWeights(router, (packed[0], packed[1]), (packed[2], packed[3]), k, True)

    def normed(count: Tensor, residual: Tensor) -> Tensor:
        return kernels.add_norm(residual, None, 1.0, gain, 1e-6, count)

    def run(count: Tensor, residual: Tensor) -> Tensor:
        x = normed(count, residual)
        if (branch := kernels.moe_single_token(x, layer, count)) is None:
            logits = kernels.router_logits(x, router, count)
            chosen = kernels.route(logits[:, :experts], k, True, count)
            shared = SharedExpert(packed[2], packed[3], logits[:, experts:])
            branch = kernels.shared_experts(x, packed[0], packed[1], chosen, shared, count)
        return kernels.sum_block_output(branch, count)

    whole = inputs.ints([len(residual)])
    x = normed(whole, residual)
    logits = kernels.router_logits(x, router, whole).cumsum(2)[..., -1]
    ids, weights = routing.route(logits[:, :experts], k, True)
    values = gemm.experts(x, *matrices[0], ids)
    shared = gemm.experts(x, *matrices[1], torch.zeros_like(ids[:, :1]))
    branch = BlockOutput(values, weights, shared, logits[:, experts:])
    expected, _ = norm.add_norm(torch.zeros_like(residual), branch, 1.0, gain, 1e-6)
    yield across_batches("shared expert of its own", run, [residual], expected, sizes)
