"""The operations that layers are built from. `CpuKernels` and `GpuKernels` implement them.

Every operation is batch-invariant: a token gets the same bits whatever else is in the batch.

Activations are contiguous [tokens, width], in fp32 on a CPU and bf16 on a GPU. The residual and
small weights, such as a norm's gain, are fp32 on both. `count` is an int32 [1] tensor with the
number of real rows. Later rows are padding, which a kernel neither reads nor writes.

On a GPU, each kernel starts while the one before it is still running, and reads some inputs at
once. Those inputs must be *settled*: a GEMM must have been launched since they were written.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from redline.kernels.batch import (
    Arena,
    Batch,
    BlockOutput,
    KvPages,
    LogitsIndices,
    PickedBlocks,
    SparseCache,
    Tables,
)
from redline.kernels.formats import Matrix
from redline.kernels.host_table import HostTable, PlacedTable
from redline.kernels.layer_weights import (
    Compression,
    DeltaWeights,
    HyperConnectionWeights,
    LatentNorms,
    MoeWeights,
    Rope,
    ScoredRouter,
    SharedExpert,
)
from redline.kernels.sampling_rows import Samples
from redline.spec.layers.cache import Ring

Packed = Any  # weights in the layout of the device that packed them; has `nbytes`, `takes_fp8`
Routing = Any  # has `ids` (int32) and `weights` (fp32), both [tokens, k], best expert first
HcCoefficients = Any  # a hyper-connection's write and mix coefficients, in the device's own form

# What a layer passes to `Kernels.prepare`. Embedding, GEMMs and sampling are always ready.
Operation = Literal[
    "add_norm",  # and `hc_norm`
    "gqa",  # `gqa_attend` and `store_kv`
    "sigmoid_gate",  # `Rope.gated` and `SharedExpert.logits`
    "delta_net",
    "mla",  # `store_latents` and `mla_attend`
    "compressed_attention",  # `store_latents`, `compressed_attend` and `store_rings`
    "compressor",  # `store_latents` with `pooled`, and `store_rings`
    "indexer",  # `index_topk`
    "moe",  # `route`, `experts` and `shared_experts`
    "scored_routing",  # `route_scored`
    "hyper_connections",  # `hc_mix`
    "gated_residual",  # `write_streams`, `activate_streams` and `read_streams`
    "block_index",  # `index_blocks` and `store_rings`
    "ngram",  # `embed_ngrams`, `gate_ngrams`, `add_ngrams` and `store_rings`
]


class Kernels(Protocol):
    """One device's operations. A worker makes one instance, and its layers call it at every step.

    While the model loads, layers call `prepare` and `pack`. Nothing is compiled during a step.
    """

    device: torch.device
    pads: bool  # whether tensors may have more rows than their counts

    def prepare(self, *operations: Operation) -> None:
        """Declares that the model will call these operations. A CPU compiles them now."""

    def pack(
        self, parts: Sequence[Matrix], *, gated: bool = False, limit: float = math.inf
    ) -> Packed:
        """Repacks matrices of one format and width, from any device. They stay quantized.

        The GEMM's output holds the parts side by side, and each part keeps its own scales. With
        `gated`, the parts are gate and up, and the output is SwiGLU: silu(gate x) * up x. Before
        that, gate x is capped at `limit`, and up x is clamped to ±`limit`.
        """

    # Embedding and norms

    def embed(self, table: Tensor, multiplier: float, batch: Batch) -> Tensor:
        """A new residual, looked up in `table` (bf16, or fp32 on a CPU).

        A FEEDBACK token is taken from `tables.last_tokens`. Every token is recorded in
        `tables.history`.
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
        """Adds multiplier * branch to `residual` in place; returns its RMS norm times `weight`."""

    def sum_block_output(self, branch: BlockOutput, count: Tensor) -> Tensor:
        """Adds up the parts of a block's output, and returns plain activations."""

    def gather(self, x: Tensor, reads: LogitsIndices) -> Tensor:
        """The rows `reads.tokens` of the activations `x`."""

    # GEMMs

    def gemm(self, x: Tensor, weights: Packed, count: Tensor, *, fp32: bool = False) -> Tensor:
        """x Wᵀ. With `fp32` the result is not rounded to the activations' type.

        If `count` has a range of prompt tokens (`has_prompt_range`) and the weights `takes_fp8`,
        those tokens are first rounded as in `reference.in_fp8`. The other GEMMs do the same, except
        for `batched_gemm` and those with an fp32 result.
        """

    def gemm_overlapped(
        self, x: Tensor, weights: Packed, count: Tensor, fp32: bool
    ) -> Callable[[], Tensor]:
        """Returns a function that launches `gemm` without waiting for the kernels before it.

        The GEMM runs beside the previous GEMM and whatever followed that, so `x` must be settled
        at the launch. The output is allocated now, so that it cannot reuse their memory.
        """

    def gemm_block_output(self, x: Tensor, weights: Packed, count: Tensor) -> BlockOutput:
        """x Wᵀ as a block's output. A GPU may split K, by the weights' shape and format alone."""

    def batched_gemm(
        self, x: Tensor, weights: Packed, count: Tensor, settles: bool = True
    ) -> Tensor:
        """Cuts each token into equal parts, and multiplies part i by stacked matrix i.

        A matrix that is narrower than its part takes the part's first columns. Without `settles`,
        the next kernel may start earlier, and this launch does not count as a GEMM that settles.
        """

    # MoE

    def router_logits(self, x: Tensor, weights: Packed, count: Tensor) -> Tensor:
        """A router's fp32 logits.

        On a GPU they have a last dimension of split-K slices, which the kernels that take them add
        in order. Only the weights' shape decides the number of slices.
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
        """Chooses the k largest fp32 logits, ties to the lower index, and weights them by softmax.

        The softmax is over the chosen experts if `renormalize`, and over all of them otherwise.

        A `baseline` asks for Opportunistic Expert Activation, the one result that depends on the
        batch: tokens choose only among the experts that are one of some token's `baseline` best.
        If there are fewer than k such experts, the remaining choices have id -1 and weight 0.

        `held` is the range of experts on this rank. A choice outside it also has id -1 and weight
        0, and the other ids count from the start of the range.
        """

    def route_scored(
        self,
        logits: Tensor,
        router: ScoredRouter,
        batch: Batch,
        baseline: int = 0,
        held: range | None = None,
    ) -> Routing:
        """Like `route`, but a weight is the expert's score, without the bias, times the scale."""

    def experts(self, x: Tensor, up: Packed, down: Packed, routing: Routing) -> BlockOutput:
        """down(up(x)) for each of a token's experts, where `up` is gated. Id -1 runs nothing.

        If the routing's count had a range of prompt tokens, both GEMMs round those to FP8.
        """

    def shared_experts(
        self,
        x: Tensor,
        up: Packed,
        down: Packed,
        routing: Routing,
        shared: SharedExpert,
        count: Tensor,
    ) -> BlockOutput:
        """Runs `experts` and a shared expert, which may have another weight format.

        The two launches before it must be a GEMM that read `x`, and then the routing.
        """

    def moe_single_token(
        self, x: Tensor, layer: MoeWeights, count: Tensor, batch: Batch | None = None
    ) -> BlockOutput | None:
        """A whole MoE layer in one launch, or None where that is impossible or no faster.

        The bits are those of `router_logits`, `route` and the experts, called one by one. Only hash
        routing needs the `batch`.
        """

    # GQA and gated delta net

    def gqa_attend(
        self,
        qkv: Tensor,
        rope: Rope,
        cache: KvPages,
        scale: float,
        batch: Batch,
        picks: PickedBlocks | None = None,
    ) -> Tensor:
        """Applies rope to [queries, keys, values], caches the keys and values, and attends.

        Each token attends to its request's cached positions, up to and including its own, or
        to those of them that `picks` leaves. A GPU then needs the lists of `work.picked_lists`.
        """

    def store_kv(self, qkv: Tensor, rope: Rope, cache: KvPages, batch: Batch) -> None:
        """Writes the KV cache as `gqa_attend` does, without attending."""

    def delta_net(
        self,
        inputs: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        layer: int,
        state: Any,
        wide_gates: Tensor | None = None,
    ) -> Tensor:
        """`inputs` is [queries, keys, values, output gates], and `gates` is [decay, write].

        Both may be columns of a wider tensor. `layer` counts delta-net layers only, and `state` is
        `batch.state`. A request's state is zero before position 0.

        With a decay for each channel, the decay and output gates are in `wide_gates` instead, in
        that order.
        """

    # MLA and compressed attention. A GPU has these only at the widths of the published models.
    # They work from each token's row and position and from the page tables, and know no spans.
    # Their rope rotates adjacent pairs, by `rotations` [positions, dims]: cosines, then sines.

    def locate_tokens(self, batch: Batch) -> Tensor:
        """int32 [cache slots]: at each token's slot, its index in the batch; elsewhere, anything.

        Kernels take the result as `slot_tokens`, which must be settled. It tells them whether a
        position is part of this step, or must be read from a ring.
        """

    def store_latents(
        self,
        x: Tensor,
        norms: LatentNorms,
        rotations: Tensor,
        cache: SparseCache,
        batch: Batch,
        pooled: Sequence[tuple[Tensor, Compression]] = (),
        slot_tokens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, list[tuple[Ring, Tensor]]]:
        """`x` is [query latent, KV row] and maybe an index key. All three are normed.

        The KV row's end and the key's start are rotated, and both are cached. A layer with a
        sliding window may still need its ring as it is, and then the rows wait for `store_rings`.

        `pooled` has the inputs and weights of the compressors in `LayerCache.compressed`. Each
        stores an entry for every token that ends a block; `ops/compressor/reference.py` has the
        maths. Its inputs are fp32 [values, logits], and may be columns of a wider tensor.

        Returns the query's latent; with a sliding window, the rows in the cache's format; and what
        is left for `store_rings`.
        """

    def index_blocks(
        self,
        heads: Tensor,
        rope: Rope,
        keys: SparseCache,
        tail: SparseCache,
        slot_tokens: Tensor,
        batch: Batch,
    ) -> Tensor:
        """`heads` is fp32 [index queries, raw key]. Returns the queries, normed and rotated.

        A token that ends a block stores the block's key in `keys`. Raw keys from earlier steps are
        read from the `key_tail` of `tail`. `ops/block_index/reference.py` has the maths.
        """

    def index_topk(
        self,
        queries: Tensor,
        weights: Tensor,
        k: int,
        rotations: Tensor,
        cache: SparseCache,
        batch: Batch,
        fresh_keys: bool = False,
    ) -> Tensor:
        """The picks, int32 [tokens, k]: the best visible entries in order of position, then -1.

        Position p sees (p + 1) // ratio entries. A score is Σ weight * relu(query · key) over the
        heads, and a tie goes to the earlier entry. A query is rotated as its keys were: at its
        start, or at its end if they are compressed. `weights` is fp32. The keys must be settled,
        but with `fresh_keys` only those of earlier steps.
        """

    def mla_attend(
        self,
        absorbed: Tensor,
        queries: Tensor,
        picks: Tensor,
        scale: float,
        rotations: Tensor,
        cache: SparseCache,
        batch: Batch,
        pool: int = 1,
        picked_at: Tensor | None = None,
    ) -> Tensor:
        """MLA over the picked cache rows. The cache must be settled.

        A head's query is its part of `absorbed`, then the rotated end of its part of `queries`.
        A cache row is the key, and without its rotated end it is the value.

        A pick stands for `pool` consecutive rows. The rows after the last whole pool always count.
        With `picked_at`, each token sees the rows that its picks gave that earlier position.
        """

    def compressed_attend(
        self,
        queries: Tensor,
        rows: Tensor,
        picks: Tensor | None,
        sinks: Tensor,
        window: int,
        eps: float,
        scale: float,
        rotations: Tensor,
        cache: SparseCache,
        slot_tokens: Tensor,
        batch: Batch,
    ) -> Tensor:
        """One softmax over a head's sink, the sliding window and the compressed entries.

        Without `picks`, all visible entries count. A query is RMS-normed and its end is rotated.
        A cache row is both key and value, so the result's end is rotated back. `rows` are this
        step's, from `store_latents`. They and the cache must be settled, but not the picks. With
        `batch.block`, a token's window ends at the last token of its block.
        """

    def store_rings(
        self, rings: Sequence[tuple[Ring, Tensor]], arena: Arena, slot_tokens: Tensor, batch: Batch
    ) -> None:
        """Makes the snapshots that are due, and then writes the step's rows into their rings.

        Call it after everything that reads those rings in this step.
        """

    # Hyper-connections, where the residual is several fp32 streams side by side

    def hc_expand(self, x: Tensor, streams: int, base: Tensor | None, count: Tensor) -> Tensor:
        """fp32 [tokens, streams * hidden]: fp32 `x` in each stream, added to `base` in place."""

    def hc_mix(
        self,
        streams: Tensor,
        written: tuple[BlockOutput, HcCoefficients] | None,
        weights: HyperConnectionWeights | None,
        count: Tensor,
    ) -> tuple[Tensor, HcCoefficients]:
        """Writes a block's output into the streams, in place, and reads the next block's input.

        Returns that input, normed, and the coefficients to pass back in `written` with the next
        block's output. By then they and the streams must be settled.
        `ops/hyper_connections/reference.py` has the maths.
        """

    def hc_norm(
        self, streams: Tensor, hidden: int, gain: Tensor, eps: float, count: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The normed streams, as activations [tokens * streams, hidden]; and their count.

        An RMS norm covers `len(gain)` values, which are one stream or all of them.
        """

    # Qwen4's gated residual of `n` streams; `ops/gated_residual/reference.py` has the maths

    def write_streams(
        self,
        streams: Tensor,
        n: int,
        written: tuple[BlockOutput, Tensor] | None,
        gain: Tensor | None,
        eps: float,
        count: Tensor,
    ) -> Tensor:
        """Adds a block's output to each stream in place, by fp32 weights [tokens, n].

        With a `gain`, it returns the streams' RMS norms side by side. If there is an output, the
        streams and the weights must be settled.
        """

    def activate_streams(
        self, logits: Tensor, n: int, rank: int, count: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns `rank` activations, and from the other logits the weights for `write_streams`.

        The logits are fp32, and may be those of `router_logits`.
        """

    def read_streams(self, normed: Tensor, gates: Tensor, n: int, count: Tensor) -> Tensor:
        """The mean over the streams of `normed`, which must be settled, times sigmoid(gates)."""

    def gate_streams(
        self, normed: Tensor, logits: Tensor, up: Packed, n: int, count: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """A block's input and its write weights in fewer launches, or None in a large step.

        The bits are those of `activate_streams`, a GEMM by `up` and `read_streams`.
        """

    # N-gram embeddings; `ops/ngram/reference.py` has the maths

    def place_table(self, table: HostTable) -> PlacedTable:
        """Lets the device read the table where it is. Nothing is copied."""

    def embed_ngrams(self, table: PlacedTable, eos: int, batch: Batch) -> Tensor:
        """Each head's row, side by side. The ids are those that `embed` put in the history."""

    def gate_ngrams(
        self, queries: Tensor, projected: Tensor, gain: Tensor, eps: float, count: Tensor
    ) -> Tensor:
        """`queries` are the normed streams, and `projected` is [a key for each stream, value].

        An fp32 row of the result has the value, each stream's gate, and for each stream the factor
        that turns the value into its gated value's norm.
        """

    def add_ngrams(
        self,
        streams: Tensor,
        n: int,
        rows: Tensor,
        taps: Tensor,
        dilation: int,
        cache: SparseCache,
        slot_tokens: Tensor,
        batch: Batch,
    ) -> None:
        """Adds to the streams in place. `taps` is [taps, n * hidden], the newest token's last.

        `rows` come from `gate_ngrams`, and those of earlier steps from the layer's `ngram_tail`.
        """

    # Sampling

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
        """Samples a token, or scores a given one, for each row of fp32 logits / divisor.

        `rows` holds the requests' parameters, as int32 [rows, ROW_WORDS]. A sampled token also
        goes to `tables.last_tokens`. If a logit is not finite, the result is NOT_FINITE and
        `last_tokens` gets 0.

        `masks` is int32 [reads, mask_words(vocab)]. Only a request with a grammar uses its mask,
        which must allow some token.
        """
