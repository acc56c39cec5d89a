"""The config keys that GLM-5 and DeepSeek-V4 both have, for sparse attention and for MoE."""

import math
from typing import Annotated, Any

import msgspec

from redline.spec.attention.sparse import IndexerSpec
from redline.spec.errors import CheckpointError
from redline.spec.families.base import Config
from redline.spec.families.values import Count, Positive, Size
from redline.spec.layers.blocks import MoeSpec

Width = Annotated[int, msgspec.Meta(ge=8, lt=2**31, multiple_of=8)]  # keeps cached rows aligned


class SparseConfig(Config, kw_only=True):
    q_lora_rank: Size
    qk_rope_head_dim: Width
    index_n_heads: Size
    index_head_dim: Width
    index_topk: Size
    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    n_shared_experts: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive
    num_nextn_predict_layers: Count = 0

    def attention_fields(self, head_dim: int, score_gain: float = 1.0) -> dict[str, Any]:
        """The fields of `SparseAttentionSpec` that are the same in every layer."""
        if self.qk_rope_head_dim > self.index_head_dim:
            raise CheckpointError("qk_rope_head_dim must not exceed index_head_dim")
        indexer = IndexerSpec(self.index_n_heads, self.index_head_dim, self.index_topk)
        return {
            "hidden": self.hidden_size,
            "heads": self.num_attention_heads,
            "norm": self.norm,
            "query_rank": self.q_lora_rank,
            "head_dim": head_dim,
            "scale": score_gain / math.sqrt(head_dim),
            "indexer": indexer,
        }

    def scored_moe(self, **options: Any) -> MoeSpec:
        return self.moe(
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            shared_width=self.moe_intermediate_size * self.n_shared_experts,
            shared_module="shared_experts",
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            **options,
        )
