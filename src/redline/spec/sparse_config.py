"""The config keys of GLM-5 and DeepSeek-V4, the families with sparse attention."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from redline.spec.errors import CheckpointError
from redline.spec.shape import IndexerShape, LatentShape, StreamShape, WindowShape, YarnScaling

SPARSE_FAMILIES = ("glm_moe_dsa", "deepseek_v4")

_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Width = Annotated[int, msgspec.Meta(ge=8, lt=2**31, multiple_of=8)]  # keeps cached rows aligned
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_INDEXED_RATIO = 4


class _Sparse(msgspec.Struct, kw_only=True):
    """Sizes are required. The other keys have transformers' defaults, where it reads them."""

    num_hidden_layers: _Size
    num_attention_heads: _Size
    q_lora_rank: _Size
    qk_rope_head_dim: _Width
    index_n_heads: _Size
    index_head_dim: _Width
    index_topk: _Size
    n_routed_experts: _Size
    num_experts_per_tok: _Size
    moe_intermediate_size: _Size
    n_group: Literal[1] | None = None
    norm_topk_prob: bool = True
    num_nextn_predict_layers: _Count = 0


class _Glm(_Sparse, kw_only=True):
    kv_lora_rank: _Width
    qk_nope_head_dim: _Size
    v_head_dim: _Size
    rms_norm_eps: _Positive = 1e-5
    rope_interleave: bool = True
    indexer_rope_interleave: bool = True
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | list[Literal["full", "shared"]] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2
    first_k_dense_replace: _Count = 3
    moe_layer_freq: Literal[1] = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    n_shared_experts: _Size = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    routed_scaling_factor: _Positive = 2.5


class _Yarn(msgspec.Struct, forbid_unknown_fields=True):
    factor: _Positive
    original_max_position_embeddings: _Size
    type: Literal["yarn"] = "yarn"
    rope_type: Literal["yarn"] = "yarn"
    beta_fast: _Positive = 32
    beta_slow: _Positive = 1


class _DeepSeek(_Sparse, kw_only=True):
    head_dim: _Width
    sliding_window: _Size
    compress_ratios: list[Literal[0, 4, 128]]
    o_groups: _Size
    o_lora_rank: _Size
    num_key_value_heads: Literal[1] = 1
    rope_theta: _Positive = 10000.0
    compress_rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 160000.0
    rope_scaling: _Yarn | None = None
    rope_parameters: _Yarn | None = None
    hc_mult: Annotated[int, msgspec.Meta(ge=1, le=64)] = 4
    hc_sinkhorn_iters: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 20
    hc_eps: _Positive = 1e-6
    num_hash_layers: _Count = 3
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    routed_scaling_factor: _Positive = 1.5
    swiglu_limit: _Positive = 10.0
    tie_word_embeddings: bool = False
    # What transformers writes in place of the published keys.
    mlp_layer_types: None = None
    compress_rates: None = None


