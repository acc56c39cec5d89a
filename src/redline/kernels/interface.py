"""The operations that layers are built from. `cpu.py` and `gpu.py` each provide `Kernels`.

Every operation gives a token the same bits whatever else is in the batch. Activations are
contiguous [tokens, width]: fp32 on a CPU, bf16 on a GPU. The residual is fp32 on both. Rows
from `count` on are padding: a kernel neither reads nor writes them.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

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
    Tables,
)
from redline.kernels.formats import Matrix
from redline.kernels.sampling_rows import Samples

Packed = Any  # weights in the layout of the device that packed them; has `nbytes`
Routing = Any  # has `ids` (int32) and `weights` (fp32), both [tokens, k], best expert first


class Kernels(Protocol):
    device: torch.device
    pads: bool  # tensors may be longer than their counts

    def pack(self, parts: Sequence[Matrix], *, gated: bool = False) -> Packed:
        """Repack matrices of one format and width, from any device; they stay quantized.

        The product's output holds the parts side by side. With `gated` the parts are gate and
        up, and the output is silu(gate x) * up x. Each part keeps its own scales.
        """

    def embed(self, table: Tensor, multiplier: float, batch: Batch) -> Tensor:
        """A new residual from `table` (bf16, or fp32 on a CPU).

        FEEDBACK tokens come from `tables.last_tokens`. Every token is noted in `tables.history`.
        """

    def add_norm(
        self,
        residual: Tensor,
        branch: BlockOutput | None,
        multiplier: float,
        weight: Tensor,
        eps: float,
        count: Tensor,
    ) -> Tensor:
        """Add multiplier * branch to `residual` in place; return its RMS norm times fp32 weight."""

    def sum_branch(self, branch: BlockOutput, count: Tensor) -> Tensor:
        """A branch's output as activations."""

    def gather(self, x: Tensor, reads: LogitsIndices) -> Tensor:
        """The rows `reads.tokens` of activations."""

    def matmul(self, x: Tensor, weights: Packed, count: Tensor, *, fp32: bool = False) -> Tensor:
        """x Wᵀ. With `fp32` the result is not rounded to the activations' type."""

    def matmul_aside(
        self, x: Tensor, weights: Packed, count: Tensor, fp32: bool
    ) -> Callable[[], Tensor]:
        """`matmul`, started by calling the result, beside the last product and what follows that.

        `x` is settled by then. The output's memory is taken now, before any of theirs is freed.
        """

    def matmul_branch(self, x: Tensor, weights: Packed, count: Tensor) -> BlockOutput:
        """x Wᵀ as a block's output. Only the weights decide whether a GPU leaves it in slices."""

    def score(self, x: Tensor, weights: Packed, count: Tensor) -> Tensor:
        """A router's fp32 logits. On a GPU they have a last dimension of slices, whose number only
        the weights' shape decides, and the kernels that take them add those in order.
        """

    def route(
        self,
        logits: Tensor,
        k: int,
        renormalize: bool,
        count: Tensor,
        baseline: int = 0,
        held: range | None = None,
    ) -> Routing:
        """The k largest fp32 logits, ties to the lower index, weighted by their softmax.

        The softmax is over the chosen experts if `renormalize`, and over all of them otherwise.

        A `baseline` asks for Opportunistic Expert Activation, the one result that depends on the
        batch: tokens choose only among the experts that are one of some token's `baseline` best.
        If there are fewer than k such experts, the remaining choices have id -1 and weight 0.

        So have the choices outside the experts `held` here. The others count from the first held.
        """

    def experts(self, x: Tensor, up: Packed, down: Packed, routing: Routing) -> BlockOutput:
        """down(up(x)) for each of a token's experts, where `up` is gated. Id -1 runs nothing."""

    def shared_experts(
        self,
        x: Tensor,
        up: Packed,
        down: Packed,
        routing: Routing,
        shared: SharedExpert,
        count: Tensor,
    ) -> BlockOutput:
        """`experts`, and then a shared one, which may have another format.

        Call it straight after `route`, and that straight after a product that read `x`.
        """

    def expert_layer(self, x: Tensor, layer: ExpertLayer, count: Tensor) -> BlockOutput | None:
        """The same bits as from `score`, `route` and the experts; None unless that is faster."""

    def self_attend(
        self, qkv: Tensor, rope: Rope, cache: KvPages, scale: float, batch: Batch
    ) -> Tensor:
        """Rotate [queries, keys, values], cache the last two, and attend.

        Each token attends to its row's cached positions, up to and including its own.
        """

    def store_keys(self, qkv: Tensor, rope: Rope, cache: KvPages, batch: Batch) -> None:
        """Only the caching of `self_attend`."""

    def delta_net(
        self, inputs: Tensor, gates: Tensor, weights: DeltaWeights, layer: int, state: Any
    ) -> Tensor:
        """`inputs` is [queries, keys, values, output gates], and `gates` is [decay, write].

        Both may be columns of a wider tensor. `layer` counts delta-net layers only, and `state` is
        the batch's. A row's state is zero before position 0.
        """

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
        """Score or draw one token per read, from fp32 logits / divisor.

        `rows` is int32 [rows, ROW_WORDS]. A drawn token also goes to `tables.last_tokens`. If a
        logit is not finite, the result is NOT_FINITE and `last_tokens` gets 0.

        `masks` is int32 [reads, mask_words(vocab)]. Only the reads of rows with a grammar use
        theirs, which must allow some token.
        """
