"""Computes the relative change from A to B, its confidence interval, and the verdict.

A machine's noise multiplies its speed, so the statistics work on logarithms. Each run is one
sample: the requests of a run share its noise, so their spread says nothing about the next run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Literal

from scipy.special import stdtrit

Verdict = Literal["better", "worse", "same", "inconclusive"]

_WIDEST_LOG = 50.0  # a cap on a log ratio, since two very noisy runs could overflow a float


@dataclass(frozen=True)
class Change:
    """The estimate of B / A - 1. The bounds are None if there are too few runs to show noise."""

    estimate: float
    low: float | None = None
    high: float | None = None


def paired_change(a: Sequence[float], b: Sequence[float], risk: float) -> Change:
    """Student's t interval for runs made in pairs, so that slow drift cancels in each pair.

    `risk` is the chance that the interval misses the true change.
    """
    ratios = [math.log(second) - math.log(first) for first, second in zip(a, b, strict=True)]
    count, centre = len(ratios), fmean(ratios)
    if count < 2:
        return Change(_from_log(centre))
    return _bounded(centre, variance(ratios) / count, count - 1, risk)


def unpaired_change(a: Sequence[float], b: Sequence[float], risk: float) -> Change:
    """Welch's t interval. A side with only one value is assumed to be as noisy as the other."""
    first, second = [math.log(value) for value in a], [math.log(value) for value in b]
    centre = fmean(second) - fmean(first)
    few, many = sorted((first, second), key=len)
    if len(many) < 2:
        return Change(_from_log(centre))
    if len(few) < 2:
        return _bounded(centre, variance(many) * (1 + 1 / len(many)), len(many) - 1, risk)
    parts = [(variance(side) / len(side), len(side) - 1) for side in (few, many)]
    total = sum(part for part, _ in parts)
    spread = sum(part**2 / freedom for part, freedom in parts)
    return _bounded(centre, total, total**2 / spread if spread else 1, risk)


def judge(change: Change, margin: float, *, higher_is_better: bool) -> Verdict:
    """B is better or worse if the interval excludes zero and the change exceeds the margin."""
    if change.low is None or change.high is None:
        return "inconclusive"
    if -margin <= change.low and change.high <= margin:
        return "same"
    if change.low <= 0 <= change.high or abs(change.estimate) <= margin:
        return "inconclusive"
    return "better" if (change.estimate > 0) == higher_is_better else "worse"


def _bounded(centre: float, squared_error: float, freedom: float, risk: float) -> Change:
    half = -float(stdtrit(freedom, risk / 2)) * math.sqrt(squared_error)
    return Change(_from_log(centre), _from_log(centre - half), _from_log(centre + half))


def _from_log(ratio: float) -> float:
    return math.expm1(min(ratio, _WIDEST_LOG))
