"""The GPU's indexer on steps of several requests, whose tokens it divides into runs and rounds."""

import pytest
import torch

from redline.kernels.batch import Arena, SparseCache
from redline.kernels.ops.indexer import gpu, reference
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import BF16_ERROR
from redline.kernels.selftest.sparse import pick_error
from redline.spec.layers.cache import LayerCache, Pool, RowFormat
from redline.spec.step import PAGE_TOKENS
from tests.kernels.gpu_kernels import EMULATED, REAL, open_kernels

HEADS, DIM, PICKS, CONTEXT = 8, 128, 20, 768


@pytest.mark.slow
@pytest.mark.parametrize("card", [*EMULATED, *REAL])
@pytest.mark.parametrize("longest", [60, 350, CONTEXT])
def test_the_size_of_a_round_changes_no_pick(card, longest, pytestconfig, monkeypatch):
    kernels = open_kernels(card, pytestconfig)
    inputs, spans = Inputs(kernels.device), [(0, longest - 3, 3), (1, 5, 1), (2, 10, 47)]
    tables = inputs.tables(len(spans), CONTEXT)
    keys = inputs.normal(len(tables.history), PAGE_TOKENS, DIM)
    arena = Arena(keys.flatten(1).view(torch.uint8), None, None, None)
    cache = SparseCache(arena, LayerCache(keys=Pool(RowFormat(2, DIM))))
    batch, rotations = inputs.batch(tables, [], spans), inputs.rope(CONTEXT, 64, False).rotations
    tokens = len(batch.rows)
    queries, weights = inputs.normal(tokens, HEADS * DIM), inputs.normal(tokens, HEADS).float()

    picks = kernels.index_topk(queries, weights, PICKS, rotations, cache, batch)
    for row in range(len(spans)):
        own, cached = batch.rows == row, keys[tables.pages[row]].flatten(0, 1)
        positions = batch.positions[own]
        scores = reference.scores(queries[own], weights[own], rotations[positions], cached, 1)
        visible = torch.arange(CONTEXT, device=kernels.device) <= positions[:, None]
        assert pick_error(picks[own], scores, visible) < 2 * BF16_ERROR

    monkeypatch.setattr(gpu, "_SCORES", 16 * CONTEXT)
    assert torch.equal(kernels.index_topk(queries, weights, PICKS, rotations, cache, batch), picks)
