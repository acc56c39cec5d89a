"""MXFP4, batched GEMMs, clamped SwiGLU and scored routing on the CPU."""

import pytest
import torch

from redline.kernels.formats import Matrix
from redline.kernels.layer_weights import ScoredRouter
from redline.kernels.ops.gemm import reference
from redline.kernels.ops.routing.reference import route_scored
from redline.spec.layers.weights import Groups
from tests.kernels import cases
from tests.kernels.ops.test_sparse import assert_close, cpu

COUNT = torch.zeros(1, dtype=torch.int32)  # unread on a CPU


def matrix(form, rows, columns):
    if form != "mxfp4":
        return cases.matrix(cpu(), 0, form, rows, columns)
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (1, rows, columns // 2), generator=generator)
    scales = torch.randint(112, 124, (1, rows, columns // 32), generator=generator)
    return Matrix(form, codes.byte(), scales.byte())


@pytest.mark.parametrize("tokens", [1, 4, 40])
def test_mxfp4_gives_the_bits_of_its_dequantized_weights(tokens):
    part, x = matrix("mxfp4", 200, 288), cases.normal(1, tokens, 288)
    packs = cpu().pack([part]), cpu().pack([Matrix("fp32", part.dequantize())])
    cases.assert_same_bits(*(cpu().gemm(x, pack, COUNT) for pack in packs))


@pytest.mark.parametrize("form", ["bf16", "fp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    ("groups", "kept"),
    [(Groups(3), True), (Groups(4, slice(40, None)), False), (Groups(4, slice(40), True), False)],
)
def test_each_group_of_a_token_meets_its_own_matrix(form, groups, kept):
    whole = matrix(form, 384, 64)
    stack = whole.grouped(groups)
    assert stack.format == (form if kept or form == "bf16" else "fp32")
    parts = whole.dequantize().view(groups.number, -1, 64)[:, groups.rows]
    parts = parts.transpose(1, 2) if groups.transposed else parts
    x, packed = cases.normal(1, 100, groups.number, 70), cpu().pack([stack])
    out = cpu().batched_gemm(x.flatten(1), packed, COUNT)
    assert_close(out, torch.einsum("tgk,gnk->tgn", x[..., : parts.shape[2]], parts).flatten(1))
    cases.assert_same_bits(cpu().batched_gemm(x[[97]].flatten(1), packed, COUNT), out[[97]])


def test_a_limit_caps_the_gate_and_clamps_up():
    parts, x = (
        [cases.matrix(cpu(), seed, "bf16", 50, 64) for seed in (1, 2)],
        cases.normal(3, 9, 64),
    )
    x[8, 0] = torch.nan
    gate, up = reference.gemm(x, parts).chunk(2, 1)
    expected = torch.nn.functional.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)
    actual = cpu().gemm(x, cpu().pack(parts, gated=True, limit=0.5), COUNT)
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("scoring", ["sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize(
    ("renormalize", "hashed", "baseline"),
    [(True, False, 0), (False, False, 0), (True, True, 0), (True, False, 1)],
)
def test_scored_routing_matches_the_reference(scoring, renormalize, hashed, baseline):
    tokens = 3 if baseline else 30
    logits, ids = 4 * cases.normal(0, tokens, 40), cases.permutation(1, tokens)
    bias, table = cases.normal(2, 40), cases.normal(3, tokens, 40).argsort()[:, :6].int()
    logits[:, 9], bias[[4, 9]] = logits[:, 4], 3  # a tie
    router = ScoredRouter(
        6, scoring, renormalize, 2.5, *((None, table) if hashed else (bias, None))
    )

    def route(start):
        spans = [(0, start, tokens - start)]
        batch = cases.batch(cpu(), cases.tables(cpu(), 2, 64), spans, ids[start:])
        cpu().embed(torch.zeros(tokens, 16), 1.0, batch)
        return cpu().route_scored(logits[start:], router, batch, baseline)

    routing, (expected_ids, weights) = route(0), route_scored(logits, router, ids, baseline)
    assert torch.equal(routing.ids, expected_ids)
    assert_close(routing.weights, weights)
    if not baseline:
        cases.assert_same_bits(route(tokens - 1).weights, routing.weights[-1:])
