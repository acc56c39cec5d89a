"""How a product is cut up among blocks and warps. A tile changes the speed, never a bit."""

import itertools
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from redline.kernels.cuda.compiler import Kernel, kernel
from redline.kernels.cuda.runtime import Card
from redline.kernels.matmul.packing import PIECE_BYTES
from redline.spec.shape import WeightFormat

MAX_NOMINAL_TOKENS = 8192
_MAX_STAGES = 16
_SHAPES = (1, 1), (2, 1), (4, 1), (4, 2), (8, 1), (8, 2)  # warps, tiles
_BLOCK_KS = 64, 128, 256, 512
_RESERVED_BYTES = 1024  # of shared memory, by the driver, for each block


class Output(IntEnum):
    PLAIN = 0
    GATED = 1
    FLOAT = 2


class Product(NamedTuple):
    """What a tile is chosen for."""

    format: WeightFormat
    output: Output
    rows: int
    k: int
    tokens: int
    experts: int = 0  # 0 for a dense layer
    choices: int = 1  # experts per token
    group: int = 0  # the most tokens in one expert's group

    def groups(self, size: int) -> float:
        """How many groups of tokens to expect."""
        if not self.experts:
            return -(-self.tokens // size)
        touched = self.experts * (1 - (1 - self.choices / self.experts) ** self.tokens)
        return max(touched, self.tokens * self.choices / size)


class Tile(NamedTuple):
    """The defines of matmul.cu, and how its launch fills a processor."""

    wgmma: bool
    warps: int
    tiles: int
    tokens: int
    block_k: int
    stages: int
    blocks: int  # per processor

    @property
    def rows(self) -> int:
        return self.warps * self.tiles * 16

    def stage_bytes(self, weight_format: WeightFormat) -> int:
        weights = self.rows // 16 * self.block_k // 32 * PIECE_BYTES[weight_format]
        scales = self.rows // 16 * self.block_k // 64 if weight_format == "fp8" else 0
        return self.tokens * self.block_k * 2 + weights + -(-scales // 4) * 16 + 16

    def fits(self, product: Product, card: Card) -> bool:
        """Whether matmul.cu can run this way at all."""
        sizes = [product.group] if product.experts else _dense_sizes(product)
        return (
            (self.warps, self.tiles) in _SHAPES
            and self.tokens in sizes
            and self.block_k in _BLOCK_KS
            and product.k % self.block_k == 0
            and (not self.wgmma or (card.has_wgmma and self.warps >= 4 and self.tokens >= 16))
            and 2 <= self.stages <= _MAX_STAGES
            and self.stages * self.stage_bytes(product.format) <= card.shared_bytes
            and self.blocks >= 1
        )

    def build(self, product: Product) -> Kernel:
        loaders = 3 if self.tokens > 32 else 1
        step = 8 if self.tokens <= 32 else 16
        return kernel(
            "matmul/matmul.cu",
            (self.warps + 1 + loaders) * 32,
            FORMAT=list(PIECE_BYTES).index(product.format),
            OUTPUT=product.output,
            WGMMA=self.wgmma,
            WARPS=self.warps,
            LOADERS=loaders,
            TILES=self.tiles,
            TOKENS=self.tokens,
            TOKEN_STEP=step if product.experts else max(8, self.tokens),
            BLOCK_K=self.block_k,
        )


def nominal(tokens: int) -> int:
    """The batch size whose tiles serve this one."""
    return min(MAX_NOMINAL_TOKENS, 1 << (tokens - 1).bit_length())


def group_size(tokens: int, choices: int, experts: int, card: Card) -> int:
    """Large enough that an expert's weights are usually read once."""
    tokens = nominal(tokens)
    mean = tokens * choices / experts
    if tokens <= 8:
        return tokens
    for limit, size in (2, 8), (8, 16), (16, 32), (32, 64), (64, 96):
        if mean <= limit:
            return size
    return 128 if card.has_wgmma else 96


def default_tile(product: Product, card: Card) -> Tile:
    """The rule for products that no table covers: the largest tile that keeps the card busy."""
    sizes = [product.group] if product.experts else _dense_sizes(product)
    shapes = [
        (size, warps, tiles)
        for size in sizes
        for warps, tiles in ((8, 2), (8, 1), (4, 1), (2, 1), (1, 1))
        if (warps, tiles) != (8, 2) or size > 32
        if (warps, tiles) != (8, 1) or size > 16
        if warps >= 4 or size <= 32
    ]

    def items(size: int, warps: int, tiles: int) -> float:
        return product.groups(size) * product.rows / (16 * warps * tiles)

    def traffic(size: int, warps: int, tiles: int) -> float:
        return items(size, warps, tiles) * (size + 16 * warps * tiles)

    busy = [shape for shape in shapes if items(*shape) >= 0.7 * card.processors]
    size, warps, tiles = (
        min(busy, key=lambda shape: traffic(*shape))
        if busy
        else max(shapes, key=lambda s: items(*s))
    )
    wgmma = card.has_wgmma and warps >= 4 and size > 16
    blocks = 1 if size > 32 or items(size, warps, tiles) <= card.processors else 2
    share = blocks if size > 32 else 2 * blocks  # small steps leave room for the next kernel
    options = (
        _fill(Tile(wgmma, warps, tiles, size, block_k, 0, blocks), product, card, share)
        for block_k in reversed(_BLOCK_KS)
        if product.k % block_k == 0
    )
    return max(
        options, key=lambda tile: min(tile.stages * tile.block_k / product.k, tile.stages / 4, 1)
    )


def candidate_tiles(product: Product, card: Card) -> Iterator[Tile]:
    """The tiles worth timing."""
    sizes = [product.group] if product.experts else _dense_sizes(product)
    for size, (warps, tiles), wgmma in itertools.product(sizes, _SHAPES, (False, True)):
        if not wgmma and size > 32 and (card.has_wgmma or warps < 4):
            continue
        items = product.groups(size) * product.rows / (16 * warps * tiles) / card.processors
        crowded = items > 4 * warps**2 and warps * tiles < 16
        if crowded or (items < 0.45 and (warps > 1 or size > 8)):
            continue
        for block_k in _BLOCK_KS:
            tile = Tile(wgmma, warps, tiles, size, block_k, 0, 1)
            too_small = tile.stage_bytes(product.format) < 4096 and block_k < min(512, product.k)
            if product.k % block_k or too_small:
                continue
            for blocks, share in (1, 1), (1, 2), (2, 2), (2, 4), (3, 3), (4, 4):
                filled = _fill(tile._replace(blocks=blocks), product, card, share)
                deep = filled.stages >= min(3, product.k // block_k)
                if (
                    deep
                    and filled.fits(product, card)
                    and blocks < items + 1
                    and (blocks == 1 or tiles * size <= 64)
                ):
                    yield filled


def _dense_sizes(product: Product) -> list[int]:
    whole = min(128, product.tokens)
    return [size for size in (128, 64, 32, 16, 8) if size < whole] + [whole]


def _fill(tile: Tile, product: Product, card: Card, share: int) -> Tile:
    """With as many stages as fit when `share` blocks divide a processor's shared memory."""
    budget = (card.shared_bytes + _RESERVED_BYTES) // share - _RESERVED_BYTES
    stages = min(_MAX_STAGES, budget // tile.stage_bytes(product.format))
    items = product.groups(tile.tokens) * -(-product.rows // tile.rows)
    if items <= tile.blocks * card.processors:  # one item each: more would never be filled
        stages = min(stages, max(2, product.k // tile.block_k))
    return tile._replace(stages=stages)
