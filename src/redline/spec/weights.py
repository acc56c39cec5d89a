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
    kept: tuple[range, ...] = ()  # a rank's share, along `axis`; nothing stands for all
    axis: int = 0

    @property
    def size(self) -> int:
        """Of what is kept."""
        whole = math.prod(self.shape)
        return whole // self.shape[self.axis] * sum(map(len, self.kept)) if self.kept else whole

    def cut(self, *kept: range, axis: int = 0) -> "TensorSpec":
        if sum(map(len, kept)) == self.shape[axis]:
            return self
        return replace(self, kept=kept, axis=axis)


class Cut(NamedTuple):
    """A rank's share of a stack of matrices."""

    experts: range
    rows: tuple[range, ...]
    columns: range

    @property
    def size(self) -> int:
        return len(self.experts) * sum(map(len, self.rows)) * len(self.columns)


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
    kept: Cut | None = None  # None: all of it

    @property
    def size(self) -> int:
        """Of what is kept."""
        return self.kept.size if self.kept else len(self.modules) * self.rows * self.columns

    def cut(
        self, *rows: range, columns: range | None = None, experts: range | None = None
    ) -> "MatrixSpec":
        kept = Cut(
            experts or range(len(self.modules)),
            rows or (range(self.rows),),
            columns or range(self.columns),
        )
        return self if kept.size == self.size else replace(self, kept=kept)


@dataclass
class Wanted:
    """Everything that one model reads."""

    tensors: list[TensorSpec] = field(default_factory=list)
    products: list[tuple[MatrixSpec, ...]] = field(default_factory=list)  # each shares its input
    caches: list[str] = field(default_factory=list)  # modules that may carry cache scales
    unread_prefixes: tuple[str, ...] = ()  # of tensors that are skipped on purpose

    @property
    def matrices(self) -> list[MatrixSpec]:
        return [spec for product in self.products for spec in product]

    @property
    def size(self) -> int:
        return sum(spec.size for spec in self.tensors) + sum(spec.size for spec in self.matrices)
