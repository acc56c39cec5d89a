"""Checks the GEMMs that multiply prompt tokens in FP8."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from redline.kernels.formats import FP8_BLOCK, Matrix
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.gemm import reference as gemm
from redline.kernels.ops.routing import reference as routing
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import BF16_ERROR, Result, Sizes, same_bits, worst_error
from redline.spec.weight_formats import FP8_FORMATS, WeightFormat

# A tiny difference in the experts' first GEMM moves a few of its outputs to the next e4m3 number.
# Without any rounding, the error would be 0.045.
_EXPERTS_ERROR = 0.03

# Takes a count and the indices of the batch's tokens.
_Run = Callable[[Tensor, Tensor], Tensor]


def check_fp8_prompts(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    hidden, width = (size + -size % FP8_BLOCK for size in (sizes.hidden, sizes.width))
    tokens, k = sizes.batches[-1], sizes.choices
    sizes_by_group = 4 ** inputs.below(3, tokens, hidden // FP8_BLOCK) / 8
    x = inputs.normal(tokens, hidden) * sizes_by_group.repeat_interleave(FP8_BLOCK, 1).bfloat16()
    logits = inputs.normal(tokens, sizes.experts).float() + inputs.normal(sizes.experts)
    ids, _ = routing.route(logits, k, True)
    whole = slice(0, tokens)

    def matrix(form: WeightFormat, *shape: int) -> Matrix:
        """A GPU holds block scales in bf16."""
        made = inputs.matrix(form, *shape)
        assert made.scales is not None
        return dataclasses.replace(made, scales=made.scales.bfloat16().float())

    def dense(form: WeightFormat, gated: bool) -> Result:
        parts = [matrix(form, rows, hidden) for rows in ((width, width) if gated else (96, width))]
        weights = kernels.pack(parts, gated=gated)
        expected = gemm.gemm(gemm.in_fp8(x, whole), parts, gated=gated)

        def run(count: Tensor, chosen: Tensor) -> Tensor:
            return kernels.gemm(x[chosen], weights, count)

        name = f"{form} prompts, {'gated' if gated else 'plain'}"
        return _across_kinds(name, run, expected, BF16_ERROR, inputs, sizes)

    def experts(form: WeightFormat) -> Result:
        gate, up = (matrix(form, width, hidden, sizes.experts) for _ in range(2))
        down = matrix(form, hidden, width, sizes.experts)
        packed = kernels.pack([gate, up], gated=True), kernels.pack([down])
        expected = gemm.experts(x, gate, up, down, ids, whole).view(tokens, -1)

        def run(count: Tensor, chosen: Tensor) -> Tensor:
            rows, groups = x[chosen], kernels.route(logits[chosen], k, True, count)
            return kernels.experts(rows, *packed, groups).values.view(len(chosen), -1)

        return _across_kinds(
            f"{form} prompts, experts", run, expected, _EXPERTS_ERROR, inputs, sizes
        )

    for form in FP8_FORMATS:
        yield dense(form, gated=False)
        yield dense(form, gated=True)
        yield experts(form)
    yield _split_k(kernels, inputs, sizes, matrix("fp8", 96, 4 * FP8_BLOCK))
    yield from _fused_quantization(kernels, inputs, sizes)


def _split_k(kernels: GpuKernels, inputs: Inputs, sizes: Sizes, matrix: Matrix) -> Result:
    x, weights = inputs.normal(sizes.batches[-1], matrix.shape[2]), kernels.pack([matrix])

    def run(count: Tensor, chosen: Tensor) -> Tensor:
        slices = kernels.gemms.dense(x[chosen], weights, count, False, slices=2)
        return slices[::2].float() + slices[1::2]

    expected = gemm.gemm(gemm.in_fp8(x, slice(None)), [matrix])
    return _across_kinds("fp8 prompts, split-K", run, expected, BF16_ERROR, inputs, sizes)


def _fused_quantization(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """The norm and attention quantize their own outputs, to the bits of quantize.cu."""
    generated, prompt = 3, 70
    tokens = generated + prompt
    count = inputs.ints([tokens, generated, tokens])

    def compare(name: str, x: Tensor) -> Result:
        weights = kernels.pack([inputs.matrix("fp8", 96, x.shape[1])])
        fused, apart = (kernels.gemm(each, weights, count) for each in (x, x.clone()))
        return Result(f"fp8 prompts from {name}", 0.0, 0.0, same_bits(fused, apart))

    hidden = sizes.hidden + -sizes.hidden % 256
    residual, gain = inputs.normal(tokens, hidden).float(), inputs.around_one(hidden)
    yield compare("a norm", kernels.add_norm(residual, None, 1.0, gain, 1e-6, count))

    tables = inputs.tables(2, prompt)
    for heads, kv_heads, dim in (each for each in sizes.heads if each[2] >= FP8_BLOCK):
        group = heads // kv_heads
        cache = inputs.cache(tables, kv_heads, dim, torch.bfloat16)
        rope = inputs.rope(prompt, dim, normed=True, gated=group > 8)
        batch = inputs.batch(tables, [(0, 9, generated)], [(1, 0, prompt)], group)
        qkv = inputs.normal(tokens, (heads * (1 + rope.gated) + 2 * kv_heads) * dim)
        batch = dataclasses.replace(batch, count=count)
        yield compare(f"heads of {dim}", kernels.gqa_attend(qkv, rope, cache, dim**-0.5, batch))


def _across_kinds(
    name: str, run: _Run, expected: Tensor, limit: float, inputs: Inputs, sizes: Sizes
) -> Result:
    """In a mixed step, a token must get the bits that it gets among tokens of its own kind."""
    tokens = len(expected)
    every = torch.arange(tokens, device=inputs.device)
    prompts, generated = (run(inputs.ints(n), every) for n in ([tokens, 0, tokens], [tokens]))
    same = []
    # An expert's generated tokens share a pass with its prompt tokens only if they are few.
    for size, rarity in itertools.product(sizes.batches, (1, 8)):
        start, end = size // (5 * rarity), size - size // (3 * rarity)
        padded = torch.cat([every[-size:], every[: size // 8]])
        wanted = generated[-size:].clone()
        wanted[start:end] = prompts[-size:][start:end]
        same.append(same_bits(run(inputs.ints([size, start, end]), padded)[:size], wanted))
    return Result(name, worst_error(prompts, expected), limit, all(same))
