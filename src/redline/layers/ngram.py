"""Qwen4's per-layer embedding (PLE). `kernels/ops/ngram/reference.py` has the maths."""

from torch import Tensor

from redline.kernels.batch import SparseCache
from redline.kernels.interface import Kernels
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.layers.residual import write_streams
from redline.spec.layers.ngram import NgramSpec


class NgramEmbedding:
    """Adds `step.output` to the streams, and then what the tokens' n-grams give."""

    def __init__(self, spec: NgramSpec, weights: Loaded, kernels: Kernels) -> None:
        kernels.prepare("ngram")
        self._spec, self._kernels, self._gains = spec, kernels, weights["gains"]
        self._table, self._projection = weights["table"], weights["projection"]
        self._taps = (weights["conv"][:, 0].T * self._gains["conv"]).contiguous()

    def __call__(self, streams: Tensor, cache: SparseCache, step: ForwardPass) -> None:
        kernels, spec, batch, eps = self._kernels, self._spec, step.batch, self._spec.norm.eps
        arena, ring, slot_tokens = cache.arena, cache.layer.ngram_tail, step.slot_tokens
        assert ring is not None and slot_tokens is not None
        queries = write_streams(kernels, streams, spec.streams, self._gains["query"], eps, step)
        step.output = None
        embedded = kernels.embed_ngrams(self._table, spec.eos, batch)
        projected = self._projection(embedded, batch.count)
        rows = kernels.gate_ngrams(queries, projected, self._gains["key"], eps, batch.count)
        given = streams, spec.streams, rows, self._taps, spec.order
        kernels.add_ngrams(*given, cache, slot_tokens, batch)
        kernels.store_rings([(ring, rows)], arena, slot_tokens, batch)