def sparse_fields(family: str, document: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `ModelShape` that these families set in their own way."""
    if family == "glm_moe_dsa":
        return _glm_fields(msgspec.convert(document, _Glm, strict=False))
    return _deepseek_fields(msgspec.convert(document, _DeepSeek, strict=False))


def _common_fields(config: _Glm | _DeepSeek, indexed: Sequence[int]) -> dict[str, Any]:
    chosen, experts = config.num_experts_per_tok, config.n_routed_experts
    if chosen > experts:
        raise CheckpointError(f"num_experts_per_tok is {chosen}, but there are {experts} experts")
    if config.qk_rope_head_dim > config.index_head_dim:
        raise CheckpointError("qk_rope_head_dim must not exceed index_head_dim")
    return {
        "kv_heads": 1,
        "indexer": IndexerShape(
            layers=tuple(indexed),
            heads=config.index_n_heads,
            dim=config.index_head_dim,
            picks=config.index_topk,
        ),
        "experts": experts,
        "experts_per_token": chosen,
        "expert_width": config.moe_intermediate_size,
        "shared_width": config.moe_intermediate_size * config.n_shared_experts,
        "renormalize_routing": config.norm_topk_prob,
        "scoring": config.scoring_func,
        "routing_scale": config.routed_scaling_factor,
        "has_draft_head": config.num_nextn_predict_layers == 1,
    }


def _by_layer(key: str, entries: Sequence[Any], layers: int) -> Sequence[Any]:
    if len(entries) < layers:
        raise CheckpointError(f"{key} lists fewer than the {layers} layers")
    return entries[:layers]


def _glm_indexed_layers(config: _Glm) -> list[int]:
    key, layers = "indexer_types", config.num_hidden_layers
    kinds: Sequence[str] | None = config.indexer_types
    if kinds is None:
        key, kinds = "index_topk_pattern", config.index_topk_pattern
    if kinds is None:
        step, offset = max(config.index_topk_freq, 1), config.index_skip_topk_offset
        key = "index_skip_topk_offset"
        kinds = ["S" if max(i - offset + 1, 0) % step else "F" for i in range(layers)]
    if isinstance(kinds, str) and kinds.strip("FS"):
        raise CheckpointError(f"{key} must hold only F and S")
    indexed = [i for i, kind in enumerate(_by_layer(key, kinds, layers)) if kind in ("full", "F")]
    if 0 not in indexed:
        raise CheckpointError(f"{key} gives layer 0 no indexer, and there is none to share")
    return [*indexed, layers]


def _glm_fields(config: _Glm) -> dict[str, Any]:
    for key in "rope_interleave", "indexer_rope_interleave":
        if not getattr(config, key):
            raise CheckpointError(f"{key} = false is not supported for glm_moe_dsa")
    layers = config.num_hidden_layers
    sparse = list(range(config.first_k_dense_replace, layers))
    if config.mlp_layer_types is not None:
        kinds = _by_layer("mlp_layer_types", config.mlp_layer_types, layers)
        sparse = [i for i, kind in enumerate(kinds) if kind == "sparse"]
    return _common_fields(config, _glm_indexed_layers(config)) | {
        "norm_eps": config.rms_norm_eps,
        "head_dim": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "unrotated_dims": config.qk_nope_head_dim,
        "latent": LatentShape(
            query_rank=config.q_lora_rank, rank=config.kv_lora_rank, value_dim=config.v_head_dim
        ),
        "expert_layers": tuple(sparse),
    }


def _deepseek_fields(config: _DeepSeek) -> dict[str, Any]:
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    if heads % config.o_groups:
        raise CheckpointError(f"o_groups {config.o_groups} does not divide the {heads} heads")
    if config.qk_rope_head_dim > config.head_dim:
        raise CheckpointError("qk_rope_head_dim must not exceed head_dim")
    if not config.norm_topk_prob:
        raise CheckpointError("norm_topk_prob = false is not supported for deepseek_v4")
    if config.tie_word_embeddings:
        raise CheckpointError("tie_word_embeddings = true is not supported for deepseek_v4")
    ratios = _by_layer("compress_ratios", config.compress_ratios, layers)
    scaling = None
    if yarn := config.rope_scaling or config.rope_parameters:
        context = yarn.original_max_position_embeddings
        scaling = YarnScaling(yarn.factor, yarn.beta_fast, yarn.beta_slow, context)
    indexed = [i for i, ratio in enumerate(ratios) if ratio == _INDEXED_RATIO]
    return _common_fields(config, indexed) | {
        "body": "",
        "head_dim": config.head_dim,
        "unrotated_dims": config.head_dim - config.qk_rope_head_dim,
        "rope_theta": config.rope_theta,
        "window": WindowShape(
            query_rank=config.q_lora_rank,
            tokens=config.sliding_window,
            ratios=(*ratios, 0),
            output_groups=config.o_groups,
            output_rank=config.o_lora_rank,
            compressed_theta=config.compress_rope_theta,
            compressed_scaling=scaling,
        ),
        "streams": StreamShape(
            count=config.hc_mult, rounds=config.hc_sinkhorn_iters, eps=config.hc_eps
        ),
        "expert_layers": tuple(range(layers)),
        "hashed_layers": min(config.num_hash_layers, layers),
        "swiglu_limit": config.swiglu_limit,
    }
