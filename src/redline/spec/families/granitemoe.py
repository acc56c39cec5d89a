"""Granite MoE: GQA and MoE in every layer, with four multipliers."""

from typing import Any

from redline.spec.families.gqa import GqaConfig
from redline.spec.families.values import Positive, Size
from redline.spec.shape import LayerSpec, ModuleNames

# transformers' own names, which it saves with `save_original_format=False`.
_NAMES = ModuleNames(
    renames=(
        (r"\.router\.weight$", ".router.layer.weight"),
        (r"\.experts\.gate_up_proj", ".input_linear.weight"),
        (r"\.experts\.down_proj", ".output_linear.weight"),
    )
)


class GraniteMoe(GqaConfig, kw_only=True):
    architectures = ("GraniteMoeForCausalLM",)

    intermediate_size: Size
    num_local_experts: Size
    num_experts_per_tok: Size
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def layer(self, number: int) -> LayerSpec:
        moe = self.moe(
            self.num_local_experts,
            self.num_experts_per_tok,
            self.intermediate_size,
            module="block_sparse_moe",
            router="router.layer",
            stacked=("input_linear.weight", "output_linear.weight"),
        )
        return LayerSpec(self.gqa(scale=self.attention_multiplier), moe)

    def shape_fields(self) -> dict[str, Any]:
        return {
            "names": _NAMES,
            "embedding_multiplier": self.embedding_multiplier,
            "residual_multiplier": self.residual_multiplier,
            "logits_divisor": self.logits_scaling,
        }
