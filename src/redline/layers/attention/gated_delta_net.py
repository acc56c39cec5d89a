import torch
from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import DeltaWeights
from redline.layers.linear import output_projection
from redline.layers.loader import Loader
from redline.spec.parallel import stage_layers, stage_shares
from redline.spec.shape import ModelShape
from redline.spec.weights import MatrixSpec, Role, TensorSpec


class DeltaNet:
    """Linear attention by the gated delta rule; `kernels/ops/delta/reference.py` has the maths."""

    def __init__(self, loader: Loader, name: str, layer: int, shape: ModelShape) -> None:
        loader.require("delta_net")
        delta = shape.delta
        assert delta is not None
        place, heads = loader.ranks.place, delta.value_heads
        part, keys = place.attention, delta.key_heads * delta.key_dim
        own = stage_shares(shape, place.layout)[place.stage].delta
        assert own is not None
        channels = part.of(keys), part.of(keys, first=keys), part.of(delta.values, first=2 * keys)

        def product(kind: str, rows: int, role: Role) -> MatrixSpec:
            return MatrixSpec((f"{name}.in_proj_{kind}",), rows, shape.hidden, role)

        self._packs = loader.pack(
            product("qkv", delta.channels, "attention").sharded(*channels),
            product("z", delta.values, "attention").sharded(part.of(delta.values)),
            *(product(kind, heads, "plain").sharded(part.of(heads)) for kind in "ab"),
        )
        self._widths = [own.channels + own.values, 2 * own.value_heads]
        self._out = output_projection(
            loader, f"{name}.out_proj", shape.hidden, heads, delta.value_dim
        )

        def offset(tensor: str, *size: int) -> TensorSpec:
            return TensorSpec(f"{name}.{tensor}", size, "offset")

        conv = offset("conv1d.weight", delta.channels, 1, delta.conv_width)
        self._weights = DeltaWeights(
            own,
            conv=loader.tensor(conv.sharded(*channels)),
            log_rates=loader.tensor(offset("A_log", heads).sharded(part.of(heads))),
            rate_biases=loader.tensor(offset("dt_bias", heads).sharded(part.of(heads))),
            gain=loader.tensor(TensorSpec(f"{name}.norm.weight", (delta.value_dim,), "norm")),
            eps=shape.norm_eps,
        )
        self._number = own.layers.index(
            stage_layers(shape, place.layout.pp)[place.stage].index(layer)
        )

    def __call__(self, kernels: Kernels, x: Tensor, batch: Batch) -> BlockOutput:
        assert batch.state is not None
        # One product in bf16; two where the gates alone were left unquantized.
        first, *others = self._packs
        starts = [kernels.gemm_overlapped(x, pack, batch.count, False) for pack in others]
        parts = [kernels.gemm(x, first, batch.count), *(start() for start in starts)]
        if [part.shape[1] for part in parts] != self._widths:
            whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
            parts = list(whole.split(self._widths, dim=1))
        inputs, gates = parts
        mixed = kernels.delta_net(inputs, gates, self._weights, self._number, batch.state)
        return self._out.branch(kernels, mixed, batch.count)
