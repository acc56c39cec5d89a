"""Assembles a report's contents, which every output format then renders."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from redline.lab.bench.knee import find_knee
from redline.lab.compare.comparison import Comparison, compare, recorded_comparisons
from redline.lab.compare.criteria import MAX_SIDES, Criteria
from redline.lab.compare.runs.cases import Case, same_work, split_cases
from redline.lab.compare.runs.files import RunFile
from redline.lab.compare.runs.series import Series
from redline.lab.compare.warnings import about_runs
from redline.lab.diagnosis.summary import LogSummary
from redline.lab.io.tables import Table, counted, figure
from redline.lab.records import FORMAT_VERSION, RunRecord, RunWarning
from redline.lab.verify.result import Result
from redline.spec.errors import SettingError

_MAX_SERIES = 200
_SUMMARY = {
    "turn_throughput": "Turns/s",
    "output_throughput": "Output tok/s",
    "per_user_throughput": "Per user tok/s",
    "median_ttft_ms": "TTFT p50",
    "p99_ttft_ms": "TTFT p99",
    "median_tpot_ms": "TPOT p50",
    "p99_tpot_ms": "TPOT p99",
    "median_itl_ms": "ITL p50",
    "p99_itl_ms": "ITL p99",
    "median_e2e_latency_ms": "E2E p50",
    "p99_e2e_latency_ms": "E2E p99",
    "output_goodput": "Goodput tok/s",
    "agents_within_limits": "Agents in limits",
    "cache_hit_rate": "Cache hits",
    "ideal_cache_hit_rate": "Ideal hits",
    "gpu_power_w": "GPU W",
    "floor_share": "Share of floor",
}


@dataclass(frozen=True)
class Sweep:
    """One server's cases for one workload, in order of rising load. It is one curve in a chart."""

    label: str
    cases: list[Case]

    @property
    def subject(self) -> str:
        return "; ".join(filter(None, (self.cases[-1].runs[-1].model, self.cases[-1].summary)))

    def is_like(self, other: "Sweep") -> bool:
        """Whether both have one model and workload. A result that names no model matches any."""
        mine, theirs = self.cases[-1], other.cases[-1]
        models = {case.runs[-1].model for case in (mine, theirs)} - {None}
        return len(models) < 2 and same_work(mine, theirs)

    @property
    def about(self) -> str:
        run = self.cases[-1].runs[-1]
        version = run.server_version and f"version {run.server_version}"
        started = run.started_at and run.started_at[:10]
        parts = run.model, version, run.backend, self.cases[-1].summary, run.floor_card, started
        return "; ".join(filter(None, parts))

    @property
    def knee(self) -> str | None:
        measured = [case for case in self.cases if case.typical("per_user_throughput")]
        knee = find_knee([_typical_run(case) for case in measured])
        return knee.summary if knee else None

    @property
    def table(self) -> Table:
        shown = [name for name in _SUMMARY if any(case.values(name) for case in self.cases)]
        rows = [
            [
                case.label,
                str(len(case.runs)),
                *(_cell(name, case.typical(name)) for name in shown),
                _failures(case),
                ", ".join(sorted({one.code for run in case.runs for one in run.warnings})),
            ]
            for case in self.cases
        ]
        header = ["Load", "Runs", *(_SUMMARY[name] for name in shown), "Failed", "Warnings"]
        return Table(header, rows, frozenset(range(1, len(header) - 1)))


