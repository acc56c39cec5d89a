from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, SparseCache
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import Compression, LatentNorms
from redline.layers.attention.indexer import Indexer
from redline.layers.linear import Linear, output_projection
from redline.layers.loader import Loader
from redline.layers.norm import load_gain
from redline.spec.shape import ModelShape
from redline.spec.sparse_sizes import overlaps
from redline.spec.weights import Groups, MatrixSpec, TensorSpec


class CompressedAttention:
    """Attention over the latest tokens and, in most layers, over compressed entries.

    Where the entries are many, an indexer picks among them by compressed keys of its own.
    """

    def __init__(self, loader: Loader, name: str, layer: int, shape: ModelShape) -> None:
        loader.require("compressed_attention")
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
        self._sinks = loader.tensor(sinks.sharded(part.of(heads)))
        width = window.output_rank
        grouped = MatrixSpec((f"{name}.wo_a",), groups * width, heads * dim // groups, "attention")
        (self._grouped,) = loader.pack_groups(
            grouped.sharded(part.of(groups, width)), Groups(len(part.of(groups)))
        )
        self._out = output_projection(loader, f"{name}.wo_b", shape.hidden, groups, width)

        widths, rows = {f"{name}.compressor": dim} if ratio else {}, {}
        self._indexer = None
        if layer in indexer.layers:
            widths[f"{name}.indexer.compressor"] = indexer.dim
            self._indexer = Indexer(loader, f"{name}.indexer", rank, shape)
        self._compressors: list[Compression] = []
        for module, width in widths.items():
            values = (1 + overlaps(ratio)) * width
            rows |= {f"{module}.wkv": values, f"{module}.wgate": values}
            offsets = loader.tensor(TensorSpec(f"{module}.ape", (ratio, values), "offset"))
            gain = load_gain(loader, f"{module}.norm", width, shape)
            self._compressors.append(Compression(offsets, gain, shape.norm_eps))
        rows |= self._indexer.weight_rows if self._indexer else {}
        self._plain = Linear(loader, rows, shape.hidden, "plain") if rows else None
        self._constants = window.tokens, shape.norm_eps, shape.attention_scale

    def __call__(
        self,
        kernels: Kernels,
        x: Tensor,
        rotations: Tensor,
        cache: SparseCache,
        slot_tokens: Tensor,
        batch: Batch,
    ) -> BlockOutput:
        """`rotations` holds two tables: for layers without entries, and with."""
        count, (arena, layer) = batch.count, cache
        rotations = rotations[1 if self._compressors else 0]
        if self._plain:
            plain = self._plain(kernels, x, count, fp32=True)
            down = self._down.overlapped(kernels, x, count)()
        else:
            down = self._down(kernels, x, count)
        latent, rows = kernels.store_latents(down, self._norms, rotations, cache, batch)
        assert layer.window is not None and rows is not None
        kept = [(layer.window, rows)]
        targets = (layer.tail, layer.entries), (layer.key_tail, layer.keys)
        for weights, (tail, pool) in zip(self._compressors, targets, strict=False):
            assert tail is not None and pool is not None
            inputs, plain = plain.tensor_split([tail.format.width], dim=1)
            kernels.compress(inputs, weights, rotations, arena, tail, pool, slot_tokens, batch)
            kept.append((tail, inputs))
        picks = None
        if self._indexer:
            picks = self._indexer(kernels, latent, plain, rotations, cache, batch)
        queries = self._queries(kernels, latent, count)
        mixed = kernels.compressed_attend(
            queries,
            rows,
            picks,
            self._sinks,
            *self._constants,
            rotations,
            cache,
            slot_tokens,
            batch,
        )
        kernels.store_rings(kept, arena, slot_tokens, batch)
        grouped = kernels.batched_gemm(mixed, self._grouped, count)
        return BlockOutput(self._out(kernels, grouped, count))

    def store(
        self, kernels: Kernels, x: Tensor, rotations: Tensor, cache: SparseCache, batch: Batch
    ) -> None:
        """Only the caching, in a layer without entries."""
        slot_tokens, down = kernels.locate_tokens(batch), self._down(kernels, x, batch.count)
        _, rows = kernels.store_latents(down, self._norms, rotations[0], cache, batch)
        assert cache.layer.window is not None and rows is not None and not self._compressors
        kernels.store_rings([(cache.layer.window, rows)], cache.arena, slot_tokens, batch)
