"""The GPU's kernel for prompt tokens, with splits so short that small contexts have several."""

import pytest
import torch

from redline.kernels.ops.attention import gpu as launcher
from redline.kernels.ops.attention import reference
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import BF16_ERROR, same_bits, worst_error
from tests.kernels.ops.test_decode_attention import each_cache_type, gpu, stale_cache  # noqa: F401

pytestmark = pytest.mark.slow
DIM = 64


@pytest.fixture(autouse=True)
def short_splits(monkeypatch):
    monkeypatch.setattr(launcher, "_PREFILL_SPLIT_KEYS", 128)


def attend(gpu, queries, cache, tables, spans):  # noqa: F811
    group = queries.shape[1] // DIM // cache.keys.shape[1]
    batch, out = Inputs(gpu.device).batch(tables, [], spans, group), queries * torch.nan
    gpu.gqa_attend.prefill(out, queries, cache, DIM**-0.5, batch)
    return out, reference.attend(queries, cache, DIM**-0.5, batch)


@each_cache_type
def test_no_cut_of_a_prompt_and_no_neighbour_changes_a_bit(gpu, dtype):  # noqa: F811
    """An item has 21 tokens, so some lie across a split's end. On the emulator, the step has more
    items than slots, and some are drawn whole."""
    inputs, spans = Inputs(gpu.device), [(0, 192, 100), (1, 0, 9), (2, 384, 3)]
    tables = inputs.tables(3, 448)
    cache = stale_cache(inputs, tables, (292, 9, 387), 2, DIM, dtype)
    queries = inputs.normal(112, 12 * DIM)
    whole, expected = attend(gpu, queries, cache, tables, spans)
    assert worst_error(whole, expected) < BF16_ERROR
    pieces = (0, 192, 64), (0, 256, 36), *spans[1:]
    parts = queries.split([length for *_, length in pieces])
    alone = [
        attend(gpu, q, cache, tables, [span])[0] for q, span in zip(parts, pieces, strict=True)
    ]
    assert same_bits(torch.cat(alone), whole)


@each_cache_type
@pytest.mark.parametrize("slope", [-0.3, 0.02, 0.3])
def test_scores_that_keep_rising_or_falling_stay_accurate(gpu, dtype, slope):  # noqa: F811
    """The softmax's reference score then lags behind, or the splits' sums lie far apart."""
    inputs = Inputs(gpu.device)
    tables = inputs.tables(1, 448)
    cache = inputs.cache(tables, 2, DIM, dtype)
    keys = cache.keys.float()
    keys[tables.pages[0], :, :, 0] = slope * torch.arange(448, device=gpu.device).view(-1, 1, 64)
    queries = inputs.normal(20, 12, DIM)
    queries[:, :, 0] = 8
    cache = cache._replace(keys=keys.to(dtype))
    ours, expected = attend(gpu, queries.flatten(1), cache, tables, [(0, 384, 20)])
    assert worst_error(ours, expected) < BF16_ERROR


@each_cache_type
@pytest.mark.parametrize("pool", [0, 1], ids=["key", "value"])
def test_a_cached_nan_poisons_only_its_prompt(gpu, dtype, pool):  # noqa: F811
    inputs = Inputs(gpu.device)
    tables = inputs.tables(2, 320)
    cache = inputs.cache(tables, 2, DIM, dtype)
    cache[pool].view(torch.uint8)[tables.pages[0, 1], :, 37] = 255
    out, _ = attend(gpu, inputs.normal(6, 12 * DIM), cache, tables, [(0, 256, 3), (1, 256, 3)])
    assert out[:3].isnan().all() and not out[3:].isnan().any()
