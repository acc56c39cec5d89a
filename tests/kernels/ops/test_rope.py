import pytest
import torch

from redline.kernels.ops.rope import reference
from tests.kernels import cases

each_cache_type = pytest.mark.parametrize("dtype", cases.CACHE_TYPES, ids=str)


@each_cache_type
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (8, 1, 128), (2, 2, 24)])
@pytest.mark.parametrize("normed", [False, True])
def test_queries_and_cache_match_the_reference(kernels, dtype, heads, kv_heads, head_dim, normed):
    tables = cases.tables(kernels, 3, 192)
    batch = cases.batch(kernels, tables, [(1, 191, 1), (0, 0, 1), (2, 64, 70)])
    qkv = cases.activations(kernels, 0, 72, (heads + 2 * kv_heads) * head_dim)
    norms = tuple(cases.floats(kernels, 1, 2, head_dim)) if normed else None
    arguments = qkv, norms, 1e-2, cases.rotations(kernels, 192, head_dim)
    actual, expected = (cases.cache(kernels, tables, dtype, kv_heads, head_dim) for _ in range(2))

    queries = kernels.rope_and_store(*arguments, actual, batch)

    cases.assert_close(kernels, queries, reference.rope_and_store(*arguments, expected, batch))
    cases.assert_same_bits(actual.values, expected.values)
    # A key close to a tie may round to the neighbouring value.
    spacing = torch.finfo(dtype).eps
    keys = actual.keys.float(), expected.keys.float()
    torch.testing.assert_close(*keys, rtol=spacing, atol=max(1e-5, spacing / 64))


@each_cache_type
def test_values_round_to_nearest_even_and_saturate(kernels, dtype):
    every_bf16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    ties = (every_bf16[every_bf16.isfinite()].view(torch.int32) + 0x8000).view(torch.float32)
    values = torch.cat([every_bf16[~every_bf16.isnan()], ties, ties.nextafter(ties * 2)])
    values = torch.nn.functional.pad(values, (0, -len(values) % 128)).view(-1, 128)
    qkv = torch.nn.functional.pad(values, (256, 0))
    qkv = qkv.to(kernels.device, cases.activation_type(kernels))
    tables = cases.tables(kernels, 1, len(qkv))
    batch = cases.batch(kernels, tables, [(0, 0, len(qkv))])
    arguments = qkv, None, 0.0, cases.rotations(kernels, len(qkv), 128)
    actual, expected = (
        cases.cache(kernels, tables, dtype, 1, 128)._replace(value_scale=2.0) for _ in range(2)
    )
    kernels.rope_and_store(*arguments, actual, batch)
    reference.rope_and_store(*arguments, expected, batch)
    cases.assert_same_bits(actual.values, expected.values)


@each_cache_type
def test_chunks_change_no_bit(kernels, dtype):
    tables = cases.tables(kernels, 1, 128)
    qkv, norms = cases.activations(kernels, 0, 80, 8 * 64), tuple(cases.floats(kernels, 1, 2, 64))
    rotations = cases.rotations(kernels, 128, 64)

    def run(cuts):
        cache = cases.cache(kernels, tables, dtype, 2, 64)
        queries = []
        for start, end in zip([0, *cuts], [*cuts, 80], strict=True):
            batch = cases.batch(kernels, tables, [(0, start, end - start)])
            chunk = qkv[start:end]
            queries.append(kernels.rope_and_store(chunk, norms, 1e-6, rotations, cache, batch))
        return torch.cat(queries), cache.keys, cache.values

    for actual, expected in zip(run([64, 65, 66]), run([]), strict=True):
        cases.assert_same_bits(actual, expected)
