import pytest
import torch

from redline.kernels.ops.gemm import reference as gemm
from redline.kernels.ops.routing import reference
from tests.kernels import cases


def route(kernels, logits, k, renormalize, baseline=0):
    return kernels.route(logits, k, renormalize, cases.count(kernels, logits), baseline)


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


def test_a_token_borrows_only_experts_that_some_token_needs(kernels):
    logits = torch.tensor([[8.0, 4, 2, 1, 1], [1, 4, 1, 2, 8], [1, 4, 1, 8, 2]]).log()
    routing = route(kernels, logits, 4, True, baseline=1)
    assert routing.ids.tolist() == [[0, 3, 4, -1], [4, 3, 0, -1], [3, 4, 0, -1]]
    torch.testing.assert_close(routing.weights[0], torch.tensor([8, 1, 1, 0]) / 10)
    plain = route(kernels, logits, 4, False, baseline=1)
    torch.testing.assert_close(plain.weights[0], torch.tensor([8, 1, 1, 0]) / 16)


@pytest.mark.parametrize("tokens", [1, 2, 16, 200])
@pytest.mark.parametrize("baseline", [1, 3, 7])
@pytest.mark.parametrize("renormalize", [False, True])
def test_opportunistic_routing_matches_the_reference(kernels, tokens, baseline, renormalize):
    logits = (cases.floats(kernels, 0, tokens, 64) * 4).round() / 2  # with ties
    routing = route(kernels, logits, 8, renormalize, baseline)
    ids, weights = reference.route(logits, 8, renormalize, baseline)
    cases.assert_same_bits(routing.ids, ids)
    torch.testing.assert_close(routing.weights, weights)


def test_a_choice_left_empty_adds_nothing(kernels):
    gate, up, down = (cases.matrix(kernels, seed, "bf16", 32, 32, 8) for seed in range(3))
    x, logits = cases.activations(kernels, 3, 2, 32), cases.floats(kernels, 4, 2, 8)
    routing = route(kernels, logits, 4, True, baseline=1)
    packed = kernels.pack([gate, up], gated=True), kernels.pack([down])
    branch = kernels.experts(x, *packed, routing)
    empty = routing.ids.flatten() < 0
    assert empty.sum() >= 4
    branch.values[empty] = torch.nan
    residual = torch.zeros_like(x)
    kernels.add_norm(residual, branch, 1.0, torch.ones(32), 1e-6, cases.count(kernels, x))
    outputs = gemm.experts(x, gate, up, down, routing.ids).view(2, 4, 32)
    cases.assert_close(kernels, residual, (outputs * routing.weights[..., None]).sum(1))
