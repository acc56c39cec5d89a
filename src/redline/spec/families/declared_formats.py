"""The weight formats that a model's quantization config declares."""

import fnmatch
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache

import msgspec
from msgspec.structs import replace

from redline.spec.errors import CheckpointError
from redline.spec.families.declared_int4 import (
    EVERYTHING,
    INT4_METHODS,
    Int4Keys,
    Rule,
    int4_with_groups,
)
from redline.spec.layers.weights import QUANTIZED_ROLES, MatrixSpec, ModelWeights
from redline.spec.shape import LayerSpec, ModelShape
from redline.spec.weight_formats import ACT_ORDER_REFUSAL, FORMATS, FORMATS_HINT, WeightFormat

_FP8_BLOCK = [FORMATS["fp8"].block_rows, FORMATS["fp8"].block_columns]
_NVFP4_GROUP = FORMATS["nvfp4"].block_columns
_MODELOPT_FORMATS: dict[str, WeightFormat] = {
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "FP8": "fp8",  # one scale for each matrix
    "FP8_PB_WO": "fp8",  # one for each block
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_channel",
}

_Declared = list[tuple[MatrixSpec, WeightFormat]]


class _Scheme(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | None = None
    actorder: str | bool | None = None

    @property
    def is_fp8(self) -> bool:
        return (self.type, self.num_bits) == ("float", 8)

    @property
    def scaled_by(self) -> str:
        """What has one scale. Without a `strategy`, compressed-tensors infers it like this."""
        if self.strategy or self.block_structure:
            return (self.strategy or "block").lower()
        return {None: "tensor", -1: "channel"}.get(self.group_size, "group")


class _SchemeGroup(msgspec.Struct):
    targets: tuple[str, ...] = (EVERYTHING,)
    weights: _Scheme | None = None
    input_activations: _Scheme | None = None


class _LayerAlgorithm(msgspec.Struct):
    quant_algo: str


class Quantization(Int4Keys):
    """The union of what transformers, ModelOpt, compressed-tensors and the INT4 tools write."""

    quant_algo: str | None = None
    moe_quant_algo: str | None = None
    weight_block_size: list[int] | None = None
    config_groups: dict[str, _SchemeGroup] = msgspec.field(default_factory=dict)
    quantized_layers: dict[str, _LayerAlgorithm] = msgspec.field(default_factory=dict)
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    ignored_layers: list[str] | None = None


def with_formats(
    shape: ModelShape, declared: Quantization, *, fp4_experts: bool = False
) -> ModelShape:
    """Gives each group of matrices its commonest format, and each layer the formats that differ.

    `fp4_experts` is DeepSeek-V4's way to say that routed experts are MXFP4 rather than FP8.
    """

    def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
        """The config may name modules as transformers does, rather than as they were published."""
        return _matcher({p for one in patterns for p in (one, published(f"{one}.")[:-1])})

    published, patterns = shape.names.published, _format_rules(declared, shape.names.head)
    rules = [(matcher(targets), format) for targets, format in patterns]
    excluded = matcher(
        (declared.ignore or [])
        + (declared.exclude_modules or [])
        + (declared.ignored_layers or [])
        + (declared.modules_to_not_convert or [])
    )
    # ModelOpt excludes what it leaves as it was, which in an FP8 source is not bf16.
    untouched: WeightFormat = "fp8" if declared.moe_quant_algo else "bf16"

    def format_of(module: str) -> WeightFormat:
        found = untouched
        if not excluded(module):
            found = next((format for applies, format in rules if applies(module)), "bf16")
        return "mxfp4" if found == "fp8" and fp4_experts and ".experts." in module else found

    @cache
    def matrices(layer: LayerSpec) -> list[MatrixSpec]:
        every = ModelWeights(shape.layer_weights(layer)).matrices
        return [spec for spec in every if spec.role in QUANTIZED_ROLES]

    def declared_in(layer: LayerSpec, prefix: str) -> _Declared:
        return [(spec, format_of(prefix + spec.modules[0])) for spec in matrices(layer)]

    in_body, draft = shape.names.in_body, shape.draft
    layers = [declared_in(layer, in_body(f"layers.{i}.")) for i, layer in enumerate(shape.layers)]
    in_draft = declared_in(draft.layer, draft.prefix + draft.layer_prefix) if draft else []
    # Exporters leave the head alone unless they name it, and do not always list it as excluded.
    named = (f for targets, f in patterns if matcher({*targets} - {EVERYTHING})(shape.names.head))
    plain_head = shape.tied_head or excluded(shape.names.head)
    shape = replace(
        shape,
        attention_format=_commonest(layers, "attention"),
        mlp_format=_commonest(layers, "mlp"),
        expert_format=_commonest(layers, "experts"),
        draft_format=_commonest([in_draft], "mlp", "experts"),
        head_format="bf16" if plain_head else next(named, "bf16"),
        gptq_v2=declared.is_gptq_v2,
        declares_fp8_activations=_has_fp8_activations(declared),
    )

    def with_own(layer: LayerSpec, found: _Declared, is_draft: bool = False) -> LayerSpec:
        own = ((s.modules[0], f) for s, f in found if f != shape.declared_format(s, is_draft))
        return replace(layer, own_formats=tuple(own))

    if draft and draft.has_attention_format:
        draft = replace(draft, join_format=format_of(draft.prefix + draft.joins[0]))
    return replace(
        shape,
        layers=tuple(map(with_own, shape.layers, layers)),
        draft=draft and replace(draft, layer=with_own(draft.layer, in_draft, True)),
    )


def _has_fp8_activations(declared: Quantization) -> bool:
    """Whether there are FP8 weights, and all of them were meant to meet FP8 activations."""
    if declared.quant_method == "fp8":  # its `activation_scheme` is dynamic or static
        return True
    if declared.quant_method == "compressed-tensors":
        inputs = [
            group.input_activations
            for group in declared.config_groups.values()
            if group.weights and group.weights.is_fp8
        ]
        return bool(inputs) and all(scheme and scheme.is_fp8 for scheme in inputs)
    names = declared.quant_algo, *(layer.quant_algo for layer in declared.quantized_layers.values())
    algorithms = {name.upper() for name in names if name and name.upper().startswith("FP8")}
    return bool(algorithms) and "FP8_PB_WO" not in algorithms  # WO stands for weights only


def _commonest(layers: list[_Declared], *roles: str) -> WeightFormat:
    """The format that holds the most weights of these roles."""
    sizes = Counter[WeightFormat]()
    for spec, format in (entry for layer in layers for entry in layer):
        if spec.role in roles:
            sizes[format] += spec.size
    return sizes.most_common(1)[0][0] if sizes else "bf16"


def _format_rules(declared: Quantization, head: str) -> list[Rule]:
    """The first rule that matches a module decides."""
    method, modules = declared.quant_method or "modelopt", defaultdict(list)
    for module, layer in declared.quantized_layers.items():
        modules[_modelopt_format(layer.quant_algo)].append(module)
    rules: list[Rule] = [(names, format) for format, names in modules.items()]
    if method == "fp8":
        if declared.weight_block_size not in (_FP8_BLOCK, None):  # None is one scale a matrix
            blocks = json.dumps(declared.weight_block_size)
            raise CheckpointError(f"FP8 needs weight_block_size {_FP8_BLOCK} or none, not {blocks}")
        return [*rules, ([EVERYTHING], "fp8")]
    if method.startswith("modelopt"):
        if rules or declared.quant_algo is None:  # mixed, or only the cache is quantized
            return rules
        return [([EVERYTHING], _modelopt_format(declared.quant_algo))]
    if method in INT4_METHODS:
        return declared.int4_rules(head)
    if method == "compressed-tensors":
        groups = sorted(declared.config_groups.values(), key=lambda g: EVERYTHING in g.targets)
        return [(group.targets, _scheme_format(group.weights)) for group in groups if group.weights]
    raise CheckpointError(f"quant_method {method!r} is not supported; {FORMATS_HINT}")


def _modelopt_format(algorithm: str) -> WeightFormat:
    if algorithm.upper() not in _MODELOPT_FORMATS:
        raise CheckpointError(f"quant_algo {algorithm!r} is not supported; {FORMATS_HINT}")
    return _MODELOPT_FORMATS[algorithm.upper()]


def _scheme_format(scheme: _Scheme) -> WeightFormat:
    number = scheme.type, scheme.num_bits
    if number == ("float", 4) and scheme.group_size == _NVFP4_GROUP:
        return "nvfp4"
    if scheme.is_fp8 and (scheme.scaled_by == "tensor" or scheme.block_structure == _FP8_BLOCK):
        return "fp8"
    if scheme.is_fp8 and scheme.scaled_by == "channel":
        return "fp8_channel"
    if number == ("int", 4):
        if str(scheme.actorder).lower() in ("group", "dynamic", "true"):
            raise CheckpointError(f"actorder is {json.dumps(scheme.actorder)}; {ACT_ORDER_REFUSAL}")
        return int4_with_groups(scheme.group_size)
    raise CheckpointError(
        f"this {scheme.num_bits}-bit {scheme.type} scheme with a scale per {scheme.scaled_by} "
        f"is not supported; {FORMATS_HINT}"
    )


def _matcher(patterns: set[str]) -> Callable[[str], bool]:
    """Patterns are `re:` expressions, globs, or whole parts of a module's dotted name."""
    try:
        expressions = [re.compile(p[3:]) for p in patterns if p.startswith("re:")]
    except re.error as error:
        raise CheckpointError(f"bad module pattern {error.pattern!r}: {error}") from None
    globs = [p for p in patterns if "*" in p and not p.startswith("re:")]
    any_glob = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")

    def matches(module: str) -> bool:
        parts = module.split(".")
        ends = range(1, len(parts) + 1)
        return (
            EVERYTHING in patterns
            or any(".".join(parts[start:end]) in patterns for end in ends for start in range(end))
            or any(any_glob.match(".".join(parts[:end])) for end in ends)
            or any(expression.match(module) for expression in expressions)
        )

    return matches
