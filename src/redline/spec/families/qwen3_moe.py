"""Qwen3 MoE: GQA with normed heads, then MoE, or a dense MLP in some layers."""

from redline.spec.families.base import Config, Size
from redline.spec.shape import LayerSpec


class Qwen3Moe(Config, kw_only=True):
    architecture = "Qwen3MoeForCausalLM"
    uses_window = False

    num_experts: Size | None = None
    num_local_experts: Size | None = None  # transformers saves `num_experts` under this name
    moe_intermediate_size: Size
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def layer(self, number: int) -> LayerSpec:
        attention = self.gqa(head_norms=True)
        if (number + 1) % self.decoder_sparse_step or number in (self.mlp_only_layers or ()):
            return LayerSpec(attention, self.mlp())
        experts, width = self.num_experts or self.num_local_experts, self.moe_intermediate_size
        return LayerSpec(attention, self.moe(experts, width, renormalize=self.norm_topk_prob))
