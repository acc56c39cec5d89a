"""Computes the rows of a comparison: one verdict for each side, load and metric."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from redline.lab.compare.criteria import AGENT_METRICS, DEFAULT_METRICS, METRICS, Criteria
from redline.lab.compare.intervals import Verdict, judge, paired_change, unpaired_change
from redline.lab.compare.runs.cases import Case, Load, measure
from redline.lab.compare.runs.stamp import stamp_of
from redline.lab.records import RunRecord

TOLERATED_FAILURES = 0.01


@dataclass(frozen=True)
class Match:
    """A case of side A, and the case of another side that it is compared with."""

    side: str
    a: Case
    b: Case

    @cached_property
    def rounds(self) -> list[tuple[RunRecord, RunRecord]]:
        """The pairs of runs that were made in the same round, or none if they did not alternate.

        One side may have gone on for more rounds than the other.
        """
        first, second = (
            {(stamp.round if (stamp := stamp_of(run)) else None): run for run in case.runs}
            for case in (self.a, self.b)
        )
        pairs = [(run, second[key]) for key, run in first.items() if key and key in second]
        whole = len(pairs) >= min(len(self.a.runs), len(self.b.runs)) - 1
        return pairs if whole else []

    @cached_property
    def failing(self) -> bool:
        return max(_failed_share(self.a), _failed_share(self.b)) > TOLERATED_FAILURES


@dataclass(frozen=True, kw_only=True)
class Row:
    """One metric at one load. The fields are the keys of the JSON and the columns of the CSV."""

    side: str  # the letter of the side that is compared with A
    concurrency: int | None
    request_rate: float | None
    workload: str
    metric: str
    a: float | None  # a and b are geometric means over the runs
    b: float | None
    runs_a: int
    runs_b: int
    paired: bool
    change: float | None  # b / a - 1
    low: float | None
    high: float | None
    verdict: Verdict
    decides: bool  # True for the first metric, which the overall verdict waits for
    reason: str | None  # why more runs like these could give no verdict
    load_label: str = ""  # `load` as text, or a stand-in if the result states no load

    @property
    def title(self) -> str:
        return METRICS[self.metric].title

    @property
    def suspect(self) -> bool:
        """Whether the row is inconclusive, but would show a loss with an interval half as wide."""
        if self.verdict != "inconclusive" or self.reason or self.change is None:
            return False
        if self.high is None or self.change <= -1:
            return False
        centre = math.log1p(self.change)
        loss = -centre if METRICS[self.metric].higher_is_better else centre
        return loss > (math.log1p(self.high) - centre) / 2

    @property
    def load(self) -> Load:
        return Load(self.concurrency, self.request_rate)


def judge_matches(matches: Sequence[Match], criteria: Criteria) -> list[Row]:
    """Returns all rows, with intervals that hold together at the requested confidence.

    The risk is divided as by Bonferroni: half among the deciding rows, and half among the rest.
    """
    planned = [
        (match, metric, not position)
        for match in matches
        for position, metric in enumerate(_metrics(match, criteria))
    ]
    deciding = sum(decides for _, _, decides in planned)
    counts = {True: deciding, False: len(planned) - deciding}
    risk = (1 - criteria.confidence) / criteria.looks / (2 if counts[False] else 1)
    return [
        _row(match, metric, decides, risk / counts[decides], criteria.margin)
        for match, metric, decides in planned
    ]


def _failed_share(case: Case) -> float:
    failed = sum(measure(run, "failed") or 0 for run in case.runs)
    sent = failed + sum(measure(run, "completed") or 0 for run in case.runs)
    empty = sum(not run.completed for run in case.runs)  # bench_serving stores no failures
    return max(failed / sent if sent else 0, empty / len(case.runs))


def _metrics(match: Match, criteria: Criteria) -> list[str]:
    def known(name: str) -> bool:
        return bool(match.a.values(name) and match.b.values(name))

    if criteria.metrics:
        return [name for i, name in enumerate(criteria.metrics) if not i or known(name)]
    if known(AGENT_METRICS[0]):
        return list(filter(known, AGENT_METRICS))
    # Old versions of bench_serving stored only the medians of some metrics.
    names = [name if known(name) else name.replace("mean", "median") for name in DEFAULT_METRICS]
    names = list(filter(known, names)) or [DEFAULT_METRICS[0]]
    if _both_warn(match, "rate-limited"):  # throughput is then fixed, so latency must decide
        names.sort(key=lambda name: (METRICS[name].follows_arrivals, "e2e" not in name))
    return names


def _row(match: Match, metric: str, decides: bool, risk: float, margin: float) -> Row:
    measured = ((measure(one, metric), measure(other, metric)) for one, other in match.rounds)
    pairs = [(one, other) for one, other in measured if one and other]
    a, b = match.a.values(metric), match.b.values(metric)
    if pairs:
        a, b = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    change = (paired_change if pairs else unpaired_change)(a, b, risk) if a and b else None
    verdict: Verdict = "inconclusive"
    if change:
        verdict = judge(change, margin, higher_is_better=METRICS[metric].higher_is_better)
    if metric.endswith("goodput"):
        verdict = _with_zeros(match, metric, verdict)
    judged = change or verdict != "inconclusive"
    reason = _obstacle(match, metric, verdict) or (None if judged else "not measured")
    return Row(
        side=match.side,
        concurrency=match.b.load.concurrency,
        request_rate=match.b.load.request_rate,
        load_label=match.b.label,
        workload=match.b.summary,
        metric=metric,
        a=statistics.geometric_mean(a) if a else None,
        b=statistics.geometric_mean(b) if b else None,
        runs_a=len(a),
        runs_b=len(b),
        paired=bool(pairs),
        change=change.estimate if change else None,
        low=change.low if change else None,
        high=change.high if change else None,
        verdict="inconclusive" if reason else verdict,
        decides=decides,
        reason=reason,
    )


def _with_zeros(match: Match, metric: str, verdict: Verdict) -> Verdict:
    """A run in which no request met the limits is in no interval, but counts against its side."""
    a, b = ([getattr(run, metric) == 0 for run in case.runs] for case in (match.a, match.b))
    if min(len(a), len(b)) >= 4:
        if all(a) and not any(b):
            return "better"
        if all(b) and not any(a):
            return "worse"
    # A side with such a run can be neither better than the other, nor the same.
    zeros = {"better": b, "worse": a}.get(verdict, a + b)
    return "inconclusive" if any(zeros) else verdict


def _obstacle(match: Match, metric: str, verdict: Verdict) -> str | None:
    """Returns why this metric cannot tell the servers apart, or None if it can."""
    if match.failing:
        return "requests failed"
    if METRICS[metric].follows_arrivals and _both_warn(match, "rate-limited"):
        return "set by the request rate"
    if verdict == "same" and _both_warn(match, "client-bound"):
        return "set by the client"
    return None


def _both_warn(match: Match, code: str) -> bool:
    """Whether most runs of each side have this warning."""
    return all(
        2 * sum(any(warning.code == code for warning in run.warnings) for run in case.runs)
        > len(case.runs)
        for case in (match.a, match.b)
    )
