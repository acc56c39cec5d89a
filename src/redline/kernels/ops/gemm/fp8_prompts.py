"""Launches quantize.cu and fp8_gemm.cu, for FP8 weights in a step with prompt tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime, TensorMap
from redline.kernels.ops.gemm.packing import PIECE_BYTES, Tiled
from redline.kernels.ops.gemm.tiles import QUEUE_BYTES, GemmShape
from redline.kernels.ops.routing.gpu import Groups

_THREADS, _QUANTIZE_THREADS = 384, 256
_GROUP = 128  # the most prompt tokens in an item
_BUSY_SHARE = 0.45  # dense items have 256 rows if they then occupy this share of the SMs
_JOINED = 32  # with up to this many tokens, an expert has one group, whatever their kinds
_MAGNITUDES_BYTES = 2048  # sizeof(Magnitudes) in fp8_few.cuh


class Fp8Prompts:
    """A dense GEMM takes two launches, and a layer's experts three. No tile needs tuning."""

    def __init__(self, runtime: Runtime, counters: Iterator[Tensor]) -> None:
        self._runtime, self._counters = runtime, counters

    def dense(self, gemm: GemmShape, x: Tensor, weights: Tiled, count: Tensor, y: Tensor) -> None:
        quantized = self._quantize(x, count, weights.k // gemm.k)
        items = -(-len(x) // _GROUP) * -(-gemm.rows // 256)
        tiles = 2 if items > _BUSY_SHARE * self._runtime.card.sm_count else 1
        self._launch(gemm, x, quantized, weights, y, count, None, tiles)

    def experts(
        self, x: Tensor, up: tuple[GemmShape, Tiled], down: tuple[GemmShape, Tiled], routing: Groups
    ) -> Tensor:
        assert routing.kinds is not None
        quantized, slots = self._quantize(x, routing.kinds, 1), routing.ids.numel()
        inner, y = (x.new_empty(slots, columns) for columns in (down[1].k, down[1].tiles * 16))
        self._launch(up[0], x, quantized, up[1], inner, routing.count, routing.lists)
        self._launch(down[0], inner, inner, down[1], y, routing.count, routing.lists)
        return y[:, : down[1].outputs]

    def _quantize(self, x: Tensor, count: Tensor, slices: int) -> Tensor:
        assert x.is_contiguous() and x.dtype == torch.bfloat16
        y, threads = torch.empty_like(x), _QUANTIZE_THREADS
        chunks = 4 if x.numel() > 2**21 else 2  # of eight columns, for each thread
        blocks = -(-x.numel() // (8 * chunks * threads))
        build = kernel("ops/gemm/quantize.cu", threads, THREADS=threads, CHUNKS=chunks)
        self._runtime.launch(build, blocks, x, y, count, x.shape[1] // slices, slices)
        return y

    def _launch(
        self,
        gemm: GemmShape,
        x: Tensor,
        quantized: Tensor,
        weights: Tiled,
        y: Tensor,
        count: Tensor,
        lists: tuple[Tensor, Tensor] | None,
        tiles: int = 2,
    ) -> None:
        card, strips = self._runtime.card, weights.pieces.flatten(0, 1).flatten(1)
        # A stage has the tokens, the weights, the scales of both, and two barriers.
        stage_bytes = (_GROUP + 128 * tiles) * 128 + 4 * (_GROUP + 8 * tiles) + 16
        quantizes = lists is not None and weights.gated
        beside_ring = quantizes * _MAGNITUDES_BYTES + QUEUE_BYTES
        stages = (card.shared_bytes - beside_ring) // stage_bytes
        keep_in_l2 = gemm.tokens * gemm.choices > (_JOINED * gemm.experts or _GROUP)
        build = kernel(
            "ops/gemm/fp8_gemm.cu",
            _THREADS,
            FORMAT=list(PIECE_BYTES).index(weights.format),
            **gemm.output.defines,
            WGMMA=card.has_wgmma,
            TILES=tiles,
            STAGES=stages,
            ROUTED=lists is not None,
            QUANTIZES=quantizes,
        )
        self._runtime.launch(
            build,
            card.sm_count,
            TensorMap.of(strips, 8 * tiles, PIECE_BYTES[weights.format]),
            TensorMap.of(quantized, _GROUP, 128, swizzled=True),
            *(weights.scales, x, quantized, y, count, *(lists or (None, None))),
            *(next(self._counters), weights.tiles, gemm.k, gemm.choices, weights.k // gemm.k),
            *(lists[1].shape[1] if lists else 0, keep_in_l2, float(weights.limit or 0)),
            shared=stages * stage_bytes + beside_ring,
        )
