"""DeepSeek-V4's attention: a sliding window, and entries that each compress several tokens."""

from collections.abc import Iterator
from typing import Literal

from redline.spec.attention.sparse import SparseAttentionSpec
from redline.spec.layers.blocks import uneven
from redline.spec.layers.cache import ITEM_BYTES, LayerCache, Pool, Ring, RowFormat
from redline.spec.layers.weights import Groups, LinearSpec, TensorSpec, Weights, matrix

Ratio = Literal[0, 4, 128]  # tokens per compressed entry; a layer with 0 has only its window


def overlaps(ratio: int) -> bool:
    """Whether an entry also pools the block of tokens before its own."""
    return ratio == 4


class CompressedSpec(SparseAttentionSpec, frozen=True, kw_only=True):
    """A cached row is both key and value. A layer that is not `indexed` sees all its entries."""

    query_module = "wq_b"

    module: str = "attn"
    window: int  # tokens
    ratio: Ratio
    # The output projection has two steps: each group of heads to `output_rank`, then to hidden.
    output_groups: int
    output_rank: int

    @property
    def value_width(self) -> int:
        return self.head_dim

    def weights(self, name: str) -> Weights:
        part, hidden, dim = self.rank.attention, self.hidden, self.head_dim
        heads, groups, rank = self.heads, self.output_groups, self.output_rank
        grouped = matrix(f"{name}.wo_a", groups * rank, heads * dim // groups)
        compressors: Weights = {}
        weights: Weights = {
            "down": LinearSpec(
                matrix(f"{name}.wq_a", self.query_rank, hidden), matrix(f"{name}.wkv", dim, hidden)
            ),
            "norms": {
                "query_gain": self.norm.gain(f"{name}.q_norm", self.query_rank),
                "row_gain": self.norm.gain(f"{name}.kv_norm", dim),
            },
            "queries": self._queries(name),
            "sinks": TensorSpec(f"{name}.attn_sink", (heads,), "offset").sharded(part.of(heads)),
            "grouped": LinearSpec(
                grouped.sharded(part.of(groups, rank)), groups=(Groups(len(part.of(groups))),)
            ),
            "out": self._output_projection(f"{name}.wo_b", groups, rank),
            "compressors": compressors,
            "rotations": self.rope,
        }
        widths, plain = {f"{name}.compressor": dim} if self.ratio else {}, []
        if self.indexed:
            widths[f"{name}.indexer.compressor"] = self.indexer.dim
            weights["index_queries"] = self._index_queries(name)
        for module, width in widths.items():
            values = (1 + overlaps(self.ratio)) * width
            plain += [matrix(f"{module}.{w}", values, hidden, "plain") for w in ("wkv", "wgate")]
            compressors[module] = {
                "offsets": TensorSpec(f"{module}.ape", (self.ratio, values), "offset"),
                "gain": self.norm.gain(f"{module}.norm", width),
            }
        if plain:  # one GEMM gives the compressors' inputs, and then the indexer's head weights
            weights["plain"] = LinearSpec(*plain, *[self._index_head_weights(name)] * self.indexed)
        return weights

    def row_format(self, dtype: str) -> RowFormat:
        return RowFormat(ITEM_BYTES[dtype], self.head_dim, self.head_dim - self.rope.dims, 64, 1)

    def cache(self, dtype: str, drafts: int) -> LayerCache:
        row, blocks = self.row_format(dtype), 1 + overlaps(self.ratio)
        entries = Pool(row, ratio=self.ratio) if self.ratio else None
        keys = Pool(self.key_format(dtype), ratio=self.ratio) if self.indexed else None

        def tail(pool: Pool) -> Ring:
            """A row is a token's fp32 values, and then the logits of their weights."""
            inputs = RowFormat(4, 2 * blocks * pool.format.width)
            return Ring(inputs, slots=blocks * self.ratio + drafts)

        window = Ring(row, slots=self.window + drafts)
        return LayerCache(entries, keys, window, entries and tail(entries), keys and tail(keys))

    def rows_seen(self, length: int) -> tuple[int, int]:
        entries, recent = length // self.ratio if self.ratio else 0, min(length, self.window)
        if self.indexed and entries > self.indexer.top_k:
            return entries, recent + self.indexer.top_k
        return 0, recent + entries

    def sharding_problems(self) -> Iterator[str]:
        yield from super().sharding_problems()
        yield from uneven(self.output_groups, "output groups", self.rank.attention.parts)
