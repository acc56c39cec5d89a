"""The config keys that GLM-5 and GLM-5.3-Flash both have, for MLA, the MLPs and the MTP head."""

from typing import Literal

from msgspec.structs import replace

from redline.spec.errors import CheckpointError
from redline.spec.families.sparse import SparseConfig, Width
from redline.spec.families.values import Count, Positive, Size
from redline.spec.layers.blocks import MlpSpec
from redline.spec.shape import DraftSpec, LayerSpec


class GlmConfig(SparseConfig, kw_only=True):
    attention_bias: bool = False
    kv_lora_rank: Width
    qk_nope_head_dim: Size
    v_head_dim: Size
    rms_norm_eps: Positive = 1e-5
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | list[Literal["full", "shared"]] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2
    index_share_for_mtp_iteration: bool = False
    intermediate_size: int | None = None
    n_group: Literal[1] | None = None
    first_k_dense_replace: Count = 3
    moe_layer_freq: Literal[1] = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    scoring_func: Literal["sigmoid"] = "sigmoid"
    routed_scaling_factor: Positive = 2.5

    def unsupported(self) -> dict[str, bool]:
        return super().unsupported() | {"attention_bias": self.attention_bias}

    def mlp(self, number: int) -> MlpSpec:
        """The MTP head has the layer number that follows the last layer's."""
        dense = number < min(self.first_k_dense_replace, self.num_hidden_layers)
        if self.mlp_layer_types is not None and number < self.num_hidden_layers:
            dense = self.by_layer("mlp_layer_types", self.mlp_layer_types)[number] == "dense"
        if dense:
            return self.dense_mlp(self.intermediate_size)
        return self.scored_moe(scoring="sigmoid")

    def draft(self, layer: LayerSpec, prefix: str) -> DraftSpec | None:
        """The MTP head is stored as one more layer."""
        if self.num_nextn_predict_layers != 1:
            return None
        attention = replace(layer.attention, shares_draft_picks=self.index_share_for_mtp_iteration)
        layer = replace(layer, attention=attention)
        return DraftSpec(layer=layer, prefix=prefix, norm="shared_head.norm")

    def is_indexed(self, number: int) -> bool:
        """A config says which layers have an indexer by one of two lists, or by a period."""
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
