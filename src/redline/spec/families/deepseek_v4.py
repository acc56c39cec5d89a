"""DeepSeek-V4: compressed attention and MoE, each between hyper-connections."""

from typing import Annotated, Any, Literal

import msgspec

from redline.spec.attention.compressed import CompressedSpec, Ratio
from redline.spec.errors import CheckpointError
from redline.spec.families.rope_keys import RopeKeys
from redline.spec.families.sparse import SparseConfig, Width
from redline.spec.families.values import Count, Positive, Size, required
from redline.spec.layers.blocks import HyperConnectionSpec
from redline.spec.layers.dspark import DSparkSpec
from redline.spec.layers.rope import RopeSpec
from redline.spec.shape import DraftSpec, LayerSpec, ModuleNames
from redline.spec.step import MAX_DRAFTS

# transformers saves under its own names, or under a mix of those and the published ones.
_RENAMES = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.self_attn\.", ".attn."),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"\.sinks$", ".attn_sink"),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.([qo])_([ab])_proj\.", r".w\1_\2."),
    (r"\.kv_proj\.", ".wkv."),
    (r"\.compressor\.indexer\.(scorer\.)?(wq_b|weights_proj)\.", r".indexer.\2."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    (r"\.position_bias$", ".ape"),
    (r"\.mlp\.", ".ffn."),
    (r"\.e_score_correction_bias$", ".bias"),
    (r"\.gate_proj\.", ".w1."),
    (r"\.down_proj\.", ".w2."),
    (r"\.up_proj\.", ".w3."),
)
_NAMES = ModuleNames(
    body="",
    embedding="embed",
    head="head",
    attention_norm="attn_norm",
    mlp_norm="ffn_norm",
    renames=_RENAMES,
    skipped=("mtp.",),
)
_CompressedLayer = Literal["compressed_sparse_attention", "heavily_compressed_attention"]
_RATIOS: dict[str, Ratio] = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}


class _Ropes(RopeKeys):
    """A published config gives only the compressed layers' keys. transformers nests both sets."""

    main: RopeKeys | None = None
    compress: RopeKeys | None = None


class DeepSeekV4(SparseConfig, kw_only=True):
    architectures = ("DeepseekV4ForCausalLM",)

    head_dim: Width
    sliding_window: Size
    compress_ratios: list[Ratio] | None = None
    o_groups: Size
    o_lora_rank: Size
    num_key_value_heads: Literal[1] = 1
    rope_theta: Positive = 10000.0
    # Layers with compressed entries have this theta and the YaRN scaling. The others have neither.
    compress_rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 160000.0
    rope_scaling: _Ropes | None = None
    rope_parameters: _Ropes | None = None
    hc_mult: Annotated[int, msgspec.Meta(ge=1, le=64)] = 4
    hc_sinkhorn_iters: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 20
    hc_eps: Positive = 1e-6
    num_hash_layers: Count = 3
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10.0
    mlp_bias: bool = False
    dspark_block_size: int | None = None  # set if `mtp.*` holds DSpark's drafter, not an MTP head
    dspark_noise_token_id: Count | None = None
    dspark_target_layer_ids: list[Count] | None = None
    dspark_markov_rank: Size | None = None
    # transformers saves these in place of `compress_ratios` and `num_hash_layers`.
    layer_types: list[Literal["sliding_attention", _CompressedLayer]] | None = None
    compress_rates: dict[_CompressedLayer, int] | None = None
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None

    @property
    def context(self) -> int:
        return self.max_position_embeddings  # the published value already includes YaRN's factor

    def unsupported(self) -> dict[str, bool]:
        rates = (self.compress_rates or {}).items()
        return super().unsupported() | {
            "compress_rates": any(rate != _RATIOS[kind] for kind, rate in rates),
            "mlp_bias": self.mlp_bias,
            "norm_topk_prob": not self.norm_topk_prob,
            "tie_word_embeddings": self.tie_word_embeddings,
        }

    def layer(self, number: int) -> LayerSpec:
        required(self.layer_types or self.compress_ratios, "compress_ratios")
        key = self.spelling("layer_types", "compress_ratios")
        kind = self.by_layer(key, getattr(self, key))[number]
        hashed = number < self.num_hash_layers
        if self.mlp_layer_types is not None and "num_hash_layers" not in self.overridden:
            hashed = self.by_layer("mlp_layer_types", self.mlp_layer_types)[number] == "hash_moe"
        return self._layer(_RATIOS.get(kind, kind), hashed)

    def shape_fields(self) -> dict[str, Any]:
        draft = DraftSpec(
            layer=self._layer(0, hashed=False),
            prefix="mtp.0.",
            joins=("e_proj", "h_proj"),
            has_attention_format=True,
        )
        streams = HyperConnectionSpec(self.hc_mult, self.hc_sinkhorn_iters, self.hc_eps)
        names, has_draft = _NAMES, self.num_nextn_predict_layers == 1 and not self.dspark_block_size
        if dspark := self._dspark():
            draft = msgspec.structs.replace(
                draft, prefix="mtp.", layer_prefix="0.", joins=("0.main_proj",), dspark=dspark
            )
            # The scheduler measures the acceptance itself, so it needs no confidence head.
            unused = f"mtp.{len(dspark.target_layers) - 1}.confidence_head."
            names = msgspec.structs.replace(names, skipped=(*names.skipped, unused))
        return {
            "names": names,
            "draft": draft if has_draft or dspark else None,
            "hyper_connections": streams,
        }

    def _dspark(self) -> DSparkSpec | None:
        """A drafter is left out if its keys are incomplete, or name layers that were cut off."""
        size, noise = self.dspark_block_size or 0, self.dspark_noise_token_id
        targets, rank = self.dspark_target_layer_ids, self.dspark_markov_rank
        if not (0 < size <= MAX_DRAFTS and targets and rank) or noise is None:
            return None
        present = [number for number in range(self.num_hidden_layers) if number in targets]
        if targets != present or noise >= self.vocab_size:
            return None
        return DSparkSpec(
            block_size=size, noise_token=noise, target_layers=tuple(targets), bigram_rank=rank
        )

    def _layer(self, ratio: Ratio, hashed: bool) -> LayerSpec:
        heads, dims = self.num_attention_heads, self.qk_rope_head_dim
        if heads % self.o_groups:
            raise CheckpointError(f"o_groups {self.o_groups} does not divide the {heads} heads")
        if dims > self.head_dim:
            raise CheckpointError("qk_rope_head_dim must not exceed head_dim")
        attention = CompressedSpec(
            **self.attention_fields(self.head_dim),
            rope=self._rope(compressed=ratio > 0),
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

    def _rope(self, compressed: bool) -> RopeSpec:
        theta_key = "compress_rope_theta" if compressed else "rope_theta"
        theta, keys = getattr(self, theta_key), self.rope_keys
        if isinstance(keys, _Ropes) and (keys.main or keys.compress):
            name = "compress" if compressed else "main"
            keys = required(getattr(keys, name), f"rope_parameters.{name}")
            if keys.rope_theta and theta_key not in self.overridden:
                theta = keys.rope_theta
        elif not compressed:
            keys = RopeKeys()
        else:
            # The published keys may leave the type out. DeepSeek's YaRN keeps the magnitude.
            kind = keys.rope_type or keys.type or ("yarn" if keys.factor else "default")
            magnitude = keys.attention_factor or 1.0
            keys = msgspec.structs.replace(keys, rope_type=kind, attention_factor=magnitude)
        return keys.spec(self.qk_rope_head_dim, theta, self.max_position_embeddings)
