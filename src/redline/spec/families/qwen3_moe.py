"""Qwen3 MoE: GQA with normed heads, then MoE, or a dense MLP in some layers."""

from redline.spec.families.gqa import GqaConfig
from redline.spec.families.values import Size
from redline.spec.shape import LayerSpec


class Qwen3Moe(GqaConfig, kw_only=True):
    architectures = ("Qwen3MoeForCausalLM",)

    num_experts: Size | None = None
    num_local_experts: Size | None = None  # transformers saves `num_experts` under this name
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    intermediate_size: int | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    use_sliding_window: bool | None = None
    sliding_window: int | None = None

    def unsupported(self) -> dict[str, bool]:
        window = self.sliding_window if self.use_sliding_window else None
        windowed = window is not None and window < self.context
        return super().unsupported() | {"sliding_window": windowed}

    def layer(self, number: int) -> LayerSpec:
        attention = self.gqa(head_norms=True)
        if (number + 1) % self.decoder_sparse_step or number in (self.mlp_only_layers or ()):
            return LayerSpec(attention, self.dense_mlp(self.intermediate_size))
        experts, width = self.num_experts or self.num_local_experts, self.moe_intermediate_size
        moe = self.moe(experts, self.num_experts_per_tok, width, renormalize=self.norm_topk_prob)
        return LayerSpec(attention, moe)
