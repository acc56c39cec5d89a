"""How a GEMM is divided among blocks and warps. A tile changes the speed, never a result.

The fields of `GemmShape` and `Tile` are the columns of stored tables, so they keep their names and
their order.
"""

import itertools
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from redline.kernels.cuda.compiler import Kernel, kernel
from redline.kernels.cuda.runtime import Card
from redline.kernels.ops.gemm.packing import PIECE_BYTES
from redline.spec.cost.floor import uniform_experts
from redline.spec.weight_formats import FORMATS, INT4_FORMATS, WeightFormat

_MAX_STAGES = 16
# Warps per block, and 16-row tiles per warp.
_SHAPES = (1, 1), (2, 1), (4, 1), (4, 2), (8, 1), (8, 2)
# Extra shapes for small steps, which are tried if they give nearly every SM exactly one item.
_EVEN_SHAPES = (3, 1), (5, 1), (6, 1), (9, 1), (10, 1), (12, 1), (3, 2), (5, 2), (6, 2)
_EVEN_TOKENS, _EVEN_SHARE = 32, 0.9
# The default shape for experts in a small step, by the bytes of a piece. 4-bit formats take (4, 2).
_EXPERT_SHAPES = {1024: (4, 1), 512: (8, 1)}
HOPPER_PACE = 2300  # the bytes that an H200 reads in a clock cycle
LARGE_BYTES = 12_000_000  # a matrix above this is too large to wait in shared memory
_MIN_PACE, _MAX_PACE, _MAX_SEND = 100, 2**16, 256
_BLOCK_KS = 64, 128, 256, 512
QUEUE_BYTES = 192  # sizeof(Queue) in work_queue.cuh
_RESERVED_BYTES = 1024  # shared memory that the driver keeps for each block
# For each of these formats, one whose pieces are as large and take as long to decode.
_SIMILAR_FORMATS: dict[WeightFormat, WeightFormat] = {"fp8_channel": "fp8"}
_SIMILAR_FORMATS |= dict.fromkeys(INT4_FORMATS.values(), "nvfp4")


class Output(IntEnum):
    """A GEMM's epilogue: bf16, SwiGLU or fp32."""

    PLAIN = 0
    GATED = 1
    FLOAT = 2
    LIMITED = 3  # clamped SwiGLU

    @property
    def defines(self) -> dict[str, int]:
        limited = self == Output.LIMITED
        return {"OUTPUT": Output.GATED if limited else self, "LIMITED": limited}


class PrefetchPart(IntEnum):
    """Which part of a matrix is prefetched. A strip is the weights of 16 rows."""

    STARTS = 0  # the start of every strip
    ENDS = 1
    LAST_STRIPS = 2


# The values worth trying for the fields of a tile that decide when weights are requested.
TIMINGS: dict[str, tuple[Any, ...]] = {
    "pace": (0, 800, 1700, 2300, 3200),
    "send": (0, 4, 8, 12, 18),
    "part": tuple(PrefetchPart),
}


