"""Qwen3.5 MoE: the dense family's layers, with MoE and a gated shared expert for the MLP."""

from redline.spec.families.base import Size
from redline.spec.families.qwen3_5 import Qwen35, Qwen35Text
from redline.spec.layers.blocks import MoeSpec


class Qwen35Moe(Qwen35, kw_only=True):
    architecture = "Qwen3_5MoeForConditionalGeneration"

    num_experts: Size | None = None
    num_local_experts: Size | None = None
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size
    mlp_only_layers: list[int] | None = None

    def unsupported(self) -> dict[str, bool]:
        return super().unsupported() | {"mlp_only_layers": bool(self.mlp_only_layers)}

    def mlp(self) -> MoeSpec:
        experts, width = self.num_experts or self.num_local_experts, self.moe_intermediate_size
        return self.moe(experts, width, shared_width=self.shared_expert_intermediate_size)


class Qwen35MoeText(Qwen35Moe):
    architecture = "Qwen3_5MoeForCausalLM"
    bodies = Qwen35Text.bodies
