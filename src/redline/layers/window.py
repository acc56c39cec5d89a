from torch import Tensor

from redline.checkpoint.wanted import MatrixSpec, TensorSpec
from redline.kernels.batch import Batch, Branch
from redline.kernels.formats import Groups
from redline.kernels.sparse import Compression, LatentNorms, SparseCache, SparseKernels
from redline.layers.indexer import Indexer
from redline.layers.linear import Linear, output_projection
from redline.layers.loader import Loader
from redline.layers.norm import load_gain
from redline.spec.shape import ModelShape
from redline.spec.sparse_sizes import overlaps


class _Compressor:
    def __init__(
        self, loader: Loader, name: str, width: int, ratio: int, shape: ModelShape
    ) -> None:
        values = (1 + overlaps(ratio)) * width
        rows = {f"{name}.wkv": values, f"{name}.wgate": values}
        self.inputs = Linear(loader, rows, shape.hidden, "plain")
        self.weights = Compression(
            loader.tensor(TensorSpec(f"{name}.ape", (ratio, values), "offset")),
            load_gain(loader, f"{name}.norm", width, shape),
            shape.norm_eps,
        )


class WindowAttention:
    """Attention over the latest tokens and, in most layers, over compressed entries.

    Where the entries are many, an indexer picks among them by compressed keys of its own.
    """

    def __init__(self, loader: Loader, name: str, layer: int, shape: ModelShape) -> None:
        window, indexer = shape.window, shape.indexer
        assert window is not None and indexer is not None
        rank, dim, ratio = window.query_rank, shape.head_dim, window.ratios[layer]
        rows = {f"{name}.wq_a": rank, f"{name}.wkv": dim}
        self._down = Linear(loader, rows, shape.hidden, "attention")
        self._norms = LatentNorms(
            load_gain(loader, f"{name}.q_norm", rank, shape),
            load_gain(loader, f"{name}.kv_norm", dim, shape),
            shape.norm_eps,
        )
        part, heads, groups = loader.ranks.place.attention, shape.heads, window.output_groups
        rows = {f"{name}.wq_b": heads * dim}
        self._queries = Linear(loader, rows, rank, "attention", part.of(heads, dim))
        sinks = TensorSpec(f"{name}.attn_sink", (heads,), "offset")
        self._sinks = loader.tensor(sinks.cut(part.of(heads)))
        width = window.output_rank
        grouped = MatrixSpec((f"{name}.wo_a",), groups * width, heads * dim // groups, "attention")
        (self._grouped,) = loader.pack_groups(
            grouped.cut(part.of(groups, width)), Groups(len(part.of(groups)))
        )
        self._out = output_projection(loader, f"{name}.wo_b", shape.hidden, groups, width)

        widths = {f"{name}.compressor": dim} if ratio else {}
        self._indexer = None
        if layer in indexer.layers:
            widths[f"{name}.indexer.compressor"] = indexer.dim
            self._indexer = Indexer(loader, f"{name}.indexer", rank, shape)
        self._compressors = [_Compressor(loader, *each, ratio, shape) for each in widths.items()]
        self._constants = window.tokens, shape.norm_eps, shape.attention_scale

    def __call__(
        self,
        kernels: SparseKernels,
        x: Tensor,
        rotations: Tensor,
        cache: SparseCache,
        places: Tensor,
        batch: Batch,
    ) -> Branch:
        """`rotations` holds two tables: for layers without entries, and with."""
        count, (arena, layer) = batch.count, cache
        rotations = rotations[1 if self._compressors else 0]
        latent, rows = self._latents(kernels, x, rotations, cache, batch)
        assert layer.window is not None
        kept = [(layer.window, rows)]
        targets = (layer.tail, layer.entries), (layer.key_tail, layer.keys)
        for compressor, (tail, pool) in zip(self._compressors, targets, strict=False):
            assert tail is not None and pool is not None
            inputs, weights = compressor.inputs(kernels, x, count, fp32=True), compressor.weights
            kernels.compress(inputs, weights, rotations, arena, tail, pool, places, batch)
            kept.append((tail, inputs))
        picks = None
        if self._indexer:
            picks = self._indexer(kernels, x, latent, rotations, cache, batch)
        queries = self._queries(kernels, latent, count)
        mixed = kernels.window_attend(
            queries, rows, picks, self._sinks, *self._constants, rotations, cache, places, batch
        )
        kernels.keep(kept, arena, places, batch)
        grouped = kernels.grouped_matmul(mixed, self._grouped, count)
        return Branch(self._out(kernels, grouped, count))

    def store(
        self, kernels: SparseKernels, x: Tensor, rotations: Tensor, cache: SparseCache, batch: Batch
    ) -> None:
        """Only the caching, in a layer without entries."""
        assert cache.layer.window is not None and not self._compressors
        _, rows = self._latents(kernels, x, rotations[0], cache, batch)
        kernels.keep([(cache.layer.window, rows)], cache.arena, kernels.locate(batch), batch)

    def _latents(
        self, kernels: SparseKernels, x: Tensor, rotations: Tensor, cache: SparseCache, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        down = self._down(kernels, x, batch.count)
        latent, rows = kernels.store_latents(down, self._norms, rotations, cache, batch)
        assert rows is not None
        return latent, rows