class GemmShape(NamedTuple):
    """The properties of a GEMM that decide which tile is fastest. It is a tile table's key."""

    format: WeightFormat
    output: Output
    rows: int
    k: int
    tokens: int
    experts: int = 0  # 0 for a dense layer
    choices: int = 1  # experts per token
    group: int = 0  # the most tokens in one expert's group

    def groups(self, size: int) -> float:
        """The expected number of groups, with at most `size` tokens in each."""
        if not self.experts:
            return -(-self.tokens // size)
        touched = uniform_experts(self.experts, self.choices, self.tokens)
        return max(touched, self.tokens * self.choices / size)


class Tile(NamedTuple):
    """The defines of gemm.cu, and the launch parameters that decide how it fills an SM."""

    wgmma: bool
    warps: int
    tiles: int
    tokens: int
    block_k: int
    stages: int
    blocks: int  # blocks per SM
    # Warps that share one 16-row tile along K; see ordered_split_k.cuh.
    turns: int = 1
    # The rate at which all blocks together first fill their rings, in bytes per cycle; 0 is
    # unlimited.
    pace: int = 0
    send: int = 8  # MiB of the next GEMM's weights to prefetch into L2, at the same pace
    part: PrefetchPart = PrefetchPart.STARTS

    @property
    def rows(self) -> int:
        return self.warps * self.tiles * 16

    def stage_bytes(self, weight_format: WeightFormat) -> int:
        weights = self.rows // 16 * self.block_k // 32 * PIECE_BYTES[weight_format]
        scales = self.rows // 16 * self.block_k // 64 if weight_format == "fp8" else 0
        return self.tokens * self.block_k * 2 + weights + -(-scales // 4) * 16 + 16

    def shared_bytes(self, weight_format: WeightFormat) -> int:
        handoffs = (
            self.warps * self.turns * (-(-self.tokens // 8) * 512 + 8) if self.turns > 1 else 0
        )
        return self.stages * self.stage_bytes(weight_format) + QUEUE_BYTES + handoffs

    def fits(self, gemm: GemmShape, card: Card) -> bool:
        """Whether gemm.cu can run this GEMM with this tile on this card."""
        sizes = [gemm.group] if gemm.experts else _dense_sizes(gemm)
        return (
            (self.warps, self.tiles) in _SHAPES + _EVEN_SHAPES
            and self.tokens in sizes
            and self.block_k in block_ks(gemm.format)
            and gemm.k % self.block_k == 0
            and (not self.wgmma or (card.has_wgmma and self.warps % 4 == 0 and self.tokens >= 16))
            and 2 <= self.stages <= _MAX_STAGES
            and self.shared_bytes(gemm.format) <= card.shared_bytes
            and (self.turns == 1 or self._can_split_k(gemm))
            and self.blocks >= 1
            and (self.pace == 0 or _MIN_PACE <= self.pace <= _MAX_PACE)
            and 0 <= self.send <= _MAX_SEND
        )

    def _can_split_k(self, gemm: GemmShape) -> bool:
        return (
            self.turns in (2, 4)
            and not self.wgmma
            and self.tiles == 1
            and self.tokens <= 16
            and self.warps * self.turns <= 8
            and self.stages % self.turns == 0
            and gemm.k // self.block_k % self.turns == 0
        )

    def build(self, gemm: GemmShape, free_order: bool = False) -> Kernel:
        loaders = 3 if self.tokens > 32 else 1
        # With too many large token widths in one kernel, the assembler serializes its wgmmas.
        step = 8 if self.tokens <= 32 else 16 if self.tokens <= 96 else 48
        return kernel(
            "ops/gemm/gemm.cu",
            (self.warps * self.turns + 1 + loaders) * 32,
            FORMAT=list(PIECE_BYTES).index(gemm.format),
            **gemm.output.defines,
            WGMMA=self.wgmma,
            WARPS=self.warps,
            LOADERS=loaders,
            TILES=self.tiles,
            TOKENS=self.tokens,
            TOKEN_STEP=step if gemm.experts else max(8, self.tokens),
            BLOCK_K=self.block_k,
            TURNS=self.turns,
            FREE_ORDER=free_order and self.turns > 1,
        )


def block_ks(weight_format: WeightFormat) -> list[int]:
    """The columns that a stage may have. It holds whole INT4 groups."""
    spec = FORMATS[weight_format]
    return [size for size in _BLOCK_KS if not spec.is_integer or spec.takes(size)]


def cycles_per_kib(pace: int, blocks: int) -> int:
    """Converts a tile's `pace` to the unit of each block's `Pacer` in l2_prefetch.cuh."""
    return pace and 1024 * blocks // pace


def untuned_tile(gemm: GemmShape, card: Card, tuned: Mapping[GemmShape, Tile]) -> Tile:
    """The tile that was tuned for the same GEMM in a similar format, or else the default."""
    similar = tuned.get(gemm._replace(format=_SIMILAR_FORMATS.get(gemm.format, gemm.format)))
    return similar if similar and similar.fits(gemm, card) else default_tile(gemm, card)


def default_tile(gemm: GemmShape, card: Card) -> Tile:
    """The tile for a GEMM that no table covers: the largest that keeps the SMs busy."""
    if decoding := (_small_expert_tile if gemm.experts else _small_dense_tile)(gemm, card):
        return decoding
    # With a short K, an item needs more rows to be worth its fixed cost.
    small_step_rows = 64 if gemm.k > 512 else 128
    shapes = [
        tile
        for tile in _shapes(gemm, card)
        if tile.wgmma == (card.has_wgmma and tile.warps >= 4 and tile.tokens > 16)
        and tile.rows
        <= (small_step_rows if tile.tokens <= 16 else 128 if tile.tokens <= 32 else 256)
        and (tile.warps, tile.tiles) != (4, 2)
    ]
    busy = [tile for tile in shapes if _items(tile, gemm) >= 0.7 * card.sm_count]
    if busy:
        tile = min(busy, key=lambda tile: _traffic(tile, gemm))
    else:
        tile = max(shapes, key=lambda tile: _items(tile, gemm))
    blocks = 1 if tile.tokens > 32 or _items(tile, gemm) <= card.sm_count else 2
    # Small steps take only a part of an SM's shared memory, so that the next kernel can start.
    shares = (4, 2, 1) if tile.tokens <= 16 else (blocks, 1)
    return next(
        filled
        for share in shares[blocks == 1 and tile.tokens <= 16 :]
        for filled in _filled(tile._replace(blocks=min(blocks, share)), gemm, card, share)
    )


def _small_expert_tile(gemm: GemmShape, card: Card) -> Tile | None:
    """The tile for experts with small groups, if those can keep the SMs busy.

    Its two blocks fill an SM's shared memory. With less, more of them would land on the SMs that
    the previous kernel leaves first, and none on the others.
    """
    shape = _EXPERT_SHAPES.get(PIECE_BYTES[gemm.format], (4, 2))
    wgmma = card.has_wgmma and gemm.group == 16 and gemm.format != "bf16"
    tile = Tile(wgmma, *shape, gemm.group, block_k=0, stages=0, blocks=0)
    if gemm.group > 16 or _items(tile, gemm) < card.sm_count:
        return None
    filled = (each for n in (2, 1) for each in _filled(tile._replace(blocks=n), gemm, card, n))
    return next(filled, None)


def _small_dense_tile(gemm: GemmShape, card: Card) -> Tile | None:
    """On Hopper, the tile for a few tokens: the fewest rows that give an SM at most one item."""
    if gemm.tokens > 16 or not card.has_wgmma:
        return None
    tiles = {
        warps: Tile(False, warps, 1, gemm.tokens, block_k=0, stages=0, blocks=1)
        for warps, per_warp in sorted(_SHAPES + _EVEN_SHAPES)
        if per_warp == 1
    }
    tile = next((each for each in tiles.values() if _items(each, gemm) <= card.sm_count), tiles[4])
    # A large matrix needs a whole SM's ring to cover the memory's latency.
    large = gemm.rows * gemm.k * PIECE_BYTES[gemm.format] // 512 > LARGE_BYTES
    tile = tile._replace(pace=HOPPER_PACE, send=0) if large else tile
    filled = (
        each
        for turns in ((4, 1) if gemm.format != "bf16" and gemm.k >= 2048 else (1,))
        for share in ((1,) if large else (2, 1))
        for each in _filled(tile._replace(turns=turns), gemm, card, share)
    )
    return next(filled, None)


def candidate_tiles(gemm: GemmShape, card: Card) -> set[Tile]:
    """The tiles worth timing."""
    shapes = _shapes(gemm, card)
    most = max(_items(tile, gemm) for tile in shapes)
    busy = [tile for tile in shapes if _items(tile, gemm) >= min(most, 0.45 * card.sm_count)]
    least = min(_traffic(tile, gemm) for tile in busy)
    busy += [
        tile
        for tile in _shapes(gemm, card, _EVEN_SHAPES)
        if tile.tokens <= _EVEN_TOKENS and _EVEN_SHARE <= _items(tile, gemm) / card.sm_count <= 1
    ]
    return {
        filled
        for tile in busy
        if _traffic(tile, gemm) <= (1.6 if tile.tokens > 32 else 2.5) * least
        for blocks, share in ((1, 1), (1, 2), (2, 2), (2, 4), (3, 3), (4, 4))
        if blocks < _items(tile, gemm) / card.sm_count + 1
        and (share == 1 or tile.tiles * tile.tokens <= 64)
        for turns in ((1, 2, 4) if _items(tile, gemm) * tile.warps <= 8 * card.sm_count else (1,))
        for filled in _filled(tile._replace(blocks=blocks, turns=turns), gemm, card, share)[:2]
    }


def other_depths(tile: Tile, gemm: GemmShape, card: Card) -> set[Tile]:
    """The same tile with other numbers of stages, which needs no new compile.

    A shorter ring lets the neighbouring kernels start sooner.
    """
    depths = (
        tile.stages + tile.turns,
        tile.stages - tile.turns,
        tile.stages * 3 // 4,
        tile.stages // 2,
    )
    return {other for n in depths if (other := tile._replace(stages=n)).fits(gemm, card)}


def other_timings(tile: Tile, field: str) -> list[Tile]:
    """The same tile with each value of one field of `TIMINGS`, which needs no new compile."""
    return [tile._replace(**{field: value}) for value in TIMINGS[field]]


def _shapes(gemm: GemmShape, card: Card, shapes: Sequence[tuple[int, int]] = _SHAPES) -> list[Tile]:
    sizes = [gemm.group] if gemm.experts else _dense_sizes(gemm)
    tiles = (
        Tile(wgmma, *shape, size, block_ks(gemm.format)[0], stages=2, blocks=1)
        for size, shape, wgmma in itertools.product(sizes, shapes, (False, True))
    )
    return [
        tile
        for tile in tiles
        if tile.fits(gemm, card)
        and (tile.tokens <= 32 or (tile.wgmma == card.has_wgmma and tile.warps >= 4))
    ]


def _items(tile: Tile, gemm: GemmShape) -> float:
    return gemm.groups(tile.tokens) * -(-gemm.rows // tile.rows)


def _traffic(tile: Tile, gemm: GemmShape) -> float:
    """A number proportional to the bytes that all blocks together read from L2."""
    return _items(tile, gemm) * (tile.tokens + tile.rows)


def _filled(tile: Tile, gemm: GemmShape, card: Card, share: int) -> list[Tile]:
    """The tile at each `block_k`, largest first, with the stages that fit 1/share of an SM."""
    budget = (card.shared_bytes + _RESERVED_BYTES) // share - _RESERVED_BYTES
    budget -= tile._replace(stages=0).shared_bytes(gemm.format)
    single_item = _items(tile, gemm) <= tile.blocks * card.sm_count
    tiles, choices = [], block_ks(gemm.format)
    for block_k in reversed(choices):
        sized, steps = tile._replace(block_k=block_k), max(2, gemm.k // block_k)
        stages = min(budget // sized.stage_bytes(gemm.format), _MAX_STAGES)
        stages = min(stages, steps) if single_item else stages
        sized = sized._replace(stages=stages - stages % tile.turns)
        deep = sized.stages >= min(3, steps) or (share == 1 and block_k == choices[0])
        if deep and sized.fits(gemm, card):
            tiles.append(sized)
    return tiles


def _dense_sizes(gemm: GemmShape) -> list[int]:
    whole = min(128, gemm.tokens)
    return [size for size in (128, 64, 32, 16, 8) if size < whole] + [whole]
