import torch
from torch import Tensor

from redline.checkpoint.wanted import MatrixSpec, Role, TensorSpec
from redline.kernels.batch import Batch, Branch, DeltaWeights
from redline.kernels.interface import Kernels
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.spec.shape import ModelShape


class DeltaNet:
    """Linear attention by the gated delta rule; `kernels/delta/reference.py` has the maths."""

    def __init__(self, loader: Loader, name: str, layer: int, shape: ModelShape) -> None:
        delta = shape.delta
        assert delta is not None
        heads = delta.value_heads
        parts: dict[str, tuple[int, Role]] = {
            "qkv": (delta.channels, "attention"),
            "z": (delta.values, "attention"),
            "a": (heads, "plain"),
            "b": (heads, "plain"),
        }
        self._packs = loader.pack(
            *(
                MatrixSpec((f"{name}.in_proj_{part}",), rows, shape.hidden, role)
                for part, (rows, role) in parts.items()
            )
        )
        self._widths = [delta.channels + delta.values, 2 * heads]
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
        # One product in bf16; two where the gates alone were left unquantized.
        parts = [kernels.matmul(x, pack, batch.count) for pack in self._packs]
        if [part.shape[1] for part in parts] != self._widths:
            whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
            parts = list(whole.split(self._widths, dim=1))
        inputs, gates = parts
        mixed = kernels.delta_net(inputs, gates, self._weights, self._number, batch.state)
        return Branch(self._out(kernels, mixed, batch.count))
