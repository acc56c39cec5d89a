"""The config keys that all families have, and how a family turns its keys into a `ModelShape`."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from redline.spec.attention.gqa import GqaSpec
from redline.spec.errors import CheckpointError
from redline.spec.layers.blocks import MlpSpec, MoeSpec, NormSpec
from redline.spec.layers.rope import Llama3Scaling, RopeSpec
from redline.spec.shape import LayerSpec, ModelShape

_T = TypeVar("_T")
Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Size | None = None


def required(value: _T | None, key: str) -> _T:
    if value is None:
        raise CheckpointError(f"`{key}` is missing")
    return value


class Config(msgspec.Struct, kw_only=True):
    """The keys of config.json that Redline reads, with transformers' defaults.

    A family subclasses this, adds its keys and defines `layer`. Other keys are ignored, so a key
    that changes the maths must be declared: to be used, or to be refused by `unsupported`.
    """

    architecture: ClassVar[str]
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention",)  # allowed in `layer_types`
    uses_window: ClassVar[bool] = True  # what a missing `use_sliding_window` means
    partial_rope: ClassVar[float | None] = None  # the default share of a head, if it may be partial

    model_type: str
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    intermediate_size: Size | None = None
    num_experts_per_tok: Size | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    architectures: list[str] | None = None

    rope_theta: Positive | None = None
    rope_theta_overridden: bool = False  # set by `read_shape`: it wins over the two dicts' values
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    partial_rotary_factor: float | None = None
    rope_interleaved: bool = False

    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool | None = None
    layer_types: list[str] | None = None

    def layer(self, number: int) -> LayerSpec:
        raise NotImplementedError

    def shape_fields(self) -> dict[str, Any]:
        """The fields of `ModelShape` that this family does not leave at their defaults."""
        return {}

    def unsupported(self) -> dict[str, bool]:
        """By key: whether its value asks for maths that this family lacks."""
        windowed = self.uses_window if self.use_sliding_window is None else self.use_sliding_window
        window = self.sliding_window if windowed else None
        return {
            "architectures": self.architecture not in (self.architectures or [self.architecture]),
            "hidden_act": self.hidden_act not in ("silu", "swish"),
            "attention_bias": self.attention_bias,
            "mlp_bias": self.mlp_bias,
            "rope_interleaved": self.rope_interleaved,
            "sliding_window": window is not None and window < self.max_position_embeddings,
            "layer_types": any(kind not in self.layer_kinds for kind in self.layer_types or ()),
        }

    def shape(self) -> ModelShape:
        for key, refused in self.unsupported().items():
            if refused:
                value = json.dumps(getattr(self, key))[:80]
                raise CheckpointError(f"{key} = {value} is not supported for {self.model_type}")
        return ModelShape(
            family=self.model_type,
            architecture=self.architecture,
            vocab=self.vocab_size,
            hidden=self.hidden_size,
            context=self.max_position_embeddings,
            norm=self.norm,
            tied_head=self.tie_word_embeddings,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            **self.shape_fields(),
        )

    # The rest are parts that a family builds its layers from.

    @property
    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps)

    def by_layer(self, key: str, entries: Sequence[_T]) -> Sequence[_T]:
        if len(entries) < self.num_hidden_layers:
            raise CheckpointError(f"{key} lists fewer than the {self.num_hidden_layers} layers")
        return entries[: self.num_hidden_layers]

    def gqa(self, *, scale: float | None = None, **options: Any) -> GqaSpec:
        heads = self.num_attention_heads
        kv_heads, dim = (
            self.num_key_value_heads or heads,
            self.head_dim or self.hidden_size // heads,
        )
        if heads % kv_heads:
            raise CheckpointError(
                f"num_key_value_heads {kv_heads} does not divide the {heads} heads"
            )
        if dim == 0 or dim % 2:
            raise CheckpointError(f"head_dim must be even and positive, not {dim}")
        return GqaSpec(
            hidden=self.hidden_size,
            heads=heads,
            norm=self.norm,
            kv_heads=kv_heads,
            head_dim=dim,
            scale=scale or 1 / math.sqrt(dim),
            rope=self.rope(self._rotated_dims(dim)),
            **options,
        )

    def mlp(self) -> MlpSpec:
        width = required(self.intermediate_size, "intermediate_size")
        return MlpSpec(hidden=self.hidden_size, width=width)

    def moe(self, experts: int | None, width: int, **options: Any) -> MoeSpec:
        experts = required(experts, "num_local_experts")
        top_k = required(self.num_experts_per_tok, "num_experts_per_tok")
        if top_k > experts:
            raise CheckpointError(
                f"num_experts_per_tok is {top_k}, but there are {experts} experts"
            )
        return MoeSpec(
            hidden=self.hidden_size, width=width, experts=experts, top_k=top_k, **options
        )

    def rope(self, dims: int) -> RopeSpec:
        older, newer = self.rope_scaling or _Rope(), self.rope_parameters or _Rope()
        rope = older if older != _Rope() else newer
        thetas = [older.rope_theta, newer.rope_theta]
        thetas.insert(0 if self.rope_theta_overridden else 2, self.rope_theta)
        theta = next(filter(None, thetas), 10000.0)
        kind = rope.rope_type or rope.type or "default"
        if rope.factor not in (None, 1.0) and not (rope.rope_type or rope.type):
            raise CheckpointError("rope has a scaling factor but no rope_type")
        if kind == "default":
            return RopeSpec(dims, theta)
        if kind != "llama3":
            raise CheckpointError(
                f"rope type {kind!r} is not supported; only default and llama3 are"
            )
        scaling = Llama3Scaling(
            required(rope.factor, "rope_scaling.factor"),
            required(rope.low_freq_factor, "rope_scaling.low_freq_factor"),
            required(rope.high_freq_factor, "rope_scaling.high_freq_factor"),
            rope.original_max_position_embeddings or self.max_position_embeddings,
        )
        if scaling.high_freq_factor < scaling.low_freq_factor:
            raise CheckpointError("rope's high_freq_factor must not be below its low_freq_factor")
        return RopeSpec(dims, theta, scaling)

    def _rotated_dims(self, head_dim: int) -> int:
        sources = self.rope_scaling, self.rope_parameters, self
        shares = [
            x.partial_rotary_factor for x in sources if x and x.partial_rotary_factor is not None
        ]
        if not self.partial_rope and set(shares) - {1.0}:
            raise CheckpointError(
                f"a partial_rotary_factor other than 1 is not supported for {self.model_type}"
            )
        share = shares[0] if shares else self.partial_rope or 1.0
        if not 0 < share <= 1 or int(head_dim * share) % 2 or int(head_dim * share) < 2:
            raise CheckpointError(
                f"partial_rotary_factor {share} must leave an even part of each head"
            )
        return int(head_dim * share)
