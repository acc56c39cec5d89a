"""wide_gemm.cu, which must give the bits of gemm.cu."""

import random

import pytest
import torch

from redline.kernels.ops.gemm import gpu as launcher
from redline.kernels.ops.gemm import reference
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import BF16_ERROR, same_bits, worst_error
from tests.kernels.gpu_kernels import REAL, open_kernels

CARDS = [pytest.param("emulated", marks=pytest.mark.slow), REAL[0]]


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("kind", ["plain", "gated", "limited", "fp32", "split", "batched"])
def test_it_gives_the_bits_of_the_other_kernel_and_leaves_padding_alone(
    name, kind, pytestconfig, monkeypatch
):
    gpu, draw = open_kernels(name, pytestconfig), random.Random(kind)
    inputs, scale = Inputs(gpu.device), 10 if name == "cuda" else 1
    gated, matrices = kind in ("gated", "limited"), 3 if kind == "batched" else 1
    output = launcher._output
    monkeypatch.setattr(launcher, "_output", lambda *given: output(*given).fill_(7))
    for _ in range(3 * scale):
        tokens, k = draw.randint(1, 300 * scale), 128 * draw.randint(1, 2 * scale)
        rows = 32 * draw.randint(1, 9 * scale) - 5 * (kind == "plain")
        parts = [inputs.matrix("bf16", rows, k, matrices) for _ in range(1 + gated)]
        weights = gpu.pack(parts, gated=gated, limit=1 if kind == "limited" else torch.inf)
        x, count = inputs.normal(tokens + 20, k * matrices), inputs.ints([tokens])
        x[tokens:] = torch.nan
        results = []
        for wide in False, True:
            monkeypatch.setattr(launcher, "is_wide", lambda *_, wide=wide: wide)
            if kind == "batched":
                results.append(gpu.batched_gemm(x, weights, count))
            else:
                slices = 2 if kind == "split" else 1
                results.append(gpu.gemms.dense(x, weights, count, kind == "fp32", slices))
        assert same_bits(*results), (tokens, rows, k)
        if kind in ("plain", "gated", "fp32"):
            expected = reference.gemm(x[:tokens], parts, gated=gated)
            assert worst_error(results[1][:tokens], expected) < BF16_ERROR
