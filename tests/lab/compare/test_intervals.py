import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from redline.lab.compare.intervals import Change, judge, paired_change, unpaired_change

A = [101.0, 98.5, 103.2, 99.1, 100.4]
B = [109.0, 104.1, 117.9, 108.0, 113.3]
VALUES = st.lists(st.floats(1e-8, 1e14), min_size=1, max_size=8)


@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        (paired_change(A, B, 0.05), stats.ttest_rel(np.log(B), np.log(A))),
        (
            unpaired_change(A, B[:3], 0.05),
            stats.ttest_ind(*map(np.log, (B[:3], A)), equal_var=False),
        ),
        (unpaired_change(A[:1], B, 0.05), stats.ttest_ind(np.log(B), np.log(A[:1]))),
    ],
)
def test_intervals_equal_those_of_scipys_tests(ours, reference):
    assert [ours.low, ours.high] == pytest.approx(np.expm1(reference.confidence_interval(0.95)))


@pytest.mark.parametrize("estimate", [paired_change, unpaired_change])
def test_one_run_a_side_gives_a_change_and_no_verdict(estimate):
    change = estimate([100], [300], 0.05)
    assert (change.estimate, change.low, change.high) == (pytest.approx(2), None, None)
    assert judge(change, 0.02, higher_is_better=True) == "inconclusive"


@pytest.mark.parametrize(
    ("change", "of_a_rate", "of_a_latency"),
    [
        (Change(0.10, 0.01, 0.20), "better", "worse"),
        (Change(-0.10, -0.20, -0.01), "worse", "better"),
        (Change(0.01, 0.005, 0.015), "same", "same"),
        (Change(0.00, -0.03, 0.03), "inconclusive", "inconclusive"),
        (Change(0.10, -0.01, 0.20), "inconclusive", "inconclusive"),
        (Change(0.015, 0.001, 0.03), "inconclusive", "inconclusive"),
    ],
)
def test_verdicts(change, of_a_rate, of_a_latency):
    assert judge(change, 0.02, higher_is_better=True) == of_a_rate
    assert judge(change, 0.02, higher_is_better=False) == of_a_latency


@settings(derandomize=True, max_examples=60, deadline=None)
@given(VALUES, VALUES)
def test_any_runs_give_finite_ordered_bounds_and_never_favour_both_sides(a, b):
    forth, back = unpaired_change(a, b, 0.001), unpaired_change(b, a, 0.001)
    if forth.low is not None:
        assert -1 <= forth.low <= forth.estimate <= forth.high < math.inf
    verdicts = [judge(change, 0.02, higher_is_better=True) for change in (forth, back)]
    assert verdicts not in (["better", "better"], ["worse", "worse"])
