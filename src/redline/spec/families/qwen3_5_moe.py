"""Qwen3.5 MoE: the dense family's layers, with MoE and a gated shared expert for the MLP."""

from redline.spec.families.qwen3_5 import Qwen35, Qwen35Text
from redline.spec.families.values import Size
from redline.spec.layers.blocks import MoeSpec


class Qwen35Moe(Qwen35, kw_only=True):
    architectures = "Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"

    num_experts: Size | None = None
    num_local_experts: Size | None = None
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size

    def mlp(self) -> MoeSpec:
        experts, width = self.num_experts or self.num_local_experts, self.moe_intermediate_size
        shared_width = self.shared_expert_intermediate_size
        return self.moe(experts, self.num_experts_per_tok, width, shared_width=shared_width)


class Qwen35MoeText(Qwen35Moe):
    architectures = Qwen35Moe.architectures[::-1]
    body = Qwen35Text.body
