"""Multi-head latent attention (MLA) over the tokens that an indexer picks, as in GLM-5."""

from redline.spec.attention.sparse import SparseAttentionSpec
from redline.spec.layers.cache import ITEM_BYTES, LayerCache, Pool, RowFormat
from redline.spec.layers.weights import Groups, KvScales, LinearSpec, TensorSpec, Weights, matrix


class MlaSpec(SparseAttentionSpec, frozen=True, kw_only=True):
    """A token caches one latent, from which every head's key and value come, and a rotated key.

    A layer that is not `indexed` attends to the tokens that the last indexer picked.
    """

    query_module = "q_b_proj"

    latent_rank: int
    value_dim: int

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
            down.append(matrix(f"{name}.indexer.wk", key_dim, hidden))
            norms["key_gain"] = self.norm.gain(f"{name}.indexer.k_norm", key_dim)
            norms["key_bias"] = TensorSpec(f"{name}.indexer.k_norm.bias", (key_dim,), "offset")
            weights["index_queries"] = self._index_queries(name)
            weights["index_head_weights"] = LinearSpec(self._index_head_weights(name))
        # Each head's rows of kv_b_proj would expand a latent into its key, and then its value.
        keys = self.head_dim - self.rope.dims
        width, heads = keys + self.value_dim, self.own_heads
        expansion = matrix(f"{name}.kv_b_proj", self.heads * width, self.latent_rank)
        return weights | {
            "down": LinearSpec(*down),
            "queries": self._queries(name),
            "expansion": LinearSpec(
                expansion.sharded(self.rank.attention.of(self.heads, width)),
                groups=(Groups(heads, slice(keys), True), Groups(heads, slice(keys, None))),
            ),
            "out": self._output_projection(f"{name}.o_proj", self.heads, self.value_dim),
            "rotations": self.rope,
            "kv_scales": KvScales(name),  # accepted but unused: an FP8 row has its own scales
        }

    def row_format(self, dtype: str) -> RowFormat:
        width = self.latent_rank + self.rope.dims
        return RowFormat(ITEM_BYTES[dtype], width, self.latent_rank, 128)

    def cache(self, dtype: str, drafts: int) -> LayerCache:
        keys = Pool(self.key_format(dtype)) if self.indexed else None
        return LayerCache(Pool(self.row_format(dtype)), keys)

    def rows_seen(self, length: int) -> tuple[int, int]:
        top_k = self.indexer.top_k
        return (self.indexed * length, top_k) if length > top_k else (0, length)

    def workspace_bytes(self) -> int:
        return super().workspace_bytes() + 4 * self.own_heads * self.latent_rank
