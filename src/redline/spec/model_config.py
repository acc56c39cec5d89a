"""Reads a model's config files into a `ModelShape`, and refuses what we would compute wrongly."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from redline.spec.declared_formats import Quantization, with_formats
from redline.spec.errors import CheckpointError
from redline.spec.shape import DeltaShape, Llama3Scaling, ModelShape
from redline.spec.sparse_config import SPARSE_FAMILIES, sparse_fields

FORMAT_VERSION = 1  # of the checkpoints that we write; config.json holds it under "redline"

_T = TypeVar("_T")
_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_TokenId = Annotated[int, msgspec.Meta(ge=0)]

_ARCHITECTURES = {
    "granitemoe": "GraniteMoeForCausalLM",
    "llama": "LlamaForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
}
_LAYER_TYPES = {
    "qwen3_5_moe": ("full_attention", "linear_attention"),
    "glm_moe_dsa": ("deepseek_sparse_attention",),
    "deepseek_v4": (),  # its `compress_ratios` say it
}
_LFS_POINTER = b"version https://git-lfs"


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: _Positive | None = None
    partial_rotary_factor: float | None = None
    factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None
    original_max_position_embeddings: _Size | None = None


class _Stamp(msgspec.Struct):
    format_version: int


class _Config(msgspec.Struct, kw_only=True):
    """The keys that we read, with transformers' defaults."""

    vocab_size: _Size
    hidden_size: _Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    num_attention_heads: _Size
    max_position_embeddings: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    intermediate_size: _Size | None = None
    rms_norm_eps: _Positive = 1e-6
    tie_word_embeddings: bool = False
    architectures: list[str] | None = None
    eos_token_id: _TokenId | list[_TokenId] | None = None

    rope_theta: _Positive | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    partial_rotary_factor: float | None = None
    rope_interleaved: bool = False

    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool | None = None
    layer_types: list[str] | None = None

    num_experts: _Size | None = None
    num_local_experts: _Size | None = None
    num_experts_per_tok: _Size | None = None
    moe_intermediate_size: _Size | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: _Size = 1
    mlp_only_layers: list[int] | None = None

    full_attention_interval: _Size = 4
    attn_output_gate: bool = True
    linear_num_key_heads: _Size | None = None
    linear_num_value_heads: _Size | None = None
    linear_key_head_dim: _Size | None = None
    linear_value_head_dim: _Size | None = None
    linear_conv_kernel_dim: _Size = 4
    shared_expert_intermediate_size: _Size | None = None
    mtp_num_hidden_layers: int = 0
    mtp_use_dedicated_embeddings: bool = False

    embedding_multiplier: _Positive = 1.0
    attention_multiplier: _Positive = 1.0
    residual_multiplier: _Positive = 1.0
    logits_scaling: _Positive = 1.0

    quantization_config: dict[str, Any] | None = None
    expert_dtype: str | None = None
    redline: _Stamp | None = None


class _Generation(msgspec.Struct):
    eos_token_id: _TokenId | list[_TokenId] | None = None


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files, in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    refuse_lfs_pointer(path, data)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    _refuse_surrogates(document, str(path))
    return document


