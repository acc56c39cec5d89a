"""The weight formats that a model's quantization config declares."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import msgspec

from redline.spec.errors import CheckpointError
from redline.spec.layers.blocks import MoeSpec
from redline.spec.shape import LayerSpec, ModelShape
from redline.spec.weight_formats import FORMATS, WeightFormat

_FORMATS_HINT = "use a bf16, block FP8 or NVFP4 checkpoint"
_FP8_BLOCK = [FORMATS["fp8"].block_rows, FORMATS["fp8"].block_columns]
_NVFP4_GROUP = FORMATS["nvfp4"].block_columns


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


class Quantization(msgspec.Struct):
    """The union of what transformers, ModelOpt and compressed-tensors write."""

    quant_method: str | None = None
    quant_algo: str | None = None
    moe_quant_algo: str | None = None
    weight_block_size: list[int] | None = None
    config_groups: dict[str, _SchemeGroup] = {}
    quantized_layers: dict[str, _LayerAlgorithm] = {}
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


def with_formats(
    shape: ModelShape, declared: Quantization, *, fp4_experts: bool = False
) -> ModelShape:
    """Gives each group of layers the format that the config declares for most of them.

    `fp4_experts` is DeepSeek-V4's way to say that routed experts are MXFP4 rather than FP8.
    """
    rules = _format_rules(declared)
    excluded = _matcher(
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

    def commonest(group: str) -> WeightFormat:
        counts = Counter(format_of(modules[group]) for modules in layers if group in modules)
        return counts.most_common(1)[0][0] if counts else "bf16"

    in_body, draft = shape.names.in_body, shape.draft
    layers = [_typical_modules(x, in_body(f"layers.{i}.")) for i, x in enumerate(shape.layers)]
    in_draft = draft and _typical_modules(draft.layer, draft.prefix + draft.layer_prefix)
    return msgspec.structs.replace(
        shape,
        attention_format=commonest("attention"),
        mlp_format=commonest("shared" if shape.moe and shape.moe.shared_width else "mlp"),
        expert_format=commonest("experts"),
        draft_format=format_of(in_draft.get("experts") or in_draft["mlp"]) if in_draft else "bf16",
    )


def _typical_modules(layer: LayerSpec, prefix: str) -> dict[str, str]:
    """For each group of matrices in the layer, the module whose format stands for the group."""
    attention, mlp = layer.attention, layer.mlp
    name, up = prefix + mlp.module, mlp.projections[1]
    modules = {"mlp": f"{name}.{up}"}
    if isinstance(mlp, MoeSpec):
        modules = {
            "experts": f"{name}.experts.0.{up}",
            "shared": f"{name}.{mlp.shared_module}.{up}",
        }
    if attention.query_module:
        modules["attention"] = f"{prefix}{attention.module}.{attention.query_module}"
    return modules


def _format_rules(declared: Quantization) -> list[tuple[Callable[[str], bool], WeightFormat]]:
    """Pairs of a test on a module's name and a format. The first pair that matches decides."""
    method = declared.quant_method or "modelopt"
    everything = _matcher(["Linear"])
    rules = [
        (_matcher([module]), _modelopt_format(layer.quant_algo))
        for module, layer in declared.quantized_layers.items()
    ]
    if method == "fp8":
        if declared.weight_block_size != _FP8_BLOCK:
            blocks = json.dumps(declared.weight_block_size)
            raise CheckpointError(f"FP8 needs weight_block_size {_FP8_BLOCK}, not {blocks}")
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
    if (scheme.type, scheme.num_bits, scheme.group_size) == ("float", 4, _NVFP4_GROUP):
        return "nvfp4"
    if (scheme.type, scheme.num_bits, scheme.block_structure) == ("float", 8, _FP8_BLOCK):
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
