"""The config keys of the families that have grouped-query attention (GQA)."""

import math
from typing import Any, ClassVar

from redline.spec.attention.gqa import GqaSpec
from redline.spec.errors import CheckpointError
from redline.spec.families.base import Config
from redline.spec.families.values import Size


class GqaConfig(Config, kw_only=True):
    partial_rope: ClassVar[float | None] = None  # the default share of a head, if it may be partial

    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    partial_rotary_factor: float | None = None
    attention_bias: bool = False

    def unsupported(self) -> dict[str, bool]:
        return super().unsupported() | {"attention_bias": self.attention_bias}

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
