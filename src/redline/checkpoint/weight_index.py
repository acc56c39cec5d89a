"""Finds each of a model's weights among the stored tensors, and decides its format from them.

Only headers are consulted, so a wrong checkpoint is refused before any weight is read.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from redline.checkpoint.shards import StoredTensor
from redline.spec.errors import CheckpointError
from redline.spec.layers.weights import MatrixSpec, ModelWeights, Stack, TensorSpec
from redline.spec.weight_formats import (
    AWQ,
    COMPRESSED_TENSORS,
    FLOAT_DTYPES,
    FORMATS,
    FORMATS_HINT,
    GPTQ,
    INT4_FORMATS,
    INT4_LAYOUTS,
    Int4Layout,
    TensorNames,
    WeightFormat,
)

# Scales for quantized activations, which the kernels do not use, and rope tables, which we compute.
_SKIPPED = re.compile(
    r"[._]((input|input_global|activation|output|q|prob)_scale|rotary_emb\.inv_freq)$"
)
_VALUE_NAMES = sorted(
    {names.values for spec in FORMATS.values() for names in spec.names}
    | {layout.values for layout in INT4_LAYOUTS}
)


class TensorPart(NamedTuple):
    """Part `number` of a stored tensor that is divided into `of` equal, contiguous parts."""

    name: str
    number: int = 0
    of: int = 1


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """Where the checkpoint keeps one linear module, or one expert's projection."""

    format: WeightFormat
    values: TensorPart
    scales: TensorPart | None = None
    global_scale: TensorPart | None = None
    global_divides: bool = False
    per_tensor: bool = False  # `scales` is one value, for all the matrix's blocks
    # The rest is for INT4.
    layout: Int4Layout | None = None
    zero_points: TensorPart | None = None
    group_index: TensorPart | None = None
    bias: TensorPart | None = None  # AutoGPTQ stores one of zeros for a layer that has none
    shape: TensorPart | None = None  # compressed-tensors records N and K

    @property
    def kind(self) -> str:
        if self.layout:
            return f"{self.layout.name} {self.format}{' with zero points' * bool(self.zero_points)}"
        return f"per-tensor {self.format}" if self.per_tensor else self.format

    @property
    def names(self) -> list[str]:
        parts = self.values, self.scales, self.global_scale
        of_int4 = self.zero_points, self.group_index, self.bias, self.shape
        return [part.name for part in parts + of_int4 if part]


