"""The GPU's kernel for generated tokens, under each way of launching it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from redline.kernels.ops.attention import gpu as launcher
from redline.kernels.ops.attention import reference, work
from redline.kernels.ops.rope.reference import rope_and_store
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import BF16_ERROR, same_bits, worst_error
from redline.spec.step import PAGE_TOKENS, unroll
from tests.kernels.cards import H100, RTX_PRO
from tests.kernels.gpu_kernels import EMULATED, REAL, open_kernels
from tests.kernels.test_gpu_builds import Recorder, report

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
    for width, ring_stages, chained in (1, 16, False), (9, 2, False), (5, 3, True):
        ring_bytes = ring_stages * (PAGE_TOKENS * dim * dtype.itemsize + 256)
        monkeypatch.setattr(launcher, "_RING_BYTES", ring_bytes)
        batch = inputs.batch(tables, spans, [], heads, width)
        batch = replace(batch, work=replace(batch.work, chained=chained))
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


def attend_alone(gpu, inputs, qkv, rope, cache, batch):
    """Each of the batch's tokens in a step of its own, in one block."""
    spans = zip(batch.rows.tolist(), batch.positions.tolist(), strict=True)
    steps = (inputs.batch(batch.tables, [(row, at, 1)], []) for row, at in spans)
    return torch.cat(
        [
            gpu.gqa_attend(x[None], rope, cache, 0.1, step)
            for x, step in zip(qkv, steps, strict=True)
        ]
    )


@pytest.mark.slow
@each_cache_type
@pytest.mark.parametrize(
    ("heads", "dim", "spans"),
    [
        (16, 256, [(0, 126, 4), (1, 61, 7), (2, 300, 2)]),  # across a split's edge, and a page's
        (8, 128, [(0, 0, 5), (1, 254, 3)]),
        (3, 64, [(0, 4094, 4)]),  # the size of the splits changes at 4,096
    ],
)
def test_drafts_have_the_bits_of_single_tokens(gpu, heads, dim, spans, dtype):
    inputs, end = Inputs(gpu.device), max(start + length for _, start, length in spans)
    tables, rope = inputs.tables(len(spans), end), inputs.rope(end, dim, normed=True, gated=True)
    cache = stale_cache(inputs, tables, [start for _, start, _ in spans], 1, dim, dtype)
    whole, divided = (inputs.batch(tables, spans, [], heads, width) for width in (1, 7))
    divided_items = divided.work.decode[: int(divided.work.decode_count)]
    assert divided_items[:, 3].max() > 1 and divided_items[:, 5].max() > 1
    qkv = inputs.normal(len(whole.rows), (2 * heads + 2) * dim)
    outputs = [gpu.gqa_attend(qkv, rope, cache, 0.1, batch) for batch in (whole, divided)]
    alone = attend_alone(gpu, inputs, qkv, rope, cache, whole)
    assert alone.isfinite().all() and all(same_bits(output, alone) for output in outputs)


@pytest.mark.slow
def test_a_nan_in_a_draft_spares_the_tokens_before_it(gpu):
    inputs = Inputs(gpu.device)
    tables, rope = inputs.tables(1, 128), inputs.rope(128, 64, normed=True, gated=True)
    cache, qkv = inputs.cache(tables, 1, 64, torch.bfloat16), inputs.normal(4, 14 * 64)
    qkv[2] = torch.nan
    out = gpu.gqa_attend(qkv, rope, cache, 0.1, inputs.batch(tables, [(0, 70, 4)], [], 6))
    assert out[:2].isfinite().all() and out[2:].isnan().all()


@pytest.mark.slow
def test_over_32_stored_splits_merge_as_in_one_block(gpu):
    inputs, end = Inputs(gpu.device), 9000
    tables, rope = inputs.tables(1, end), inputs.rope(end, 64, normed=False)
    cache, qkv = inputs.cache(tables, 1, 64, torch.bfloat16), inputs.normal(1, 4 * 64)
    batch = inputs.batch(tables, [(0, end - 1, 1)], [], 2, width=5)
    out = gpu.gqa_attend(qkv, rope, cache, 0.1, batch)
    assert same_bits(out, attend_alone(gpu, inputs, qkv, rope, cache, batch))
    queries = rope_and_store(qkv, rope.norms, rope.eps, rope.rotations, cache, batch)
    assert worst_error(out, reference.attend(queries, cache, 0.1, batch)) < BF16_ERROR


