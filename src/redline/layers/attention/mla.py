"""Multi-head latent attention (MLA) over the tokens that an indexer picks."""

from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, SparseCache
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import INDEX_KEY_EPS, Compression, LatentNorms
from redline.layers.attention.base import AttentionLayer, SharedPicks
from redline.layers.forward_pass import ForwardPass
from redline.layers.linear import Linear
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
        self._plain, self._pooling = weights.get("plain"), None
        if spec.indexed:
            self._index_queries = weights["index_queries"]
        self.shared_picks = spec.shares_draft_picks * spec.indexer.top_k
        if "pooling" in weights:
            kernels.prepare("compressor")
            self._pooling = Compression(**weights["pooling"], eps=INDEX_KEY_EPS)

    def begin(self, step: ForwardPass) -> None:
        if self._spec.indexer.pool > 1:
            step.slot_tokens = self._kernels.locate_tokens(step.batch)

    def __call__(
        self, x: Tensor, view: SparseCache | SharedPicks, step: ForwardPass
    ) -> BlockOutput:
        kernels, spec, count = self._kernels, self._spec, step.batch.count
        shared, cache = (view, view.cache) if isinstance(view, SharedPicks) else (None, view)
        where, picked_at, plain = (self._rotations, cache, step.batch), None, self._plain
        if shared and shared.reused:
            step.picks, picked_at, plain = shared.picks, shared.positions, None
        latent, head_weights = self._store(x, cache, step, plain)
        if head_weights is not None:
            start_queries = self._queries.overlapped(latent, count)
            # The published scores also have a constant factor, which changes no pick.
            index_queries = self._index_queries(latent, count)
            step.picks = kernels.index_topk(index_queries, head_weights, spec.indexer.top_k, *where)
            queries = start_queries()
        else:
            queries = self._queries(latent, count)
        assert step.picks is not None
        # The two small GEMMs settle nothing, so the output projection starts on its weights early.
        absorbed = kernels.batched_gemm(queries, self._absorb, count, settles=False)
        mixed = kernels.mla_attend(
            absorbed, queries, step.picks, spec.scale, *where, spec.indexer.pool, picked_at
        )
        if shared and not shared.reused:
            shared.picks.copy_(step.picks)
            shared.positions.copy_(step.batch.positions)
        values = kernels.batched_gemm(mixed, self._expand, count, settles=False)
        return BlockOutput(self._out(values, count))

    def store(self, x: Tensor, cache: SparseCache, batch: Batch) -> None:
        self.begin(step := ForwardPass(batch))
        self._store(x, cache, step, self._plain if self._pooling else None)

    def _store(
        self, x: Tensor, cache: SparseCache, step: ForwardPass, plain: Linear | None
    ) -> tuple[Tensor, Tensor | None]:
        """Caches the tokens. Returns the query's latent, and the indexer's head weights.

        Without `plain` there are no head weights, and no pooled keys are made.
        """
        kernels, batch, located = self._kernels, step.batch, step.slot_tokens
        down, pooled = self._down(x, batch.count), []
        head_weights = plain.overlapped(x, batch.count, fp32=True)() if plain else None
        if self._pooling and head_weights is not None:
            ((tail, _),) = cache.layer.compressed
            inputs, head_weights = head_weights.tensor_split([tail.format.width], dim=1)
            pooled.append((inputs, self._pooling))
        latent, _, rings = kernels.store_latents(
            down, self._norms, self._rotations, cache, batch, pooled, located
        )
        if rings:
            assert located is not None
            kernels.store_rings(rings, cache.arena, located, batch)
        return latent, head_weights
