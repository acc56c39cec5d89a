import pytest
import torch

from redline.kernels.batch import BlockOutput
from redline.kernels.layer_weights import HyperConnectionWeights
from redline.kernels.ops.hyper_connections import reference
from redline.kernels.ops.norm.reference import rms_norm
from redline.spec.layers.blocks import HyperConnectionSpec
from tests.kernels import cases
from tests.kernels.ops.test_sparse import assert_close, cpu

TOKENS, COUNT = 9, torch.tensor([9], dtype=torch.int32)
each_size = pytest.mark.parametrize(("n", "hidden", "rounds"), [(4, 256, 20), (3, 50, 1)])


def connection(n, hidden, rounds, logits):
    projection = cases.normal(1, logits, n * hidden) / (n * hidden) ** 0.5
    small = cases.normal(2, logits), cases.normal(3, 3) + 2, cases.normal(4, hidden)
    return HyperConnectionWeights(
        HyperConnectionSpec(count=n, rounds=rounds, eps=1e-3), projection, *small, 1e-2
    )


def inputs(n, hidden):
    """Streams, a block output of two rows a token, and coefficients. Rows of weight 0 hold NaN."""
    values, weights = cases.normal(5, TOKENS, 2, hidden), cases.normal(6, TOKENS, 2)
    values[3, 1], weights[3, 1] = torch.nan, 0
    return cases.normal(7, TOKENS, n * hidden), values, weights, cases.normal(8, TOKENS, n + n * n)


def mix(weights, streams, values, branch_weights, coefficients):
    streams, written = (
        streams.clone(),
        (BlockOutput(values.flatten(0, 1), branch_weights), coefficients),
    )
    return *cpu().hc_mix(streams, written, weights, COUNT), streams


@each_size
@pytest.mark.parametrize("last", [False, True])
def test_writing_and_reading_match_the_reference(n, hidden, rounds, last):
    weights = connection(n, hidden, rounds, n if last else (2 + n) * n)
    streams, values, shares_of_rows, coefficients = given = inputs(n, hidden)
    output = (values.nan_to_num() * shares_of_rows[..., None]).sum(1)
    written = reference.write(streams, output, coefficients)
    expected = *reference.read(written, weights), written
    for pair in zip(mix(weights, *given), expected, strict=True):
        assert_close(*pair)


@each_size
def test_a_token_has_the_same_bits_alone_and_with_the_two_halves_apart(n, hidden, rounds):
    weights, given = connection(n, hidden, rounds, (2 + n) * n), inputs(n, hidden)
    together = mix(weights, *given)
    for token in range(TOKENS):
        *_, streams = mix(None, *(x[[token]] for x in given))
        alone = *cpu().hc_mix(streams, None, weights, COUNT), streams
        for actual, expected in zip(alone, together, strict=True):
            cases.assert_same_bits(actual, expected[[token]])


def test_streams_are_normed_and_added_to_one_by_one():
    streams, x, gain = (
        cases.normal(0, TOKENS, 150),
        cases.normal(1, TOKENS, 50),
        cases.normal(2, 50),
    )
    normed, count = cpu().hc_norm(streams, len(gain), gain, 1e-6, COUNT)
    expected = rms_norm(streams.view(TOKENS, 3, 50), gain, 1e-6)
    assert count.tolist() == [3 * TOKENS]
    assert_close(cpu().hc_expand(x, 3, normed, COUNT), (expected + x[:, None]).flatten(1))
    assert torch.equal(cpu().hc_expand(x, 3, None, COUNT), x.repeat(1, 3))
