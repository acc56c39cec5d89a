from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, SparseCache
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import LatentNorms
from redline.layers.attention.indexer import Indexer
from redline.layers.linear import Linear, output_projection
from redline.layers.loader import Loader
from redline.layers.norm import load_gain
from redline.spec.shape import ModelShape
from redline.spec.weights import Groups, MatrixSpec, TensorSpec


class Mla:
    """Multi-head latent attention over the tokens that an indexer picks.

    Keys and values are never expanded: each head's query is taken into the latent's space, and
    its result back out of it.
    """

    def __init__(self, loader: Loader, name: str, layer: int, shape: ModelShape) -> None:
        loader.require("mla")
        latent, indexer, heads = shape.latent, shape.indexer, shape.heads
        assert latent is not None and indexer is not None
        rows = {
            f"{name}.q_a_proj": latent.query_rank,
            f"{name}.kv_a_proj_with_mqa": latent.rank + shape.rope_dims,
        }
        self._norms = LatentNorms(
            load_gain(loader, f"{name}.q_a_layernorm", latent.query_rank, shape),
            load_gain(loader, f"{name}.kv_a_layernorm", latent.rank, shape),
            shape.norm_eps,  # as in SGLang and vLLM; transformers alone uses 1e-6 here
        )
        self._indexer = None
        if layer in indexer.layers:
            self._indexer = Indexer(loader, f"{name}.indexer", latent.query_rank, shape)
            self._head_weights = Linear(loader, self._indexer.weight_rows, shape.hidden, "plain")
            rows[f"{name}.indexer.wk"] = indexer.dim
            bias = TensorSpec(f"{name}.indexer.k_norm.bias", (indexer.dim,), "offset")
            self._norms = self._norms._replace(
                key_gain=load_gain(loader, f"{name}.indexer.k_norm", indexer.dim, shape),
                key_bias=loader.tensor(bias),
            )
        self._down = Linear(loader, rows, shape.hidden, "attention")
        part, keys = loader.ranks.place.attention, shape.unrotated_dims
        rows, own = {f"{name}.q_b_proj": heads * shape.head_dim}, part.of(heads, shape.head_dim)
        self._queries = Linear(loader, rows, latent.query_rank, "attention", own)
        width, own_heads = keys + latent.value_dim, len(part.of(heads))
        expansion = MatrixSpec((f"{name}.kv_b_proj",), heads * width, latent.rank, "attention")
        self._absorb, self._expand = loader.pack_groups(
            expansion.sharded(part.of(heads, width)),
            Groups(own_heads, slice(keys), transposed=True),
            Groups(own_heads, slice(keys, None)),
        )
        self._out = output_projection(
            loader, f"{name}.o_proj", shape.hidden, heads, latent.value_dim
        )
        self._scale = shape.attention_scale
        loader.cache_scales(name)  # skipped on purpose: an FP8 row carries its own

    def __call__(
        self,
        kernels: Kernels,
        x: Tensor,
        rotations: Tensor,
        cache: SparseCache,
        batch: Batch,
        picks: Tensor | None,
    ) -> tuple[BlockOutput, Tensor]:
        """Takes the picks of the layer before, for want of an indexer, and returns those used."""
        count = batch.count
        down = self._down(kernels, x, count)
        weights = (
            self._head_weights.overlapped(kernels, x, count, fp32=True)() if self._indexer else None
        )
        latent, _ = kernels.store_latents(down, self._norms, rotations, cache, batch)
        if self._indexer and weights is not None:
            start_queries = self._queries.overlapped(kernels, latent, count)
            picks = self._indexer(kernels, latent, weights, rotations, cache, batch)
            queries = start_queries()
        else:
            queries = self._queries(kernels, latent, count)
        assert picks is not None
        absorbed = kernels.batched_gemm(queries, self._absorb, count)
        mixed = kernels.mla_attend(absorbed, queries, picks, self._scale, rotations, cache, batch)
        values = kernels.batched_gemm(mixed, self._expand, count)
        return BlockOutput(self._out(kernels, values, count)), picks

    def store(
        self, kernels: Kernels, x: Tensor, rotations: Tensor, cache: SparseCache, batch: Batch
    ) -> None:
        """Only the caching."""
        down = self._down(kernels, x, batch.count)
        kernels.store_latents(down, self._norms, rotations, cache, batch)
