"""The warnings that a reader needs before trusting a comparison."""

import re
from collections.abc import Iterator, Sequence

from redline.lab.compare.differences import Difference
from redline.lab.compare.rows import Row
from redline.lab.compare.runs.cases import Case, split_cases
from redline.lab.compare.runs.series import Series
from redline.lab.compare.runs.stamp import stamp_of
from redline.lab.records import RunRecord, RunWarning


def about_differences(
    side: str, a: Series, b: Series, differences: Sequence[Difference]
) -> Iterator[RunWarning]:
    causes = [one for one in differences if one.cause]
    if len(causes) > 1:
        names = [f"{one.name} version" if one.kind == "version" else one.name for one in causes]
        yield RunWarning(
            "several-differences",
            f"A and {side} differ in {len(causes)} ways ({_few(names)}), so a change cannot be "
            "credited to any one of them.",
            {"side": side, "names": names},
        )
    if names := [one.name for one in causes if one.kind == "workload"]:
        yield RunWarning(
            "workloads-differ",
            f"A and {side} did not get the same work ({_few(names)}), so the verdicts are not "
            "about the servers alone." + " --backend gives both one route." * ("backend" in names),
            {"side": side, "names": names},
        )
    for one in differences:
        if one.no_effect:
            yield RunWarning(
                "no-effect",
                f"A and {side} differ in {one.name}, but that has no effect: {one.note}.",
                {"side": side, "names": [one.name]},
            )
    silent = [name for name, one in (("A", a), (side, b)) if not one.runs[-1].server_settings]
    if silent and not (a.launch and b.launch):
        yield RunWarning(
            "settings-unknown",
            f"The settings of {' and '.join(silent)} are not known, so more may differ than is "
            "listed.",
            {"side": side},
        )


def about_rows(side: str, rows: Sequence[Row]) -> Iterator[RunWarning]:
    measured = [row for row in rows if row.change is not None]
    if any(row.low is None for row in measured):
        yield RunWarning(
            "one-run",
            f"One run each of A and {side} cannot tell a change from noise. Repeat the runs, or "
            "give compare the servers' URLs or launch commands.",
            {"side": side},
        )
    elif any(min(row.runs_a, row.runs_b) == 1 for row in measured):
        yield RunWarning(
            "one-run",
            f"A or {side} has a single run, which is taken to be as noisy as the other side's.",
            {"side": side},
        )
    if any(row.low is not None and not row.paired for row in measured):
        yield RunWarning(
            "not-interleaved",
            f"A and {side} were not run in turns by one comparison. If the machine changed in "
            "between, that shows as a difference between the servers.",
            {"side": side},
        )


def about_unmatched(
    side: str, only_a: Sequence[Case], only_b: Sequence[Case]
) -> Iterator[RunWarning]:
    for name, cases in (("A", only_a), (side, only_b)):
        if described := [f"{case.label} ({case.summary})" for case in cases]:
            message = f"Only {name} was run at {_few(described)}, so these are not compared."
            yield RunWarning("unmatched-runs", message, {"side": side})


def about_runs(named: Sequence[tuple[str, Series]]) -> Iterator[RunWarning]:
    """Yields the runs' own warnings, one for each code, naming the sides and loads that had it."""
    places: dict[str, list[str]] = {}
    examples: dict[str, list[tuple[str, RunRecord, RunWarning]]] = {}
    for name, series in named:
        loads: dict[str, list[str]] = {}
        for case in split_cases(series.runs):
            for run in case.runs:
                for warning in run.warnings:
                    loads.setdefault(warning.code, []).append(case.label)
                    place = f"{name} at " * (len(named) > 1) + case.label
                    examples.setdefault(warning.code, []).append((place, run, warning))
        for code, found in loads.items():
            share = f" ({len(found)} of {len(series.runs)} runs)" * (len(series.runs) > 1)
            distinct = list(dict.fromkeys(found))
            places.setdefault(code, []).append(f"{name} at {_few(distinct)}{share}")
    for code, where in places.items():
        place, run, warning = examples[code][-1]
        several = any(other != place for other, _, _ in examples[code])
        message = f"{_few(where, '; ')}.{f' For {place}:' * several} {warning.message}"
        command = warning.command
        if command and (stamp := stamp_of(run)) and stamp.launch:  # that server has stopped
            command = re.sub(r"^redline bench --base-url \S+", "redline compare ...", command)
        yield RunWarning(code, message, {"where": where}, command)


def _few(items: Sequence[str], separator: str = ", ", most: int = 6) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest
