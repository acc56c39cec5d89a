"""Kimi Delta Attention (KDA): the gated delta rule with a decay for each channel of a key."""

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.interface import Kernels
from redline.layers.attention.gated_delta_net import GatedDeltaNet
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.spec.attention.kda import KdaSpec


class Kda(GatedDeltaNet):
    """The decay and output gates take two more GEMMs: one down to a low rank, and one back up."""

    def __init__(self, spec: KdaSpec, weights: Loaded, kernels: Kernels) -> None:
        conv = torch.cat(list(weights["convs"].values()))
        small = weights["small"] | {"conv": conv, "max_decay": spec.max_decay}
        super().__init__(spec, weights | {"small": small}, kernels)
        self._gates_down, (self._gates_up,) = weights["gates_down"], weights["gates_up"].packs
        self._widths = [spec.own_shape.channels, spec.own_heads]

    def __call__(self, x: Tensor, cache: int, step: ForwardPass) -> BlockOutput:
        kernels, count = self._kernels, step.batch.count
        start_gates = self._gates_down.overlapped(x, count)
        inputs, write_gates = self._project(x, count)
        # The delta net's kernel loads its state and replays inputs while these GEMMs run.
        wide_gates = kernels.batched_gemm(start_gates(), self._gates_up, count, settles=False)
        state = step.batch.state
        mixed = kernels.delta_net(inputs, write_gates, self._weights, cache, state, wide_gates)
        return self._out.block_output(mixed, count)
