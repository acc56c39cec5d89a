"""Reads a config's `rope_parameters`, which older configs call `rope_scaling`."""

import math
from typing import Annotated

import msgspec

from redline.spec.errors import CheckpointError
from redline.spec.families.values import Positive, Size, required
from redline.spec.layers.rope import Llama3Scaling, RopeSpec, YarnScaling

_ZeroIsUnset = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class RopeKeys(msgspec.Struct):
    """The keys of that object, with transformers' meanings and defaults."""

    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None

    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None

    beta_fast: _ZeroIsUnset | None = None
    beta_slow: _ZeroIsUnset | None = None
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: _ZeroIsUnset | None = None
    mscale_all_dim: _ZeroIsUnset | None = None
    # SGLang applies these two and transformers does not, so only their neutral value is safe.
    attn_factor: float = 1.0
    extrapolation_factor: float = 1.0

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    def spec(self, dims: int, theta: float, context: int) -> RopeSpec:
        """`context` is the config's `max_position_embeddings`."""
        if self.factor not in (None, 1.0) and not (self.rope_type or self.type):
            raise CheckpointError("rope has a scaling factor but no rope_type")
        if self.kind == "default":
            return RopeSpec(dims, theta)
        if self.kind == "llama3":
            return RopeSpec(dims, theta, self._llama3(context))
        if self.kind == "yarn":
            return RopeSpec(dims, theta, self._yarn(theta, context))
        raise CheckpointError(
            f"rope type {self.kind!r} is not supported; only default, llama3 and yarn are"
        )

    def stretched_context(self, context: int) -> int:
        """YaRN recipes leave `max_position_embeddings` as it was, and the factor extends it."""
        if self.kind != "yarn":
            return context
        stretched = int(self._factor(context) * self._original(context))
        if stretched >= 2**31:
            raise CheckpointError("rope's factor stretches the context beyond 2^31 tokens")
        return max(context, stretched)

    def mla_score_gain(self, context: int) -> float:
        """What DeepSeek's form of YaRN multiplies all of MLA's scores by."""
        if self.kind != "yarn" or not self.mscale_all_dim:
            return 1.0
        return _magnitude(self._factor(context), self.mscale_all_dim) ** 2

    def _original(self, context: int) -> int:
        return self.original_max_position_embeddings or context

    def _factor(self, context: int) -> float:
        original = self.original_max_position_embeddings
        return self.factor or context / required(original, "rope_scaling.factor")

    def _llama3(self, context: int) -> Llama3Scaling:
        scaling = Llama3Scaling(
            required(self.factor, "rope_scaling.factor"),
            required(self.low_freq_factor, "rope_scaling.low_freq_factor"),
            required(self.high_freq_factor, "rope_scaling.high_freq_factor"),
            self._original(context),
        )
        if scaling.high_freq_factor < scaling.low_freq_factor:
            raise CheckpointError("rope's high_freq_factor must not be below its low_freq_factor")
        return scaling

    def _yarn(self, theta: float, context: int) -> YarnScaling:
        for key in "attn_factor", "extrapolation_factor":
            if getattr(self, key) != 1:
                raise CheckpointError(f"rope's {key} is not supported; leave it out")
        if theta <= 1:
            raise CheckpointError(f"YaRN needs a rope_theta above 1, not {theta:g}")
        factor, fast, slow = self._factor(context), self.beta_fast or 32, self.beta_slow or 1
        if not 1e-30 <= slow <= fast:
            raise CheckpointError("rope's beta_slow must be from 1e-30 to its beta_fast")
        magnitude = _magnitude(factor)
        if self.mscale and self.mscale_all_dim:
            magnitude = _magnitude(factor, self.mscale) / _magnitude(factor, self.mscale_all_dim)
        magnitude = self.attention_factor or magnitude
        return YarnScaling(factor, fast, slow, self._original(context), magnitude, self.truncate)


def _magnitude(factor: float, slope: float = 1.0) -> float:
    """YaRN's rule for how much larger queries and keys become in a stretched context."""
    return 0.1 * slope * math.log(max(factor, 1)) + 1
