"""Launches fp8_gemm.cu, for FP8 weights in a step with prompt tokens."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Card, Runtime, TensorMap
from redline.kernels.ops.gemm import activations
from redline.kernels.ops.gemm.packing import PIECE_BYTES, Tiled
from redline.kernels.ops.gemm.tiles import QUEUE_BYTES, GemmShape
from redline.kernels.ops.routing.gpu import Groups
from redline.kernels.token_sizes import largest_prompt_group

_MAX_STAGES = 16
_MAGNITUDES_BYTES = 3072  # at least sizeof(Magnitudes) in fp8_few.cuh


class Fp8Tile(NamedTuple):
    """The defines of fp8_gemm.cu that size an item and a stage. They change no result."""

    warps: int
    tiles: int
    group: int
    depth: int = 1

    @property
    def rows(self) -> int:
        return self.warps * self.tiles * 16

    def stage_bytes(self, routed: bool) -> int:
        """A stage has the tokens, the weights, the scales of both, and two barriers."""
        lines = self.group + 32 * (routed and self.group != 96)  # `lines_for` in group_kinds.cuh
        return self.depth * ((lines + self.rows) * 128 + 4 * self.group + self.rows // 4) + 16


def dense_tile(gemm: GemmShape, card: Card) -> Fp8Tile:
    """The smallest tile that gives an SM at most one item, or else the largest."""
    largest = max(32, min(largest_prompt_group(card), gemm.tokens))
    for warps, group in (4, 32), (4, min(64, largest)), (8, largest):
        tile = Fp8Tile(warps, 1, group, 2 if group <= 64 and gemm.k % 256 == 0 else 1)
        if -(-gemm.tokens // group) * -(-gemm.rows // tile.rows) <= card.sm_count:
            return tile
    return Fp8Tile(8, 2, largest)


class Fp8Prompts:
    """Launches dense GEMMs and experts, with tiles that need no tuning."""

    def __init__(self, runtime: Runtime, counters: Iterator[Tensor]) -> None:
        self._runtime, self._counters = runtime, counters
        # An overlapped GEMM may start while the newest dense one runs, so its output must not get
        # the memory of that one's quantized input.
        self._newest_input: Tensor | None = None

    def dense(self, gemm: GemmShape, x: Tensor, weights: Tiled, count: Tensor, y: Tensor) -> None:
        self._newest_input = None  # so that the next one can have its memory
        self._newest_input = quantized = activations.quantized(self._runtime, x, count)
        tile = dense_tile(gemm, self._runtime.card)
        self._launch(gemm, tile, x, quantized, weights, y, count, None)

    def experts(
        self, x: Tensor, up: tuple[GemmShape, Tiled], down: tuple[GemmShape, Tiled], routing: Groups
    ) -> Tensor:
        assert routing.kinds is not None
        quantized = activations.quantized(self._runtime, x, routing.kinds)
        slots = routing.ids.numel()
        inner, y = (x.new_empty(slots, columns) for columns in (down[1].k, down[1].tiles * 16))
        tile, count, lists = Fp8Tile(8, 2, 2 * routing.size), routing.count, routing.lists
        self._launch(up[0], tile, x, quantized, up[1], inner, count, lists)
        self._launch(down[0], tile, inner, inner, down[1], y, count, lists)
        return y[:, : down[1].outputs]

    def _launch(
        self,
        gemm: GemmShape,
        tile: Fp8Tile,
        x: Tensor,
        quantized: Tensor,
        weights: Tiled,
        y: Tensor,
        count: Tensor,
        lists: tuple[Tensor, Tensor] | None,
    ) -> None:
        card, routed = self._runtime.card, lists is not None
        quantizes, stage_bytes = routed and weights.gated, tile.stage_bytes(routed)
        sources_bytes = 6 * tile.group + 16  # sizeof(Sources) in fp8_gemm.cu
        beside_ring = quantizes * _MAGNITUDES_BYTES + QUEUE_BYTES + sources_bytes
        stages = min(_MAX_STAGES, (card.shared_bytes - beside_ring) // stage_bytes)
        build = kernel(
            "ops/gemm/fp8_gemm.cu",
            (tile.warps + 4) * 32,
            FORMAT=list(PIECE_BYTES).index(weights.format),
            **gemm.output.defines,
            WGMMA=card.has_wgmma,
            WARPS=tile.warps,
            TILES=tile.tiles,
            GROUP=tile.group,
            DEPTH=tile.depth,
            STAGES=stages,
            ROUTED=routed,
            QUANTIZES=quantizes,
        )
        strips = weights.pieces.flatten(0, 1).flatten(1)
        box_tokens = min(tile.group, len(x))  # a box that reaches past the last row is slow
        maps = (
            TensorMap.of(strips, tile.rows // 16, PIECE_BYTES[weights.format]),
            TensorMap.of(quantized, box_tokens, 128, swizzled=True),
            TensorMap.of(x, tile.group // 2, 128, swizzled=True),
        )
        capacity, keep_in_l2 = lists[1].shape[1] if lists else box_tokens, gemm.tokens > tile.group
        self._runtime.launch(
            build,
            card.sm_count,
            *(maps, weights.pieces, weights.scales, x, quantized, y, count),
            *(*(lists or (None, None)), next(self._counters), weights.tiles, gemm.k, gemm.choices),
            *(weights.k // gemm.k, capacity, keep_in_l2, float(weights.limit or 0)),
            shared=stages * stage_bytes + beside_ring,
        )
