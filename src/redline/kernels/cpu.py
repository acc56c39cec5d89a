"""The CPU's implementation of `Kernels`. Nothing is padded here, so only GEMMs read a count."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import (
    Batch,
    BlockOutput,
    KvPages,
    LogitsIndices,
    PickedBlocks,
    StateWork,
    has_prompt_range,
)
from redline.kernels.formats import Matrix
from redline.kernels.interface import Operation
from redline.kernels.jit import rows as cache_rows
from redline.kernels.jit.compiler import Kernel
from redline.kernels.jit.threads import ThreadTeam, default_threads
from redline.kernels.layer_weights import (
    DeltaWeights,
    HyperConnectionWeights,
    MoeWeights,
    Rope,
    ScoredRouter,
    SharedExpert,
)
from redline.kernels.ops.attention import cpu as attention
from redline.kernels.ops.block_index import cpu as block_index
from redline.kernels.ops.compressor import cpu as compressor
from redline.kernels.ops.delta import cpu as delta
from redline.kernels.ops.embedding import cpu as embedding
from redline.kernels.ops.gate import cpu as gate
from redline.kernels.ops.gated_residual import cpu as gated_residual
from redline.kernels.ops.gemm import cpu as gemm
from redline.kernels.ops.gemm.cpu_pack import Panels, pack
from redline.kernels.ops.gemm.reference import in_fp8
from redline.kernels.ops.hyper_connections import cpu as hyper_connections
from redline.kernels.ops.indexer import cpu as indexer
from redline.kernels.ops.mla import cpu as mla
from redline.kernels.ops.mla import cpu_store
from redline.kernels.ops.ngram import cpu as ngram
from redline.kernels.ops.norm import cpu as norm
from redline.kernels.ops.rope import cpu as rope
from redline.kernels.ops.routing import cpu as routing
from redline.kernels.ops.routing import cpu_scored
from redline.kernels.ops.routing.cpu import Routing
from redline.kernels.ops.sampling import cpu as sampling

_KERNELS: dict[Operation, tuple[Kernel, ...]] = {
    "add_norm": (norm.norm_kernel,),
    "gqa": (rope.rope_kernel, attention.attention_kernel),
    "sigmoid_gate": (gate.gate_kernel,),
    "delta_net": (delta.delta_kernel,),
    "mla": (cpu_store.store_kernel, mla.attention_kernel),
    "compressed_attention": (
        cpu_store.store_kernel,
        compressor.compress_kernel,
        mla.attention_kernel,
        cache_rows.store_rings_kernel,
    ),
    "compressor": (compressor.compress_kernel, cache_rows.store_rings_kernel),
    "indexer": (indexer.index_kernel,),
    "moe": (routing.route_kernel, gemm.group_kernel),
    "scored_routing": (cpu_scored.score_kernel, routing.route_kernel),
    "hyper_connections": (hyper_connections.mix_kernel,),
    "gated_residual": (
        gated_residual.write_kernel,
        gated_residual.activate_kernel,
        gated_residual.read_kernel,
    ),
    "block_index": (block_index.index_blocks_kernel, cache_rows.store_rings_kernel),
    "ngram": (
        ngram.embed_kernel,
        ngram.gate_kernel,
        ngram.add_kernel,
        cache_rows.store_rings_kernel,
    ),
}


class CpuKernels:
    """Owns the threads that run Numba kernels. Each call returns when its result is complete.

    `threads` defaults to torch's count, which follows OMP_NUM_THREADS; it changes no output bit.
    Kernels are compiled here, in `prepare` and, for each weight format, in `pack`. A step that
    calls any other kernel fails rather than compiles.
    """

    pads = False

    def __init__(self, threads: int | None = None) -> None:
        self.device = torch.device("cpu")
        self._team = team = ThreadTeam(default_threads() if threads is None else threads)
        for kernel in embedding.embed_kernel, sampling.sample_kernel:
            kernel.compile()
        self.locate_tokens = cache_rows.locate_tokens
        self.store_latents = partial(cpu_store.store_latents, team)
        self.index_topk = partial(indexer.index_topk, team)
        self.mla_attend = partial(mla.mla_attend, team)
        self.compressed_attend = partial(mla.compressed_attend, team)
        self.store_rings = partial(cache_rows.store_rings, team)
        self.index_blocks = partial(block_index.index_blocks, team)
        self.write_streams = partial(gated_residual.write_streams, team)
        self.activate_streams = partial(gated_residual.activate_streams, team)
        self.read_streams = partial(gated_residual.read_streams, team)
        self.place_table = ngram.place_table
        self.embed_ngrams = partial(ngram.embed_ngrams, team)
        self.gate_ngrams = partial(ngram.gate_ngrams, team)
        self.add_ngrams = partial(ngram.add_ngrams, team)
        self.sample = partial(sampling.sample, team)

    def prepare(self, *operations: Operation) -> None:
        for operation in operations:
            for kernel in _KERNELS[operation]:
                kernel.compile()

    def pack(
        self, parts: Sequence[Matrix], *, gated: bool = False, limit: float = math.inf
    ) -> Panels:
        panels = pack(parts, gated, limit)
        gemm.gemm_kernel(panels.format).compile()
        return panels

    def embed(self, table: Tensor, multiplier: float, batch: Batch) -> Tensor:
        return embedding.embed(self._team, table, multiplier, batch)

    def add_norm(
        self,
        residual: Tensor,
        branch: BlockOutput | None,
        multiplier: float,
        weight: Tensor,
        eps: float,
        count: Tensor,
    ) -> Tensor:
        if branch and branch.ranks > 1:
            branch = BlockOutput(norm.sum_block_output(branch))
        return norm.add_norm(self._team, residual, branch, multiplier, weight, eps)

    def sum_block_output(self, branch: BlockOutput, count: Tensor) -> Tensor:
        return norm.sum_block_output(branch)

    def gather(self, x: Tensor, reads: LogitsIndices) -> Tensor:
        # torch would wake its own threads for this, and they would then spin against ours.
        return torch.from_numpy(x.numpy()[reads.tokens.numpy()])

    def gemm(self, x: Tensor, weights: Panels, count: Tensor, *, fp32: bool = False) -> Tensor:
        prompts = _prompts(count) if weights.takes_fp8 and not fp32 else None
        return gemm.gemm(self._team, in_fp8(x, prompts) if prompts else x, weights)

    def gemm_overlapped(
        self, x: Tensor, weights: Panels, count: Tensor, fp32: bool
    ) -> Callable[[], Tensor]:
        return partial(self.gemm, x, weights, count, fp32=fp32)

    def gemm_block_output(self, x: Tensor, weights: Panels, count: Tensor) -> BlockOutput:
        return BlockOutput(self.gemm(x, weights, count))

    def batched_gemm(
        self, x: Tensor, weights: Panels, count: Tensor, settles: bool = True
    ) -> Tensor:
        return gemm.batched(self._team, x, weights)

    def router_logits(self, x: Tensor, weights: Panels, count: Tensor) -> Tensor:
        return gemm.gemm(self._team, x, weights)

    def route(
        self,
        logits: Tensor,
        k: int,
        renormalize: bool,
        count: Tensor,
        baseline: int = 0,
        held: range | None = None,
    ) -> Routing:
        chosen = routing.route(self._team, _joined(logits.numpy()), k, renormalize, baseline)
        return chosen.among(held)._replace(prompts=_prompts(count))

    def route_scored(
        self,
        logits: Tensor,
        router: ScoredRouter,
        batch: Batch,
        baseline: int = 0,
        held: range | None = None,
    ) -> Routing:
        chosen = cpu_scored.route_scored(self._team, logits, router, batch, baseline)
        return chosen.among(held)._replace(prompts=_prompts(batch.count))

    def experts(self, x: Tensor, up: Panels, down: Panels, routing: Routing) -> BlockOutput:
        values = gemm.experts(self._team, x, up, down, routing.ids, routing.prompts)
        return BlockOutput(values, routing.weights)

    def shared_experts(
        self,
        x: Tensor,
        up: Panels,
        down: Panels,
        routing: Routing,
        shared: SharedExpert,
        count: Tensor,
    ) -> BlockOutput:
        values = self.gemm(self.gemm(x, shared.up, count), shared.down, count)
        if shared.logits is not None:
            values = gate.apply_gate(self._team, values, _joined(shared.logits.numpy()))
        routed = self.experts(x, up, down, routing).values.numpy()
        rows = _joined(routed.reshape(len(x), -1, x.shape[1]), values.numpy()[:, None])
        weights = _joined(routing.weights.numpy(), np.ones((len(x), 1), np.float32))
        return BlockOutput(rows.flatten(0, 1), weights)

    def moe_single_token(
        self, x: Tensor, layer: MoeWeights, count: Tensor, batch: Batch | None = None
    ) -> BlockOutput | None:
        return None

    def gate_streams(
        self, normed: Tensor, logits: Tensor, up: Panels, n: int, count: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        return None

    def gqa_attend(
        self,
        qkv: Tensor,
        rope: Rope,
        cache: KvPages,
        scale: float,
        batch: Batch,
        picks: PickedBlocks | None = None,
    ) -> Tensor:
        qkv, gates = _without_gates(qkv, cache) if rope.gated else (qkv, None)
        queries = self.rope_and_store(qkv, rope.norms, rope.eps, rope.rotations, cache, batch)
        mixed = self.attend(queries, cache, scale, batch, picks)
        return mixed if gates is None else gate.apply_gate(self._team, mixed, gates)

    def store_kv(self, qkv: Tensor, rope: Rope, cache: KvPages, batch: Batch) -> None:
        qkv = _without_gates(qkv, cache)[0] if rope.gated else qkv
        self.rope_and_store(qkv, rope.norms, rope.eps, rope.rotations, cache, batch)

    def rope_and_store(
        self,
        qkv: Tensor,
        norms: tuple[Tensor, Tensor] | None,
        eps: float,
        rotations: Tensor,
        cache: KvPages,
        batch: Batch,
    ) -> Tensor:
        return rope.rope_and_store(self._team, qkv, norms, eps, rotations, cache, batch)

    def attend(
        self,
        queries: Tensor,
        cache: KvPages,
        scale: float,
        batch: Batch,
        picks: PickedBlocks | None = None,
    ) -> Tensor:
        return attention.attend(self._team, queries, cache, scale, batch, picks)

    def delta_net(
        self,
        inputs: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        layer: int,
        state: StateWork,
        wide_gates: Tensor | None = None,
    ) -> Tensor:
        wide = gates.numpy()[:, :0] if wide_gates is None else wide_gates.numpy()
        decays, outputs = np.split(wide, [weights.shape.decays], axis=1)
        inputs, gates = _joined(inputs.numpy(), outputs), _joined(decays, gates.numpy())
        return delta.delta_net(self._team, inputs, gates, weights, layer, state)

    def hc_expand(self, x: Tensor, streams: int, base: Tensor | None, count: Tensor) -> Tensor:
        return hyper_connections.hc_expand(x, streams, base)

    def hc_mix(
        self,
        streams: Tensor,
        written: tuple[BlockOutput, Tensor] | None,
        weights: HyperConnectionWeights | None,
        count: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if written and written[0].ranks > 1:
            written = BlockOutput(norm.sum_block_output(written[0])), written[1]
        return hyper_connections.hc_mix(self._team, streams, written, weights)

    def hc_norm(
        self, streams: Tensor, hidden: int, gain: Tensor, eps: float, count: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = self.add_norm(streams.view(-1, len(gain)), None, 1.0, gain, eps, count).view(
            -1, hidden
        )
        return rows, torch.tensor([len(rows)], dtype=torch.int32)


def _without_gates(qkv: Tensor, cache: KvPages) -> tuple[Tensor, Tensor]:
    """Returns [queries, keys, values], and the gates that were interleaved with the queries."""
    _, kv_heads, _, head_dim = cache.keys.shape
    heads = qkv.numpy().reshape(len(qkv), -1, head_dim)
    paired, rest = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads :]
    return _joined(paired[:, 0::2], rest).flatten(1), _joined(paired[:, 1::2]).flatten(1)


def _prompts(count: Tensor) -> slice | None:
    return slice(*count.tolist()[1:]) if has_prompt_range(count) else None


def _joined(*parts: np.ndarray) -> Tensor:
    """Joins columns into a contiguous tensor. It uses NumPy for the same reason as `gather`."""
    return torch.from_numpy(np.concatenate(parts, axis=1))
