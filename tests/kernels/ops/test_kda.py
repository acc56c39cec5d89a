"""The GPU's chunked KDA where its decays are at their extremes."""

import pytest
import torch

from redline.kernels.layer_weights import DeltaWeights
from redline.kernels.ops.delta import reference
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import worst_error
from redline.spec.attention.gated_delta_net import DeltaShape
from tests.kernels.test_gpu import gpu  # noqa: F401

SHAPE, TOKENS = DeltaShape(2, 2, 128, 128, 4, channel_decay=True), 150


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mean", "spread"), [(1e4, 0), (-1e4, 0), (0, 1e4)], ids=["most", "none", "either"]
)
def test_a_prompt_stays_accurate_at_the_bounds_of_the_decay(gpu, mean, spread):  # noqa: F811
    """At the most, a chunk's decay is exp(-320), which no fp32 number can undo."""
    inputs = Inputs(gpu.device)
    _, conv, *_, gain, eps = inputs.delta_weights(SHAPE)[:6]
    zeros = conv.new_zeros(SHAPE.decays)
    weights = DeltaWeights(SHAPE, conv, zeros[:2], zeros, gain, eps, True, 5.0)
    x, z, writes = (inputs.normal(TOKENS, n) for n in (SHAPE.channels, SHAPE.values, 2))
    decays = inputs.normal(TOKENS, SHAPE.decays) * spread + mean
    lists = inputs.state_lists(inputs.states(SHAPE, 1, 0), 0, [], [(0, 0, TOKENS)])
    ours = gpu.delta_net(x, writes, weights, 1, lists, torch.cat([decays, z], 1))
    expected = reference.delta_net(torch.cat([x, z], 1), torch.cat([decays, writes], 1), weights)
    assert worst_error(ours, expected) < 0.03
