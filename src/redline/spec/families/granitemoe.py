"""Granite MoE: GQA and MoE in every layer, with four multipliers."""

from typing import Any

from redline.spec.families.base import Config, Positive, Size
from redline.spec.shape import LayerSpec


class GraniteMoe(Config, kw_only=True):
    architecture = "GraniteMoeForCausalLM"

    num_local_experts: Size
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def layer(self, number: int) -> LayerSpec:
        moe = self.moe(
            self.num_local_experts,
            self.mlp().width,
            module="block_sparse_moe",
            router="router.layer",
            stacked=("input_linear.weight", "output_linear.weight"),
        )
        return LayerSpec(self.gqa(scale=self.attention_multiplier), moe)

    def shape_fields(self) -> dict[str, Any]:
        return {
            "embedding_multiplier": self.embedding_multiplier,
            "residual_multiplier": self.residual_multiplier,
            "logits_divisor": self.logits_scaling,
        }
