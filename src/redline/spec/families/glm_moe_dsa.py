"""GLM-5: MLA over the tokens that an indexer picks, then MoE. The first layers have dense MLPs."""

from typing import Any, Literal

from redline.spec.attention.mla import MlaSpec
from redline.spec.errors import CheckpointError
from redline.spec.families.sparse import SparseConfig, Width
from redline.spec.families.values import Count, Positive, Size
from redline.spec.shape import DraftSpec, LayerSpec, ModuleNames


class GlmMoeDsa(SparseConfig, kw_only=True):
    architectures = ("GlmMoeDsaForCausalLM",)

    # transformers used the first name for the same layer until 5.17.
    layer_types: list[Literal["deepseek_sparse_attention", "indexed_attention"]] | None = None
    attention_bias: bool = False
    kv_lora_rank: Width
    qk_nope_head_dim: Size
    v_head_dim: Size
    rms_norm_eps: Positive = 1e-5
    rope_interleave: bool = True
    indexer_rope_interleave: bool = True
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | list[Literal["full", "shared"]] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2
    intermediate_size: int | None = None
    n_group: Literal[1] | None = None
    first_k_dense_replace: Count = 3
    moe_layer_freq: Literal[1] = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    scoring_func: Literal["sigmoid"] = "sigmoid"
    routed_scaling_factor: Positive = 2.5

    def unsupported(self) -> dict[str, bool]:
        keys = "rope_interleave", "indexer_rope_interleave"
        refused = {key: not getattr(self, key) for key in keys}
        return super().unsupported() | refused | {"attention_bias": self.attention_bias}

    def layer(self, number: int) -> LayerSpec:
        dense = number < self.first_k_dense_replace
        if self.mlp_layer_types is not None:
            dense = self.by_layer("mlp_layer_types", self.mlp_layer_types)[number] == "dense"
        return self._layer(self._is_indexed(number), dense)

    def shape_fields(self) -> dict[str, Any]:
        layers = self.num_hidden_layers
        prefix = f"model.layers.{layers}."  # the MTP head is stored as one more layer
        draft = DraftSpec(layer=self._layer(True, False), prefix=prefix, norm="shared_head.norm")
        has_draft = self.num_nextn_predict_layers == 1
        # An override can make a layer share picks although the checkpoint has an indexer for it.
        sharing = (number for number in range(layers) if not self._is_indexed(number))
        spare = (f"model.layers.{number}.self_attn.indexer." for number in sharing)
        names = ModuleNames(skipped=(prefix, *spare))
        return {"names": names, "draft": draft if has_draft else None}

    def _layer(self, indexed: bool, dense: bool) -> LayerSpec:
        score_gain = self.rope_keys.mla_score_gain(self.max_position_embeddings)
        attention = MlaSpec(
            **self.attention_fields(self.qk_nope_head_dim + self.qk_rope_head_dim, score_gain),
            rope=self.rope(self.qk_rope_head_dim),
            indexed=indexed,
            latent_rank=self.kv_lora_rank,
            value_dim=self.v_head_dim,
        )
        if dense:
            return LayerSpec(attention, self.dense_mlp(self.intermediate_size))
        return LayerSpec(attention, self.scored_moe(scoring="sigmoid"))

    def _is_indexed(self, number: int) -> bool:
        """Three spellings say which layers have an indexer: two lists, and a period."""
        period = "index_topk_freq", "index_skip_topk_offset"
        key = self.spelling("indexer_types", "index_topk_pattern", *period)
        kinds = getattr(self, key)
        if key in period:
            key, offset = "index_skip_topk_offset", self.index_skip_topk_offset
            indexed = max(number - offset + 1, 0) % max(self.index_topk_freq, 1) == 0
        elif isinstance(kinds, str) and kinds.strip("FS"):
            raise CheckpointError(f"{key} must hold only F and S")
        else:
            indexed = self.by_layer(key, kinds)[number] in ("full", "F")
        if not indexed and number == 0:
            raise CheckpointError(f"{key} gives layer 0 no indexer, and there is none to share")
        return indexed