@dataclass(frozen=True)
class Report:
    """Everything that a report shows. `build_report` makes it, and each renderer only reads it."""

    title: str
    sources: list[str]
    series: list[Series]
    sweeps: list[Sweep]
    comparisons: list[Comparison]
    warnings: list[RunWarning]  # about the files and runs; each comparison holds its own
    logs: Sequence[LogSummary]
    verifications: Mapping[str, Result]  # by the file's name

    @property
    def summary(self) -> str:
        count = sum(len(series.runs) for series in self.series)
        counts = {"run": count, "log": len(self.logs), "verification": len(self.verifications)}
        parts = ", ".join(counted(n, noun) for noun, n in counts.items() if n)
        return f"{' and '.join(parts.rsplit(', ', 1))} from {', '.join(self.sources)}."

    @property
    def groups(self) -> list[dict[int, Sweep]]:
        """The sweeps that share charts, by their index: those of one model and one workload."""
        groups: list[dict[int, Sweep]] = []
        for index, sweep in enumerate(self.sweeps):
            alike = (one for one in groups if all(map(sweep.is_like, one.values())))
            if (group := next(alike, None)) is None:
                groups.append(group := {})
            group[index] = sweep
        return groups

    def document(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "title": self.title,
            "sources": self.sources,
            "sweeps": [
                {
                    "label": sweep.label,
                    "knee": sweep.knee,
                    "points": [
                        {**case.load._asdict(), "label": case.label, "runs": len(case.runs)}
                        | {name: case.typical(name) for name in _SUMMARY}
                        for case in sweep.cases
                    ],
                }
                for sweep in self.sweeps
            ],
            "comparisons": [comparison.document() for comparison in self.comparisons],
            "warnings": msgspec.to_builtins(self.warnings),
            "logs": [log.document for log in self.logs],
            "verifications": [
                {"source": name, **msgspec.to_builtins(result)}
                for name, result in self.verifications.items()
            ],
        }


def build_report(
    files: Sequence[RunFile],
    title: str,
    logs: Sequence[LogSummary] = (),
    verifications: Mapping[str, Result] | None = None,
) -> Report:
    sources = [*(file.name for file in files), *(log.name for log in logs), *(verifications or ())]
    series = _distinct(files)
    if len(series) > _MAX_SERIES:
        raise SettingError(
            f"the files hold {len(series)} servers or tags, and a report takes {_MAX_SERIES}; "
            "choose some with FILE#TAG"
        )
    warnings = [warning for file in files for warning in file.warnings]
    recorded = recorded_comparisons(series)
    comparisons = [compare(sides, criteria) for sides, criteria in recorded]
    compared = {side.stamp.id for sides, _ in recorded for side in sides[:1] if side.stamp}
    others = [one for one in series if not one.stamp or one.stamp.id not in compared]
    if len(others) > MAX_SIDES:
        message = f"Only the first {MAX_SIDES} of {len(others)} series are compared."
        warnings.append(RunWarning("unmatched-runs", message))
    if len(others) > 1:
        comparisons.append(compare(others[:MAX_SIDES], Criteria()))
    return Report(
        title=title,
        sources=list(dict.fromkeys(sources)),
        series=series,
        sweeps=[sweep for one in series for sweep in _sweeps(one)],
        comparisons=[comparison for comparison in comparisons if comparison.rows],
        warnings=[*warnings, *about_runs([(one.label, one) for one in series])],
        logs=logs,
        verifications=verifications or {},
    )


def _distinct(files: Sequence[RunFile]) -> list[Series]:
    """Returns all series with unique labels. A run that is in two files counts once."""
    seen: set[bytes] = set()
    found = []
    for file in files:
        for series in file.series:
            runs = {msgspec.json.encode(run): run for run in series.runs}
            if fresh := [run for key, run in runs.items() if key not in seen]:
                found.append((file.name, Series(series.label, fresh)))
            seen.update(runs)
    counts = Counter(series.label for _, series in found)
    return [
        replace(series, label=f"{name}#{series.label}") if counts[series.label] > 1 else series
        for name, series in found
    ]


def _sweeps(series: Series) -> list[Sweep]:
    groups: list[list[Case]] = []
    for case in split_cases(series.runs):
        for group in groups:
            if case.continues(group[-1]):
                group.append(case)
                break
        else:
            groups.append([case])
    return [
        Sweep(f"{series.label} ({group[-1].summary})" if len(groups) > 1 else series.label, group)
        for group in groups
    ]


def _typical_run(case: Case) -> RunRecord:
    """Merges a case's repeats for `find_knee`: their mean rates, and their worst failures."""
    rates = {name: case.typical(name) for name in ("output_throughput", "per_user_throughput")}
    worst = min(case.runs, key=lambda run: (not run.failed, run.goodput_share or 0))
    return msgspec.structs.replace(worst, max_concurrency=case.load.concurrency, **rates)


def _cell(name: str, value: float | None) -> str:
    if value and name.endswith("hit_rate"):
        return f"{value:.1%}"
    return f"{value:.0%}" if value and name == "floor_share" else figure(value)


def _failures(case: Case) -> str:
    counts = [run.failed for run in case.runs if run.failed is not None]
    return f"{sum(counts):,}" if counts else "-"
