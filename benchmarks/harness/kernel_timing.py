"""The method of the kernel benchmarks: check each candidate's output, time it, and print a row."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.ceilings import measure_ceilings
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.cuda.timing import GraphTimer
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.gemm.table import update_table
from redline.kernels.selftest.results import worst_error
from redline.kernels.tuning import compile_candidates, tune

OURS = "redline"
# These are the largest errors allowed in any row. Peers get more, because they round activations to
# FP8 or accumulate in bf16.
_OUR_ERROR, _PEER_ERROR = 0.01, 0.1
_ROUNDS = 3
_REST_SECONDS = 0.2  # a large case leaves the card throttled for the next one

# Each candidate takes one call's arguments. A peer's variants are named "peer: variant".
Candidates = dict[str, Callable[..., Tensor]]


def parser(description: str | None, *, peers: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    if peers:
        result.add_argument("--no-peers", action="store_true")
    result.add_argument("--json", action="store_true", help="print one JSON document instead")
    return result


def run_all(run: Callable[..., Tensor], calls: Sequence[tuple]) -> None:
    for call in calls:
        run(*call)


class KernelBenchmark:
    """Times our kernel against its peers on one card, case by case, and collects the rows.

    Nothing is timed unless its output matches the reference. A wrong result of ours stops the run,
    and a peer's only leaves that peer out.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self.kernels = GpuKernels(Runtime.open(torch.device("cuda:0")))
        self.ceilings = measure_ceilings()
        self._options = options
        self._timer = GraphTimer()
        self._rows: list[dict[str, Any]] = []
        self._absent: dict[str, str] = {}
        read, bf16, fp8 = self.ceilings
        self._say(
            f"{self.kernels.runtime.card.name}: reads {read / 1e9:,.0f} GB/s, multiplies "
            f"{bf16 / 1e12:,.0f} TFLOP/s in bf16 and {fp8 / 1e12:,.0f} in FP8. Weights are random."
        )

    @contextmanager
    def peer(self, name: str) -> Iterator[None]:
        """Catches any error of a peer, reports it once, and lets the run go on without it."""
        try:
            yield
        except Exception as error:
            if name not in self._absent:
                self._absent[name] = f"{type(error).__name__}: {str(error)[:300]}"
                self._say(f"{name} did not run: {self._absent[name]}")

    def tune(self, table: Path, run: Callable[..., Tensor], batches: list[list[tuple]]) -> None:
        workloads = [partial(run_all, run, calls) for calls in batches]
        compile_candidates(self.kernels, workloads)
        tiles = {choice.gemm: choice.tile for choice in tune(self.kernels, workloads)}
        update_table(table, self.kernels.runtime.card, tiles)

    def compare(
        self,
        case: dict[str, Any],
        candidates: Candidates,
        calls: Sequence[tuple],
        expected: Tensor,
        floor_seconds: float,
    ) -> None:
        """Times one case. `expected` holds the last rows of the first call's correct result."""

        def check(name: str, limit: float) -> None:
            error = worst_error(candidates[name](*calls[0])[-len(expected) :], expected)
            if not error <= limit:
                raise ArithmeticError(f"{name} is off by {error:.3f} at {case}")

        def time(name: str) -> float:
            run = partial(run_all, candidates[name], calls)
            return self._timer.microseconds(run) / len(calls)

        sleep(_REST_SECONDS)
        check(OURS, _OUR_ERROR)
        fastest: dict[str, tuple[float, str]] = {}  # each peer's best variant
        for name in sorted(candidates.keys() - {OURS}):
            with self.peer(name):
                check(name, _PEER_ERROR)
                peer, entry = name.partition(":")[0], (time(name), name)
                fastest[peer] = min(entry, fastest.get(peer, entry))
        names = {OURS: OURS} | {peer: name for peer, (_, name) in fastest.items()}
        # The candidates alternate, because a card slows down under sustained load.
        rounds = [[time(name) for name in names.values()] for _ in range(_ROUNDS)]
        times = dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))

        ours, floor = times.pop(OURS), floor_seconds * 1e6
        ratio = min(times.values()) / ours if times else None
        self._rows.append(
            case | {"us": ours, "floor_us": floor, "peers_us": times, "ratio_to_best_peer": ratio}
        )
        label = " ".join(f"{value:>6}" for value in case.values())
        peers = ", ".join(f"{peer} {us:.1f}" for peer, us in times.items())
        lead = f"  {ratio:.2f} x the best peer ({peers})" if ratio else ""
        self._say(f"{label} {ours:9.1f} us  {floor / ours:4.0%} of the floor{lead}")

    def finish(self) -> None:
        if self._options.json:
            card = {"card": self.kernels.runtime.card.name, "ceilings": self.ceilings._asdict()}
            print(json.dumps(card | {"rows": self._rows, "absent_peers": self._absent}))

    def _say(self, line: str) -> None:
        print(line, file=sys.stderr if self._options.json else sys.stdout, flush=True)
