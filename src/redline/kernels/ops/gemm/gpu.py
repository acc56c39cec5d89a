"""Launches the GEMMs of dense layers and of experts, and chooses the kernel for each."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput, has_prompt_range
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.layer_weights import SharedExpert
from redline.kernels.ops.gemm.fp8_prompts import Fp8Prompts
from redline.kernels.ops.gemm.l2_prefetch import Prefetch, PrefetchOrder
from redline.kernels.ops.gemm.packing import Tiled
from redline.kernels.ops.gemm.tiles import GemmShape, Output, Tile, cycles_per_kib, untuned_tile
from redline.kernels.ops.gemm.wide import is_wide, launch_wide
from redline.kernels.ops.routing.gpu import Groups
from redline.kernels.token_sizes import nominal_tokens
from redline.spec.weight_formats import takes_fp8_inputs

_PREFETCH_MAX_TOKENS = 128  # larger steps prefetch no weights
_COUNTERS = 8  # work-item counters; more than the number of GEMMs that can overlap


def dense_shape(weights: Tiled, tokens: int, fp32: bool = False, slices: int = 1) -> GemmShape:
    """The key for a dense GEMM's tile. Split-K slices count as more rows, which fill SMs alike."""
    output = Output.GATED if weights.gated else Output.FLOAT if fp32 else Output.PLAIN
    output = output if weights.limit is None else Output.LIMITED
    rows, k = weights.tiles * 16 * slices, weights.k // slices
    return GemmShape(weights.format, output, rows, k, nominal_tokens(tokens))


def expert_shape(weights: Tiled, routing: Groups) -> GemmShape:
    tokens, choices = routing.ids.shape
    return dense_shape(weights, tokens)._replace(
        experts=weights.experts, choices=choices, group=routing.size
    )


