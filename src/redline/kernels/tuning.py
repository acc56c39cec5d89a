"""Finds the fastest tile for each product that some workloads launch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from redline.kernels.cuda.timing import GraphTimer
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.gemm.tiles import (
    TIMINGS,
    GemmShape,
    Tile,
    candidate_tiles,
    default_tile,
    other_depths,
    other_timings,
)

Workload = Callable[[], object]

# Up to this many tokens a product overlaps with its neighbours enough for even the first trials
# to be run among them.
_IN_CONTEXT_TOKENS = 64
# Up to this many, the best tile depends so much on its neighbours' that each is chosen twice.
_TWICE_TOKENS = 8
_FINALISTS = 5


class Choice(NamedTuple):
    product: GemmShape
    tile: Tile
    before_us: float  # of the whole workload
    after_us: float
    trials: dict[Tile, float]


def compile_candidates(kernels: GpuKernels, workloads: Sequence[Workload]) -> list[GemmShape]:
    """Returns the products that `tune` will go through, some of them twice."""
    runtime, card = kernels.runtime, kernels.runtime.card
    products: list[GemmShape] = []
    with runtime.dry_run():
        for workload in workloads:
            products += [each for each in _launches(kernels, workload) if each not in products]
        for product in products:
            for tile in default_tile(product, card), *candidate_tiles(product, card):
                runtime.launch(tile.build(product, kernels.gemms.free_order), 0)
    return _turns(products)


def tune(kernels: GpuKernels, workloads: Sequence[Workload]) -> Iterator[Choice]:
    """Each choice takes effect at once, and a product's second counts the gain of its first.

    A workload should read well more weights than L2 holds.
    """
    stopwatch, done = GraphTimer(), set[GemmShape]()
    for workload in workloads:
        launches = {p: each for p, each in _launches(kernels, workload).items() if p not in done}
        done.update(launches)
        first: dict[GemmShape, Choice] = {}
        for product in _turns(launches):
            choice = _choose(kernels, stopwatch, workload, product, launches[product])
            if (earlier := first.setdefault(product, choice)) is not choice:
                before_us = choice.before_us * earlier.before_us / earlier.after_us
                choice = choice._replace(before_us=before_us)
            yield choice


def _turns(products: Collection[GemmShape]) -> list[GemmShape]:
    return [*(each for each in products if each.tokens <= _TWICE_TOKENS), *products]


def _choose(
    kernels: GpuKernels,
    stopwatch: GraphTimer,
    workload: Workload,
    product: GemmShape,
    launches: list[Workload],
) -> Choice:
    tiles, card = kernels.gemms.tiles, kernels.runtime.card
    before, trial = tiles[product], partial(_trial, stopwatch, tiles, product)
    small = product.tokens <= _IN_CONTEXT_TOKENS
    heat = workload if small else partial(_run_all, launches)
    trials = {tile: trial(heat, tile, 2) for tile in candidate_tiles(product, card)}
    for tile in sorted(trials, key=trials.__getitem__)[: 3 * small]:
        others = other_depths(tile, product, card) - trials.keys()
        trials |= {other: trial(heat, other, 2) for other in others}
    for field in TIMINGS if small else ():
        others = set(other_timings(min(trials, key=trials.__getitem__), field)) - trials.keys()
        trials |= {other: trial(heat, other, 2) for other in others}
    # The best take turns again: one run can be lucky, and a card slows as it warms. This time it
    # is among their neighbours, which decide where a tile's blocks are placed.
    best = sorted(trials, key=trials.__getitem__)[:_FINALISTS]
    finalists = list(dict.fromkeys([before, default_tile(product, card), *best]))
    rounds = [[trial(workload, tile, 3) for tile in finalists] for _ in range(2)]
    times = [sum(each) / len(each) for each in zip(*rounds, strict=True)]
    tiles[product] = finalists[times.index(min(times))]
    return Choice(product, tiles[product], times[0], min(times), trials)


def _trial(
    stopwatch: GraphTimer,
    tiles: dict[GemmShape, Tile],
    product: GemmShape,
    timed: Workload,
    tile: Tile,
    replays: int,
) -> float:
    tiles[product] = tile
    return stopwatch.microseconds(timed, replays)


def _launches(kernels: GpuKernels, workload: Workload) -> dict[GemmShape, list[Workload]]:
    trace: list[tuple[GemmShape, Callable[[], Tensor]]] = []
    kernels.gemms.trace = trace
    try:
        workload()
    finally:
        kernels.gemms.trace = None
    launches: dict[GemmShape, list[Workload]] = {}
    for product, launch in trace:
        launches.setdefault(product, []).append(launch)
    return launches


def _run_all(launches: list[Workload]) -> None:
    for launch in launches:
        launch()
