"""Qwen sparse attention (QSA): GQA over the blocks of tokens that an indexer picks."""

from redline.spec.attention.base import Costs, StepLoad
from redline.spec.attention.gqa import GqaSpec
from redline.spec.attention.sparse import IndexerSpec, rows_in_step
from redline.spec.layers.cache import ITEM_BYTES, LayerCache, Pool, Ring, RowFormat
from redline.spec.layers.weights import LinearSpec, Weights, matrix


class QsaSpec(GqaSpec, frozen=True, kw_only=True):
    """A token attends to its `top_k` best whole blocks, and to the unfinished block that it is in.

    A block has one index key, which is the mean of its tokens'. Every rank holds the indexer.
    """

    indexer: IndexerSpec
    block: int  # tokens

    @property
    def budget(self) -> int:
        """The tokens in the picked blocks."""
        return self.indexer.top_k * self.block

    def weights(self, name: str) -> Weights:
        module, dim = f"{name}.indexer", self.indexer.dim
        heads = matrix(
            f"{module}.index_qk_proj", (self.indexer.heads + 1) * dim, self.hidden, "plain"
        )
        return super().weights(name) | {
            "index_heads": LinearSpec(heads),
            "index_norms": {k: self.norm.gain(f"{module}.{k}_layernorm", dim) for k in "qk"},
        }

    def cache(self, dtype: str, drafts: int) -> LayerCache:
        tail = Ring(RowFormat(4, self.indexer.dim), slots=self.block + drafts)
        keys = Pool(self._index_key(dtype), ratio=self.block)
        return super().cache(dtype, drafts)._replace(keys=keys, key_tail=tail)

    def costs(self, load: StepLoad) -> Costs:
        """At best, a request's tokens read only the keys that its last token reads."""
        requests, _, context, dtype = load
        blocks, keys = self._seen(context)
        scored, attended = rows_in_step(load, self._seen)
        return {
            "indexer": (
                requests * blocks * self._index_key(dtype).nbytes,
                2 * scored * self.indexer.heads * self.indexer.dim,
            ),
            "attention": (
                2 * requests * keys * self._key_bytes(dtype),
                4 * attended * self.own_heads * self.head_dim,
            ),
        }

    def workspace_bytes(self) -> int:
        indexer = 4 * self.indexer.top_k + 6 * (self.indexer.heads + 1) * self.indexer.dim
        return super().workspace_bytes() + indexer

    def gpu_obstacle(self, chunk_bytes: int) -> str | None:
        if self.block == 4 and self.budget <= 2048 and self.indexer.dim in (128, 256):
            return None
        return (
            "the GPU's attention over picked blocks takes blocks of 4 tokens, a budget of up to "
            "2,048 tokens and index keys of 128 or 256"
        )

    def _index_key(self, dtype: str) -> RowFormat:
        dim = self.indexer.dim
        return RowFormat(ITEM_BYTES[dtype], dim, dim, dim)

    def _seen(self, length: int) -> tuple[int, int]:
        """The blocks that the last of `length` tokens scores, and the keys that it attends to."""
        blocks, rest = divmod(length, self.block)
        return (blocks, self.budget + rest) if blocks > self.indexer.top_k else (0, length)
