"""A hash table may name an expert twice for a token, as one remapped after pruning does."""

import pytest
import torch

from redline.kernels.layer_weights import ScoredRouter
from redline.kernels.ops.routing import reference
from redline.kernels.selftest.inputs import Inputs
from tests.kernels.gpu_kernels import REAL, open_kernels

EXPERTS, TOP_K, VOCAB = 5, 3, 50


@pytest.fixture(scope="module", params=["emulated", *REAL])
def gpu(request):
    return open_kernels(request.param, request.config)


@pytest.mark.parametrize("tokens", [3, 40])  # one block routes the first, and several the second
@pytest.mark.parametrize("kept", [[0, 1], [EXPERTS - 1]])
def test_each_mention_of_an_expert_gets_its_own_slot(gpu, tokens, kept):
    inputs = Inputs(gpu.device)
    table = inputs.ints(kept)[inputs.below(len(kept), VOCAB, TOP_K)]
    router = ScoredRouter(TOP_K, "sqrtsoftplus", True, 1.5, None, table)
    logits, token_ids = inputs.normal(tokens, EXPERTS).float(), inputs.below(VOCAB, tokens)
    batch = inputs.batch(inputs.tables(1, 128), [], [(0, 0, tokens)])
    batch.tables.history.view(-1)[batch.slots] = token_ids

    routing = gpu.route_scored(logits, router, batch)

    ids, weights = reference.route_scored(logits, router, token_ids)
    assert torch.equal(routing.ids, ids)
    torch.testing.assert_close(routing.weights, weights)
    groups, slots = routing.lists
    listed = [
        (slot, expert)
        for expert, start, count, _ in groups[: int(routing.count)].tolist()
        for slot in slots.flatten()[start : start + count].tolist()
    ]
    assert sorted(listed) == list(enumerate(ids.flatten().tolist()))
