import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from redline.kernels.formats import Matrix
from redline.kernels.ops.gemm import reference
from tests.kernels import cases

each_format = pytest.mark.parametrize("form", cases.FORMATS)


def product(kernels, x, packed):
    return kernels.gemm(x, packed, cases.count(kernels, x))


def moe_single_token(kernels, form, hidden=192, width=80, experts=6):
    gate, up = (cases.matrix(kernels, seed, form, width, hidden, experts) for seed in (1, 2))
    down = cases.matrix(kernels, 3, form, hidden, width, experts)
    return (gate, up, down), (kernels.pack([gate, up], gated=True), kernels.pack([down]))


def run_experts(kernels, x, logits, packed, k):
    routing = kernels.route(logits, k, True, cases.count(kernels, x))
    return kernels.experts(x, *packed, routing), routing


@each_format
@pytest.mark.parametrize(("rows", "columns"), [([259], 576), ([192, 40, 40], 128), ([1], 16)])
@pytest.mark.parametrize("tokens", [1, 5, 101])
def test_parts_lie_side_by_side_with_their_own_scales(kernels, form, rows, columns, tokens):
    parts = [cases.matrix(kernels, seed, form, n, columns) for seed, n in enumerate(rows)]
    x = cases.activations(kernels, 9, tokens, columns)
    actual = product(kernels, x, kernels.pack(parts))
    cases.assert_close(kernels, actual, reference.gemm(x, parts))


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    form=st.sampled_from(cases.FORMATS),
    tokens=st.integers(1, 30),
    rows=st.integers(8, 300),
    columns=st.integers(1, 300),
    gated=st.booleans(),
)
def test_any_shape_matches_the_reference(kernels, form, tokens, rows, columns, gated):
    if form == "nvfp4":
        columns += -columns % 16
    parts = [cases.matrix(kernels, seed, form, rows, columns) for seed in (1, 2)]
    x = cases.activations(kernels, 3, tokens, columns)
    actual = product(kernels, x, kernels.pack(parts, gated=gated))
    cases.assert_close(kernels, actual, reference.gemm(x, parts, gated=gated))


@pytest.mark.parametrize("form", ["fp8", "nvfp4"])
def test_every_code_and_scale_is_decoded(kernels, form):
    codes = torch.arange(256, dtype=torch.uint8)
    numbers = torch.where(codes & 0x7F == 0x7F, 0, codes).view(cases.E4M3)
    if form == "fp8":
        part = Matrix(form, numbers.expand(1, 16, 256), torch.tensor([[[0.5, 2.0]]]))
    else:
        scales = numbers[:128, None].expand(1, 128, 32)
        part = Matrix(form, codes.expand(1, 128, 256), scales, torch.tensor([0.25]))
    part = part.to(kernels.device)
    x = torch.eye(part.shape[2], device=kernels.device, dtype=cases.activation_type(kernels))
    actual = kernels.gemm(x, kernels.pack([part]), cases.count(kernels, x), fp32=True)
    torch.testing.assert_close(actual, part.dequantize()[0].T, rtol=1e-6, atol=0)


def test_the_gate_saturates_without_overflow(kernels):
    gates = torch.tensor([-1e4, -100, -88, -20, -1, 0, 1, 20, 88, 100, 1e4]).bfloat16()
    gate = Matrix("bf16", gates[None, :, None].expand(1, -1, 16) / 16).to(kernels.device)
    up = Matrix("bf16", torch.full_like(gate.values, 1 / 16))
    x = torch.ones(1, 16, device=kernels.device, dtype=cases.activation_type(kernels))
    actual = product(kernels, x, kernels.pack([gate, up], gated=True))
    expected = reference.gemm(x, [gate, up], gated=True).to(x.dtype)
    torch.testing.assert_close(actual, expected)


@each_format
@pytest.mark.parametrize("gated", [False, True])
def test_a_token_gets_the_same_bits_in_any_batch(kernels, form, gated):
    parts = [cases.matrix(kernels, seed, form, 150, 208) for seed in (1, 2)]
    packed = kernels.pack(parts, gated=gated)
    x = cases.activations(kernels, 3, 200, 208)
    whole = product(kernels, x, packed)
    for size in [*range(1, 20), 64, 96, 97]:
        chosen = cases.permutation(size, len(x))[:size]
        cases.assert_same_bits(product(kernels, x[chosen], packed), whole[chosen])


@pytest.mark.parametrize("form", ["bf16", "fp8", "nvfp4"])
def test_packed_weights_stay_in_their_format(kernels, form):
    part = cases.matrix(kernels, 0, form, 256, 512, experts=2)
    stored = sum(t.nbytes for t in (part.values, part.scales) if t is not None)
    assert part.values.nbytes <= kernels.pack([part]).nbytes <= 1.05 * stored


@each_format
@pytest.mark.parametrize(("tokens", "k"), [(1, 2), (16, 3), (150, 6)])
def test_experts_match_the_reference(kernels, form, tokens, k):
    matrices, packed = moe_single_token(kernels, form)
    x, logits = cases.activations(kernels, 4, tokens, 192), cases.floats(kernels, 5, tokens, 6)
    branch, routing = run_experts(kernels, x, logits, packed, k)
    cases.assert_close(kernels, branch.values, reference.experts(x, *matrices, routing.ids))
    cases.assert_same_bits(branch.weights, routing.weights)


@each_format
def test_experts_give_a_token_the_same_bits_in_any_batch(kernels, form):
    _, packed = moe_single_token(kernels, form)
    x, logits = cases.activations(kernels, 4, 220, 192), cases.floats(kernels, 5, 220, 6)
    whole = run_experts(kernels, x, logits, packed, 3)[0].values.unflatten(0, (-1, 3))
    for size in (1, 2, 7, 16, 65):
        chosen = cases.permutation(size, len(x))[:size]
        branch, _ = run_experts(kernels, x[chosen], logits[chosen], packed, 3)
        cases.assert_same_bits(branch.values, whole[chosen].flatten(0, 1))


@each_format
def test_a_nan_stays_in_its_own_token(kernels, form):
    packed = kernels.pack([cases.matrix(kernels, 1, form, 40, 48)])
    x = cases.activations(kernels, 2, 3, 48)
    clean = product(kernels, x, packed)
    x[1] = torch.nan
    actual = product(kernels, x, packed)
    assert actual[1].isnan().all()
    cases.assert_same_bits(actual[::2], clean[::2])
