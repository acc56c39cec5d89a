"""The GPU's chunked delta rule, on inputs that are hard for its inverse and for its padding."""

import pytest
import torch

from redline.kernels.ops.delta import reference
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import same_bits, worst_error
from redline.spec.attention.gated_delta_net import DeltaShape
from tests.kernels.test_gpu import gpu  # noqa: F401

pytestmark = pytest.mark.slow


def run_prompts(gpu, inputs, weights, x, gates, lengths):  # noqa: F811
    prompts = [(row, 0, length) for row, length in enumerate(lengths)]
    lists = inputs.state_lists(inputs.states(weights.shape, len(lengths), 0), 0, [], prompts)
    return gpu.delta_net(x, gates, weights, 1, lists)


@pytest.mark.parametrize("noise", [0.03, 0.3])
def test_a_prompt_of_nearly_equal_tokens_stays_accurate(gpu, noise):  # noqa: F811
    """Each token then overwrites the one before, so the sums of the chunk's inverse cancel."""
    inputs, shape = Inputs(gpu.device), DeltaShape(2, 4, 128, 128, 4)
    weights, width = inputs.delta_weights(shape), shape.channels + shape.values
    x = inputs.normal(1, width) + noise * inputs.normal(100, width)
    gates = inputs.normal(100, 8) + torch.tensor([-3] * 4 + [4] * 4, device=gpu.device)
    ours = run_prompts(gpu, inputs, weights, x, gates, [100])
    assert worst_error(ours, reference.delta_net(x, gates, weights)) < 0.02


@pytest.mark.parametrize("heads", [(4, 4), (4, 12)], ids=str)
def test_prompts_of_any_length_are_untouched_by_neighbours_full_of_nan(gpu, heads):  # noqa: F811
    inputs, shape = Inputs(gpu.device), DeltaShape(*heads, 128, 128, 4)
    weights, lengths = inputs.delta_weights(shape), [1, 17, 2, 71, 3]
    x = inputs.normal(sum(lengths), shape.channels + shape.values)
    gates = inputs.normal(sum(lengths), 2 * shape.value_heads)
    for each in x, gates:
        for poisoned in each.split(lengths)[::2]:
            poisoned.fill_(torch.nan)
    together = run_prompts(gpu, inputs, weights, x, gates, lengths)
    for index in 1, 3:
        own_x, own_gates, ours = (each.split(lengths)[index] for each in (x, gates, together))
        assert worst_error(ours, reference.delta_net(own_x, own_gates, weights)) < 0.02
        assert same_bits(ours, run_prompts(gpu, inputs, weights, own_x, own_gates, [len(ours)]))