@pytest.mark.slow
@each_cache_type
@pytest.mark.parametrize("card", [H100, RTX_PRO], ids=["sm_90", "sm_120"])
@pytest.mark.parametrize("heads", [4, 16])
def test_the_block_that_moves_registers_starts_with_all_of_them(card, heads, dtype):
    """With fewer, setmaxnreg would wait for ever."""
    inputs, runtime = Inputs(torch.device("cpu")), Recorder(card)
    tables, rope = inputs.tables(1, 64), inputs.rope(64, 256, normed=True, gated=True)
    qkv, cache = inputs.normal(4, (2 * heads + 2) * 256), inputs.cache(tables, 1, 256, dtype)
    launcher.PagedAttention(runtime)(qkv, rope, cache, 0.1, inputs.batch(tables, [(0, 9, 4)], []))
    [kernel] = [each for each in runtime.shared if each.name == "decode"]
    assert kernel.threads == 384 and "Used 168 registers" in report(kernel, card.capability)


def plan(contexts, lengths, width=66, most_splits=64):
    """The work list for requests whose last `lengths` tokens are new."""
    contexts, lengths = np.broadcast_arrays(np.int32(contexts), np.int32(lengths))
    rows, offsets = unroll(lengths)
    starts, tokens = (contexts - lengths)[rows], np.arange(len(rows), dtype=np.int32)
    return work.decode_items(tokens, rows, starts + offsets, starts, width, most_splits, True)


def busiest_block(items, width=66, most_splits=64):
    """The most keys that a block reads, with items dealt back and forth."""
    loads = np.zeros(width)
    for index, (_, _, position, tokens, piece, pieces, *_) in enumerate(items):
        size = work.split_tokens(position + tokens - 1, most_splits)
        splits, (turn, block) = (position + tokens - 1) // size + 1, divmod(index, width)
        begin, end = (splits * each // pieces * size for each in (piece, piece + 1))
        loads[~block if turn % 2 else block] += min(end, position + tokens) - begin
    return loads.max()


@pytest.mark.parametrize("lengths", [1, 4])
@pytest.mark.parametrize(
    "contexts",
    [[100_000], [100_000] * 8, [32_768] * 12, [100_000, 60_000, 30_000, 9000, 3000, 1000, 300]],
    ids=["one", "eight", "twelve", "mixed"],
)
def test_long_contexts_are_read_once_and_evenly(contexts, lengths):
    items = plan(contexts, lengths)
    assert (items[:, 3] == lengths).all()
    assert busiest_block(items) < 1.2 * sum(contexts) / 66


def test_requests_start_on_a_shared_prefix_together():
    items = plan(np.arange(32) * 5 + 33_000, 1)
    assert len(items) <= 66 and sorted(items[items[:, 4] == 0, 1]) == [*range(32)]


@pytest.mark.parametrize("seed", range(30))
def test_a_list_covers_each_token_once_within_the_workspace(seed):
    random = np.random.default_rng(seed)
    requests, width = random.choice([1, 3, 20, 300]), random.choice([1, 16, 66, 188])
    lengths = random.integers(1, random.choice([2, 5, 18]), requests)
    contexts = lengths + random.integers(random.choice([300, 5000, 260_000]), size=requests)
    items, total = plan(contexts, lengths, width, random.choice([32, 64, 128])), lengths.sum()
    assert len(items) <= work.max_decode_items(total)
    shares, slots = np.zeros(total), np.zeros(work.max_partials(total), int)
    for token, _, _, tokens, _, pieces, *_ in items:
        shares[token : token + tokens] += 1 / pieces
    assert np.allclose(shares, 1) and len(np.unique(items[:, [0, 4]], axis=0)) == len(items)
    merged = items[items[items[:, -1] >= 0, -1]]
    assert sorted(merged[:, 0]) == sorted({*items[items[:, 5] > 1, 0]})
    for _, _, _, tokens, _, _, first, each, *_ in merged:
        slots[np.arange(first, first + tokens * each)] += 1
    assert slots.max() <= 1
