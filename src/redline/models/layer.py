"""One layer of the decoder."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from redline.kernels.batch import BlockOutput, SparseCache
from redline.kernels.interface import Kernels
from redline.layers.attention.base import AttentionLayer, CacheMemory
from redline.layers.attention.compressed import CompressedAttention
from redline.layers.attention.gated_delta_net import GatedDeltaNet
from redline.layers.attention.gqa import Gqa
from redline.layers.attention.kda import Kda
from redline.layers.attention.mla import Mla
from redline.layers.attention.qsa import Qsa
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.layers.mlp import Mlp
from redline.layers.moe import Moe
from redline.layers.ngram import NgramEmbedding
from redline.layers.residual import connection
from redline.parallel.all_reduce import AllReduce
from redline.spec.attention.compressed import CompressedSpec
from redline.spec.attention.gated_delta_net import GatedDeltaNetSpec
from redline.spec.attention.gqa import GqaSpec
from redline.spec.attention.kda import KdaSpec
from redline.spec.attention.mla import MlaSpec
from redline.spec.attention.qsa import QsaSpec
from redline.spec.layers.blocks import MoeSpec
from redline.spec.layers.cache import LayerCache
from redline.spec.shape import LayerSpec, ModelShape

_ATTENTION: dict[type, Callable[[Any, Loaded, Kernels], AttentionLayer]] = {
    GqaSpec: Gqa,
    QsaSpec: Qsa,
    GatedDeltaNetSpec: GatedDeltaNet,
    KdaSpec: Kda,
    MlaSpec: Mla,
    CompressedSpec: CompressedAttention,
}


class DecoderLayer:
    """Attention, and then an MLP or MoE.

    The kernel that adds a block's output to the residual also computes the next block's input. So
    `forward` starts by adding the previous layer's output, and leaves its own in `step.output`.
    """

    # If this is set, it is shown the residual once that holds the previous layer's output.
    watch_input: Callable[[Tensor, ForwardPass], None] | None = None

    def __init__(
        self, shape: ModelShape, spec: LayerSpec, weights: Loaded, kernels: Kernels
    ) -> None:
        self._ngram = spec.ngram and NgramEmbedding(spec.ngram, weights["ngram"], kernels)
        self.before_attention = connection(shape, weights["before_attention"], kernels)
        self.before_mlp = connection(shape, weights["before_mlp"], kernels)
        make_attention = _ATTENTION[type(spec.attention)]
        self.attention = make_attention(spec.attention, weights["attention"], kernels)
        self.needs_whole_batch = spec.attention.needs_whole_batch
        self.mlp = (
            Moe(spec.mlp, weights["mlp"], kernels, shape.oea_baseline)
            if isinstance(spec.mlp, MoeSpec)
            else Mlp(weights["mlp"])
        )

    def cache_view(self, memory: CacheMemory, placed: LayerCache) -> Any:
        """Attention's view, or with n-gram embeddings a pair of their view and that one."""
        view = self.attention.cache_view(memory, placed)
        return (SparseCache(memory.arena, placed), view) if self._ngram else view

    def forward(
        self, residual: Tensor, cache: Any, step: ForwardPass, all_reduce: AllReduce
    ) -> None:
        x, cache = self.attention_input(cache, residual, step)
        # With DP attention, a rank that has no tokens still runs its experts for the other ranks.
        step.output = self.attention(x, cache, step) if len(x) else BlockOutput(x)
        step.output = all_reduce.attention(step.output)
        x = self.before_mlp(residual, step)
        step.output = all_reduce.feed_forward(self.mlp, x)

    def attention_input(
        self, cache: Any, residual: Tensor, step: ForwardPass
    ) -> tuple[Tensor, Any]:
        """Adds the previous layer's output. Returns attention's input, and its part of `cache`."""
        if self._ngram:
            ngram_cache, cache = cache
            self._ngram(residual, ngram_cache, step)
        x = self.before_attention(residual, step)
        if self.watch_input:
            self.watch_input(residual, step)
        return x, cache
