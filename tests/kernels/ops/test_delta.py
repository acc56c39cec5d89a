import itertools

import pytest
import torch

from redline.kernels.batch import StateWork
from redline.kernels.layer_weights import DeltaWeights
from redline.kernels.ops.delta import reference
from redline.spec.attention.gated_delta_net import DeltaShape
from tests.kernels.cases import cpu_kernels

DRAFTS, TOKENS = 3, 40
SHAPES = [(2, 6, 24, 20, 4), (1, 1, 128, 128, 2), (3, 3, 5, 7, 1), (3, 3, 20, 20, 4, True)]


class Layer:
    """The second of two layers, whose state is cut into chunks at odd places."""

    def __init__(self, key_heads, value_heads, key_dim, value_dim, conv_width, channel_decay=False):
        torch.manual_seed(0)
        shape = DeltaShape(
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            conv_width=conv_width,
            channel_decay=channel_decay,
        )
        conv, rates = torch.randn(shape.channels, 1, conv_width), torch.randn(2, value_heads) - 1
        self.weights = DeltaWeights(shape, conv, *rates, torch.rand(value_dim) + 0.5, 1e-6)
        if channel_decay:
            biases = 3 * torch.randn(shape.decays) - 4
            self.weights = self.weights._replace(rate_biases=biases, max_decay=5.0)
        self.inputs = torch.randn(TOKENS, shape.channels + shape.values)
        self.gates = torch.randn(TOKENS, shape.decays + value_heads)
        pages = -(-2 * shape.state_floats(DRAFTS) // (3 * 101))
        self.arena = torch.full((3, 2 * pages, 101), torch.nan)
        self.tables = torch.randperm(2 * pages).int().view(2, pages)
        self.kernels = cpu_kernels(2)

    def run(self, start, end, *, settled=None, replay=0, wrong=0, save_at=None):
        """`wrong` more tokens follow, as rejected drafts."""
        inputs, gates = (
            torch.cat([x[start:end], torch.randn(wrong, x.shape[1])])
            for x in (self.inputs, self.gates)
        )
        order = torch.arange(len(inputs), dtype=torch.int32)
        runs = torch.tensor([[0, len(order), settled or len(order), replay, start]]).int()
        saves = torch.tensor([1 if start + i + 1 == save_at else -1 for i in order]).int()
        work = StateWork(self.arena, DRAFTS, self.tables, runs, order, saves)
        shape, wide = self.weights.shape, None
        if shape.channel_decay:
            wide = torch.cat([gates[:, : shape.decays], inputs[:, shape.channels :]], 1)
            inputs, gates = inputs[:, : shape.channels], gates[:, shape.decays :]
        return self.kernels.delta_net(inputs, gates, self.weights, 1, work, wide)[: end - start]


@pytest.fixture(params=SHAPES, ids=str)
def layer(request):
    return Layer(*request.param)


@pytest.mark.parametrize("sigmoid_gate", [False, True])
def test_it_matches_the_reference(layer, sigmoid_gate):
    layer.weights = layer.weights._replace(sigmoid_gate=sigmoid_gate)
    expected = reference.delta_net(layer.inputs, layer.gates, layer.weights)
    torch.testing.assert_close(layer.run(0, TOKENS), expected, atol=2e-4, rtol=1e-3)


def test_a_cut_anywhere_changes_no_bit(layer):
    pieces = [layer.run(a, b) for a, b in itertools.pairwise([0, 1, 2, 9, 10, TOKENS])]
    assert torch.equal(torch.cat(pieces), layer.run(0, TOKENS))


def test_rejected_drafts_leave_no_trace(layer):
    pieces, start, replay = [layer.run(0, 5)], 5, 0
    for right, wrong in (3, 0), (0, 3), (1, 2), (2, 1), (0, 0), (1, 0), (0, 1):
        pieces.append(layer.run(start, start + 1 + right, settled=1, replay=replay, wrong=wrong))
        start, replay = start + 1 + right, right
    assert torch.equal(torch.cat(pieces), layer.run(0, start))


def test_a_snapshot_resumes_with_the_same_bits(layer):
    whole = layer.run(0, TOKENS, save_at=17)
    layer.tables = layer.tables.flip(0)
    assert torch.equal(layer.run(17, TOKENS), whole[17:])
