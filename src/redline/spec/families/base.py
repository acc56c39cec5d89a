"""The config keys that all families have, and how a family turns its keys into a `ModelShape`."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from redline.spec.errors import CheckpointError
from redline.spec.families.rope_keys import RopeKeys
from redline.spec.families.values import Positive, Size, required
from redline.spec.layers.blocks import MlpSpec, MoeSpec, NormSpec
from redline.spec.layers.rope import RopeSpec
from redline.spec.shape import LayerSpec, ModelShape

_T = TypeVar("_T")


class Config(msgspec.Struct, kw_only=True):
    """The keys of config.json that Redline reads, with transformers' defaults.

    A family subclasses this, adds its keys and defines `layer`. Other keys are ignored, whatever
    they hold. So a key that changes a family's maths must be declared, to be used or to be refused
    by `unsupported`, and a key that only some families read must not be declared here.
    """

    architectures: ClassVar[tuple[str, ...]]  # transformers' classes; the first is the usual one

    model_type: str
    overridden: frozenset[str] = frozenset()  # `read_shape` lists the keys that overrides gave
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    num_attention_heads: Size
    max_position_embeddings: Size
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: str = "silu"

    rope_theta: Positive | None = None
    rope_scaling: RopeKeys | None = None
    rope_parameters: RopeKeys | None = None

    def layer(self, number: int) -> LayerSpec:
        raise NotImplementedError

    def shape_fields(self) -> dict[str, Any]:
        """The fields of `ModelShape` that this family does not leave at their defaults."""
        return {}

    def unsupported(self) -> dict[str, bool]:
        """Maps each key to whether its value asks for maths that this family lacks."""
        return {"hidden_act": self.hidden_act not in ("silu", "swish")}

    def shape(self) -> ModelShape:
        for key, refused in self.unsupported().items():
            if refused:
                value = json.dumps(getattr(self, key))[:80]
                raise CheckpointError(f"{key} = {value} is not supported for {self.model_type}")
        return ModelShape(
            family=self.model_type,
            architecture=self.architectures[0],
            vocab=self.vocab_size,
            hidden=self.hidden_size,
            context=self.context,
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

    def spelling(self, *keys: str) -> str:
        """Picks among keys that mean the same: an overridden one, or else the first that is set."""
        given = [key for key in keys if getattr(self, key) is not None]
        return next((key for key in given if key in self.overridden), given[0])

    def dense_mlp(self, intermediate_size: int | None) -> MlpSpec:
        """The size is checked only here, because a model without dense layers may give any."""
        width = required(intermediate_size, "intermediate_size")
        if not 0 < width < 2**31:
            raise CheckpointError(f"intermediate_size must be from 1 to 2^31 - 1, not {width}")
        return MlpSpec(hidden=self.hidden_size, width=width)

    def moe(self, experts: int | None, top_k: int, width: int, **options: Any) -> MoeSpec:
        experts = required(experts, "num_local_experts")
        if top_k > experts:
            raise CheckpointError(
                f"num_experts_per_tok is {top_k}, but there are {experts} experts"
            )
        return MoeSpec(
            hidden=self.hidden_size, width=width, experts=experts, top_k=top_k, **options
        )

    @property
    def context(self) -> int:
        return self.rope_keys.stretched_context(self.max_position_embeddings)

    @property
    def rope_keys(self) -> RopeKeys:
        older = self.rope_scaling
        return older if older and older != type(older)() else self.rope_parameters or RopeKeys()

    def rope(self, dims: int) -> RopeSpec:
        thetas = [keys.rope_theta for keys in (self.rope_scaling, self.rope_parameters) if keys]
        thetas.insert(0 if "rope_theta" in self.overridden else 2, self.rope_theta)
        theta = next(filter(None, thetas), 10000.0)
        return self.rope_keys.spec(dims, theta, self.max_position_embeddings)
