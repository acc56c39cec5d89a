"""DeepSeek-V4: compressed attention and MoE, each between hyper-connections."""

from typing import Annotated, Any, Literal

import msgspec

from redline.spec.attention.compressed import CompressedSpec, Ratio
from redline.spec.errors import CheckpointError
from redline.spec.families.base import Count, Positive, Size
from redline.spec.families.sparse import SparseConfig, Width
from redline.spec.layers.blocks import HyperConnectionSpec
from redline.spec.layers.rope import RopeSpec, YarnScaling
from redline.spec.shape import DraftSpec, LayerSpec, ModuleNames

_NAMES = ModuleNames(
    body="",
    embedding="embed",
    head="head",
    attention_norm="attn_norm",
    mlp_norm="ffn_norm",
    skipped=("mtp.",),
)


class _Yarn(msgspec.Struct, forbid_unknown_fields=True):
    factor: Positive
    original_max_position_embeddings: Size
    type: Literal["yarn"] = "yarn"
    rope_type: Literal["yarn"] = "yarn"
    beta_fast: Positive = 32
    beta_slow: Positive = 1


class DeepSeekV4(SparseConfig, kw_only=True):
    architecture = "DeepseekV4ForCausalLM"
    layer_kinds = ()  # `compress_ratios` gives each layer's kind
    uses_window = False  # its window is part of compressed attention

    head_dim: Width
    sliding_window: Size
    compress_ratios: list[Ratio]
    o_groups: Size
    o_lora_rank: Size
    num_key_value_heads: Literal[1] = 1
    rope_theta: Positive = 10000.0
    # Layers with compressed entries have this theta and the YaRN scaling. The others have neither.
    compress_rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 160000.0
    rope_scaling: _Yarn | None = None  # type: ignore[assignment]
    rope_parameters: _Yarn | None = None  # type: ignore[assignment]
    hc_mult: Annotated[int, msgspec.Meta(ge=1, le=64)] = 4
    hc_sinkhorn_iters: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 20
    hc_eps: Positive = 1e-6
    num_hash_layers: Count = 3
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10.0
    # transformers writes these in place of the published keys, so they are refused.
    mlp_layer_types: None = None
    compress_rates: None = None

    def unsupported(self) -> dict[str, bool]:
        return super().unsupported() | {
            "norm_topk_prob": not self.norm_topk_prob,
            "tie_word_embeddings": self.tie_word_embeddings,
        }

    def layer(self, number: int) -> LayerSpec:
        ratio = self.by_layer("compress_ratios", self.compress_ratios)[number]
        return self._layer(ratio, hashed=number < self.num_hash_layers)

    def shape_fields(self) -> dict[str, Any]:
        draft = DraftSpec(
            layer=self._layer(0, hashed=False),
            prefix="mtp.0.",
            joins=("e_proj", "h_proj"),
            has_attention_format=True,
        )
        streams = HyperConnectionSpec(self.hc_mult, self.hc_sinkhorn_iters, self.hc_eps)
        has_draft = self.num_nextn_predict_layers == 1
        return {
            "names": _NAMES,
            "draft": draft if has_draft else None,
            "hyper_connections": streams,
        }

    def _layer(self, ratio: Ratio, hashed: bool) -> LayerSpec:
        heads, dims = self.num_attention_heads, self.qk_rope_head_dim
        if heads % self.o_groups:
            raise CheckpointError(f"o_groups {self.o_groups} does not divide the {heads} heads")
        if dims > self.head_dim:
            raise CheckpointError("qk_rope_head_dim must not exceed head_dim")
        scaling = None
        if yarn := self.rope_scaling or self.rope_parameters:
            context = yarn.original_max_position_embeddings
            scaling = YarnScaling(yarn.factor, yarn.beta_fast, yarn.beta_slow, context)
        rope = (self.compress_rope_theta, scaling) if ratio else (self.rope_theta, None)
        attention = CompressedSpec(
            **self.attention_fields(self.head_dim),
            rope=RopeSpec(dims, *rope),
            indexed=ratio == 4,
            window=self.sliding_window,
            ratio=ratio,
            output_groups=self.o_groups,
            output_rank=self.o_lora_rank,
        )
        moe = self.scored_moe(
            module="ffn",
            projections=("w1", "w3", "w2"),
            limit=self.swiglu_limit,
            scoring=self.scoring_func,
            hashed_vocab=self.vocab_size * hashed,
            router_tensor="gate.tid2eid" if hashed else "gate.bias",
        )
        return LayerSpec(attention, moe)
