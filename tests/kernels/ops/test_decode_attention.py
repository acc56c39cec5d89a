"""The GPU's kernel for generated tokens, under each way of launching it."""

import numpy as np
import pytest
import torch

from redline.kernels.ops.attention import gpu as launcher
from redline.kernels.ops.attention import reference, work
from redline.kernels.ops.rope.reference import rope_and_store
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import BF16_ERROR, same_bits, worst_error
from redline.spec.step import PAGE_TOKENS
from tests.kernels.gpu_kernels import EMULATED, REAL, open_kernels

each_cache_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)


@pytest.fixture(scope="module", params=[*EMULATED, *REAL])
def gpu(request):
    return open_kernels(request.param, request.config)


def stale_cache(inputs, tables, positions, kv_heads, dim, dtype):
    """NaN from each row's position on."""
    cache = inputs.cache(tables, kv_heads, dim, dtype)
    for pages, position in zip(tables.pages, positions, strict=True):
        page, offset = divmod(position, PAGE_TOKENS)
        for pool in cache[:2]:
            pool.view(torch.uint8)[pages[page], :, offset:] = 255
    return cache


@each_cache_type
@pytest.mark.parametrize(("heads", "dim"), [(16, 256), (8, 128), (14, 128), (6, 64)])
def test_no_launch_choice_changes_a_bit(gpu, heads, dim, dtype, monkeypatch):
    inputs, positions = Inputs(gpu.device), (0, 63, 64, 145, 700)
    tables, spans = inputs.tables(5, 704), [(row, at, 1) for row, at in enumerate(positions)]
    cache = stale_cache(inputs, tables, positions, 1, dim, dtype)
    rope, scale = inputs.rope(704, dim, normed=True, gated=True), dim**-0.5
    qkv = inputs.normal(5, 2 * heads + 2, dim)
    outputs = []
    for width, shares, resident, ring_stages in (1, 1, 1, 16), (9, 2, 1, 2), (5, 1, 2, 3):
        ring_bytes = ring_stages * (PAGE_TOKENS * dim * dtype.itemsize + 256)
        monkeypatch.setattr(work, "head_shares", lambda *_, n=shares: n)
        monkeypatch.setattr(work, "resident_blocks", lambda *_, n=resident: n)
        monkeypatch.setattr(launcher, "_RING_BYTES", ring_bytes)
        batch = inputs.batch(tables, spans, [], heads, width)
        outputs.append(gpu.gqa_attend(qkv.flatten(1), rope, cache, scale, batch))
    assert all(same_bits(output, outputs[0]) for output in outputs)

    plain = torch.cat([qkv[:, :-2:2], qkv[:, -2:]], 1).flatten(1)
    queries = rope_and_store(plain, rope.norms, rope.eps, rope.rotations, cache, batch)
    gates = qkv[:, 1:-2:2].float().sigmoid().flatten(1)
    expected = reference.attend(queries, cache, scale, batch) * gates
    assert worst_error(outputs[0], expected) < BF16_ERROR


@each_cache_type
@pytest.mark.parametrize("pool", [0, 1], ids=["key", "value"])
def test_a_cached_nan_poisons_only_its_request(gpu, dtype, pool):
    inputs = Inputs(gpu.device)
    tables, rope = inputs.tables(2, 320), inputs.rope(320, 64, normed=True, gated=True)
    cache = inputs.cache(tables, 1, 64, dtype)
    cache[pool].view(torch.uint8)[tables.pages[0, 2], :, 37] = 255
    batch = inputs.batch(tables, [(0, 300, 1), (1, 300, 1)], [], 6, width=4)
    out = gpu.gqa_attend(inputs.normal(2, 14 * 64), rope, cache, 0.125, batch)
    assert out[0].isnan().all() and not out[1].isnan().any()


def test_long_contexts_take_a_second_round_only_if_one_is_uneven():
    def items(*contexts):
        rows, positions = np.arange(len(contexts)), np.array(contexts) - 1
        return len(work.decode_items(rows, rows, positions, positions, width=33))

    assert items(*[32_768] * 8) == 32
    assert 33 < items(*[32_768] * 12) <= 66
