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
from tests.kernels.cards import H100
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
    grouped = (
        (1, 1, True, 4),
        (5, 1, True, work.group_tokens(dim, dtype.itemsize, gpu.runtime.card.has_wgmma)),
    )
    launches = (1, 16, False, 1), (9, 2, False, 1), (5, 3, True, 1), *grouped[dim < 256 :]
    for width, ring_stages, chained, together in launches:
        ring_bytes = ring_stages * (PAGE_TOKENS * dim * dtype.itemsize + 256)
        monkeypatch.setattr(launcher, "_RING_BYTES", ring_bytes)
        batch = inputs.batch(tables, spans, [], heads, width, together=together)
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


def listed(batch):
    """[items, 1 + places, 4]: each item's header, and then its tokens."""
    return batch.work.decode[: int(batch.work.decode_count)].unflatten(1, (-1, 4))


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
    most = work.group_tokens(dim, dtype.itemsize, gpu.runtime.card.has_wgmma)
    whole, divided = (inputs.batch(tables, spans, [], heads, n, together=most) for n in (1, 7))
    assert listed(whole)[:, 1:, 2].max() < 0 <= listed(divided)[:, 2:, 2].max()
    qkv = inputs.normal(len(whole.rows), (2 * heads + 2) * dim)
    outputs = [gpu.gqa_attend(qkv, rope, cache, 0.1, batch) for batch in (whole, divided)]
    alone = attend_alone(gpu, inputs, qkv, rope, cache, whole)
    assert alone.isfinite().all() and all(same_bits(output, alone) for output in outputs)


@pytest.mark.slow
@each_cache_type
@pytest.mark.parametrize(
    ("heads", "dim", "starts", "length", "width"),
    [
        (16, 256, [1100, 1088, 1215, 1300, 1150], 1, 4),
        (4, 64, [1500, 4200, 1090, 6200], 2, 6),  # splits of three sizes, which end apart
        (8, 128, [1100] * 9, 1, 1),
    ],
)
def test_requests_that_share_a_prefix_have_the_bits_of_single_tokens(
    gpu, heads, dim, starts, length, width, dtype, monkeypatch
):
    monkeypatch.setattr(work, "_SHARED_KEYS", 1)
    inputs, end = Inputs(gpu.device), max(starts) + length
    tables, rope = inputs.tables(len(starts), end), inputs.rope(end, dim, normed=True, gated=True)
    tables.pages[1:, :17] = tables.pages[0, :17]
    cache = stale_cache(inputs, tables, starts, 1, dim, dtype)
    spans = [(row, start, length) for row, start in enumerate(starts)]
    most = work.group_tokens(dim, dtype.itemsize, gpu.runtime.card.has_wgmma)
    batch = inputs.batch(tables, spans, [], heads, width, together=most)
    assert (listed(batch)[:, 1:, 0] >= 0).sum(1).max() == min(most, len(batch.rows))
    qkv = inputs.normal(len(batch.rows), (2 * heads + 2) * dim)
    out = gpu.gqa_attend(qkv, rope, cache, 0.1, batch)
    assert out.isfinite().all()
    assert same_bits(out, attend_alone(gpu, inputs, qkv, rope, cache, batch))


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 3])
def test_keys_and_values_may_share_their_pages(gpu, length):
    inputs = Inputs(gpu.device)
    tables, rope = inputs.tables(2, 320), inputs.rope(320, 64, normed=True, gated=True)
    apart = inputs.cache(tables, 2, 64, torch.float8_e4m3fn)
    both = torch.stack([pool.view(torch.uint8) for pool in apart[:2]], 1).view(apart.keys.dtype)
    joined = apart._replace(keys=both[:, 0], values=both[:, 1])
    batch = inputs.batch(tables, [(0, 300, length), (1, 70, length)], [], 3, 4, 2)
    qkv = inputs.normal(2 * length, 16 * 64)
    outputs = [gpu.gqa_attend(qkv, rope, cache, 0.1, batch) for cache in (apart, joined)]
    assert same_bits(*outputs) and all(map(same_bits, apart[:2], joined[:2]))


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
@pytest.mark.parametrize("heads", [4, 16])
def test_the_block_that_moves_registers_starts_with_all_of_them(heads):
    """With fewer, setmaxnreg would wait for ever."""
    inputs, runtime, dtype = Inputs(torch.device("cpu")), Recorder(H100), torch.bfloat16
    tables, rope = inputs.tables(1, 64), inputs.rope(64, 256, normed=True, gated=True)
    qkv, cache = inputs.normal(4, (2 * heads + 2) * 256), inputs.cache(tables, 1, 256, dtype)
    batch = inputs.batch(tables, [(0, 9, 4)], [], together=8)
    launcher.PagedAttention(runtime)(qkv, rope, cache, 0.1, batch)
    [kernel] = [each for each in runtime.shared if each.name == "decode_group"]
    text = report(kernel, H100.capability)
    assert kernel.threads == 384 and "Used 168 registers" in text and "Performance" not in text


