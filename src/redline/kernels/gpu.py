"""The GPU's implementation of `Kernels`."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.formats import Matrix
from redline.kernels.interface import Operation
from redline.kernels.layer_weights import MoeWeights
from redline.kernels.ops.attention.gpu import PagedAttention
from redline.kernels.ops.block_index import gpu as block_index
from redline.kernels.ops.delta.gpu import DeltaRule
from redline.kernels.ops.embedding import gpu as embedding
from redline.kernels.ops.gated_residual import gpu as gated_residual
from redline.kernels.ops.gemm.gpu import GemmLauncher
from redline.kernels.ops.gemm.packing import Tiled, pack
from redline.kernels.ops.gemm.table import load_tiles
from redline.kernels.ops.gemm.tiles import block_ks
from redline.kernels.ops.hyper_connections.gpu import HyperConnections, hc_expand
from redline.kernels.ops.indexer.gpu import index_topk
from redline.kernels.ops.mla import gpu_store as mla
from redline.kernels.ops.mla.gpu import SparseAttention
from redline.kernels.ops.moe_single_token.gpu import SingleTokenMoe
from redline.kernels.ops.ngram import gpu as ngram
from redline.kernels.ops.norm.gpu import add_norm, sum_block_output
from redline.kernels.ops.routing.gpu import Router
from redline.kernels.ops.sampling.gpu import sample

# Each output of a GEMM is one chain of dependent instructions, which takes 19 ns for every 16
# columns. A router has so few weights that this chain is all of its time. So a router with this
# many columns is split along K, into the same slices at every batch size.
# A gated residual's first GEMM is wider still. The keys are the least columns for so many slices.
_ROUTER_SLICES = {8192: 8, 2560: 4}
# The same holds for attention's output projection, because most of its weights arrive while
# attention runs. Each slice costs a prompt token one more row to write and read, so a format gets
# only as many slices as its bytes call for.
_OUTPUT_SPLIT_K, _OUTPUT_SLICES = 6144, {"bf16": 2, "fp8": 4, "fp8_channel": 4}


class GpuKernels:
    """Owns one GPU's launchers and their scratch memory. Calls only launch, and never wait.

    `runtime` compiles each kernel variant when it is first launched, so start-up makes a dry run
    of every step that can occur.
    """

    pads = True

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.device = runtime.device
        self.gemms = GemmLauncher(runtime, load_tiles(runtime.card))
        self.router = Router(runtime)
        self.single_token_moe = SingleTokenMoe(runtime, self.gemms.prefetch_order)

        self.embed = partial(embedding.embed, runtime)
        self.gather = partial(embedding.gather, runtime)
        self.add_norm = partial(add_norm, runtime)
        self.sum_block_output = partial(sum_block_output, runtime)
        self.gemm_overlapped = self.gemms.overlapped
        self.batched_gemm = self.gemms.batched
        self.route, self.route_scored = self.router.route, self.router.route_scored
        self.experts = self.gemms.experts
        self.shared_experts = self.gemms.shared_experts
        self.gqa_attend = PagedAttention(runtime)
        self.store_kv = self.gqa_attend.store
        self.delta_net = DeltaRule(runtime, self.gemms.prefetch_order)
        self.locate_tokens = partial(mla.locate_tokens, runtime)
        self.store_latents = mla.LatentStore(runtime)
        self.index_topk = partial(index_topk, runtime)
        attention = SparseAttention(runtime)
        self.mla_attend, self.compressed_attend = attention.mla, attention.compressed
        self.store_rings = partial(mla.store_rings, runtime)
        self.hc_expand, self.hc_mix = partial(hc_expand, runtime), HyperConnections(runtime)
        self.index_blocks = partial(block_index.index_blocks, runtime)
        self.write_streams = partial(gated_residual.write_streams, runtime)
        self.activate_streams = partial(gated_residual.activate_streams, runtime)
        self.read_streams = partial(gated_residual.read_streams, runtime)
        self.gate_streams = partial(gated_residual.gate_streams, runtime)
        self.place_table = partial(ngram.place_table, runtime)
        self.embed_ngrams = partial(ngram.embed_ngrams, runtime)
        self.gate_ngrams = partial(ngram.gate_ngrams, runtime)
        self.add_ngrams = partial(ngram.add_ngrams, runtime)
        self.sample = partial(sample, runtime)

    def prepare(self, *operations: Operation) -> None:
        # These run many short kernels, which a prefetch of later weights would only delay.
        if {"mla", "compressed_attention", "gated_residual"}.intersection(operations):
            self.gemms.prefetch_order.enabled = False

    def pack(
        self, parts: Sequence[Matrix], *, gated: bool = False, limit: float = math.inf
    ) -> Tiled:
        tiled = pack(parts, gated, self.device)
        return dataclasses.replace(tiled, limit=limit) if limit < math.inf else tiled

    def gemm(self, x: Tensor, weights: Tiled, count: Tensor, *, fp32: bool = False) -> Tensor:
        return self.gemms.dense(x, weights, count, fp32)

    def gemm_block_output(self, x: Tensor, weights: Tiled, count: Tensor) -> BlockOutput:
        split = weights.k >= _OUTPUT_SPLIT_K and weights.k % 256 == 0
        slices = _OUTPUT_SLICES.get(weights.format, 1) if split else 1
        return BlockOutput(self.gemms.dense(x, weights, count, False, slices), slices=slices)

    def router_logits(self, x: Tensor, weights: Tiled, count: Tensor) -> Tensor:
        slices = _router_slices(weights)
        logits = self.gemms.dense(x, weights, count, True, slices)
        return logits.unflatten(0, (-1, slices)).transpose(1, 2)

    def moe_single_token(
        self, x: Tensor, layer: MoeWeights, count: Tensor, batch: Batch | None = None
    ) -> BlockOutput | None:
        return self.single_token_moe(x, layer, _router_slices(layer.router), count, batch)

    def hc_norm(
        self, streams: Tensor, hidden: int, gain: Tensor, eps: float, count: Tensor
    ) -> tuple[Tensor, Tensor]:
        norms, rows = (count * (streams.shape[1] // width) for width in (len(gain), hidden))
        # Our kernels read the count before they wait for the previous kernel. This plain launch
        # in between cannot start until the counts have been written.
        rows.clone()
        normed = self.add_norm(streams.view(-1, len(gain)), None, 1.0, gain, eps, norms)
        return normed.view(-1, hidden), rows


def _router_slices(weights: Tiled) -> int:
    stage = block_ks(weights.format)[0]
    enough = (slices for least, slices in _ROUTER_SLICES.items() if weights.k >= least)
    return next((slices for slices in enough if weights.k % (slices * stage) == 0), 1)
