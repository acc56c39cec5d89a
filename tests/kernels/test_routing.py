import pytest
import torch

from redline.kernels.routing import reference
from tests.kernels import cases


def route(kernels, logits, k, renormalize):
    return kernels.route(logits, k, renormalize, cases.count(kernels, logits))


@pytest.mark.parametrize(("experts", "k"), [(4, 4), (5, 1), (32, 8), (256, 8)])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_routing_matches_the_reference(kernels, experts, k, renormalize, tied):
    logits = cases.floats(kernels, 0, 37, experts) * 2 + 100
    logits = logits.round() if tied else logits
    routing = route(kernels, logits, k, renormalize)
    ids, weights = reference.route(logits, k, renormalize)
    cases.assert_same_bits(routing.ids, ids)
    torch.testing.assert_close(routing.weights, weights)


@pytest.mark.parametrize("renormalize", [False, True])
def test_a_token_gets_the_same_bits_in_any_batch(kernels, renormalize):
    logits = cases.floats(kernels, 0, 65, 32)
    whole = route(kernels, logits, 8, renormalize)
    for tokens in ([0], [64, 9, 30]):
        part = route(kernels, logits[tokens], 8, renormalize)
        cases.assert_same_bits(part.ids, whole.ids[tokens])
        cases.assert_same_bits(part.weights, whole.weights[tokens])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_choose_real_experts(kernels, value):
    logits = cases.floats(kernels, 0, 2, 32)
    logits[0], logits[1, ::3] = value, value
    for ids in route(kernels, logits, 8, True).ids.tolist():
        assert len(set(ids) & set(range(32))) == 8
