"""Reads a model's config files into a `ModelShape`, and refuses what we would compute wrongly."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from redline.spec.errors import CheckpointError
from redline.spec.shape import Llama3Scaling, ModelShape, WeightFormat

FORMAT_VERSION = 1  # of the checkpoints that we write; config.json holds it under "redline"

_T = TypeVar("_T")
_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_TokenId = Annotated[int, msgspec.Meta(ge=0)]

_ARCHITECTURES = {
    "granitemoe": "GraniteMoeForCausalLM",
    "llama": "LlamaForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_LFS_POINTER = b"version https://git-lfs"
_FORMATS_HINT = "use a bf16, block FP8 or NVFP4 checkpoint"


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

    embedding_multiplier: _Positive = 1.0
    attention_multiplier: _Positive = 1.0
    residual_multiplier: _Positive = 1.0
    logits_scaling: _Positive = 1.0

    quantization_config: dict[str, Any] | None = None
    redline: _Stamp | None = None


class _Generation(msgspec.Struct):
    eos_token_id: _TokenId | list[_TokenId] | None = None


class _Scheme(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    block_structure: list[int] | None = None


class _SchemeGroup(msgspec.Struct):
    targets: tuple[str, ...] = ("Linear",)
    weights: _Scheme | None = None


class _LayerAlgorithm(msgspec.Struct):
    quant_algo: str


class _Quantization(msgspec.Struct):
    """The union of what transformers, ModelOpt and compressed-tensors write."""

    quant_method: str | None = None
    quant_algo: str | None = None
    weight_block_size: list[int] | None = None
    config_groups: dict[str, _SchemeGroup] = {}
    quantized_layers: dict[str, _LayerAlgorithm] = {}
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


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
    return document


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def read_shape(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelShape:
    """`overrides` replaces top-level keys of config.json."""
    path = folder / "config.json"
    overrides = overrides or {}
    document = read_json(path) | dict(overrides)
    source = f"{path} (with overrides)" if overrides else str(path)
    eos_ids = _generation_eos_ids(folder)
    modelopt = _modelopt_quantization(folder)
    try:
        family = _family(document)
        config = msgspec.convert(document, _Config, strict=False)
        _refuse_unsupported(family, config)
        shape = _shape(family, config, _rope(config, "rope_theta" in overrides), eos_ids)
        if config.quantization_config:
            return _with_formats(shape, _quantization(config.quantization_config))
        # An override of null asks for no quantization at all.
        if modelopt and "quantization_config" not in overrides:
            source = str(folder / "hf_quant_config.json")
            return _with_formats(shape, modelopt)
        return shape
    except (msgspec.ValidationError, CheckpointError) as error:
        raise CheckpointError(f"{source}: {error}") from None


def _generation_eos_ids(folder: Path) -> list[int]:
    path = folder / "generation_config.json"
    if not path.exists():
        return []
    return _listed(_convert(read_json(path), _Generation, str(path)).eos_token_id)


def _modelopt_quantization(folder: Path) -> _Quantization | None:
    path = folder / "hf_quant_config.json"
    if not path.exists():
        return None
    document = read_json(path)
    declared = _convert(document.get("quantization", document), _Quantization, str(path))
    return msgspec.structs.replace(declared, quant_method="modelopt")


def _quantization(document: dict[str, Any]) -> _Quantization:
    if "quantization" in document:  # hf_quant_config.json, pasted whole
        declared = _convert(document["quantization"], _Quantization, "quantization_config")
        return msgspec.structs.replace(declared, quant_method="modelopt")
    return _convert(document, _Quantization, "quantization_config")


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
        windowed = family != "qwen3_moe"
    window = config.sliding_window if windowed else None
    architectures = config.architectures or [_ARCHITECTURES[family]]
    unsupported = {
        "architectures": _ARCHITECTURES[family] not in architectures,
        "hidden_act": config.hidden_act not in ("silu", "swish"),
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "rope_interleaved": config.rope_interleaved,
        "partial_rotary_factor": config.partial_rotary_factor not in (None, 1.0),
        "sliding_window": window is not None and window < config.max_position_embeddings,
        "layer_types": any(kind != "full_attention" for kind in config.layer_types or ()),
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
    if rope.partial_rotary_factor not in (None, 1.0):
        raise CheckpointError("a partial_rotary_factor other than 1 is not supported")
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


def _shape(
    family: str, config: _Config, rope: tuple[float, Llama3Scaling | None], eos_ids: list[int]
) -> ModelShape:
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or config.hidden_size // heads
    if heads % kv_heads:
        raise CheckpointError(f"num_key_value_heads {kv_heads} does not divide the {heads} heads")
    if head_dim == 0 or head_dim % 2:
        raise CheckpointError(f"head_dim must be even and positive, not {head_dim}")
    fields: dict[str, Any] = {"attention_scale": 1 / math.sqrt(head_dim)}
    if family == "granitemoe":
        fields |= _granite_fields(config)
    elif family == "qwen3_moe":
        fields |= _qwen3_fields(config)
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
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope_theta=rope[0],
        rope_scaling=rope[1],
        eos_ids=tuple(dict.fromkeys(eos_ids)),
        **fields,
    )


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


def _with_formats(shape: ModelShape, declared: _Quantization) -> ModelShape:
    """Gives each group of layers the format that the config declares for most of them."""
    rules = _format_rules(declared)
    excluded = _matcher(
        (declared.ignore or [])
        + (declared.exclude_modules or [])
        + (declared.ignored_layers or [])
        + (declared.modules_to_not_convert or [])
    )

    def format_of(module: str) -> WeightFormat:
        if excluded(module):
            return "bf16"
        return next((format for applies, format in rules if applies(module)), "bf16")

    def commonest(layers: Iterable[int], module: str) -> WeightFormat:
        counts = Counter(format_of(f"model.layers.{layer}.{module}") for layer in layers)
        return counts.most_common(1)[0][0] if counts else "bf16"

    block = "block_sparse_moe" if shape.family == "granitemoe" else "mlp"
    layers = range(shape.layers)
    return msgspec.structs.replace(
        shape,
        attention_format=commonest(layers, "self_attn.q_proj"),
        mlp_format=commonest((i for i in layers if i not in shape.expert_layers), "mlp.up_proj"),
        expert_format=commonest(shape.expert_layers, f"{block}.experts.0.up_proj"),
    )


def _format_rules(declared: _Quantization) -> list[tuple[Callable[[str], bool], WeightFormat]]:
    """Which modules have which format; the first rule that applies holds."""
    method = declared.quant_method or "modelopt"
    everything = _matcher(["Linear"])
    rules = [
        (_matcher([module]), _modelopt_format(layer.quant_algo))
        for module, layer in declared.quantized_layers.items()
    ]
    if method == "fp8":
        if declared.weight_block_size != [128, 128]:
            blocks = json.dumps(declared.weight_block_size)
            raise CheckpointError(f"FP8 needs weight_block_size [128, 128], not {blocks}")
        return [*rules, (everything, "fp8")]
    if method.startswith("modelopt"):
        if rules or declared.quant_algo is None:  # mixed, or only the cache is quantized
            return rules
        return [(everything, _modelopt_format(declared.quant_algo))]
    if method == "compressed-tensors":
        groups = sorted(declared.config_groups.values(), key=lambda g: "Linear" in g.targets)
        return [(_matcher(g.targets), _scheme_format(g.weights)) for g in groups if g.weights]
    raise CheckpointError(f"quant_method {method!r} is not supported; {_FORMATS_HINT}")


def _modelopt_format(algorithm: str) -> WeightFormat:
    if algorithm.upper() in ("NVFP4", "W4A16_NVFP4"):
        return "nvfp4"
    raise CheckpointError(f"quant_algo {algorithm!r} is not supported; {_FORMATS_HINT}")


def _scheme_format(scheme: _Scheme) -> WeightFormat:
    if (scheme.type, scheme.num_bits, scheme.group_size) == ("float", 4, 16):
        return "nvfp4"
    if (scheme.type, scheme.num_bits, scheme.block_structure) == ("float", 8, [128, 128]):
        return "fp8"
    raise CheckpointError(
        f"this {scheme.num_bits}-bit {scheme.type} scheme is not supported; {_FORMATS_HINT}"
    )


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Patterns are `re:` expressions, globs, or whole parts of a module's dotted name."""
    try:
        expressions = [re.compile(p[3:]) for p in patterns if p.startswith("re:")]
    except re.error as error:
        raise CheckpointError(f"bad module pattern {error.pattern!r}: {error}") from None
    globs = [p for p in patterns if "*" in p and not p.startswith("re:")]
    names = set(patterns)

    def matches(module: str) -> bool:
        parts = module.split(".")
        ends = range(1, len(parts) + 1)
        return (
            "Linear" in names
            or any(".".join(parts[start:end]) in names for end in ends for start in range(end))
            or any(fnmatchcase(".".join(parts[:end]), glob) for glob in globs for end in ends)
            or any(expression.match(module) for expression in expressions)
        )

    return matches
