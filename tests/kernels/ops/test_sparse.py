"""The indexer, the compressor and both sparse attentions, on one layer's real cache layout."""

from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from redline.kernels.batch import Arena, SparseCache
from redline.kernels.layer_weights import Compression, LatentNorms
from redline.kernels.ops.compressor import reference as compressor
from redline.kernels.ops.indexer import reference as indexer
from redline.kernels.ops.mla import reference
from redline.spec.attention.compressed import CompressedSpec
from redline.spec.attention.mla import MlaSpec
from redline.spec.attention.sparse import IndexerSpec
from redline.spec.layers.blocks import NormSpec
from redline.spec.layers.cache import cache_layout
from redline.spec.layers.rope import RopeSpec
from redline.spec.step import PAGE_TOKENS
from tests.kernels import cases
from tests.kernels.cases import cpu_kernels

TOKENS, CONTEXT, DRAFTS, PICKS, RANK, HEADS, SCALE, EPS = 270, 320, 3, 20, 24, 5, 0.1, 1e-6
# Tokens per entry, where 1 is GLM's; and the widths of a row, its rope and an index key.
LAYERS = [(1, 576, 64, 128), (4, 512, 64, 128), (1, 152, 16, 24), (0, 88, 8, 8), (128, 88, 8, 8)]
each_type = pytest.mark.parametrize("dtype", ["float32", "bf16", "fp8_e4m3"])
each_layer = pytest.mark.parametrize("sizes", LAYERS, ids=str)


@cache
def cpu(threads=2):
    return cpu_kernels(threads)


