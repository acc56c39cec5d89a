"""Finds the fastest tile for each GEMM that some workloads launch."""

import os
import time
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from redline.kernels.cuda.compiler import Kernel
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

# Up to this many tokens, a GEMM overlaps so much with its neighbours that even the first round of
# trials must time the whole workload.
_IN_CONTEXT_TOKENS = 64
# Up to this many tokens, the best tile depends so much on the neighbours' tiles that each GEMM is
# tuned twice.
_TWICE_TOKENS = 8
_FINALISTS = 5


class Choice(NamedTuple):
    gemm: GemmShape
    tile: Tile
    before_us: float  # the whole workload's time with the old tile
    after_us: float
    trials: dict[Tile, float]


def compile_candidates(kernels: GpuKernels, workloads: Sequence[Workload]) -> list[GemmShape]:
    """Compiles every candidate tile. Returns the GEMMs that `tune` will time, some listed twice."""
    runtime = kernels.runtime
    gemms: list[GemmShape] = []
    with runtime.dry_run():
        for workload in workloads:
            gemms += [each for each in _launches(kernels, workload) if each not in gemms]
        for gemm in gemms:
            for build in _builds(kernels, gemm):
                runtime.launch(build, 0)
    return _schedule(gemms)


def tune(kernels: GpuKernels, workloads: Sequence[Workload]) -> Iterator[Choice]:
    """Yields a choice for each GEMM, which takes effect at once.

    If a GEMM is tuned twice, its second choice reports the gain of both. A workload should read
    many more weights than L2 holds.
    """
    timer, done = GraphTimer(), set[GemmShape]()
    for workload in workloads:
        launches = {p: each for p, each in _launches(kernels, workload).items() if p not in done}
        done.update(launches)
        first: dict[GemmShape, Choice] = {}
        for gemm in _schedule(launches):
            choice = _choose(kernels, timer, workload, gemm, launches[gemm])
            if (earlier := first.setdefault(gemm, choice)) is not choice:
                before_us = choice.before_us * earlier.before_us / earlier.after_us
                choice = choice._replace(before_us=before_us)
            yield choice


def tune_most_used(
    kernels: GpuKernels, workloads: Sequence[Workload], done: Container[GemmShape], deadline: float
) -> Iterator[Choice]:
    """Tunes the GEMMs that are not `done`, until `time.monotonic()` passes the deadline.

    Those that take the largest share of their workload's time come first. Each is compiled only
    when its turn comes.
    """
    runtime, timer, at_once = kernels.runtime, GraphTimer(), len(os.sched_getaffinity(0))
    shares = []
    for workload in workloads:
        if time.monotonic() > deadline:
            return
        with runtime.dry_run():
            workload()
        launches, total = _launches(kernels, workload), timer.microseconds(workload, 1)
        shares += [
            (timer.microseconds(partial(_run_all, own), 1) / total, gemm, workload, own)
            for gemm, own in launches.items()
            if gemm not in done
        ]
    for _, gemm, workload, own in sorted(shares, key=lambda each: -each[0]):
        builds = _builds(kernels, gemm)
        while builds and time.monotonic() <= deadline:
            with runtime.dry_run():
                for _ in range(min(at_once, len(builds))):
                    runtime.launch(builds.pop(), 0)
        if time.monotonic() > deadline:
            return
        yield _choose(kernels, timer, workload, gemm, own)


def _builds(kernels: GpuKernels, gemm: GemmShape) -> set[Kernel]:
    card = kernels.runtime.card
    tiles = default_tile(gemm, card), *candidate_tiles(gemm, card)
    return {tile.build(gemm, kernels.gemms.free_order) for tile in tiles}


def _schedule(gemms: Collection[GemmShape]) -> list[GemmShape]:
    return [*(each for each in gemms if each.tokens <= _TWICE_TOKENS), *gemms]


def _choose(
    kernels: GpuKernels,
    timer: GraphTimer,
    workload: Workload,
    gemm: GemmShape,
    launches: list[Workload],
) -> Choice:
    tiles, card = kernels.gemms.tiles, kernels.runtime.card
    before, trial = tiles[gemm], partial(_trial, timer, tiles, gemm)
    small = gemm.tokens <= _IN_CONTEXT_TOKENS
    first_round = workload if small else partial(_run_all, launches)
    trials = {tile: trial(first_round, tile, 2) for tile in candidate_tiles(gemm, card)}
    for tile in sorted(trials, key=trials.__getitem__)[: 3 * small]:
        others = other_depths(tile, gemm, card) - trials.keys()
        trials |= {other: trial(first_round, other, 2) for other in others}
    for field in TIMINGS if small else ():
        others = set(other_timings(min(trials, key=trials.__getitem__), field)) - trials.keys()
        trials |= {other: trial(first_round, other, 2) for other in others}
    # The finalists are timed again in alternation, because one run can be lucky and a GPU slows as
    # it warms. Now they run in the whole workload, since the neighbouring kernels decide on which
    # SMs a tile's blocks land.
    best = sorted(trials, key=trials.__getitem__)[:_FINALISTS]
    finalists = list(dict.fromkeys([before, default_tile(gemm, card), *best]))
    rounds = [[trial(workload, tile, 3) for tile in finalists] for _ in range(2)]
    times = [sum(each) / len(each) for each in zip(*rounds, strict=True)]
    tiles[gemm] = finalists[times.index(min(times))]
    return Choice(gemm, tiles[gemm], times[0], min(times), trials)


def _trial(
    timer: GraphTimer,
    tiles: dict[GemmShape, Tile],
    gemm: GemmShape,
    timed: Workload,
    tile: Tile,
    replays: int,
) -> float:
    tiles[gemm] = tile
    return timer.microseconds(timed, replays)


def _launches(kernels: GpuKernels, workload: Workload) -> dict[GemmShape, list[Workload]]:
    trace: list[tuple[GemmShape, Callable[[], Tensor]]] = []
    kernels.gemms.trace = trace
    try:
        workload()
    finally:
        kernels.gemms.trace = None
    launches: dict[GemmShape, list[Workload]] = {}
    for gemm, launch in trace:
        launches.setdefault(gemm, []).append(launch)
    return launches


def _run_all(launches: list[Workload]) -> None:
    for launch in launches:
        launch()
