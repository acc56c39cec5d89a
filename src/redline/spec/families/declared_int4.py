"""The quantization configs of GPTQ, AWQ and AutoRound, which all store INT4 with group scales."""

import re
from collections.abc import Sequence

import msgspec

from redline.spec.errors import CheckpointError
from redline.spec.weight_formats import ACT_ORDER_REFUSAL, FORMATS_HINT, INT4_FORMATS, WeightFormat

INT4_METHODS = "gptq", "awq", "auto-round", "intel/auto-round"
EVERYTHING = "Linear"  # as a pattern, it matches any module
Rule = tuple[Sequence[str], WeightFormat]  # patterns of modules' names, and those modules' format

# AutoRound's names for the layouts, and whether zero points are stored as in GPTQ's second format.
_PACKINGS = dict.fromkeys(["auto_round", "auto_round:gptqmodel"], True)
_PACKINGS |= {f"auto_round:{name}": False for name in ("auto_gptq", "gptq", "auto_awq", "awq")}


class _Override(msgspec.Struct):
    """The keys that some modules may have other values for."""

    bits: int | None = None
    group_size: int | None = None
    data_type: str | None = None


class Int4Keys(_Override):
    """The union of what GPTQModel, AutoGPTQ, AutoAWQ and AutoRound write."""

    quant_method: str | None = None
    modules_to_not_convert: list[str] | None = None
    version: str | None = None  # AutoAWQ's layout
    format: str | None = None  # GPTQModel's layout, which it also writes under the next key
    checkpoint_format: str | None = None
    packing_format: str | None = None  # AutoRound's layout
    backend: str | None = None  # its earlier name
    desc_act: bool | None = None
    static_groups: bool | None = None
    lm_head: bool | None = None
    dynamic: dict[str, _Override | bool | None] | None = None  # by expression; "-:" excludes
    modules_in_block_to_quantize: list[list[str]] | None = None
    extra_config: dict[str, _Override] | None = None  # by name or expression
    block_name_to_quantize: str | list[str | list[str]] | None = None

    @property
    def is_gptq_v2(self) -> bool:
        """Whether GPTQ's zero points are stored as they are, which no tensor can tell."""
        return self._layout == "gptq_v2" or _PACKINGS.get(self._layout, False)

    @property
    def _layout(self) -> str:
        if self.quant_method == "awq":
            return (self.version or self.format or "gemm").lower()
        if self.quant_method == "gptq":
            return (self.checkpoint_format or self.format or "gptq").lower()
        earlier = self.backend if self.backend in _PACKINGS else None
        return self.packing_format or earlier or "auto_round:auto_gptq"

    def int4_rules(self, head: str) -> list[Rule]:
        """The first rule that matches a module decides."""
        if self._layout not in ("gemm", "gptq", "gptq_v2", *_PACKINGS):
            raise CheckpointError(
                f"{self.quant_method}'s layout {self._layout!r} is not supported; {FORMATS_HINT}"
            )
        if self.desc_act and not self.static_groups:
            raise CheckpointError(f"desc_act is true; {ACT_ORDER_REFUSAL}")
        # AWQ leaves out every module whose name contains one of these.
        parts = (self.modules_to_not_convert or []) if self.quant_method == "awq" else []
        rules: list[Rule] = [([f"re:.*{re.escape(part)}" for part in parts], "bf16")]
        for pattern, own in (self.dynamic or {}).items():
            excluded = pattern.startswith("-:") or own is False
            format = (
                "bf16" if excluded else self._format(own if isinstance(own, _Override) else self)
            )
            rules.append((["re:" + re.sub("^[+-]:", "", pattern)], format))
        named: dict[WeightFormat, list[str]] = {}
        for name, own in (self.extra_config or {}).items():
            is_name = re.fullmatch(r"[\w.]+", name)
            named.setdefault(self._format(own), []).append(name if is_name else f"re:.*(?:{name})")
        rules += [(names, format) for format, names in named.items()]
        return [*rules, ([head] * bool(self.lm_head) + self._targets(), self._format(self))]

    def _targets(self) -> list[str]:
        if self.modules_in_block_to_quantize:
            return [module for modules in self.modules_in_block_to_quantize for module in modules]
        blocks = self.block_name_to_quantize or [EVERYTHING]
        listed = blocks.split(",") if isinstance(blocks, str) else blocks
        names = (name for each in listed for name in ([each] if isinstance(each, str) else each))
        return [name.strip() for name in names]

    def _format(self, own: _Override) -> WeightFormat:
        bits, kind = own.bits or self.bits or 4, own.data_type or self.data_type or "int"
        if bits >= 16:
            return "bf16"
        if bits != 4 or kind not in ("int", "int_sym", "int_asym"):
            raise CheckpointError(f"{bits}-bit {kind} weights are not supported; {FORMATS_HINT}")
        return int4_with_groups(own.group_size or self.group_size or 128)


def int4_with_groups(size: int | None) -> WeightFormat:
    if size not in INT4_FORMATS:
        found = f"groups of {size}" if size and size > 0 else "one scale for a row or a matrix"
        raise CheckpointError(
            f"INT4 with {found} is not supported; groups have 32, 64 or 128 columns"
        )
    return INT4_FORMATS[size]
