"""Gated delta net: linear attention, with a fixed-size state in place of keys and values."""

from collections.abc import Iterator
from typing import NamedTuple

from redline.spec.attention.base import AttentionSpec, Costs, StepLoad
from redline.spec.layers.blocks import uneven
from redline.spec.layers.cache import LayerCache
from redline.spec.layers.weights import LinearSpec, MatrixSpec, Role, TensorSpec, Weights, matrix

_GPU_CHUNK_BYTES = 16384  # the GPU's kernels move state in pieces that must not cross a chunk


class DeltaShape(NamedTuple):
    """The sizes that the delta-net kernels work with."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    channel_decay: bool = False  # each key dimension of a head has a decay gate of its own

    @property
    def decays(self) -> int:
        """A token's decay gates."""
        return self.value_heads * (self.key_dim if self.channel_decay else 1)

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The queries, keys and values, which pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.values

    def input_slots(self, drafts: int) -> int:
        """The tokens whose inputs the state can keep, to be applied to its matrices later.

        Drafts wait there to be accepted. A GPU also uses them to write its matrices less often.
        """
        return max(drafts, 2)

    def state_floats(self, drafts: int) -> int:
        """One layer's state: its matrices, the convolution's past inputs, and the input slots."""
        past = (self.conv_width - 1) * self.channels
        slot = self.channels + self.decays + self.value_heads
        return self.values * self.key_dim + past + self.input_slots(drafts) * slot


class GatedDeltaNetSpec(AttentionSpec, frozen=True, kw_only=True):
    """`heads` counts the value heads."""

    module: str = "linear_attn"
    key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    sigmoid_gate: bool = False  # the output gate is a sigmoid, instead of SiLU

    @property
    def own_shape(self) -> DeltaShape:
        own_keys = len(self.rank.attention.of(self.key_heads))
        return DeltaShape(own_keys, self.own_heads, self.key_dim, self.value_dim, self.conv_width)

    def weights(self, name: str) -> Weights:
        part, heads = self.rank.attention, self.heads
        keys, values = self.key_heads * self.key_dim, heads * self.value_dim
        channels = part.of(keys), part.of(keys, first=keys), part.of(values, first=2 * keys)

        def projection(kind: str, rows: int, role: Role) -> MatrixSpec:
            return matrix(f"{name}.in_proj_{kind}", rows, self.hidden, role)

        def offset(tensor: str, *size: int) -> TensorSpec:
            return TensorSpec(f"{name}.{tensor}", size, "offset")

        inputs = LinearSpec(
            projection("qkv", 2 * keys + values, "attention").sharded(*channels),
            projection("z", values, "attention").sharded(part.of(values)),
            *(projection(kind, heads, "plain").sharded(part.of(heads)) for kind in "ab"),
        )
        small: Weights = {
            "conv": offset("conv1d.weight", 2 * keys + values, 1, self.conv_width).sharded(
                *channels
            ),
            "log_rates": offset("A_log", heads).sharded(part.of(heads)),
            "rate_biases": offset("dt_bias", heads).sharded(part.of(heads)),
            "gain": TensorSpec(f"{name}.norm.weight", (self.value_dim,), "norm"),
        }
        out = self._output_projection(f"{name}.out_proj", heads, self.value_dim)
        return {"inputs": inputs, "out": out, "small": small}

    def cache(self, dtype: str, drafts: int) -> LayerCache:
        return LayerCache(state_bytes=4 * self.own_shape.state_floats(drafts))

    def costs(self, load: StepLoad) -> Costs:
        """The fp32 state is read and written once, and each token multiplies it three times."""
        cells = load.requests * self.own_shape.values * self.key_dim
        return {"delta state": (8 * cells, 6 * load.tokens * cells)}

    def workspace_bytes(self) -> int:
        return 4 * (self.own_shape.channels + 2 * self.own_shape.values)

    def sharding_problems(self) -> Iterator[str]:
        yield from uneven(self.key_heads, "delta-net key heads", self.rank.attention.parts)

    def gpu_obstacle(self, chunk_bytes: int) -> str | None:
        key_heads, value_heads, *sizes, _ = self.own_shape
        heads_fit = value_heads in range(0, 4 * key_heads + 1, 4)
        if sizes == [128, 128, 4] and heads_fit and chunk_bytes % _GPU_CHUNK_BYTES == 0:
            return None
        return (
            "the GPU's delta-net kernels take heads of size 128, value heads in fours and up to 4 "
            "per key head, a convolution of width 4, and keys of a multiple of 256 values a token"
        )
