"""Multi-head latent attention (MLA) over the tokens that an indexer picks, as in GLM-5."""

from dataclasses import replace

from redline.spec.attention.sparse import SparseAttentionSpec
from redline.spec.layers.cache import ITEM_BYTES, LayerCache, Pool, Ring, RowFormat
from redline.spec.layers.weights import (
    Groups,
    KvScales,
    LinearSpec,
    MatrixSpec,
    TensorSpec,
    Weights,
    matrix,
)


class MlaSpec(SparseAttentionSpec, frozen=True, kw_only=True):
    """A token caches one latent, from which every head's key and value come, and a rotated key.

    A layer that is not `indexed` attends to the tokens that the last indexer picked. A pooled
    indexer picks whole pools of tokens, and the tokens after the last whole pool always count.
    """

    query_module = "q_b_proj"

    latent_rank: int
    value_dim: int
    shares_draft_picks: bool = False  # as an MTP head's layer, it picks only in the first pass

    @property
    def needs_previous_layer(self) -> bool:
        return not self.indexed

    @property
    def value_width(self) -> int:
        return self.latent_rank

    def weights(self, name: str) -> Weights:
        hidden, key_dim = self.hidden, self.indexer.dim
        down = [
            matrix(f"{name}.q_a_proj", self.query_rank, hidden),
            matrix(f"{name}.kv_a_proj_with_mqa", self.latent_rank + self.rope.dims, hidden),
        ]
        norms: Weights = {
            "query_gain": self.norm.gain(f"{name}.q_a_layernorm", self.query_rank),
            "row_gain": self.norm.gain(f"{name}.kv_a_layernorm", self.latent_rank),
        }
        weights: Weights = {"norms": norms}
        if self.indexed:
            weights["index_queries"] = self._index_queries(name)
            gain = self.norm.gain(f"{name}.indexer.k_norm", key_dim)
            bias = TensorSpec(f"{name}.indexer.k_norm.bias", (key_dim,), "offset")
            keys = matrix(f"{name}.indexer.wk", key_dim, hidden)
            plain = [self._index_head_weights(name)]
            if (pool := self.indexer.pool) > 1:
                stem = f"{name}.indexer.index_kpool_compress"
                logits = MatrixSpec((f"{stem}_gate",), key_dim, hidden, "plain", suffix="")
                offsets = TensorSpec(f"{stem}_ape", (pool, key_dim), "offset")
                plain[:0] = replace(keys, role="plain"), logits
                weights["pooling"] = {"offsets": offsets, "gain": gain, "bias": bias}
            else:
                down.append(keys)
                norms |= {"key_gain": gain, "key_bias": bias}
            weights["plain"] = LinearSpec(*plain)
        # Each head's rows of kv_b_proj would expand a latent into its key, and then its value.
        absorbed = self.head_dim - self.rope.dims
        width, heads = absorbed + self.value_dim, self.own_heads
        expansion = matrix(f"{name}.kv_b_proj", self.heads * width, self.latent_rank)
        return weights | {
            "down": LinearSpec(*down),
            "queries": self._queries(name),
            "expansion": LinearSpec(
                expansion.sharded(self.rank.attention.of(self.heads, width)),
                groups=(Groups(heads, slice(absorbed), True), Groups(heads, slice(absorbed, None))),
            ),
            "out": self._output_projection(f"{name}.o_proj", self.heads, self.value_dim),
            "rotations": self.rope,
            "kv_scales": KvScales(name),  # accepted but unused: an FP8 row has its own scales
        }

    def row_format(self, dtype: str) -> RowFormat:
        width = self.latent_rank + self.rope.dims
        return RowFormat(ITEM_BYTES[dtype], width, self.latent_rank, 128)

    def cache(self, dtype: str, drafts: int) -> LayerCache:
        entries, pool = Pool(self.row_format(dtype)), self.indexer.pool
        if not self.indexed:
            return LayerCache(entries)
        # A row of the tail is a token's fp32 key before its norm, and the logits of its weights.
        tail = Ring(RowFormat(4, 2 * self.indexer.dim), slots=pool + drafts) if pool > 1 else None
        return LayerCache(entries, Pool(self.key_format(dtype), ratio=pool), key_tail=tail)

    def rows_seen(self, length: int) -> tuple[int, int]:
        top_k, (pools, rest) = self.indexer.top_k, divmod(length, self.indexer.pool)
        if pools <= top_k:
            return 0, length
        return self.indexed * pools, top_k * self.indexer.pool + rest

    def workspace_bytes(self) -> int:
        return super().workspace_bytes() + 4 * self.own_heads * self.latent_rank
