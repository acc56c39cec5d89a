"""Kimi Delta Attention (KDA): a gated delta net whose state decays by channel, not by head."""

from redline.spec.attention.gated_delta_net import DeltaShape, GatedDeltaNetSpec
from redline.spec.layers.weights import LinearSpec, MatrixSpec, TensorSpec, Weights, matrix

# The GPU's prefill kernel may divide by the decay of 15 tokens, which must stay within fp32.
_GPU_MAX_DECAY = 5


class KdaSpec(GatedDeltaNetSpec, frozen=True, kw_only=True):
    """A head has its own key, of the value's size. The decay and output gates have a low rank."""

    module: str = "self_attn"
    sigmoid_gate: bool = True
    max_decay: float  # a token multiplies a channel of the state by at least exp(-max_decay)

    @property
    def own_shape(self) -> DeltaShape:
        return super().own_shape._replace(channel_decay=True)

    def weights(self, name: str) -> Weights:
        heads, dim, hidden = self.heads, self.key_dim, self.hidden
        width, own = heads * dim, self.rank.attention.of(heads, dim)
        own_heads = self.rank.attention.of(heads)

        def offset(tensor: str, *size: int) -> TensorSpec:
            return TensorSpec(f"{name}.{tensor}", size, "offset")

        inputs = LinearSpec(
            *(matrix(f"{name}.{kind}_proj", width, hidden).sharded(own) for kind in "qkv"),
            matrix(f"{name}.b_proj", heads, hidden, "plain").sharded(own_heads),
        )
        down = (matrix(f"{name}.{gate}_a_proj", dim, hidden, "plain") for gate in "fg")
        up = MatrixSpec(tuple(f"{name}.{gate}_b_proj" for gate in "fg"), width, dim, "plain")
        return {
            "inputs": inputs,
            "gates_down": LinearSpec(*down),
            "gates_up": LinearSpec(up.sharded(own)),
            "out": self._output_projection(f"{name}.o_proj", heads, dim),
            "convs": {
                kind: offset(f"{kind}_conv1d.weight", width, 1, self.conv_width).sharded(own)
                for kind in "qkv"
            },
            "small": {
                "log_rates": offset("A_log", heads).sharded(own_heads),
                "rate_biases": offset("dt_bias", width).sharded(own),
                "gain": TensorSpec(f"{name}.o_norm.weight", (dim,), "norm"),
            },
        }

    def workspace_bytes(self) -> int:
        return super().workspace_bytes() + 6 * self.own_shape.decays

    def gpu_obstacle(self, chunk_bytes: int) -> str | None:
        """The cache's layout aligns the chunks of a model without GQA for these kernels."""
        sizes_fit = (self.key_dim, self.conv_width) == (128, 4) and self.own_heads % 2 == 0
        if sizes_fit and self.max_decay <= _GPU_MAX_DECAY:
            return None
        return (
            "the GPU's KDA kernels take heads of size 128, in pairs, a convolution of width 4, and "
            f"a gate_lower_bound of -{_GPU_MAX_DECAY} or above"
        )
