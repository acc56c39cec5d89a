from typing import cast

from torch import Tensor

from redline.checkpoint.wanted import TensorSpec
from redline.kernels.batch import Batch, Branch, DeltaWeights
from redline.kernels.interface import HybridKernels, Kernels
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.spec.shape import ModelShape


class DeltaNet:
    """Linear attention by the gated delta rule; `kernels/delta/reference.py` has the maths."""

    def __init__(self, loader: Loader, name: str, layer: int, shape: ModelShape) -> None:
        delta = shape.delta
        assert delta is not None
        heads = delta.value_heads
        inputs = {f"{name}.in_proj_qkv": delta.channels, f"{name}.in_proj_z": delta.values}
        gates = {f"{name}.in_proj_a": heads, f"{name}.in_proj_b": heads}
        self._in = Linear(loader, inputs, shape.hidden, "attention")
        self._gates = Linear(loader, gates, shape.hidden, "plain")
        self._out = Linear(loader, {f"{name}.out_proj": shape.hidden}, delta.values, "attention")

        def offset(tensor: str, *size: int) -> Tensor:
            return loader.tensor(TensorSpec(f"{name}.{tensor}", size, "offset"))

        self._weights = DeltaWeights(
            delta,
            conv=offset("conv1d.weight", delta.channels, 1, delta.conv_width),
            log_rates=offset("A_log", heads),
            rate_biases=offset("dt_bias", heads),
            gain=loader.tensor(TensorSpec(f"{name}.norm.weight", (delta.value_dim,), "norm")),
            eps=shape.norm_eps,
        )
        self._number = delta.layers.index(layer)

    def __call__(self, kernels: Kernels, x: Tensor, batch: Batch) -> Branch:
        assert batch.state is not None
        inputs, gates = self._in(kernels, x, batch.count), self._gates(kernels, x, batch.count)
        mixed = cast(HybridKernels, kernels).delta_net(
            inputs, gates, self._weights, self._number, batch.state
        )
        return Branch(self._out(kernels, mixed, batch.count))
