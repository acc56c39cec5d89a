import pytest

from redline.kernels.batch import BlockOutput
from redline.kernels.ops.norm import reference
from tests.kernels import cases

TOKENS = 19
each_branch = pytest.mark.parametrize("k", [None, 0, 1, 8], ids=["none", "plain", "one", "eight"])


def branch_of(kernels, k, width, tokens):
    if k is None:
        return None
    values = cases.activations(kernels, 2, TOKENS, max(k, 1), width)[tokens].flatten(0, 1)
    return BlockOutput(values, cases.floats(kernels, 3, TOKENS, k)[tokens] if k else None)


def add_norm(kernels, k, width, tokens):
    residual = cases.floats(kernels, 1, TOKENS, width)[tokens]
    arguments = branch_of(kernels, k, width, tokens), 0.22, cases.floats(kernels, 4, width), 1e-2
    expected = reference.add_norm(residual, *arguments)
    normed = kernels.add_norm(residual, *arguments, cases.count(kernels, residual))
    return (residual, normed), expected


@each_branch
@pytest.mark.parametrize("width", [40, 576, 1000])
def test_residual_and_norm_match_the_reference(kernels, k, width):
    for actual, expected in zip(*add_norm(kernels, k, width, list(range(TOKENS))), strict=True):
        cases.assert_close(kernels, actual, expected)


@each_branch
def test_a_token_gets_the_same_bits_in_any_batch(kernels, k):
    whole, _ = add_norm(kernels, k, 1000, list(range(TOKENS)))
    for tokens in ([0], [18], [7, 3, 11]):
        part, _ = add_norm(kernels, k, 1000, tokens)
        for actual, expected in zip(part, whole, strict=True):
            cases.assert_same_bits(actual, expected[tokens])
