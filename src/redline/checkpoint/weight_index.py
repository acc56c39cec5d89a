"""Finds each wanted weight among the stored tensors, and decides its format from them.

Only headers are consulted, so a wrong checkpoint is refused before any weight is read.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from redline.checkpoint.shards import StoredTensor
from redline.kernels.formats import FP8_BLOCK, MXFP4_GROUP, NVFP4_GROUP
from redline.spec.errors import CheckpointError
from redline.spec.weight_formats import WeightFormat
from redline.spec.weights import MatrixSpec, ModelWeights, Stack, TensorSpec

_FLOATS = ("BF16", "F16", "F32")
# Calibration for activations, which we scale at run time, and tables that we compute.
_SKIPPED = re.compile(
    r"[._](input_scale|input_global_scale|output_scale|q_scale|prob_scale|rotary_emb\.inv_freq)$"
)


class Piece(NamedTuple):
    """A tensor is cut into `of` equal, contiguous pieces, and this is one."""

    name: str
    number: int = 0
    of: int = 1


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    format: WeightFormat
    values: Piece
    scales: Piece | None = None
    global_scale: Piece | None = None
    global_divides: bool = False

    @property
    def names(self) -> list[str]:
        return [piece.name for piece in (self.values, self.scales, self.global_scale) if piece]


class WeightIndex:
    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = tensors

    def check(self, model_weights: ModelWeights) -> None:
        """Raises unless the stored tensors are exactly the wanted ones."""
        used = {self.tensor(spec) for spec in model_weights.tensors}
        for spec in model_weights.matrices:
            used.update(name for stored in self.matrices(spec) for name in stored.names)
        for module in model_weights.kv_scale_modules:
            used.update(name for name in self.cache_scales(module) if name)
        used.update(name for name in self.tensors if name.startswith(model_weights.unread_prefixes))
        unused = sorted(n for n in self.tensors if n not in used and not _SKIPPED.search(n))
        if unused:
            others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise CheckpointError(
                f"tensor {unused[0]}{others} has no place in the model that config.json describes"
            )

    def tensor(self, spec: TensorSpec) -> str:
        self._expect(spec.name, ("I64", "I32") if spec.role == "ids" else _FLOATS, spec.shape)
        return spec.name

    def matrices(self, spec: MatrixSpec) -> list[StoredMatrix]:
        """One for each of the spec's modules, all in the same format."""
        if spec.stack and self.holds(spec.stack.name):
            return self._stacked(spec, spec.stack)
        found = [self._matrix(f"{m}.weight", (), spec.rows, spec.columns) for m in spec.modules]
        for stored in found:
            if stored.format != found[0].format:
                raise CheckpointError(
                    f"tensor {stored.values.name} is {stored.format}, but {found[0].values.name} "
                    f"is {found[0].format}; a layer's experts must share one format"
                )
        return found

    def cache_scales(self, attention: str) -> list[str | None]:
        """The names of the key scale and the value scale, in ModelOpt's or the other layout."""
        names = []
        for kind in "kv":
            spellings = (f"{attention}.{kind}_proj.{kind}_scale", f"{attention}.{kind}_scale")
            name = next((name for name in spellings if name in self.tensors), None)
            if name:
                self._expect(name, _FLOATS, (), (1,))
            names.append(name)
        return names

    def holds(self, weight: str) -> bool:
        return weight in self.tensors or f"{weight}_packed" in self.tensors

    def _stacked(self, spec: MatrixSpec, stack: Stack) -> list[StoredMatrix]:
        experts, parts = len(spec.modules), stack.parts
        whole = self._matrix(stack.name, (experts,), parts * spec.rows, spec.columns, parts)
        if whole.format == "fp8" and parts > 1 and spec.rows % FP8_BLOCK:
            raise CheckpointError(
                f"tensor {stack.name} has FP8 blocks that straddle gate and up; "
                "store its experts singly"
            )

        def piece(name: str, expert: int) -> Piece:
            return Piece(name, expert * parts + stack.part, experts * parts)

        def global_piece(name: str, expert: int) -> Piece:
            count = math.prod(self.tensors[name].shape)  # for all, each expert, or each part
            return Piece(name, piece(name, expert).number * count // (experts * parts), count)

        return [
            StoredMatrix(
                whole.format,
                piece(whole.values.name, expert),
                piece(whole.scales.name, expert) if whole.scales else None,
                global_piece(whole.global_scale.name, expert) if whole.global_scale else None,
                whole.global_divides,
            )
            for expert in range(experts)
        ]

    def _matrix(
        self, weight: str, stack: tuple[int, ...], rows: int, columns: int, parts: int = 1
    ) -> StoredMatrix:
        packed = f"{weight}_packed" in self.tensors
        values = f"{weight}_packed" if packed else weight
        dtype = self._find(values).dtype
        sibling = f"{weight.removesuffix('.weight')}.scale"  # DeepSeek's name for any scales
        halved = dtype == "I8" and self.tensors[values].shape[-1:] == (columns // 2,)
        if halved or (dtype in ("I8", "U8") and sibling in self.tensors):
            if columns % MXFP4_GROUP:
                raise CheckpointError(
                    f"tensor {values} is MXFP4, but its {columns} columns are no multiple of 32"
                )
            return StoredMatrix(
                "mxfp4",
                self._expect(values, (dtype,), (*stack, rows, columns // 2)),
                self._expect(sibling, ("F8_E8M0",), (*stack, rows, columns // MXFP4_GROUP)),
            )
        if packed or dtype == "U8":
            if columns % NVFP4_GROUP:
                raise CheckpointError(
                    f"tensor {values} is NVFP4, but its {columns} columns are no multiple of 16"
                )
            global_shapes = [(), (1,)] + [s for n in stack for s in ((n,), (n, 1), (n, parts))]
            global_name = f"{weight}_global_scale" if packed else f"{weight}_scale_2"
            return StoredMatrix(
                "nvfp4",
                self._expect(values, ("U8",), (*stack, rows, columns // 2)),
                self._expect(
                    f"{weight}_scale", ("F8_E4M3",), (*stack, rows, columns // NVFP4_GROUP)
                ),
                self._expect(global_name, _FLOATS, *global_shapes),
                global_divides=packed,
            )
        piece = self._expect(values, (*_FLOATS, "F8_E4M3"), (*stack, rows, columns))
        if dtype != "F8_E4M3":
            return StoredMatrix("bf16" if dtype == "BF16" else "fp32", piece)
        spellings = (name for name in (f"{weight}_scale", sibling) if name in self.tensors)
        scales = next(spellings, f"{weight}_scale_inv")
        blocks = (*stack, math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK))
        return StoredMatrix("fp8", piece, self._expect(scales, (*_FLOATS, "F8_E8M0"), blocks))

    def _find(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise CheckpointError(f"tensor {name} is missing from the checkpoint")
        return self.tensors[name]

    def _expect(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Piece:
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
        return Piece(name)
