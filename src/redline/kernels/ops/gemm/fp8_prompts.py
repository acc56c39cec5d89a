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
from redline.kernels.token_sizes import generated_group_size

_MAGNITUDES_BYTES = 3072  # sizeof(Magnitudes) in fp8_few.cuh
_MAX_STAGES = 16
_JOINED = 64  # with up to this many tokens on average, an expert usually has one group


class Fp8Tile(NamedTuple):
    """The defines of fp8_gemm.cu that size an item and a stage. They change no result."""

    warps: int
    tiles: int
    group: int
    depth: int = 1

    @property
    def rows(self) -> int:
        return self.warps * self.tiles * 16

    @property
    def stage_bytes(self) -> int:
        """A stage has the tokens, the weights, the scales of both, and two barriers."""
        return self.depth * ((self.group + self.rows) * 128 + 4 * self.group + self.rows // 4) + 16


def dense_tile(gemm: GemmShape, card: Card) -> Fp8Tile:
    """The smallest tile that gives an SM at most one item."""
    largest = 2 * generated_group_size(card)
    for tile in Fp8Tile(4, 1, 32, 2), Fp8Tile(4, 1, 64, 2), Fp8Tile(8, 1, largest):
        items = -(-gemm.tokens // tile.group) * -(-gemm.rows // tile.rows)
        if items <= card.sm_count and gemm.k % (128 * tile.depth) == 0:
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
        self._newest_input = None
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
        card, strips = self._runtime.card, weights.pieces.flatten(0, 1).flatten(1)
        quantizes = lists is not None and weights.gated
        sources_bytes = 6 * tile.group + 8  # sizeof(Sources) in fp8_gemm.cu
        beside_ring = quantizes * _MAGNITUDES_BYTES + QUEUE_BYTES + sources_bytes
        stages = min(_MAX_STAGES, (card.shared_bytes - beside_ring) // tile.stage_bytes)
        keep_in_l2 = gemm.tokens * gemm.choices > (_JOINED * gemm.experts or tile.group)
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
            ROUTED=lists is not None,
            QUANTIZES=quantizes,
        )
        maps = (
            TensorMap.of(strips, tile.rows // 16, PIECE_BYTES[weights.format]),
            TensorMap.of(quantized, tile.group, 128, swizzled=True),
            TensorMap.of(x, tile.group // 2, 128, swizzled=True),
        )
        self._runtime.launch(
            build,
            card.sm_count,
            *(maps, weights.scales, x, quantized, y, count, *(lists or (None, None))),
            *(next(self._counters), weights.tiles, gemm.k, gemm.choices, weights.k // gemm.k),
            *(lists[1].shape[1] if lists else 0, keep_in_l2, float(weights.limit or 0)),
            shared=stages * tile.stage_bytes + beside_ring,
        )
