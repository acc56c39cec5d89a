import json
import random

import pytest

from redline.kernels.ops.gemm.packing import PIECE_BYTES
from redline.kernels.ops.gemm.table import SHIPPED, file_name, read_table
from redline.kernels.ops.gemm.tiles import GemmShape, Output, candidate_tiles, default_tile
from redline.kernels.token_sizes import group_size
from redline.spec.weight_formats import for_columns
from tests.kernels.cards import ARCHITECTURES, H100, H200


def random_product(rng, card):
    rows, k = (step * round(2 ** rng.uniform(0, bits)) for step, bits in ((32, 13), (64, 9)))
    tokens = 1 << rng.randrange(14)
    form = for_columns(rng.choice(list(PIECE_BYTES)), range(k))  # as the loader would hold it
    gemm = GemmShape(form, rng.choice(list(Output)), rows, k, tokens)
    if gemm.output == Output.FLOAT or rng.random() < 0.5:
        return gemm
    experts = rng.choice([2, 8, 32, 129, 256, 1024])
    choices = rng.randint(1, min(experts, 12))
    group = group_size(tokens, choices, experts, card)
    return gemm._replace(experts=experts, choices=choices, group=group)


@pytest.mark.parametrize("card", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_default_tile_and_every_candidate_fit(card):
    rng = random.Random(0)
    for _ in range(500):
        gemm = random_product(rng, card)
        candidates = candidate_tiles(gemm, card)
        assert candidates, gemm
        for tile in default_tile(gemm, card), *candidates:
            assert tile.fits(gemm, card), (gemm, tile)
            assert tile.build(gemm).threads <= 1024


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_a_shipped_table_fits_its_card(path):
    card = {card.name: card for card in (H100, H200)}[json.loads(path.read_text())["card"]]
    tiles = read_table(path)
    assert tiles and path.name == file_name(card)
    assert [gemm for gemm, tile in tiles.items() if not tile.fits(gemm, card)] == []
