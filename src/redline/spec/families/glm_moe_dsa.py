"""GLM-5: MLA over the tokens that an indexer picks, then MoE. The first layers have dense MLPs."""

from typing import Any, Literal

from redline.spec.attention.mla import MlaSpec
from redline.spec.families.glm import GlmConfig
from redline.spec.shape import LayerSpec, ModuleNames


class GlmMoeDsa(GlmConfig, kw_only=True):
    architectures = ("GlmMoeDsaForCausalLM",)

    # transformers used the first name for the same layer until 5.17.
    layer_types: list[Literal["deepseek_sparse_attention", "indexed_attention"]] | None = None
    rope_interleave: bool = True
    indexer_rope_interleave: bool = True

    def unsupported(self) -> dict[str, bool]:
        keys = "rope_interleave", "indexer_rope_interleave"
        return super().unsupported() | {key: not getattr(self, key) for key in keys}

    def layer(self, number: int) -> LayerSpec:
        score_gain = self.rope_keys.mla_score_gain(self.max_position_embeddings)
        attention = MlaSpec(
            **self.attention_fields(self.qk_nope_head_dim + self.qk_rope_head_dim, score_gain),
            rope=self.rope(self.qk_rope_head_dim),
            indexed=number == self.num_hidden_layers or self.is_indexed(number),
            latent_rank=self.kv_lora_rank,
            value_dim=self.v_head_dim,
        )
        return LayerSpec(attention, self.mlp(number))

    def shape_fields(self) -> dict[str, Any]:
        layers = self.num_hidden_layers
        prefix = f"model.layers.{layers}."
        # An override can make a layer share picks although the checkpoint has an indexer for it.
        sharing = (number for number in range(layers) if not self.is_indexed(number))
        spare = (f"model.layers.{number}.self_attn.indexer." for number in sharing)
        names = ModuleNames(skipped=(prefix, *spare))
        return {"names": names, "draft": self.draft(self.layer(layers), prefix)}
