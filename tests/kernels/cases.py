"""Seeded inputs for the kernel tests, on the kernels' device and in its activation type."""

from typing import get_args

import torch

from redline.kernels.batch import Batch, KvPages, LogitsIndices, Tables
from redline.kernels.cpu import CpuKernels
from redline.kernels.formats import FP8_BLOCK, NVFP4_GROUP, Matrix
from redline.kernels.interface import Operation
from redline.kernels.sampling_rows import Samples
from redline.kernels.selftest.inputs import Inputs
from redline.spec.sampling import MAX_PROBES, MAX_TOP_LOGPROBS
from redline.spec.step import PAGE_TOKENS

E4M3 = torch.float8_e4m3fn
FORMATS = ["fp32", "bf16", "fp8", "nvfp4"]
CACHE_TYPES = [torch.float32, torch.bfloat16, E4M3]


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def permutation(seed, size):
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


def activation_type(kernels):
    return torch.float32 if kernels.device.type == "cpu" else torch.bfloat16


def floats(kernels, seed, *shape):
    return normal(seed, *shape).to(kernels.device)


def activations(kernels, seed, *shape):
    return floats(kernels, seed, *shape).to(activation_type(kernels))


def ints(kernels, values):
    return torch.as_tensor(values, dtype=torch.int32).to(kernels.device)


def count(kernels, x):
    return ints(kernels, [len(x)])


def assert_close(kernels, actual, expected):
    """The tolerance follows the activation type, and is relative to the largest expected value."""
    tolerance = 1e-5 if activation_type(kernels) == torch.float32 else 2e-2
    bound = tolerance * float(expected.float().abs().max())
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=bound)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(*(x.contiguous().view(torch.uint8) for x in (actual, expected)))


def matrix(kernels, seed, form, rows, columns, experts=1):
    """Gives outputs of about unit size, with a different scale in every block."""
    generator = torch.Generator().manual_seed(seed)

    def around_one(*shape):
        return torch.rand(shape, generator=generator) + 0.5

    values, size = normal(seed, experts, rows, columns), columns**-0.5
    if form == "fp8":
        scales = around_one(experts, -(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
        result = Matrix(form, (values * 64).to(E4M3), scales * size / 64)
    elif form == "fp8_channel" or form.startswith("int4"):
        result = Inputs(torch.device("cpu"), seed).matrix(form, rows, columns, experts)
    elif form == "nvfp4":
        shape = (experts, rows, columns // 2)
        codes = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        scales = (around_one(experts, rows, columns // NVFP4_GROUP) * 100).to(E4M3)
        result = Matrix(form, codes, scales, around_one(experts) * size / 300)
    else:
        result = Matrix(
            form, (values * size).to(torch.bfloat16 if form == "bf16" else values.dtype)
        )
    return result.to(kernels.device)


def tables(kernels, rows, context):
    """Each row's pages are scattered through the pool."""
    per_row = -(-context // PAGE_TOKENS)
    pages = permutation(0, rows * per_row).view(rows, per_row)
    history = torch.zeros(rows * per_row, PAGE_TOKENS)
    return Tables(ints(kernels, pages), ints(kernels, history), ints(kernels, [0] * rows))


def batch(kernels, tables, spans, token_ids=None):
    """`spans` are (row, start, length)."""
    rows = ints(kernels, [row for row, _, length in spans for _ in range(length)])
    positions = ints(kernels, [start + i for _, start, length in spans for i in range(length)])
    slots = tables.pages[rows, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    token_ids = torch.zeros_like(rows) if token_ids is None else ints(kernels, token_ids)
    return Batch(count(kernels, rows), token_ids, rows, positions, slots, tables)


def cache(kernels, tables, dtype, kv_heads, head_dim, fill=None):
    """Random contents, or `fill` everywhere."""
    shape = (len(tables.history), kv_heads, PAGE_TOKENS, head_dim)
    keys, values = (
        (normal(seed, *shape) if fill is None else torch.full(shape, fill)).to(dtype)
        for seed in (1, 2)
    )
    return KvPages(keys.to(kernels.device), values.to(kernels.device), 0.75, 1.5)


def rotations(kernels, context, head_dim):
    angles = torch.arange(context)[:, None] * 1e4 ** (-torch.arange(0, head_dim, 2) / head_dim)
    return torch.cat([angles.cos(), angles.sin()], 1).to(kernels.device)


def reads(kernels, rows, positions, targets):
    columns = (range(len(rows)), rows, positions, targets)
    return LogitsIndices(count(kernels, rows), *(ints(kernels, column) for column in columns))


def samples(kernels, size):
    def zeros(dtype, *shape):
        return torch.zeros(size, *shape, dtype=dtype, device=kernels.device)

    return Samples(
        zeros(torch.int32),
        zeros(torch.float32),
        zeros(torch.int32, MAX_TOP_LOGPROBS),
        zeros(torch.float32, MAX_TOP_LOGPROBS),
        zeros(torch.float32, MAX_PROBES),
    )


def cpu_kernels(threads=None):
    """Returns CPU kernels with every operation compiled, for tests that have no model."""
    kernels = CpuKernels(threads)
    kernels.prepare(*get_args(Operation))
    return kernels
