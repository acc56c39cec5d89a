"""Finds the fastest tile for each product that some workloads launch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from redline.kernels.cuda.timing import Stopwatch
from redline.kernels.gpu import GpuKernels
from redline.kernels.matmul.tiles import Product, Tile, candidate_tiles, default_tile

Workload = Callable[[], object]

# Up to this many tokens a product overlaps with its neighbours enough for even the first trials
# to be run among them.
_IN_CONTEXT_TOKENS = 16
_FINALISTS = 5


class Choice(NamedTuple):
    product: Product
    tile: Tile
    before_us: float  # of the whole workload
    after_us: float
    trials: dict[Tile, float]


def compile_candidates(kernels: GpuKernels, workloads: Sequence[Workload]) -> list[Product]:
    """Returns the products that `tune` will go through."""
    runtime, card = kernels.runtime, kernels.runtime.card
    products: list[Product] = []
    with runtime.rehearsal():
        for workload in workloads:
            products += [each for each in _launches(kernels, workload) if each not in products]
        for product in products:
            for tile in default_tile(product, card), *candidate_tiles(product, card):
                runtime.launch(tile.build(product, kernels.products.free_order), 0)
    return products


def tune(kernels: GpuKernels, workloads: Sequence[Workload]) -> Iterator[Choice]:
    """Each choice takes effect at once. A workload should read well more weights than L2 holds."""
    stopwatch, tiles = Stopwatch(), kernels.products.tiles
    done: set[Product] = set()
    for workload in workloads:
        for product, launches in _launches(kernels, workload).items():
            if product in done:
                continue
            done.add(product)
            card, before = kernels.runtime.card, tiles[product]
            trial = partial(_trial, stopwatch, tiles, product)
            small = product.tokens <= _IN_CONTEXT_TOKENS
            heat = workload if small else partial(_run_all, launches)
            trials = {tile: trial(heat, tile, 2) for tile in candidate_tiles(product, card)}
            # The best take turns again: one run can be lucky, and a card slows as it warms. This
            # time it is among their neighbours, which decide where a tile's blocks are placed.
            best = sorted(trials, key=trials.__getitem__)[:_FINALISTS]
            finalists = list(dict.fromkeys([before, default_tile(product, card), *best]))
            rounds = [[trial(workload, tile, 3) for tile in finalists] for _ in range(2)]
            times = [sum(each) / len(each) for each in zip(*rounds, strict=True)]
            tiles[product] = finalists[times.index(min(times))]
            yield Choice(product, tiles[product], times[0], min(times), trials)


def _trial(
    stopwatch: Stopwatch,
    tiles: dict[Product, Tile],
    product: Product,
    timed: Workload,
    tile: Tile,
    replays: int,
) -> float:
    tiles[product] = tile
    return stopwatch.microseconds(timed, replays)


def _launches(kernels: GpuKernels, workload: Workload) -> dict[Product, list[Workload]]:
    trace: list[tuple[Product, Callable[[], Tensor]]] = []
    kernels.products.trace = trace
    try:
        workload()
    finally:
        kernels.products.trace = None
    launches: dict[Product, list[Workload]] = {}
    for product, launch in trace:
        launches.setdefault(product, []).append(launch)
    return launches


def _run_all(launches: list[Workload]) -> None:
    for launch in launches:
        launch()
