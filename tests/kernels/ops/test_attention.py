import pytest
import torch

from redline.kernels.ops.attention import reference
from redline.spec.step import PAGE_TOKENS
from tests.kernels import cases

each_cache_type = pytest.mark.parametrize("dtype", cases.CACHE_TYPES, ids=str)
SPANS = [(0, 0, 1), (1, 63, 1), (2, 64, 1), (3, 299, 1), (4, 0, 70), (5, 128, 37)]
TOKENS = sum(length for _, _, length in SPANS)


@each_cache_type
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(9, 3, 64), (8, 1, 128), (2, 2, 24), (2, 1, 80)]
)
@pytest.mark.parametrize("scale", [1 / 64, 0.5])
def test_attention_matches_the_reference(kernels, dtype, heads, kv_heads, head_dim, scale):
    tables = cases.tables(kernels, 6, 300)
    cache = cases.cache(kernels, tables, dtype, kv_heads, head_dim)
    queries = cases.activations(kernels, 0, TOKENS, heads * head_dim)
    arguments = queries, cache, scale, cases.batch(kernels, tables, SPANS)
    cases.assert_close(kernels, kernels.attend(*arguments), reference.attend(*arguments))


@each_cache_type
def test_neighbours_change_no_bit(kernels, dtype):
    tables = cases.tables(kernels, 6, 300)
    cache = cases.cache(kernels, tables, dtype, 2, 64)
    queries = cases.activations(kernels, 0, TOKENS, 256)
    whole = kernels.attend(queries, cache, 0.125, cases.batch(kernels, tables, SPANS))
    alone = [
        kernels.attend(part, cache, 0.125, cases.batch(kernels, tables, [span]))
        for span, part in zip(SPANS, queries.split([span[2] for span in SPANS]), strict=True)
    ]
    cases.assert_same_bits(torch.cat(alone), whole)


@each_cache_type
def test_chunks_change_no_bit(kernels, dtype):
    tables = cases.tables(kernels, 1, 300)
    cache = cases.cache(kernels, tables, dtype, 2, 64)
    queries = cases.activations(kernels, 0, 300, 256)

    def attend(start, end):
        batch = cases.batch(kernels, tables, [(0, start, end - start)])
        return kernels.attend(queries[start:end], cache, 0.125, batch)

    chunks = torch.cat([attend(0, 64), attend(64, 256), attend(256, 300)])
    cases.assert_same_bits(chunks, attend(0, 300))


@each_cache_type
@pytest.mark.parametrize("length", [1, 5, 64, 77])
def test_stale_cache_entries_change_no_bit(kernels, dtype, length):
    tables = cases.tables(kernels, 2, 192)
    batch = cases.batch(kernels, tables, [(1, 0, length)])
    clean = cases.cache(kernels, tables, dtype, 2, 64)
    stale = cases.cache(kernels, tables, dtype, 2, 64, fill=torch.nan)
    written = batch.slots // PAGE_TOKENS, slice(None), batch.slots % PAGE_TOKENS
    for target, source in zip(stale[:2], clean[:2], strict=True):
        target.view(torch.uint8)[written] = source.view(torch.uint8)[written]
    queries = cases.activations(kernels, 0, length, 256)
    actual, expected = (kernels.attend(queries, cache, 0.125, batch) for cache in (stale, clean))
    cases.assert_same_bits(actual, expected)
