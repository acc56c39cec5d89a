"""What only the CPU kernels promise."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numba.core import event

from redline.kernels.formats import Matrix
from redline.kernels.jit.threads import default_threads
from redline.kernels.ops.attention import reference
from redline.kernels.ops.routing.cpu import Routing
from redline.kernels.sampling_rows import encode_row
from redline.spec.sampling import Sampling
from redline.spec.step import SAMPLE
from tests.kernels import cases
from tests.kernels.cases import cpu_kernels


@pytest.fixture(scope="module")
def cpu():
    return cpu_kernels()


def layer(cpu, form):
    """Packs a small layer, and returns a function that runs every operation on it."""
    qkv, router, head = (cpu.pack([cases.matrix(cpu, n, form, n, 128)]) for n in (256, 8, 301))
    up = cpu.pack([cases.matrix(cpu, seed, form, 48, 128, 8) for seed in (1, 2)], gated=True)
    down = cpu.pack([cases.matrix(cpu, 3, form, 128, 48, 8)])
    table, gain = cases.normal(4, 301, 128), cases.normal(5, 128)
    rows = cases.ints(cpu, np.stack([encode_row(Sampling(top_p=0.9), 1)] * 2))

    def run(cache_type=torch.bfloat16):
        tables = cases.tables(cpu, 2, 192)
        batch = cases.batch(cpu, tables, [(0, 150, 1), (1, 0, 130)], range(131))
        cache, count = cases.cache(cpu, tables, cache_type, 1, 64), batch.count
        residual = cpu.embed(table, 1.0, batch)
        x = cpu.gemm(cpu.add_norm(residual, None, 1.0, gain, 1e-6, count), qkv, count)
        queries = cpu.rope_and_store(x, None, 0.0, cases.rotations(cpu, 192, 64), cache, batch)
        x = cpu.attend(queries, cache, 0.125, batch)
        branch = cpu.experts(x, up, down, cpu.route(cpu.gemm(x, router, count), 2, True, count))
        x = cpu.add_norm(residual, branch, 1.0, gain, 1e-6, count)
        reads, out = cases.reads(cpu, [0, 1], [150, 0], [SAMPLE] * 2), cases.samples(cpu, 2)
        cpu.sample(cpu.gemm(cpu.gather(x, reads), head, count), 1.0, rows, reads, tables, out)
        return torch.cat([x.flatten(), out.logprobs, out.tokens])

    return run


@pytest.mark.parametrize("form", cases.FORMATS)
def test_the_thread_count_changes_no_bit(form):
    expected = layer(cpu_kernels(1), form)()
    assert expected.isfinite().all()
    for threads in (2, 7):
        cases.assert_same_bits(layer(cpu_kernels(threads), form)(), expected)


@pytest.mark.parametrize("shared", [False, True])
def test_several_threads_can_run_kernels_at_once(shared):
    first = cpu_kernels(3)
    runs = [layer(cpu, "bf16") for cpu in (first, first if shared else cpu_kernels(3))]
    expected = runs[0]()
    with ThreadPoolExecutor(2) as pool:
        for actual in pool.map(lambda run: run(), runs * 15):
            cases.assert_same_bits(actual, expected)


def test_threads_end_with_their_kernels():
    before = set(threading.enumerate())
    cpu = cpu_kernels(4)
    layer(cpu, "bf16")()
    started = set(threading.enumerate()) - before
    del cpu
    gc.collect()
    assert [thread.is_alive() for thread in started] == [False] * 3


@pytest.mark.parametrize(
    ("quota", "threads"), [(None, 8), ("max 100000", 8), ("250000 100000", 3), ("900 10", 8)]
)
def test_the_default_thread_count_respects_a_cpu_quota(monkeypatch, tmp_path, quota, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert default_threads(tmp_path / "cpu.max") == threads


def test_nothing_compiles_after_packing(cpu):
    runs = [layer(cpu, form) for form in cases.FORMATS]
    with event.install_recorder("numba:compiler_lock") as recorder:
        for run in runs:
            for cache_type in cases.CACHE_TYPES:
                run(cache_type)
    assert recorder.buffer == []


@pytest.mark.parametrize("form", ["bf16", "fp8", "nvfp4", "int4_g128"])
@pytest.mark.parametrize("tokens", [1, 4, 40])
def test_a_format_gives_the_bits_of_its_dequantized_weights(cpu, form, tokens):
    part, x = cases.matrix(cpu, 0, form, 200, 272), cases.normal(1, tokens, 272)
    actual, expected = (
        cpu.gemm(x, cpu.pack([weights]), cases.count(cpu, x))
        for weights in (part, Matrix("fp32", part.dequantize()))
    )
    cases.assert_same_bits(actual, expected)


@pytest.mark.parametrize("form", ["fp8", "nvfp4"])
def test_a_nan_in_quantized_weights_reaches_its_output(cpu, form):
    part, x = cases.matrix(cpu, 0, form, 20, 32), cases.normal(1, 1, 32)
    (part.values if form == "fp8" else part.scales).view(torch.uint8)[0, 17, 1] = 0xFF
    out = cpu.gemm(x, cpu.pack([part]), cases.count(cpu, x))
    assert out[0].isnan().nonzero().tolist() == [[17]]


@pytest.mark.parametrize("dtype", cases.CACHE_TYPES, ids=str)
def test_decode_attention_has_the_bits_of_prefill(cpu, dtype):
    tables = cases.tables(cpu, 1, 140)
    cache, queries = cases.cache(cpu, tables, dtype, 2, 64), cases.normal(0, 140, 256)
    prefill = cpu.attend(queries, cache, 0.125, cases.batch(cpu, tables, [(0, 0, 140)]))
    decode = [
        cpu.attend(queries[[p]], cache, 0.125, cases.batch(cpu, tables, [(0, p, 1)]))
        for p in range(140)
    ]
    cases.assert_same_bits(torch.cat(decode), prefill)


def test_a_later_nan_does_not_reach_earlier_tokens(cpu):
    tables = cases.tables(cpu, 1, 64)
    cache, queries = cases.cache(cpu, tables, torch.float32, 1, 64), cases.normal(0, 64, 64)
    batch = cases.batch(cpu, tables, [(0, 0, 64)])
    expected = reference.attend(queries, cache, 0.125, batch)
    cache.keys[0, 0, 43] = cache.values[0, 0, 43] = torch.nan
    actual = cpu.attend(queries, cache, 0.125, batch)
    cases.assert_close(cpu, actual[:43], expected[:43])
    assert actual[43:].isnan().all()


def test_an_unknown_token_embeds_as_nan(cpu):
    batch = cases.batch(cpu, cases.tables(cpu, 1, 64), [(0, 0, 3)], [10, 9, -2])
    residual = cpu.embed(cases.normal(0, 10, 32), 1.0, batch)
    assert residual.isnan().all(1).tolist() == [True, False, True]


def test_an_empty_batch_gives_empty_results(cpu):
    up = cpu.pack([cases.matrix(cpu, 0, "bf16", 32, 32, 4)] * 2, gated=True)
    down = cpu.pack([cases.matrix(cpu, 0, "bf16", 32, 32, 4)])
    x, count = torch.empty(0, 32), cases.ints(cpu, [0])
    assert cpu.gemm(x, down, count).shape == (0, 32)
    routing = cpu.route(torch.empty(0, 4), 2, True, count)
    assert cpu.experts(x, up, down, routing).values.shape == (0, 32)


def test_inputs_that_would_be_misread_are_refused(cpu):
    part, count = cases.matrix(cpu, 0, "bf16", 32, 32), cases.ints(cpu, [2])
    packed, x = cpu.pack([part]), torch.ones(2, 32)
    with pytest.raises(ValueError, match="take 32 inputs, not 16"):
        cpu.gemm(torch.ones(2, 16), packed, count)
    with pytest.raises(TypeError, match=r"x must be torch\.float32"):
        cpu.gemm(x.bfloat16(), packed, count)
    with pytest.raises(ValueError, match="x must be contiguous"):
        cpu.gemm(torch.ones(32, 2).T, packed, count)
    with pytest.raises(ValueError, match="share a format"):
        cpu.pack([part, cases.matrix(cpu, 0, "fp8", 32, 32)])
    with pytest.raises(ValueError, match="expert ids must be from 0 to 0"):
        cpu.experts(x, packed, packed, Routing(cases.ints(cpu, [[0], [1]]), torch.ones(2, 1)))


@pytest.mark.slow
def test_the_kernels_are_right_on_a_cpu_without_extensions(tmp_path, pytestconfig):
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "tests/kernels", "-m", "not slow and not gpu"]
    command.append("--ignore-glob=*/test_gpu*")
    result = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
