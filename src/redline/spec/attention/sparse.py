"""What MLA and compressed attention share: low-rank queries, and an indexer that picks rows."""

from collections.abc import Callable
from statistics import fmean
from typing import ClassVar

import msgspec

from redline.spec.attention.base import AttentionSpec, Costs, StepLoad
from redline.spec.layers.cache import ITEM_BYTES, RowFormat
from redline.spec.layers.rope import RopeSpec
from redline.spec.layers.weights import LinearSpec, MatrixSpec, matrix

_SAMPLED_TOKENS = 64  # a long span's cost is estimated from this many of its tokens


class IndexerSpec(msgspec.Struct, frozen=True):
    """A small attention that only scores cached entries. A token attends to its `top_k` best."""

    heads: int
    dim: int
    top_k: int
    pool: int = 1  # in MLA, the tokens that share one key and are picked together


def rows_in_step(load: StepLoad, rows_seen: Callable[[int], tuple[int, int]]) -> list[float]:
    """Adds up both counts of `rows_seen` over a step's tokens. It takes a token's position + 1."""
    requests, tokens, context, _ = load
    lengths = range(context, context - tokens, -max(tokens // _SAMPLED_TOKENS, 1))
    seen = zip(*map(rows_seen, lengths), strict=True)
    return [requests * tokens * fmean(counts) for counts in seen]


class SparseAttentionSpec(AttentionSpec, frozen=True, kw_only=True):
    """All heads attend to the same cached rows. Every rank holds those rows and the indexer."""

    query_module: ClassVar[str]  # the projection that gives the queries

    query_rank: int
    head_dim: int  # a query head, whose end is rotated
    scale: float
    rope: RopeSpec
    indexer: IndexerSpec
    indexed: bool  # this layer has an indexer of its own

    @property
    def needs_whole_batch(self) -> bool:
        return False

    @property
    def value_width(self) -> int:
        """How many values of a cached row are the attention's value."""
        raise NotImplementedError

    def row_format(self, dtype: str) -> RowFormat:
        raise NotImplementedError

    def rows_seen(self, length: int) -> tuple[int, int]:
        """The index keys that the last of `length` tokens scores, and the rows it attends to."""
        raise NotImplementedError

    def key_format(self, dtype: str) -> RowFormat:
        return RowFormat(ITEM_BYTES[dtype], self.indexer.dim, self.indexer.dim, 128)

    def costs(self, load: StepLoad) -> Costs:
        """At best, a request's tokens read only the rows that its last token reads."""
        requests, _, context, dtype = load
        row, key, indexer = self.row_format(dtype), self.key_format(dtype), self.indexer
        keys, rows = self.rows_seen(context)
        scored, attended = rows_in_step(load, self.rows_seen)
        row_flops = 2 * self.own_heads * (row.width + self.value_width)
        return {
            "indexer": (requests * keys * key.nbytes, 2 * scored * indexer.heads * indexer.dim),
            "attention": (requests * rows * row.nbytes, attended * row_flops),
        }

    def workspace_bytes(self) -> int:
        indexer = 8 * self.indexer.top_k + 2 * self.indexer.heads * self.indexer.dim
        return indexer + 8 * (self.own_heads + 1) * self.head_dim + 8 * self.hidden

    def gpu_obstacle(self, chunk_bytes: int) -> str | None:
        sizes_fit = (self.value_width, self.indexer.dim) == (512, 128)
        if sizes_fit and (self.rope.dims, self.indexer.pool) in ((64, 1), (0, 4)):
            return None
        return (
            "the GPU's sparse attention takes rows of 512 values, 64 rotated dimensions and index "
            "keys of 128; or without rope, pools of 4 tokens"
        )

    def _queries(self, name: str) -> LinearSpec:
        whole = matrix(f"{name}.{self.query_module}", self.heads * self.head_dim, self.query_rank)
        return LinearSpec(whole.sharded(self.rank.attention.of(self.heads, self.head_dim)))

    def _index_queries(self, name: str) -> LinearSpec:
        rows = self.indexer.heads * self.indexer.dim
        return LinearSpec(matrix(f"{name}.indexer.wq_b", rows, self.query_rank))

    def _index_head_weights(self, name: str) -> MatrixSpec:
        return matrix(f"{name}.indexer.weights_proj", self.indexer.heads, self.hidden, "plain")