def _refuse_surrogates(document: Mapping[str, Any], source: str) -> None:
    """JSON can spell half of a character, which nothing after this could take."""
    try:
        json.dumps(document, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise CheckpointError(f"{source} holds a lone surrogate, which is not Unicode") from None
    except RecursionError:
        raise CheckpointError(f"{source} is nested too deeply") from None


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def read_shape(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelShape:
    """`overrides` replaces keys of config.json, and those of its `text_config`."""
    path = folder / "config.json"
    overrides = overrides or {}
    _refuse_surrogates(dict(overrides), "--json-model-override-args")
    stored = read_json(path)
    document = stored | dict(overrides)
    source = f"{path} (with overrides)" if overrides else str(path)
    eos_ids = _generation_eos_ids(folder)
    modelopt = _modelopt_quantization(folder)
    try:
        family = _family(document)
        if family == "qwen3_5_moe":
            document = _flatten_text_config(stored, overrides)
        config = msgspec.convert(document, _Config, strict=False)
        _refuse_unsupported(family, config)
        fields = sparse_fields(family, document) if family in SPARSE_FAMILIES else {}
        if "rope_theta" not in fields:
            fields["rope_theta"], fields["rope_scaling"] = _rope(config, "rope_theta" in overrides)
        shape = _shape(family, config, fields, eos_ids)
        if config.quantization_config:
            declared = _quantization(config.quantization_config)
            return with_formats(shape, declared, fp4_experts=config.expert_dtype == "fp4")
        # An override of null asks for no quantization at all.
        if modelopt and "quantization_config" not in overrides:
            source = str(folder / "hf_quant_config.json")
            return with_formats(shape, modelopt)
        return shape
    except (msgspec.ValidationError, CheckpointError) as error:
        raise CheckpointError(f"{source}: {error}") from None


def _flatten_text_config(stored: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The outer keys win, as in transformers, where they decide whether the head is tied."""
    flat: dict[str, Any] = {}
    for document in stored, overrides:
        flat |= _convert(document.get("text_config", {}), dict[str, Any], "text_config")
        flat |= document
    return flat


def _generation_eos_ids(folder: Path) -> list[int]:
    path = folder / "generation_config.json"
    if not path.exists():
        return []
    return _listed(_convert(read_json(path), _Generation, str(path)).eos_token_id)


def _modelopt_quantization(folder: Path) -> Quantization | None:
    path = folder / "hf_quant_config.json"
    if not path.exists():
        return None
    document = read_json(path)
    declared = _convert(document.get("quantization", document), Quantization, str(path))
    return msgspec.structs.replace(declared, quant_method="modelopt")


def _quantization(document: dict[str, Any]) -> Quantization:
    if "quantization" in document:  # hf_quant_config.json, pasted whole
        declared = _convert(document["quantization"], Quantization, "quantization_config")
        return msgspec.structs.replace(declared, quant_method="modelopt")
    return _convert(document, Quantization, "quantization_config")


def _convert(document: object, kind: type[_T], source: str) -> _T:
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{source}: {error}") from None


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _required(value: _T | None, key: str) -> _T:
    if value is None:
        raise CheckpointError(f"`{key}` is missing")
    return value


def _family(document: Mapping[str, Any]) -> str:
    family = _required(document.get("model_type"), "model_type")
    if not isinstance(family, str) or family not in _ARCHITECTURES:
        supported = ", ".join(_ARCHITECTURES)
        raise CheckpointError(f"model_type {family!r} is not supported; use one of {supported}")
    return family


def _refuse_unsupported(family: str, config: _Config) -> None:
    if config.redline and config.redline.format_version > FORMAT_VERSION:
        version = config.redline.format_version
        raise CheckpointError(f"format_version {version} is from a newer Redline; upgrade")
    # Qwen's configs carry a window that only use_sliding_window turns on.
    windowed = config.use_sliding_window
    if windowed is None:
        windowed = not family.startswith("qwen") and family != "deepseek_v4"
    window = config.sliding_window if windowed else None
    architectures = config.architectures or [_ARCHITECTURES[family]]
    hybrid = family == "qwen3_5_moe"
    kinds = _LAYER_TYPES.get(family, ("full_attention",))
    unsupported = {
        "architectures": _ARCHITECTURES[family] not in architectures,
        "hidden_act": config.hidden_act not in ("silu", "swish"),
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "rope_interleaved": config.rope_interleaved,
        "attn_output_gate": hybrid and not config.attn_output_gate,
        "mlp_only_layers": hybrid and bool(config.mlp_only_layers),
        "sliding_window": window is not None and window < config.max_position_embeddings,
        "layer_types": any(kind not in kinds for kind in config.layer_types or ()),
    }
    for key, refused in unsupported.items():
        if refused:
            value = json.dumps(getattr(config, key))[:80]
            raise CheckpointError(f"{key} = {value} is not supported for {family}")


def _rope(config: _Config, theta_overridden: bool) -> tuple[float, Llama3Scaling | None]:
    older, newer = config.rope_scaling or _Rope(), config.rope_parameters or _Rope()
    rope = older if older != _Rope() else newer
    thetas = [older.rope_theta, newer.rope_theta]
    thetas.insert(0 if theta_overridden else 2, config.rope_theta)
    theta = next((theta for theta in thetas if theta), 10000.0)
    kind = rope.rope_type or rope.type or "default"
    if rope.factor not in (None, 1.0) and not (rope.rope_type or rope.type):
        raise CheckpointError("rope has a scaling factor but no rope_type")
    if kind == "default":
        return theta, None
    if kind != "llama3":
        raise CheckpointError(f"rope type {kind!r} is not supported; only default and llama3 are")
    scaling = Llama3Scaling(
        factor=_required(rope.factor, "rope_scaling.factor"),
        low_freq_factor=_required(rope.low_freq_factor, "rope_scaling.low_freq_factor"),
        high_freq_factor=_required(rope.high_freq_factor, "rope_scaling.high_freq_factor"),
        original_context=rope.original_max_position_embeddings or config.max_position_embeddings,
    )
    if scaling.high_freq_factor < scaling.low_freq_factor:
        raise CheckpointError("rope's high_freq_factor must not be below its low_freq_factor")
    return theta, scaling


def _head_fields(family: str, config: _Config) -> dict[str, Any]:
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or config.hidden_size // heads
    if heads % kv_heads:
        raise CheckpointError(f"num_key_value_heads {kv_heads} does not divide the {heads} heads")
    if head_dim == 0 or head_dim % 2:
        raise CheckpointError(f"head_dim must be even and positive, not {head_dim}")
    return {
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "unrotated_dims": _unrotated_dims(family, config, head_dim),
    }


def _shape(family: str, config: _Config, fields: dict[str, Any], eos_ids: list[int]) -> ModelShape:
    if family not in SPARSE_FAMILIES:
        fields |= _head_fields(family, config)
    fields.setdefault("norm_eps", config.rms_norm_eps)
    fields["attention_scale"] = 1 / math.sqrt(fields["head_dim"])
    if family == "granitemoe":
        fields |= _granite_fields(config)
    elif family == "qwen3_moe":
        fields |= _qwen3_fields(config)
    elif family == "qwen3_5_moe":
        fields |= _qwen3_5_fields(config)
    if len(fields.get("expert_layers", ())) < config.num_hidden_layers:
        fields["mlp_width"] = _required(config.intermediate_size, "intermediate_size")
    # An id outside the vocabulary can never be drawn; small test models often keep one.
    eos_ids = [i for i in _listed(config.eos_token_id) + eos_ids if i < config.vocab_size]
    return ModelShape(
        family=family,
        architecture=_ARCHITECTURES[family],
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        layers=config.num_hidden_layers,
        context=config.max_position_embeddings,
        tied_head=config.tie_word_embeddings,
        heads=config.num_attention_heads,
        eos_ids=tuple(dict.fromkeys(eos_ids)),
        **fields,
    )


def _unrotated_dims(family: str, config: _Config, head_dim: int) -> int:
    places = config.rope_scaling, config.rope_parameters, config
    shares = [each.partial_rotary_factor for each in places if each]
    usual = 0.25 if family == "qwen3_5_moe" else 1.0
    share = next((share for share in shares if share is not None), usual)
    if family != "qwen3_5_moe" and any(each not in (None, 1.0) for each in shares):
        raise CheckpointError(f"a partial_rotary_factor other than 1 is not supported for {family}")
    if not 0 < share <= 1 or int(head_dim * share) % 2 or int(head_dim * share) < 2:
        raise CheckpointError(f"partial_rotary_factor {share} must leave an even part of each head")
    return head_dim - int(head_dim * share)


def _expert_counts(config: _Config) -> dict[str, Any]:
    experts = _required(config.num_experts or config.num_local_experts, "num_local_experts")
    chosen = _required(config.num_experts_per_tok, "num_experts_per_tok")
    if chosen > experts:
        raise CheckpointError(f"num_experts_per_tok is {chosen}, but there are {experts} experts")
    return {"experts": experts, "experts_per_token": chosen}


def _granite_fields(config: _Config) -> dict[str, Any]:
    return _expert_counts(config) | {
        "expert_width": _required(config.intermediate_size, "intermediate_size"),
        "expert_layers": tuple(range(config.num_hidden_layers)),
        "attention_scale": config.attention_multiplier,
        "embedding_multiplier": config.embedding_multiplier,
        "residual_multiplier": config.residual_multiplier,
        "logits_divisor": config.logits_scaling,
    }


def _qwen3_fields(config: _Config) -> dict[str, Any]:
    dense = config.mlp_only_layers or ()
    step = config.decoder_sparse_step
    sparse = range(step - 1, config.num_hidden_layers, step)
    return _expert_counts(config) | {
        "expert_width": _required(config.moe_intermediate_size, "moe_intermediate_size"),
        "expert_layers": tuple(layer for layer in sparse if layer not in dense),
        "renormalize_routing": config.norm_topk_prob,
    }


def _qwen3_5_fields(config: _Config) -> dict[str, Any]:
    layers = range(config.num_hidden_layers)
    if config.layer_types is None:
        linear = [i for i in layers if (i + 1) % config.full_attention_interval]
    elif len(config.layer_types) < len(layers):
        raise CheckpointError(f"layer_types lists fewer than the {len(layers)} layers")
    else:
        linear = [i for i in layers if config.layer_types[i] == "linear_attention"]
    if len(linear) == len(layers):
        raise CheckpointError(f"none of the {len(layers)} layers has full_attention; one must")
    delta = DeltaShape(
        layers=tuple(linear),
        key_heads=_required(config.linear_num_key_heads, "linear_num_key_heads"),
        value_heads=_required(config.linear_num_value_heads, "linear_num_value_heads"),
        key_dim=_required(config.linear_key_head_dim, "linear_key_head_dim"),
        value_dim=_required(config.linear_value_head_dim, "linear_value_head_dim"),
        conv_width=config.linear_conv_kernel_dim,
    )
    if delta.value_heads % delta.key_heads:
        raise CheckpointError("linear_num_key_heads does not divide linear_num_value_heads")
    shared = _required(config.shared_expert_intermediate_size, "shared_expert_intermediate_size")
    return _expert_counts(config) | {
        "body": "model.language_model",
        "centred_norms": True,
        "gated_attention": True,
        "delta": delta,
        "expert_width": _required(config.moe_intermediate_size, "moe_intermediate_size"),
        "expert_layers": tuple(layers),
        "shared_width": shared,
        "has_draft_head": (
            config.mtp_num_hidden_layers == 1 and not config.mtp_use_dedicated_embeddings
        ),
    }