class WeightIndex:
    """Maps what a model asks for to a checkpoint's tensors.

    `StoredWeights` and `redline quantize` look every weight up here. A tensor is handed out only
    after its type and shape have been checked, so readers may trust both.
    """

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = tensors

    def check(self, model: ModelWeights) -> None:
        """Raises unless the checkpoint holds exactly the tensors that the model reads or skips."""
        used = {self.tensor(spec) for spec in model.tensors}
        for spec in model.matrices:
            used.update(name for stored in self.matrices(spec) for name in stored.names)
        for module in model.kv_scale_modules:
            used.update(name for name in self.cache_scales(module) if name)
        used.update(name for name in self.tensors if name.startswith(model.unread_prefixes))
        unused = sorted(n for n in self.tensors if n not in used and not _SKIPPED.search(n))
        if unused:
            others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise CheckpointError(
                f"tensor {unused[0]}{others} has no place in the model that config.json describes"
            )

    def tensor(self, spec: TensorSpec) -> str:
        self.expect(spec.name, ("I64", "I32") if spec.role == "ids" else FLOAT_DTYPES, spec.shape)
        return spec.name

    def matrices(self, spec: MatrixSpec) -> list[StoredMatrix]:
        """Returns one entry for each of the spec's modules. All have the same format."""
        if spec.stack and self.holds(spec.stack.name):
            return self._stacked(spec, spec.stack)
        found = [self._matrix(m + spec.suffix, (), spec.rows, spec.columns) for m in spec.modules]
        for stored in found:
            if stored.kind != found[0].kind:
                raise CheckpointError(
                    f"tensor {stored.values.name} is {stored.kind}, but {found[0].values.name} "
                    f"is {found[0].kind}; a layer's experts must share one format"
                )
        return found

    def cache_scales(self, attention: str) -> list[str | None]:
        """The names of the KV cache's key scale and value scale, or None where one is absent.

        ModelOpt stores them on the projections, and other exporters on the attention module.
        AutoFP8 stores one scale for both.
        """
        names = []
        for kind in "kv":
            owns = f"{kind}_proj.{kind}_scale", f"{kind}_scale", "kv_scale"
            spellings = (f"{attention}.{own}" for own in owns)
            name = next((name for name in spellings if name in self.tensors), None)
            if name:
                self.expect(name, FLOAT_DTYPES, (), (1,))
            names.append(name)
        return names

    def holds(self, weight: str) -> bool:
        """Whether the matrix whose unquantized name is `weight` is stored, in any format."""
        return any(_sibling(weight, suffix) in self.tensors for suffix in _VALUE_NAMES)

    def _stacked(self, spec: MatrixSpec, stack: Stack) -> list[StoredMatrix]:
        """Divides a tensor that holds all experts into one entry for each."""
        experts, parts = len(spec.modules), stack.parts
        whole = self._matrix(stack.name, (experts,), parts * spec.rows, spec.columns, parts)
        # Eight rows share a word of zero points.
        block_rows = 8 if whole.zero_points else FORMATS[whole.format].block_rows
        if parts > 1 and not whole.per_tensor and spec.rows % block_rows:
            raise CheckpointError(
                f"tensor {stack.name} has {whole.format.upper()} blocks that straddle gate and up; "
                "store its experts singly"
            )

        def part(name: str, expert: int) -> TensorPart:
            return TensorPart(name, expert * parts + stack.part, experts * parts)

        def single(name: str, expert: int) -> TensorPart:
            # The tensor has one scale in all, one for each expert, or one for each gate and up.
            count = math.prod(self.tensors[name].shape)
            return TensorPart(name, part(name, expert).number * count // (experts * parts), count)

        scales_part = single if whole.per_tensor else part
        return [
            replace(
                whole,
                values=part(whole.values.name, expert),
                scales=whole.scales and scales_part(whole.scales.name, expert),
                global_scale=whole.global_scale and single(whole.global_scale.name, expert),
                zero_points=whole.zero_points and part(whole.zero_points.name, expert),
            )
            for expert in range(experts)
        ]

    def _matrix(
        self, weight: str, stack: tuple[int, ...], rows: int, columns: int, parts: int = 1
    ) -> StoredMatrix:
        """`stack` is the tensors' leading dimension of experts, or empty for a single module."""
        if layout := self._int4_layout(weight, columns):
            return self._int4(weight, layout, stack, rows, columns)
        format, names = self._recognize(weight, stack, rows, columns)
        spec, name = FORMATS[format], _sibling(weight, names.values)
        if not spec.takes(columns):
            raise CheckpointError(
                f"tensor {name} is {format.upper()}, but its {columns} columns are no multiple of "
                f"{spec.block_columns}"
            )
        values = self.expect(name, spec.value_dtypes, (*stack, rows, columns // spec.pack_factor))
        singles = _single_scale_shapes(stack, parts)
        scales, global_scale, per_tensor = None, None, False
        if names.scales:
            name, (down, across) = _sibling(weight, names.scales), spec.scale_shape(rows, columns)
            # ModelOpt keeps an axis of size one for each axis within a block.
            shapes = (*stack, down, across), (*stack, down, 1, across, 1)
            if spec.per_tensor and (found := self._find(name).shape) not in shapes:
                per_tensor = found in singles
                if not per_tensor and found in ((*stack, rows), (*stack, rows, 1)):
                    scales = self.expect(name, FORMATS["fp8_channel"].scale_dtypes, found)
                    return StoredMatrix("fp8_channel", values, scales)
            scales = self.expect(name, spec.scale_dtypes, *singles if per_tensor else shapes)
        if names.global_scale:
            global_scale = self.expect(_sibling(weight, names.global_scale), FLOAT_DTYPES, *singles)
        return StoredMatrix(format, values, scales, global_scale, names.global_divides, per_tensor)

    def _int4_layout(self, weight: str, columns: int) -> Int4Layout | None:
        packed = self.tensors.get(_sibling(weight, COMPRESSED_TENSORS.values))
        if packed and packed.dtype == "I32":  # NVFP4 has the same name, in bytes
            return COMPRESSED_TENSORS
        if packed := self.tensors.get(_sibling(weight, GPTQ.values)):
            return AWQ if packed.shape[:1] == (columns,) else GPTQ
        return None

    def _int4(
        self, weight: str, layout: Int4Layout, stack: tuple[int, ...], rows: int, columns: int
    ) -> StoredMatrix:
        def shape(down: int, across: int) -> tuple[int, ...]:
            """That of a tensor with an element for each block of this many rows and columns."""
            return *stack, *layout.stored(-(-rows // down), -(-columns // across))

        def optional(suffix: str, types: tuple[str, ...], *size: int) -> TensorPart | None:
            name = _sibling(weight, suffix)
            return self.expect(name, types, size) if name in self.tensors else None

        values, scales = (self._find(_sibling(weight, s)) for s in (layout.values, layout.scales))
        name = _sibling(weight, layout.values)
        if stack and layout.transposed:
            raise CheckpointError(f"tensor {name} stacks GPTQ or AWQ experts; store them singly")
        group = next((group for group in INT4_FORMATS if scales.shape == shape(1, group)), None)
        if not group or values.shape != shape(*layout.word) or columns % min(INT4_FORMATS):
            raise CheckpointError(
                f"tensor {name} in {values.path} has shape {list(values.shape)} and scales of "
                f"{list(scales.shape)}, which is no {rows} by {columns} matrix in INT4 with groups "
                f"of 32, 64 or 128; {FORMATS_HINT}"
            )
        if layout.transposed:  # these layouts store zero points even for symmetric weights
            self._find(_sibling(weight, layout.zero_points))
        return StoredMatrix(
            INT4_FORMATS[group],
            self.expect(name, ("I32",), values.shape),
            self.expect(_sibling(weight, layout.scales), FLOAT_DTYPES, scales.shape),
            layout=layout,
            zero_points=optional(layout.zero_points, ("I32",), *shape(8, group)),
            group_index=optional(layout.group_index, ("I32", "I64"), columns),
            bias=optional("bias", FLOAT_DTYPES, rows) if layout.transposed else None,
            shape=optional("weight_shape", ("I64", "I32"), len(stack) + 2),
        )

    def _recognize(
        self, weight: str, stack: tuple[int, ...], rows: int, columns: int
    ) -> tuple[WeightFormat, TensorNames]:
        """Picks a format by the values' name and type, and then by which scales are stored."""
        suffix = next((s for s in _VALUE_NAMES if _sibling(weight, s) in self.tensors), "weight")
        values = self._find(name := _sibling(weight, suffix))
        candidates = _candidates(suffix, values.dtype)
        for format, names in candidates:
            if not names.scales or _sibling(weight, names.scales) in self.tensors:
                return format, names
        for format, names in candidates:  # the caller then names the scales that are missing
            if values.shape == (*stack, rows, columns // FORMATS[format].pack_factor):
                return format, names
        raise CheckpointError(
            f"tensor {name} in {values.path} has type {values.dtype} and shape "
            f"{list(values.shape)}, which is no supported format of a {rows} by {columns} matrix"
        )

    def _find(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise CheckpointError(f"tensor {name} is missing from the checkpoint")
        return self.tensors[name]

    def expect(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> TensorPart:
        """Raises unless the tensor is stored, with one of these types and shapes."""
        stored = self._find(name)
        if stored.dtype not in dtypes:
            raise CheckpointError(
                f"tensor {name} in {stored.path} has type {stored.dtype}, not {' or '.join(dtypes)}"
            )
        if stored.shape not in shapes:
            raise CheckpointError(
                f"tensor {name} in {stored.path} has shape {list(stored.shape)}, "
                f"but config.json implies {list(shapes[0])}"
            )
        return TensorPart(name)


@cache
def _single_scale_shapes(stack: tuple[int, ...], parts: int) -> list[tuple[int, ...]]:
    """How exporters shape a scale that is for a whole matrix, or for each matrix of a stack."""
    return [(), (1,), (1, 1), *(s for n in stack for s in ((n,), (n, 1), (n, 1, 1), (n, parts)))]


@cache
def _candidates(values: str, dtype: str) -> list[tuple[WeightFormat, TensorNames]]:
    return [
        (format, names)
        for format, spec in FORMATS.items()
        for names in spec.names
        if names.values == values and dtype in spec.value_dtypes
    ]


def _sibling(weight: str, suffix: str) -> str:
    """The full name for one of `TensorNames`, given the name of the unquantized weight.

    Stacked experts' names have no ".weight", so `experts.down_proj` has `experts.down_proj_scale`.
    """
    if suffix.startswith("weight"):
        return weight + suffix.removeprefix("weight")
    return f"{weight.removesuffix('.weight')}.{suffix}"
