"""What a model asks of a checkpoint, in the checkpoint's own names."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

# `redline quantize` leaves the last three alone; "plain" is any other small matrix.
Role = Literal["attention", "mlp", "experts", "router", "head", "plain"]


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that is never quantized."""

    name: str
    shape: tuple[int, ...]
    # A norm lies about one and an offset about zero. A bias evens out routing, and a projection
    # is a matrix that stays fp32.
    role: Literal["norm", "offset", "bias", "embedding", "projection", "ids"]
    bound: int = 0  # that the ids stay below
    shard: tuple[range, ...] = ()  # a rank's share, along `axis`; nothing stands for all
    axis: int = 0

    @property
    def size(self) -> int:
        """The number of values that this rank holds."""
        whole = math.prod(self.shape)
        return whole // self.shape[self.axis] * sum(map(len, self.shard)) if self.shard else whole

    def sharded(self, *shard: range, axis: int = 0) -> "TensorSpec":
        if sum(map(len, shard)) == self.shape[axis]:
            return self
        return replace(self, shard=shard, axis=axis)


class Shard(NamedTuple):
    """A rank's share of a stack of matrices."""

    experts: range
    rows: tuple[range, ...]
    columns: range

    @property
    def size(self) -> int:
        return len(self.experts) * sum(map(len, self.rows)) * len(self.columns)


class Groups(NamedTuple):
    """Cuts a matrix's rows into a `number` of equal groups, and takes `rows` of each."""

    number: int
    rows: slice = slice(None)
    transposed: bool = False


class Stack(NamedTuple):
    """A tensor [experts, parts * rows, columns] that holds a matrix of every expert."""

    name: str
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class MatrixSpec:
    """A linear layer, or the same projection of several experts, in whatever format."""

    modules: tuple[str, ...]  # one for each expert
    rows: int
    columns: int
    role: Role
    stack: Stack | None = None  # where to look if the experts are not stored singly
    shard: Shard | None = None  # None: all of it

    @property
    def size(self) -> int:
        """The number of values that this rank holds."""
        return self.shard.size if self.shard else len(self.modules) * self.rows * self.columns

    def sharded(
        self, *rows: range, columns: range | None = None, experts: range | None = None
    ) -> "MatrixSpec":
        shard = Shard(
            experts or range(len(self.modules)),
            rows or (range(self.rows),),
            columns or range(self.columns),
        )
        return self if shard.size == self.size else replace(self, shard=shard)


@dataclass
class ModelWeights:
    """Everything that one model reads."""

    tensors: list[TensorSpec] = field(default_factory=list)
    gemms: list[tuple[MatrixSpec, ...]] = field(default_factory=list)  # grouped by their input
    kv_scale_modules: list[str] = field(default_factory=list)  # may have KV cache scales
    unread_prefixes: tuple[str, ...] = ()  # of tensors that are skipped on purpose

    @property
    def matrices(self) -> list[MatrixSpec]:
        return [spec for gemm in self.gemms for spec in gemm]

    @property
    def size(self) -> int:
        return sum(spec.size for spec in self.tensors) + sum(spec.size for spec in self.matrices)
