"""Multi-head latent attention (MLA) over the tokens that an indexer picks."""

from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, SparseCache
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import LatentNorms
from redline.layers.attention.base import AttentionLayer
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.spec.attention.mla import MlaSpec


class Mla(AttentionLayer):
    """Keys and values are never expanded, because kv_b_proj is absorbed.

    Each head's query is projected into the latent's space, and its result back out of it.
    """

    def __init__(self, spec: MlaSpec, weights: Loaded, kernels: Kernels) -> None:
        kernels.prepare("mla", "indexer")
        self._spec, self._kernels, self._rotations = spec, kernels, weights["rotations"]
        self._down, self._queries, self._out = weights["down"], weights["queries"], weights["out"]
        self._absorb, self._expand = weights["expansion"].packs
        # SGLang and vLLM give both latent norms the config's epsilon. transformers uses 1e-6.
        self._norms = LatentNorms(**weights["norms"], eps=spec.norm.eps)
        if spec.indexed:
            self._index_queries = weights["index_queries"]
            self._index_head_weights = weights["index_head_weights"]

    def __call__(self, x: Tensor, cache: SparseCache, step: ForwardPass) -> BlockOutput:
        kernels, spec, batch, count = self._kernels, self._spec, step.batch, step.batch.count
        where = self._rotations, cache, batch
        down = self._down(x, count)
        if spec.indexed:
            head_weights = self._index_head_weights.overlapped(x, count, fp32=True)()
        latent, _ = kernels.store_latents(down, self._norms, *where)
        if spec.indexed:
            start_queries = self._queries.overlapped(latent, count)
            # The published scores also have a constant factor, which changes no pick.
            index_queries = self._index_queries(latent, count)
            step.picks = kernels.index_topk(index_queries, head_weights, spec.indexer.top_k, *where)
            queries = start_queries()
        else:
            queries = self._queries(latent, count)
        assert step.picks is not None
        absorbed = kernels.batched_gemm(queries, self._absorb, count)
        mixed = kernels.mla_attend(absorbed, queries, step.picks, spec.scale, *where)
        return BlockOutput(self._out(kernels.batched_gemm(mixed, self._expand, count), count))

    def store(self, x: Tensor, cache: SparseCache, batch: Batch) -> None:
        down = self._down(x, batch.count)
        self._kernels.store_latents(down, self._norms, self._rotations, cache, batch)