class Layer:
    """The second of two, in an arena of NaN. Three rows can each run the same tokens."""

    def __init__(self, sizes, dtype, threads=2):
        self.ratio, self.width, rope, key = sizes
        self.kernels, self.window = cpu(threads), 128 if rope == 64 else 70
        ratio, width = self.ratio, self.width
        fields = {"hidden": 8, "heads": HEADS, "norm": NormSpec(EPS), "query_rank": RANK}
        fields |= {"head_dim": width, "scale": SCALE, "rope": RopeSpec(rope, 1e4)}
        fields |= {"indexer": IndexerSpec(3, key, PICKS), "indexed": ratio in (1, 4)}
        if ratio == 1:
            spec = MlaSpec(**fields, latent_rank=width - rope, value_dim=8)
        else:
            fields |= {"window": self.window, "output_groups": 1, "output_rank": 8}
            spec = CompressedSpec(**fields, ratio=ratio)
        layout = cache_layout([spec.cache(dtype, DRAFTS)] * 2)
        self.tables = cases.tables(self.kernels, 3, CONTEXT)
        pages, state = len(self.tables.history), layout.state_pages
        arena = Arena(
            torch.full((pages + 3 * state, layout.page_bytes), 255, dtype=torch.uint8),
            pages + cases.permutation(1, 3 * state).int().view(3, state),
            torch.tensor([[0, 128, 1]], dtype=torch.int32),
            torch.zeros(1, dtype=torch.int32),
        )
        self.cache = SparseCache(arena, layout.layers[1])
        self.rotations = cases.rotations(self.kernels, CONTEXT, rope)

        torch.manual_seed(0)
        self.norms = LatentNorms(gain(RANK), gain(width - rope * (ratio == 1)), EPS)
        if ratio == 1:
            self.norms = self.norms._replace(key_gain=gain(key), key_bias=torch.randn(key))
        widths = {"down": RANK + width + key * (ratio == 1), "index": 3 * key, "weights": 3}
        widths |= {"queries": HEADS * width, "absorbed": HEADS * (width - rope)}
        self.sinks, self.compressors = 3 * torch.randn(HEADS), {}
        layer = self.cache.layer
        for name, tail, pool in (
            ("a", layer.tail, layer.entries),
            ("b", layer.key_tail, layer.keys),
        ):
            if tail:
                offsets, widths[name] = (
                    torch.randn(ratio, tail.format.width // 2),
                    tail.format.width,
                )
                self.compressors[name] = (
                    Compression(offsets, gain(pool.format.width), EPS),
                    tail,
                    pool,
                )
        self.inputs = {name: torch.randn(CONTEXT, size) for name, size in widths.items()}

    def run(self, *spans, wrong_from=CONTEXT):
        """`spans` are (row, start, length). Those from `wrong_from` on are rejected drafts."""
        kernels, cache, rotations = self.kernels, self.cache, self.rotations
        batch = cases.batch(kernels, self.tables, spans)
        signs = torch.where(batch.positions >= wrong_from, -1, 1)[:, None]
        x = {name: values[batch.positions] * signs for name, values in self.inputs.items()}
        slot_tokens, picks = kernels.locate_tokens(batch), None
        pooled = [(x[name], weights) for name, (weights, _, _) in self.compressors.items()]
        latent, rows, rings = kernels.store_latents(
            x["down"], self.norms, rotations, cache, batch, pooled, slot_tokens
        )
        if cache.layer.keys:
            picks = kernels.index_topk(x["index"], x["weights"], PICKS, rotations, cache, batch)
        if rows is None:
            given = x["absorbed"], x["queries"], picks, SCALE
            out = kernels.mla_attend(*given, rotations, cache, batch)
        else:
            given = x["queries"], rows, picks, self.sinks, self.window, EPS, SCALE
            out = kernels.compressed_attend(*given, rotations, cache, slot_tokens, batch)
            kernels.store_rings(rings, cache.arena, slot_tokens, batch)
        return SimpleNamespace(latent=latent, rows=rows, picks=picks, out=out)

    def stored(self, pool):
        """Row 0's entries, as bytes."""
        starts, size = torch.arange(TOKENS // pool.ratio) * pool.ratio, pool.format.nbytes
        pages = self.tables.pages[0, starts // PAGE_TOKENS + pool.shift]
        offsets = pool.offset + starts % PAGE_TOKENS // pool.ratio * size
        return self.cache.arena.data[pages[:, None], offsets[:, None] + torch.arange(size)]

    def cached(self, pool):
        return reference.from_bytes(self.stored(pool), pool.format)


def gain(width):
    return torch.rand(width) + 0.5


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


@each_layer
def test_what_is_cached_matches_the_reference(sizes):
    layer = Layer(sizes, "float32")
    result, slot_tokens = layer.run((0, 0, TOKENS)), layer.cache.layer
    x = {name: values[:TOKENS] for name, values in layer.inputs.items()}
    latent, rows, *key = reference.latents(x["down"], layer.norms, layer.width, layer.rotations)
    assert_close(result.latent, latent)
    if slot_tokens.window:
        assert_close(result.rows.view(torch.float32), rows)
    else:
        assert_close(layer.cached(slot_tokens.entries), rows)
        assert_close(layer.cached(slot_tokens.keys), *key)
    for name, (weights, _, pool) in layer.compressors.items():
        assert_close(layer.cached(pool), compressor.compress(x[name], weights, layer.rotations))


@each_layer
@pytest.mark.parametrize("dtype", ["bf16", "fp8_e4m3"])
def test_narrow_rows_are_rounded_as_torch_rounds(sizes, dtype):
    exact, narrow = Layer(sizes, "float32"), Layer(sizes, dtype)
    for layer in exact, narrow:
        layer.inputs["down"][7] = 0
    rows = [layer.run((0, 0, TOKENS)).rows for layer in (exact, narrow)]
    wide, slot_tokens = exact.cache.layer, narrow.cache.layer
    pairs = [
        (exact.cached(a), narrow.stored(b), b.format)
        for a, b in ((wide.entries, slot_tokens.entries), (wide.keys, slot_tokens.keys))
        if b
    ]
    if slot_tokens.window:
        pairs.append((rows[0].view(torch.float32), rows[1], slot_tokens.window.format))
    for values, stored, format in pairs:
        decoded = reference.from_bytes(stored, format)
        assert torch.equal(
            decoded, reference.from_bytes(reference.to_bytes(values, format), format)
        )
        torch.testing.assert_close(decoded, values, rtol=2**-4, atol=1e-4)


@each_layer
@each_type
def test_picks_and_attention_match_the_reference(sizes, dtype):
    layer = Layer(sizes, dtype)
    result, slot_tokens, rotations = layer.run((0, 0, TOKENS)), layer.cache.layer, layer.rotations
    x = {name: values[:TOKENS] for name, values in layer.inputs.items()}
    entries = (
        layer.cached(slot_tokens.entries) if slot_tokens.entries else torch.empty(0, layer.width)
    )
    numbers = torch.arange(len(entries))
    picks = numbers.where((numbers + 1) * layer.ratio <= torch.arange(1, TOKENS + 1)[:, None], -1)
    if slot_tokens.keys:
        keys = layer.cached(slot_tokens.keys)
        picks = indexer.index_topk(x["index"], x["weights"], PICKS, rotations, keys, layer.ratio)
        assert torch.equal(result.picks, picks)
    if slot_tokens.window:
        rows = reference.from_bytes(result.rows, slot_tokens.window.format)
        given = x["queries"], rows, picks, layer.sinks, layer.window, EPS, SCALE
        assert_close(result.out, reference.compressed_attend(*given, rotations, entries))
    else:
        given = x["absorbed"], x["queries"], picks, SCALE
        assert_close(result.out, reference.mla_attend(*given, rotations, entries))


def test_tied_scores_go_to_the_earliest_entries():
    layer = Layer(LAYERS[2], "bf16")
    layer.inputs["weights"][:] = 0
    assert layer.run((0, 0, TOKENS)).picks[PICKS:].tolist() == [[*range(PICKS)]] * (TOKENS - PICKS)


@each_layer
@each_type
def test_cuts_neighbours_and_threads_change_no_bit(sizes, dtype):
    whole, layer = Layer(sizes, dtype, threads=1).run((0, 0, TOKENS)).out, Layer(sizes, dtype)
    for start, end in pairwise([0, 1, 3, 64, 126, 127, 128, 129, 130, 261, TOKENS]):
        size, half = end - start, (end - start) // 2
        # Row 1's later tokens come first, as a replay does before the end of its prompt.
        out = layer.run((1, start + half, size - half), (2, start, size), (1, start, half)).out
        later, other, earlier = out.split([size - half, size, half])
        cases.assert_same_bits(other, whole[start:end])
        cases.assert_same_bits(torch.cat([earlier, later]), whole[start:end])


@each_layer
def test_rejected_drafts_leave_no_trace(sizes):
    whole, layer = Layer(sizes, "bf16").run((0, 0, TOKENS)).out, Layer(sizes, "bf16")
    start = len(layer.run((0, 0, 120)).out)
    while start < TOKENS - DRAFTS:
        stand = 1 + (start * 7 % 11 > 7) * (start % (DRAFTS + 1))
        out = layer.run((0, start, 1 + DRAFTS), wrong_from=start + stand).out
        cases.assert_same_bits(out[:stand], whole[start : start + stand])
        start += stand


@pytest.mark.parametrize("sizes", [sizes for sizes in LAYERS if sizes[0] != 1], ids=str)
@pytest.mark.parametrize("cut", [0, 64, 127])
def test_a_snapshot_taken_inside_a_span_resumes_with_the_same_bits(sizes, cut):
    layer = Layer(sizes, "fp8_e4m3")
    layer.cache.arena.snapshot_count[0] = 1  # of row 0 after 128 tokens, into row 1's pages
    whole = torch.cat([layer.run((0, a, b - a)).out for a, b in pairwise([0, cut, 260, TOKENS])])
    layer.tables.pages[1, :2] = layer.tables.pages[0, :2]
    cases.assert_same_bits(layer.run((1, 128, TOKENS - 128)).out, whole[128:])


@pytest.mark.parametrize("sizes", LAYERS[2:], ids=str)
@each_type
def test_a_nan_reaches_the_tokens_that_see_it_and_no_earlier_one(sizes, dtype):
    layer = Layer(sizes, dtype)
    layer.inputs["down"][9, RANK] = torch.nan
    out = layer.run((0, 0, TOKENS)).out
    assert out[:9].isfinite().all() and not out[9:PICKS].isfinite().all(1).any()
