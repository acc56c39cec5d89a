"""Qwen4's hyper-connections: several residual streams, read and written through gates."""

import msgspec

from redline.spec.layers.blocks import NormSpec
from redline.spec.layers.weights import LinearSpec, Weights, matrix


class GatedResidualSpec(msgspec.Struct, frozen=True, tag=True):
    """The residual is `count` streams. A block reads their mean, with a gate on every value.

    The gates come from a projection of low `rank`. The block's output is added to each stream with
    a weight of its own, and the streams are never mixed.
    """

    count: int
    rank: int

    def weights(self, name: str, hidden: int, norm: NormSpec, *, last: bool) -> Weights:
        """The `last` connection only reads the streams."""
        width = self.count * hidden
        down = [matrix(f"{name}.input_mix_weight_down", self.rank, width, "plain")]
        if not last:
            down.append(matrix(f"{name}.block_inject_weight", self.count, width, "plain"))
        return {
            "gain": norm.gain(f"{name}.hc_norm", width),
            "down": LinearSpec(*down),
            "up": LinearSpec(matrix(f"{name}.input_mix_weight_up", width, self.rank, "plain")),
        }

    def gpu_obstacle(self, hidden: int) -> str | None:
        if self.count <= 4 and hidden in range(64, 4097, 64) and self.rank % 64 == 0:
            return None
        return (
            "the GPU's gated residual takes up to four streams of up to 4,096 values, and widths "
            "and ranks that are multiples of 64"
        )
