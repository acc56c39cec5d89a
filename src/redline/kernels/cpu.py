"""Every operation on the CPU. Nothing is padded here, so the counts go unread."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import (
    Batch,
    BlockOutput,
    DeltaWeights,
    ExpertLayer,
    KvPages,
    LogitsIndices,
    Rope,
    SharedExpert,
    StateWork,
    Tables,
)
from redline.kernels.formats import Matrix
from redline.kernels.jit.threads import ThreadTeam, default_threads
from redline.kernels.ops.attention import cpu as attention
from redline.kernels.ops.delta import cpu as delta
from redline.kernels.ops.embedding import cpu as embedding
from redline.kernels.ops.gate import cpu as gate
from redline.kernels.ops.gemm import cpu as matmul
from redline.kernels.ops.gemm.cpu_pack import Panels, pack
from redline.kernels.ops.norm import cpu as norm
from redline.kernels.ops.rope import cpu as rope
from redline.kernels.ops.routing import cpu as routing
from redline.kernels.ops.routing.cpu import Routing
from redline.kernels.ops.sampling import cpu as sampling
from redline.kernels.sampling_rows import Samples


class CpuKernels:
    """`threads` defaults to torch's count, which follows OMP_NUM_THREADS. It changes no bit.

    Kernels are compiled here and, for each weight format, in `pack`: never during a step.
    `hybrid` also compiles those that only Qwen3.5 needs.
    """

    pads = False

    def __init__(self, threads: int | None = None, *, hybrid: bool = False) -> None:
        self.device = torch.device("cpu")
        self._team = ThreadTeam(default_threads() if threads is None else threads)
        for kernel in (
            embedding.embed_kernel,
            norm.norm_kernel,
            routing.route_kernel,
            matmul.group_kernel,
            rope.rope_kernel,
            attention.attention_kernel,
            sampling.sample_kernel,
            *((delta.delta_kernel, gate.gate_kernel) if hybrid else ()),
        ):
            kernel.compile()

    def pack(self, parts: Sequence[Matrix], *, gated: bool = False) -> Panels:
        panels = pack(parts, gated)
        matmul.product_kernel(panels.format).compile()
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
            branch = BlockOutput(norm.sum_branch(branch))
        return norm.add_norm(self._team, residual, branch, multiplier, weight, eps)

    def sum_branch(self, branch: BlockOutput, count: Tensor) -> Tensor:
        return norm.sum_branch(branch)

    def gather(self, x: Tensor, reads: LogitsIndices) -> Tensor:
        # NumPy, so as not to wake torch's threads, which would then spin against ours.
        return torch.from_numpy(x.numpy()[reads.tokens.numpy()])

    def matmul(self, x: Tensor, weights: Panels, count: Tensor, *, fp32: bool = False) -> Tensor:
        return matmul.matmul(self._team, x, weights)

    def matmul_aside(
        self, x: Tensor, weights: Panels, count: Tensor, fp32: bool
    ) -> Callable[[], Tensor]:
        return partial(self.matmul, x, weights, count, fp32=fp32)

    def matmul_branch(self, x: Tensor, weights: Panels, count: Tensor) -> BlockOutput:
        return BlockOutput(self.matmul(x, weights, count))

    def score(self, x: Tensor, weights: Panels, count: Tensor) -> Tensor:
        return matmul.matmul(self._team, x, weights)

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
        return chosen.among(held)

    def experts(self, x: Tensor, up: Panels, down: Panels, routing: Routing) -> BlockOutput:
        return BlockOutput(matmul.experts(self._team, x, up, down, routing.ids), routing.weights)

    def shared_experts(
        self,
        x: Tensor,
        up: Panels,
        down: Panels,
        routing: Routing,
        shared: SharedExpert,
        count: Tensor,
    ) -> BlockOutput:
        values = self.matmul(self.matmul(x, shared.up, count), shared.down, count)
        if shared.logits is not None:
            values = gate.apply_gate(self._team, values, _joined(shared.logits.numpy()))
        routed = self.experts(x, up, down, routing).values.numpy()
        rows = _joined(routed.reshape(len(x), -1, x.shape[1]), values.numpy()[:, None])
        weights = _joined(routing.weights.numpy(), np.ones((len(x), 1), np.float32))
        return BlockOutput(rows.flatten(0, 1), weights)

    def expert_layer(self, x: Tensor, layer: ExpertLayer, count: Tensor) -> BlockOutput | None:
        return None

    def self_attend(
        self, qkv: Tensor, rope: Rope, cache: KvPages, scale: float, batch: Batch
    ) -> Tensor:
        qkv, gates = _without_gates(qkv, cache) if rope.gated else (qkv, None)
        queries = self.rope_and_store(qkv, rope.norms, rope.eps, rope.rotations, cache, batch)
        mixed = self.attend(queries, cache, scale, batch)
        return mixed if gates is None else gate.apply_gate(self._team, mixed, gates)

    def store_keys(self, qkv: Tensor, rope: Rope, cache: KvPages, batch: Batch) -> None:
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

    def attend(self, queries: Tensor, cache: KvPages, scale: float, batch: Batch) -> Tensor:
        return attention.attend(self._team, queries, cache, scale, batch)

    def sample(
        self,
        logits: Tensor,
        divisor: float,
        rows: Tensor,
        reads: LogitsIndices,
        tables: Tables,
        out: Samples,
        masks: Tensor | None = None,
    ) -> None:
        sampling.sample(self._team, logits, divisor, rows, reads, tables, out, masks)

    def delta_net(
        self, inputs: Tensor, gates: Tensor, weights: DeltaWeights, layer: int, state: StateWork
    ) -> Tensor:
        inputs, gates = _joined(inputs.numpy()), _joined(gates.numpy())
        return delta.delta_net(self._team, inputs, gates, weights, layer, state)


def _without_gates(qkv: Tensor, cache: KvPages) -> tuple[Tensor, Tensor]:
    """And the gates."""
    _, kv_heads, _, head_dim = cache.keys.shape
    heads = qkv.numpy().reshape(len(qkv), -1, head_dim)
    paired, rest = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads :]
    return _joined(paired[:, 0::2], rest).flatten(1), _joined(paired[:, 1::2]).flatten(1)


def _joined(*parts: np.ndarray) -> Tensor:
    """Side by side, and contiguous. In NumPy, for the same reason as `gather`."""
    return torch.from_numpy(np.concatenate(parts, axis=1))
