"""Attention over a sliding window and, in most layers, over compressed entries."""

from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, SparseCache
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import Compression, LatentNorms
from redline.layers.attention.base import AttentionLayer
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.spec.attention.compressed import CompressedSpec


class CompressedAttention(AttentionLayer):
    """Where the entries are many, an indexer picks among them, by compressed keys of its own."""

    def __init__(self, spec: CompressedSpec, weights: Loaded, kernels: Kernels) -> None:
        kernels.prepare("compressed_attention")
        self._spec, self._kernels, self._rotations = spec, kernels, weights["rotations"]
        self._down, self._queries, self._out = weights["down"], weights["queries"], weights["out"]
        (self._grouped,), self._plain = weights["grouped"].packs, weights.get("plain")
        self._norms = LatentNorms(**weights["norms"], eps=spec.norm.eps)
        self._constants = spec.norm.eps, spec.scale
        self._sinks = weights["sinks"]
        compressors = weights["compressors"].values()
        self._compressors = [Compression(**each, eps=spec.norm.eps) for each in compressors]
        if spec.indexed:
            kernels.prepare("indexer")
            self._index_queries = weights["index_queries"]

    def begin(self, step: ForwardPass) -> None:
        step.slot_tokens = self._kernels.locate_tokens(step.batch)

    def __call__(self, x: Tensor, cache: SparseCache, step: ForwardPass) -> BlockOutput:
        kernels, rotations = self._kernels, self._rotations
        batch, count, slot_tokens = step.batch, step.batch.count, step.slot_tokens
        if self._plain:
            plain = self._plain(x, count, fp32=True)
            down = self._down.overlapped(x, count)()
        else:
            down = self._down(x, count)
        pooled = []
        for weights, (tail, _) in zip(self._compressors, cache.layer.compressed, strict=True):
            inputs, plain = plain.tensor_split([tail.format.width], dim=1)
            pooled.append((inputs, weights))
        latent, rows, rings = kernels.store_latents(
            down, self._norms, rotations, cache, batch, pooled, slot_tokens
        )
        assert rows is not None and slot_tokens is not None
        if self._spec.indexed:  # what is left of `plain` is the indexer's head weights
            start_queries = self._queries.overlapped(latent, count)
            index_queries, top_k = self._index_queries(latent, count), self._spec.indexer.top_k
            picks = kernels.index_topk(index_queries, plain, top_k, rotations, cache, batch)
            queries = start_queries()
        else:
            picks, queries = None, self._queries(latent, count)
        # DSpark's block sees a whole window before it as well as itself, and is never cached.
        window = self._spec.window + batch.block
        given = queries, rows, picks, self._sinks, window
        mixed = kernels.compressed_attend(
            *given, *self._constants, rotations, cache, slot_tokens, batch
        )
        if not batch.block:
            kernels.store_rings(rings, cache.arena, slot_tokens, batch)
        return BlockOutput(self._out(kernels.batched_gemm(mixed, self._grouped, count), count))

    def store(self, x: Tensor, cache: SparseCache, batch: Batch) -> None:
        kernels = self._kernels
        slot_tokens, down = kernels.locate_tokens(batch), self._down(x, batch.count)
        assert not self._compressors
        _, _, rings = kernels.store_latents(down, self._norms, self._rotations, cache, batch)
        kernels.store_rings(rings, cache.arena, slot_tokens, batch)
