"""Groups runs into cases. A case is the repeats of one workload at one load."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from redline.lab.io.tables import counted
from redline.lab.records import RunRecord

# These workload fields are the load itself, or do not change the requests that are measured.
_NOT_TRAFFIC = (
    "max_concurrency",
    "request_rate",
    "flush_cache",
    "request_timeout",
    "warmup_requests",
)
_RANDOM = ("random_input_len", "random_output_len", "random_range_ratio")
_AMOUNTS = {"num_prompts": None, "load": None}  # these differ between the points of one sweep
_ALIKE = 1.25  # two seeds of one workload give mean lengths within this ratio


class Load(NamedTuple):
    """A run's concurrency limit and request rate. None means no limit."""

    concurrency: int | None
    request_rate: float | None

    def __str__(self) -> str:
        limits = []
        if self.concurrency:
            limits.append(counted(self.concurrency, "user"))
        if self.request_rate:
            limits.append(f"{self.request_rate:g} req/s")
        return ", ".join(limits) or "all at once"


@dataclass(frozen=True)
class Case:
    """One side's runs of the same traffic at the same load, which count as repeats."""

    load: Load
    traffic: dict[str, Any]
    runs: list[RunRecord]

    @property
    def label(self) -> str:
        return str(self.traffic.get("load") or self.load)

    def values(self, metric: str) -> list[float]:
        return [value for run in self.runs if (value := measure(run, metric))]

    def typical(self, metric: str) -> float | None:
        """The geometric mean of a metric over the runs that measured it."""
        values = self.values(metric)
        return statistics.geometric_mean(values) if values else None

    @property
    def lengths(self) -> tuple[float, float] | None:
        return mean_lengths(self.runs)

    @property
    def summary(self) -> str:
        """The dataset's name, and the mean lengths that were really served."""
        lengths = self.lengths and "{:,.0f} in / {:,.0f} out".format(*self.lengths)
        return ", ".join(filter(None, (self.runs[0].dataset_name, lengths))) or "unknown"

    def continues(self, other: "Case") -> bool:
        """Whether both cases are points of one sweep: the same traffic at different loads.

        The number of prompts may differ, since it grows with the load.
        """
        mine, theirs = (case.traffic | _AMOUNTS for case in (self, other))
        return self.label != other.label and mine == theirs and _alike(self, other)


def measure(run: RunRecord, metric: str) -> float | None:
    """Returns a run's metric, or None if it was not measured. bench_serving writes 0 for that."""
    value = getattr(run, metric)
    return value if value is not None and 1e-9 < value < 1e15 else None


def mean_lengths(runs: Iterable[RunRecord]) -> tuple[float, float] | None:
    """Returns the mean prompt tokens and output tokens of a request."""
    names = ("completed", "total_input_tokens", "total_output_tokens")
    rows = [[measure(run, name) or 0 for name in names] for run in runs]
    count, read, written = (sum(row[column] for row in rows if all(row)) for column in range(3))
    return (read / count, written / count) if count else None


def traffic_of(run: RunRecord) -> dict[str, Any]:
    """Returns the workload settings in a record, without the load."""
    if run.workload:
        asked = {name: value for name, value in run.workload.items() if name not in _NOT_TRAFFIC}
    else:  # bench_serving writes every dataset's settings, whichever it used
        names = _RANDOM if (run.dataset_name or "").startswith("random") else ()
        asked = {name: getattr(run, name) for name in ("dataset_name", *names)}
        asked = {name: value for name, value in asked.items() if value is not None}
        unused: tuple[str, ...] = ("dataset_path",) if names else ()
        if run.dataset_name != "generated-shared-prefix":
            unused += ("gsp_",)
        asked |= {k: v for k, v in run.other_workload.items() if not k.startswith(unused)}
        if run.dataset_name == "sharegpt":
            asked["sharegpt_output_len"] = run.sharegpt_output_len
    return asked | ({"backend": run.backend} if run.backend else {})


def split_cases(runs: Iterable[RunRecord]) -> list[Case]:
    """Returns the cases of these runs, in order of rising load."""
    by_load: dict[Load, list[Case]] = {}
    for run in runs:
        limit = run.max_concurrency if measure(run, "max_concurrency") else None
        load = Load(limit, measure(run, "request_rate"))
        new = Case(load, traffic_of(run), [run])
        known = by_load.setdefault(load, [])
        if same := next((c for c in known if _repeats(c, new)), None):
            same.runs.append(run)
        else:
            known.append(new)
    order = sorted(by_load, key=lambda load: [limit or math.inf for limit in load])
    return [case for load in order for case in by_load[load]]


def match_cases(
    first: Sequence[Case], second: Sequence[Case]
) -> tuple[list[tuple[Case, Case]], list[Case], list[Case]]:
    """Returns the pairs of cases to compare, and then each side's cases without a partner.

    Cases with equal load and traffic are paired first. Cases with different traffic are paired only
    if each is the last one left at its load, or the only one of its side.
    """
    if len(first) == len(second) == 1:
        return [(first[0], second[0])], [], []
    partners: dict[int, int] = {}

    def free(cases: Sequence[Case], taken: Iterable[int], load: Load) -> list[int]:
        return [i for i, case in enumerate(cases) if case.load == load and i not in taken]

    for i, case in enumerate(first):
        for j in free(second, partners.values(), case.load):
            if _agree(case.traffic, second[j].traffic) and _alike(case, second[j]):
                partners[i] = j
                break
    for load in {case.load for case in first}:
        mine, theirs = free(first, partners, load), free(second, partners.values(), load)
        if len(mine) == len(theirs) == 1:
            partners[mine[0]] = theirs[0]
    return (
        [(first[i], second[j]) for i, j in sorted(partners.items())],
        [case for i, case in enumerate(first) if i not in partners],
        [case for j, case in enumerate(second) if j not in partners.values()],
    )


def same_work(first: Case, second: Case) -> bool:
    """Whether all that both cases say of their traffic agrees, apart from its amount."""
    return _agree(first.traffic | _AMOUNTS, second.traffic | _AMOUNTS) and _alike(first, second)


def _agree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return all(first[name] == second[name] for name in first.keys() & second.keys() - {"backend"})


def _repeats(first: Case, second: Case) -> bool:
    """Another client's result may not name all its settings, so the work done must agree too.

    A tenth of the requests may be missing, since bench_serving does not count failures.
    """
    if first.traffic != second.traffic:
        return False
    if first.runs[0].workload:
        return True
    few, many = sorted(
        (c.runs[0].completed or 0) + (c.runs[0].failed or 0) for c in (first, second)
    )
    return 10 * few >= 9 * many and _alike(first, second, trust_names=False)


def _alike(first: Case, second: Case, trust_names: bool = True) -> bool:
    """Compares mean lengths, which are the only clue where a printout names no dataset."""
    if trust_names and "dataset_name" in first.traffic and "dataset_name" in second.traffic:
        return True
    mine, theirs = mean_lengths(first.runs[:1]), mean_lengths(second.runs[:1])
    if not mine or not theirs:
        return True
    return all(1 / _ALIKE < a / b < _ALIKE for a, b in zip(mine, theirs, strict=True))