class GemmLauncher:
    """Launches every GEMM of one GPU.

    It owns the tile for each `GemmShape`, the counters of the kernel's work queue, and the order in
    which weights are prefetched. A tile affects only speed, so `tuning` may replace one at any time
    before the graphs are captured.
    """

    def __init__(self, runtime: Runtime, tuned: Mapping[GemmShape, Tile]) -> None:
        self._runtime, self._tuned = runtime, tuned
        self.tiles = dict(tuned)  # a shape without a tuned tile gets one at first use
        counters = torch.zeros(_COUNTERS, 32, dtype=torch.int32, device=runtime.device)
        self.prefetch_order = PrefetchOrder()
        self._counters = itertools.cycle(counters.unbind())
        self._fp8_prompts = Fp8Prompts(runtime, self._counters)
        self.free_order = False  # only for measuring what exactness costs; see ordered_split_k.cuh
        self.shapes: list[GemmShape] | None = None  # while profiling, this records every GEMM
        # While tuning, this records each launch of gemm.cu, with a function that repeats it.
        self.trace: list[tuple[GemmShape, Callable[[], Tensor]]] | None = None

    def dense(
        self, x: Tensor, weights: Tiled, count: Tensor, fp32: bool, slices: int = 1
    ) -> Tensor:
        """With several split-K `slices`, a token gets one output row for each."""
        self.prefetch_order.record_next(weights, slices)
        gemm = dense_shape(weights, len(x), fp32, slices)
        prefetch = self.prefetch_order.record_launch(weights)
        return self._launch(gemm, x, weights, count, None, prefetch)

    def overlapped(
        self, x: Tensor, weights: Tiled, count: Tensor, fp32: bool
    ) -> Callable[[], Tensor]:
        gemm = dense_shape(weights, len(x), fp32)
        y = _output(gemm, x, weights, len(x))
        return partial(self._launch, gemm, x, weights, count, None, None, True, y)

    def batched(self, x: Tensor, weights: Tiled, count: Tensor, settles: bool = True) -> Tensor:
        """See `Kernels.batched_gemm`."""
        self.prefetch_order.record_next(weights)
        gemm = dense_shape(weights, len(x))
        gemm = gemm._replace(rows=gemm.rows * weights.experts)
        prefetch = self.prefetch_order.record_launch(weights)
        y = self._launch(gemm, x, weights, count, None, prefetch, settles=settles)
        return y.reshape(len(x), -1)

    def experts(self, x: Tensor, up: Tiled, down: Tiled, routing: Groups) -> BlockOutput:
        if routing.kinds is not None:
            self.prefetch_order.record_launch(down)
            first, second = (self._record(expert_shape(each, routing)) for each in (up, down))
            values = self._fp8_prompts.experts(x, (first, up), (second, down), routing)
            return BlockOutput(values, routing.weights)
        # The first GEMM leaves its rows sorted by expert, and the second puts them back in order.
        inner = self._routed(x, up, routing, None)
        values = self._routed(inner, down, routing, self.prefetch_order.record_launch(down))
        return BlockOutput(values, routing.weights)

    def shared_experts(
        self,
        x: Tensor,
        up: Tiled,
        down: Tiled,
        routing: Groups,
        shared: SharedExpert,
        count: Tensor,
    ) -> BlockOutput:
        """The shared expert's GEMMs overlap those of the router and the routed experts.

        Their outputs must not reuse memory that those kernels still use. That holds because none of
        it is freed before this method returns.
        """

        def launch_shared(x: Tensor, weights: Tiled, prefetch: Prefetch | None) -> Tensor:
            gemm = dense_shape(weights, len(x))
            return self._launch(gemm, x, weights, count, None, prefetch, overlapped=True)

        self.prefetch_order.record_next(shared.up)
        if routing.kinds is not None:
            shared_inner = launch_shared(x, shared.up, None)
            # Its output is allocated first, because `experts` frees memory that is still in use.
            start_down = self.overlapped(shared_inner, shared.down, count, False)
            values = self.experts(x, up, down, routing).values
            shared_values = start_down()
        elif routing.lists is None:  # so few tokens that the experts leave half the GPU idle
            inner = self._routed(x, up, routing, None)
            shared_inner = launch_shared(x, shared.up, None)
            values = self._routed(inner, down, routing, self.prefetch_order.record_launch(down))
            shared_values = launch_shared(shared_inner, shared.down, None)
        else:
            shared_inner = launch_shared(x, shared.up, Prefetch(weakref.ref(shared.down)))
            inner = self._routed(x, up, routing, None)
            shared_values = launch_shared(shared_inner, shared.down, None)
            values = self._routed(inner, down, routing, self.prefetch_order.record_launch(down))
        return BlockOutput(values, routing.weights, shared_values, shared.logits)

    def _routed(
        self, x: Tensor, weights: Tiled, routing: Groups, prefetch: Prefetch | None
    ) -> Tensor:
        gemm = expert_shape(weights, routing)
        return self._launch(gemm, x, weights, routing.count, routing, prefetch)

    def _launch(
        self,
        gemm: GemmShape,
        x: Tensor,
        weights: Tiled,
        count: Tensor,
        routing: Groups | None,
        prefetch: Prefetch | None,
        overlapped: bool = False,
        y: Tensor | None = None,
        settles: bool = True,
    ) -> Tensor:
        """Chooses among the three kernels."""
        slices = weights.k // gemm.k * (weights.experts if routing is None else 1)
        assert x.is_contiguous() and x.dtype == torch.bfloat16 and x.shape[1] // slices >= gemm.k
        rows = len(x) if routing is None else routing.ids.numel()
        y = _output(gemm, x, weights, rows * slices) if y is None else y
        self._record(gemm)
        if routing is None and _quantizes(gemm, weights, count):
            self._fp8_prompts.dense(gemm, x, weights, count, y)
        elif is_wide(gemm, self._runtime.card):
            launch_wide(self._runtime, gemm, x, weights, count, y, next(self._counters), overlapped)
        else:
            self._tiled(gemm, x, weights, count, routing, prefetch, overlapped, y, settles)
        return y if y.shape[1] == weights.outputs else y[:, : weights.outputs]

    def _record(self, gemm: GemmShape) -> GemmShape:
        if self.shapes is not None:
            self.shapes.append(gemm)
        return gemm

    def _tiled(
        self,
        gemm: GemmShape,
        x: Tensor,
        weights: Tiled,
        count: Tensor,
        routing: Groups | None,
        prefetch: Prefetch | None,
        overlapped: bool,
        y: Tensor,
        settles: bool,
    ) -> None:
        card, k_splits = self._runtime.card, weights.k // gemm.k
        slices = k_splits * (weights.experts if routing is None else 1)
        rows, x_pitch = len(y) // slices, x.shape[1] // slices
        if gemm not in self.tiles:
            self.tiles[gemm] = untuned_tile(gemm, card, self._tuned)
        tile = self.tiles[gemm]
        if self.trace is not None:
            again = partial(self._launch, gemm, x, weights, count, routing, None)
            self.trace.append((gemm, again))
        lists: tuple[Tensor | None, ...] = None, None, None
        if routing is None:
            groups = -(-rows // tile.tokens)
        elif routing.lists is None:
            groups, lists = rows, (None, None, routing.ids)
        else:
            groups, lists = len(routing.lists[0]), (*routing.lists, None)
        row_blocks = -(-weights.tiles * 16 // tile.rows) * slices
        blocks = min(groups * row_blocks, tile.blocks * card.sm_count)
        keep_in_l2 = rows > tile.tokens * max(1, gemm.experts)
        prefetch_mib = tile.send if gemm.tokens <= _PREFETCH_MAX_TOKENS else 0
        self._runtime.launch(
            tile.build(gemm, self.free_order),
            blocks,
            *(weights.pieces, weights.scales, x, y, count, *lists, next(self._counters)),
            *(weights.tiles, gemm.k, gemm.choices, slices, k_splits, x_pitch),
            *(float(weights.limit or 0), keep_in_l2, overlapped, tile.stages),
            cycles_per_kib(tile.pace, blocks),
            (prefetch or Prefetch()).to_struct(prefetch_mib, tile.part),
            settles,
            shared=tile.shared_bytes(gemm.format),
        )


def _quantizes(gemm: GemmShape, weights: Tiled, count: Tensor) -> bool:
    """Whether a dense GEMM multiplies prompt tokens in FP8; see `Kernels.gemm`."""
    plain = weights.experts == 1 and gemm.output != Output.FLOAT
    return plain and has_prompt_range(count) and takes_fp8_inputs(gemm.format, gemm.k)


def _output(gemm: GemmShape, x: Tensor, weights: Tiled, rows: int) -> Tensor:
    dtype = torch.float32 if gemm.output == Output.FLOAT else x.dtype
    return x.new_empty(rows, weights.tiles * (8 if weights.gated else 16), dtype=dtype)
