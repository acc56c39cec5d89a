"""How a layer gets its weights. A model is built twice: to list them, and then to load them."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor

from redline.checkpoint.dense import read_as_fp8
from redline.kernels.formats import Matrix
from redline.kernels.interface import Kernels, Operation, Packed
from redline.parallel.ranks import Ranks
from redline.spec.errors import CheckpointError
from redline.spec.shape import ModelShape
from redline.spec.weight_formats import WeightFormat
from redline.spec.weights import Groups, MatrixSpec, ModelWeights, TensorSpec

_DENSE_ROLES = "attention", "mlp", "head"


class Loader(Protocol):
    ranks: Ranks  # whose share is loaded

    def require(self, *operations: Operation) -> None:
        """Declares the operations that the layer will call; see `Kernels.prepare`."""

    def tensor(self, spec: TensorSpec) -> Tensor:
        """In the type that the kernels take for the spec's role."""

    def pack(
        self, *specs: MatrixSpec, gated: bool = False, limit: float = math.inf
    ) -> list[Packed]:
        """One pack for each run of matrices that share a format. A gated pair is always one.

        `Kernels.pack` explains `gated` and `limit`.
        """

    def pack_groups(self, spec: MatrixSpec, *cuts: Groups) -> list[Packed]:
        """A stack for each way to cut one matrix."""

    def cache_scales(self, attention: str) -> tuple[float, float]: ...


class Weights(Protocol):
    """A checkpoint, or random numbers."""

    def tensor(self, spec: TensorSpec) -> Tensor: ...

    def format_of(self, spec: MatrixSpec) -> WeightFormat: ...

    def matrix(self, spec: MatrixSpec) -> Matrix: ...

    def cache_scales(self, attention: str) -> tuple[float, float]: ...


class Survey:
    """Notes what is asked for and hands out nothing, so the layers built with it cannot run."""

    def __init__(self, ranks: Ranks | None = None) -> None:
        self.ranks = ranks or Ranks()
        self.model_weights = ModelWeights()

    def require(self, *operations: Operation) -> None:
        pass

    def tensor(self, spec: TensorSpec) -> Tensor:
        self.model_weights.tensors.append(spec)
        return torch.empty(0)

    def pack(
        self, *specs: MatrixSpec, gated: bool = False, limit: float = math.inf
    ) -> list[Packed]:
        self.model_weights.gemms.append(specs)
        return [None]

    def pack_groups(self, spec: MatrixSpec, *cuts: Groups) -> list[Packed]:
        return self.pack(spec) * len(cuts)

    def cache_scales(self, attention: str) -> tuple[float, float]:
        self.model_weights.kv_scale_modules.append(attention)
        return 1.0, 1.0


class DeviceLoader:
    """Packs each matrix as soon as it is read, so only one product is ever held twice."""

    def __init__(
        self,
        weights: Weights,
        shape: ModelShape,
        kernels: Kernels,
        advance: Callable[[int], None],
        ranks: Ranks | None = None,
    ) -> None:
        self.ranks = ranks or Ranks()
        self._weights = weights
        self._held_as = shape.held_as
        self._kernels = kernels
        self._advance = advance
        self.nbytes = 0

    def require(self, *operations: Operation) -> None:
        self._kernels.prepare(*operations)

    def tensor(self, spec: TensorSpec) -> Tensor:
        tensor = self._weights.tensor(spec)
        if spec.role == "ids":
            tensor = tensor.int()
        elif spec.role != "embedding":
            tensor = tensor.float()
        elif tensor.dtype != torch.bfloat16:
            tensor = tensor.float() if tensor.is_cpu else tensor.bfloat16()
        self.nbytes += tensor.nbytes
        self._advance(spec.size)
        return tensor

    def pack(
        self, *specs: MatrixSpec, gated: bool = False, limit: float = math.inf
    ) -> list[Packed]:
        matrices = [self._matrix(spec) for spec in specs]
        if gated:
            _check_same_format(specs, matrices)
        runs = groupby(matrices, key=lambda matrix: matrix.format)
        packs = [self._kernels.pack(list(run), gated=gated, limit=limit) for _, run in runs]
        return self._counted(specs, packs)

    def pack_groups(self, spec: MatrixSpec, *cuts: Groups) -> list[Packed]:
        # Any other cut would only decode the matrix again.
        whole = all(cut == Groups(cut.number) for cut in cuts)
        matrix = self._matrix(spec) if whole else self._weights.matrix(spec)
        return self._counted([spec], [self._kernels.pack([matrix.grouped(cut)]) for cut in cuts])

    def _matrix(self, spec: MatrixSpec) -> Matrix:
        if spec.role in _DENSE_ROLES:
            stored = self._weights.format_of(spec)
            if self._held_as(stored) != stored:
                return read_as_fp8(self._weights.matrix, spec)
        return self._weights.matrix(spec)

    def _counted(self, specs: Sequence[MatrixSpec], packs: list[Packed]) -> list[Packed]:
        self.nbytes += sum(pack.nbytes for pack in packs)
        self._advance(sum(spec.size for spec in specs))
        return packs

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return self._weights.cache_scales(attention)


def _check_same_format(specs: Sequence[MatrixSpec], matrices: Sequence[Matrix]) -> None:
    gate, up = matrices
    if gate.format != up.format:
        raise CheckpointError(
            f"{specs[0].modules[0]} is {gate.format}, but {specs[1].modules[0]} is {up.format}; "
            "gate and up must share one format"
        )
