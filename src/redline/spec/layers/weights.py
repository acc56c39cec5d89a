"""The weights that a model needs from a checkpoint, under the checkpoint's own names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from redline.spec.layers.rope import RopeSpec
from redline.spec.weight_formats import WeightFormat

# "plain" is any small matrix that has no other role.
Role = Literal["attention", "mlp", "experts", "router", "head", "draft_head", "plain"]
QUANTIZED_ROLES = "attention", "mlp", "experts"  # what quantizing a layer applies to


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that is never quantized."""

    name: str
    shape: tuple[int, ...]
    # The role decides the type in memory and the dummy values. A norm's values are near one, and
    # an offset's near zero. A bias balances routing, and a projection is a matrix that stays fp32.
    role: Literal["norm", "offset", "bias", "embedding", "projection", "ids"]
    bound: int = 0  # every id is below this
    shard: tuple[range, ...] = ()  # this rank's ranges along `axis`, or empty for all of it
    axis: int = 0
    plus_one: bool = False  # the loader adds one to it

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
    shard: Shard | None = None  # None if this rank holds all of it
    own_format: WeightFormat | None = None  # see `LayerSpec.own_formats`
    rounded: bool = False  # whether it is rounded to FP8 at load, unless it is already quantized
    suffix: str = ".weight"  # follows a module's name in the name of its unquantized tensor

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


def matrix(module: str, rows: int, columns: int, role: Role = "attention") -> MatrixSpec:
    return MatrixSpec((module,), rows, columns, role)


class LinearSpec:
    """Matrices that multiply one input, and are packed together. It is loaded as a `Linear`.

    `Kernels.pack` explains `gated` and `limit`. With `groups`, there is one matrix, and it is
    packed once for each way to cut it.
    """

    def __init__(
        self,
        *matrices: MatrixSpec,
        gated: bool = False,
        limit: float = math.inf,
        groups: tuple[Groups, ...] = (),
    ) -> None:
        self.matrices, self.gated, self.limit, self.groups = matrices, gated, limit, groups
        # A cut across the blocks that share a scale turns a quantized matrix into fp32.
        self.cuts_blocks = any(cut != Groups(cut.number) for cut in groups)


class KvScales(NamedTuple):
    """An attention module that may have FP8 KV cache scales. It is loaded as (keys', values')."""

    module: str


@dataclass(frozen=True)
class TableSpec:
    """A table of n-gram embeddings, with its hash's constants. It is loaded as a `HostTable`."""

    module: str
    rows: int
    width: int
    head_rows: tuple[int, ...]
    order: int  # the most tokens in a hash
    vocab: int


Leaf = TensorSpec | LinearSpec | KvScales | RopeSpec | TableSpec
# A tree of weights. The loader returns the same tree, with each leaf replaced by its values.
Weights = dict[str, "Leaf | Weights"]


def leaves(weights: Weights) -> Iterator[Leaf]:
    for value in weights.values():
        yield from leaves(value) if isinstance(value, dict) else [value]


class ModelWeights:
    """Everything that one model reads from a checkpoint, as flat lists."""

    def __init__(self, weights: Weights, unread_prefixes: tuple[str, ...] = ()) -> None:
        found = list(leaves(weights))
        self.tensors = [leaf for leaf in found if isinstance(leaf, TensorSpec)]
        self.gemms = [leaf.matrices for leaf in found if isinstance(leaf, LinearSpec)]
        self.matrices = [spec for gemm in self.gemms for spec in gemm]
        self.tables = [leaf for leaf in found if isinstance(leaf, TableSpec)]
        self.kv_scale_modules = [leaf.module for leaf in found if isinstance(leaf, KvScales)]
        # Tensors with these prefixes are skipped on purpose, or are mapped instead of read.
        self.unread_prefixes = (*unread_prefixes, *(f"{each.module}." for each in self.tables))
        self.size = sum(s.size for s in self.tensors) + sum(s.size for s in self.matrices)
