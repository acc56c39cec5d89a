"""Loads the weights that a model's descriptions list."""

from collections.abc import Callable
from functools import cache
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

from redline.checkpoint.dense import read_as_fp8
from redline.kernels.formats import Matrix
from redline.kernels.host_table import HostTable
from redline.kernels.interface import Kernels, Packed
from redline.layers.linear import Linear
from redline.layers.rotary import rotation_table
from redline.spec.errors import CheckpointError
from redline.spec.layers.rope import RopeSpec
from redline.spec.layers.weights import (
    KvScales,
    Leaf,
    LinearSpec,
    MatrixSpec,
    TableSpec,
    TensorSpec,
    Weights,
)
from redline.spec.shape import ModelShape
from redline.spec.weight_formats import WeightFormat

# A `Weights` tree with values: a `Linear` for each `LinearSpec`, a pair of floats for `KvScales`,
# a `PlacedTable` for a `TableSpec`, and a tensor for the other leaves.
Loaded = dict[str, Any]


class WeightSource(Protocol):
    """A checkpoint, or random numbers."""

    def tensor(self, spec: TensorSpec) -> Tensor: ...

    def format_of(self, spec: MatrixSpec) -> WeightFormat: ...

    def matrix(self, spec: MatrixSpec) -> Matrix: ...

    def cache_scales(self, attention: str) -> tuple[float, float]: ...


class Loader:
    """Reads weights from a source, and converts them to what the device's kernels take.

    Each matrix is packed as soon as it is read, so only one GEMM's weights are ever held twice.
    `advance` is told how many weights were loaded. Rope tables have `context` positions. N-gram
    tables are not read at all, and come from `tables`.
    """

    def __init__(
        self,
        source: WeightSource,
        shape: ModelShape,
        kernels: Kernels,
        context: int,
        advance: Callable[[int], None],
        tables: Callable[[TableSpec], HostTable] | None = None,
    ) -> None:
        self._source, self._shape, self._kernels, self._advance = source, shape, kernels, advance
        self._rotations = cache(lambda rope: rotation_table(rope, context).to(kernels.device))
        self._tables, self.nbytes = tables, 0

    def load(self, spec: Leaf | Weights) -> Any:
        match spec:
            case TensorSpec():
                return self._tensor(spec)
            case LinearSpec():
                packs = self._packs(spec)
                self.nbytes += sum(pack.nbytes for pack in packs)
                self._advance(sum(matrix.size for matrix in spec.matrices))
                return Linear(self._kernels, packs)
            case KvScales():
                return self._source.cache_scales(spec.module)
            case TableSpec():
                assert self._tables is not None
                return self._kernels.place_table(self._tables(spec))
            case RopeSpec():
                return self._rotations(spec)
        return {name: self.load(each) for name, each in spec.items()}

    def _tensor(self, spec: TensorSpec) -> Tensor:
        tensor = self._source.tensor(spec)
        if spec.role == "ids":
            tensor = tensor.int()
        elif spec.role != "embedding":
            tensor = tensor.float()
        elif tensor.dtype != torch.bfloat16:
            tensor = tensor.float() if tensor.is_cpu else tensor.bfloat16()
        self.nbytes += tensor.nbytes
        self._advance(spec.size)
        return 1 + tensor if spec.plus_one else tensor

    def _packs(self, spec: LinearSpec) -> list[Packed]:
        # Rounding a matrix to FP8 is pointless if cutting it would decode it again.
        read = self._source.matrix if spec.cuts_blocks else self._matrix
        matrices = list(map(read, spec.matrices))
        if spec.groups:
            return [self._kernels.pack([matrices[0].grouped(cut)]) for cut in spec.groups]
        runs = [list(run) for _, run in groupby(matrices, key=lambda matrix: matrix.format)]
        if spec.gated and len(runs) > 1:
            gate, up = (each.modules[0] for each in spec.matrices)
            raise CheckpointError(
                f"{gate} is {matrices[0].format}, but {up} is {matrices[1].format}; "
                "gate and up must share one format"
            )
        return [self._kernels.pack(run, gated=spec.gated, limit=spec.limit) for run in runs]

    def _matrix(self, spec: MatrixSpec) -> Matrix:
        may_round = self._shape.held_as("bf16", spec.role, spec.rounded) != "bf16"
        if may_round and self._source.format_of(spec) in ("fp32", "bf16"):
            return read_as_fp8(self._source.matrix, spec)
        return self._source.matrix(spec)