def page_table(contexts, prefixes):
    """A row's first `prefixes[row]` keys are in the same pages as those of every other row."""
    columns = np.arange(max(contexts) // PAGE_TOKENS + 1, dtype=np.int32)
    own = columns + len(columns) * np.arange(1, len(contexts) + 1, dtype=np.int32)[:, None]
    return np.where(columns < np.reshape(prefixes, (-1, 1)) // PAGE_TOKENS, columns, own)


def plan(contexts, lengths, width=66, most_splits=64, together=8, pages=None):
    """The work list for requests whose last `lengths` tokens are new, in the form of `listed`."""
    contexts, lengths = np.broadcast_arrays(np.int32(contexts), np.int32(lengths))
    rows, offsets = unroll(lengths)
    starts, tokens = (contexts - lengths)[rows], np.arange(len(rows), dtype=np.int32)
    sizes = width, most_splits, together, pages
    return work.decode_items(tokens, rows, starts + offsets, starts, *sizes).reshape(
        -1, 1 + together, 4
    )


def keys_taken(items, most_splits=64):
    """[items, places] each: the range of keys that the kernels give to a token."""
    positions = items[:, 1:, 1].astype(np.int64)
    sizes = work.split_tokens(positions, most_splits)
    begins, ends = (items[:, :1, column] // sizes * sizes for column in (1, 2))
    ends = np.minimum(ends, positions + 1)
    taken = (items[:, 1:, 0] >= 0) & (begins < ends)
    return np.where(taken, begins, work.NO_END), np.where(taken, ends, 0)


def keys_by_block(items, width=66):
    """The keys that each block reads, with items dealt back and forth."""
    begins, ends = keys_taken(items)
    turns, blocks = np.divmod(np.arange(len(items)), width)
    keys = np.maximum(ends.max(1) - begins.min(1), 0)
    return np.bincount(np.where(turns % 2, width - 1 - blocks, blocks), keys)


@pytest.mark.parametrize("lengths", [1, 4])
@pytest.mark.parametrize(
    "contexts",
    [[100_000], [100_000] * 8, [32_768] * 12, [100_000, 60_000, 30_000, 9000, 3000, 1000, 300]],
    ids=["one", "eight", "twelve", "mixed"],
)
def test_long_contexts_are_read_once_and_evenly(contexts, lengths):
    keys = keys_by_block(plan(contexts, lengths))
    assert keys.sum() == sum(contexts) and keys.max() < 1.2 * sum(contexts) / 66


@pytest.mark.parametrize("seed", range(5))
def test_a_fleets_contexts_load_the_blocks_within_a_twentieth(seed):
    contexts = np.random.default_rng(seed).integers(25_000, 128_000, 16)
    keys = keys_by_block(plan(contexts, 4))
    assert keys.sum() == contexts.sum() and keys.max() < 1.05 * keys.mean()


@pytest.mark.parametrize("lengths", [1, 4])
def test_a_shared_prefix_is_read_once_for_eight_tokens(lengths):
    contexts = np.arange(32) * 5 + 33_000
    keys = keys_by_block(plan(contexts, lengths, pages=page_table(contexts, 32_000)))
    assert keys.sum() < 4 * lengths * 32_000 + 32 * 2000 and keys.max() < 1.4 * keys.sum() / 66


def test_only_pages_that_are_cached_and_equal_count_as_shared():
    pages, rows = page_table([40_000] * 5, [20_000, 0, 30_000, 30_000, 30_000]), np.arange(5)
    pages[4, 100] = 10**6
    order, common = work.shared_prefixes(pages, rows, np.int32([40_000] * 3 + [25_000, 40_000]))
    for before, row, keys in zip(order, order[1:], common[1:], strict=False):
        equal = np.append(pages[before] == pages[row], False).argmin() * PAGE_TOKENS
        assert keys == min(equal, 24_960 if 3 in (before, row) else equal)
    assert np.count_nonzero(common) == 3
    assert work.shared_prefixes(pages, rows[:2], np.int32([40_000] * 2)) is None


@pytest.mark.parametrize("seed", range(60))
def test_a_list_covers_each_split_once_within_the_workspace(seed):
    random = np.random.default_rng(seed)
    requests, width = random.choice([1, 3, 20, 300]), random.choice([1, 16, 66, 188])
    lengths = random.integers(1, random.choice([2, 5, 18]), requests)
    contexts = lengths + random.integers(random.choice([300, 5000, 260_000]), size=requests)
    pages = page_table(contexts, random.choice([0, 1500, 15_000, 10**6], requests))
    most, together, total = random.choice([32, 64, 128]), random.choice([1, 4, 8]), lengths.sum()
    items = plan(contexts, lengths, width, most, together, pages)
    assert len(items) <= work.max_decode_items(total)

    rows, offsets = unroll(lengths)
    positions = np.maximum((contexts - lengths)[rows] - random.integers(2) * 17, 0) + offsets
    tokens, first_slots = items[:, 1:, 0], items[:, 1:, 2]
    items[:, 1:, 1] = positions[tokens]  # as when drafts were rejected
    begins, ends = keys_taken(items, most)
    entries, places = np.nonzero(ends)
    owners, begins, ends = (each[entries, places] for each in (tokens, begins, ends))
    order = np.lexsort((begins, owners))
    starts = np.diff(owners[order], prepend=-1) > 0
    assert (begins[order] == np.where(starts, 0, np.roll(ends[order], 1))).all()
    assert (ends[order][np.roll(starts, -1)] == positions + 1).all()
    for row, own, end in {*zip(items[entries, 0, 0], rows[owners], ends, strict=True)}:
        assert (pages[row] == pages[own])[: -(-end // PAGE_TOKENS)].all()

    records = items[:, 1:].reshape(-1, 4)
    merged = records[records[: np.append(records[:, 3], -1).argmin(), 3]]
    assert sorted(merged[:, 0]) == sorted({*tokens[first_slots >= 0]})
    assert (np.bincount(tokens[(first_slots < 0) & (tokens >= 0)]) <= 1).all()
    splits = merged[:, 1] // work.split_tokens(merged[:, 1], most) + 1
    index, split = unroll(splits)
    slots = merged[index, 2] + split
    assert len({*slots}) == len(slots) and slots.max(initial=0) < work.max_partials(total)
