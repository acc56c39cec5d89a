"""Compares each side's runs with those of side A, and combines the rows into one verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from string import ascii_uppercase
from typing import Any

import msgspec

from redline.lab.compare.criteria import MAX_SIDES, Criteria
from redline.lab.compare.differences import Difference, find_differences
from redline.lab.compare.intervals import Verdict
from redline.lab.compare.rows import Match, Row, judge_matches
from redline.lab.compare.runs.cases import match_cases, split_cases
from redline.lab.compare.runs.series import Series
from redline.lab.compare.runs.stamp import Stamp, new_id, stamp_of, stamped
from redline.lab.compare.warnings import about_differences, about_rows, about_unmatched
from redline.lab.records import RunRecord, RunWarning
from redline.spec.errors import SettingError


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`, which the terminal, the JSON and the reports all show."""

    sides: dict[str, Series]  # keyed by the side's letter
    criteria: Criteria
    rows: list[Row]
    differences: dict[str, list[Difference]]  # how each other side differs from A
    warnings: list[RunWarning]  # about the comparison only, since each run holds its own

    def rows_of(self, side: str) -> list[Row]:
        return [row for row in self.rows if row.side == side]

    def verdict_of(self, side: str) -> Verdict:
        """One worse row makes the side worse, so a gain in one metric hides no loss in another."""
        rows = self.rows_of(side)
        if not rows:
            return "inconclusive"
        return _worst(row.verdict for row in rows if row.decides or row.verdict != "inconclusive")

    @property
    def verdict(self) -> Verdict:
        return _worst(map(self.verdict_of, self.differences))

    def suspects(self, side: str) -> list[Row]:
        """The rows of secondary metrics that probably lost more than the margin."""
        rows = [row for row in self.rows_of(side) if row.suspect and not row.decides]
        return [row for row in rows if abs(row.change or 0) > self.criteria.margin]

    def undecided(self, side: str) -> list[Row]:
        """The rows that more runs could settle."""
        deciding = [row for row in self.rows_of(side) if row.decides and not row.reason]
        return [row for row in deciding if row.verdict == "inconclusive"] + self.suspects(side)

    def stamped_runs(self) -> list[RunRecord]:
        """Returns every side's runs, stamped so that a report of them repeats this comparison."""
        earlier = {(stamp := one.stamp) and stamp.id for one in self.sides.values()}
        name = (len(earlier) == 1 and earlier.pop()) or new_id()
        runs = []
        for side, series in self.sides.items():
            stamp_now = Stamp(id=name, side=ascii_uppercase.index(side), label=series.label)
            for run in series.runs:
                old = stamp_of(run) or stamp_now
                kept = {"round": old.round, "launch": old.launch, "criteria": self.criteria}
                runs.append(stamped(run, msgspec.structs.replace(stamp_now, **kept)))
        return runs

    def document(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "margin": self.criteria.margin,
            "confidence": self.criteria.confidence,
            "sides": [
                {
                    "side": side,
                    "label": series.label,
                    "runs": len(series.runs),
                    "server_version": series.runs[-1].server_version,
                    "verdict": self.verdict_of(side) if side in self.differences else None,
                }
                for side, series in self.sides.items()
            ],
            "rows": [asdict(row) for row in self.rows],
            "differences": [
                {"side": side, **asdict(difference)}
                for side, differences in self.differences.items()
                for difference in differences
            ],
            "warnings": msgspec.to_builtins(self.warnings),
        }


def letter(index: int) -> str:
    return ascii_uppercase[index]


def compare(sides: Sequence[Series], criteria: Criteria) -> Comparison:
    """Compares each side with the first. A side without runs is left out, but keeps its letter."""
    if len(sides) > MAX_SIDES:
        raise SettingError(f"a comparison takes at most {MAX_SIDES} sides, not {len(sides)}")
    named = {letter(index): series for index, series in enumerate(sides) if series.runs}
    baseline = split_cases(sides[0].runs)
    matches: list[Match] = []
    warnings: list[RunWarning] = []
    differences = {}
    for side, series in list(named.items())[1:] if baseline else ():
        pairs, only_a, only_b = match_cases(baseline, split_cases(series.runs))
        matches += [Match(side, *pair) for pair in pairs]
        differences[side] = find_differences(sides[0], series, pairs)
        warnings += about_differences(side, sides[0], series, differences[side])
        warnings += about_unmatched(side, only_a, only_b)
    rows = judge_matches(matches, criteria)
    for side in differences:
        warnings += about_rows(side, [row for row in rows if row.side == side])
    return Comparison(named, criteria, rows, differences, warnings)


def recorded_comparisons(series: Iterable[Series]) -> list[tuple[list[Series], Criteria]]:
    """Rebuilds the sides and criteria of each comparison from its runs' stamps, oldest first."""
    found: dict[str, tuple[dict[int, Series], Criteria]] = {}
    for one in series:
        if stamp := one.stamp:
            sides, _ = found.setdefault(stamp.id, ({}, stamp.criteria))
            sides[stamp.side] = Series(stamp.label, one.runs)
    return [
        ([sides.get(index, Series("")) for index in range(min(sides), max(sides) + 1)], criteria)
        for sides, criteria in found.values()
        if len(sides) > 1
    ]


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    order: tuple[Verdict, ...] = ("worse", "inconclusive", "better", "same")
    return min(verdicts, key=order.index, default="inconclusive")
