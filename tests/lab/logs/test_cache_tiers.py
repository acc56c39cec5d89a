"""The lines are written by the core's own logger, so that a change to them shows here."""

import logging
from types import SimpleNamespace

import pytest

from redline.engine.core.step_log import StepLog
from redline.spec.messages import CacheStats
from tests.lab.log_lines import decode, stamp, start_up


@pytest.fixture
def tiers(caplog):
    def tiers(ranks="", **stats):
        with caplog.at_level(logging.INFO):
            StepLog(SimpleNamespace()).cache(CacheStats(**stats), 0)
        return f"{stamp(20, ranks)} {caplog.messages[-1]}"

    return tiers


def prefill(tokens):
    return f"{stamp(15)} Prefill batch, #new-token: {tokens}, #running-req: 0, #queue-req: 0"


def test_totals_are_summed_over_ranks_and_starts(tiers, result, printed, saved):
    lines = [
        *start_up(),
        tiers("DP0", device_hits=100, host_hits=10, host_used=640),
        tiers("DP1", device_hits=50, disk_hits=7, host_used=128, disk_used=64, disk_evicted=2),
        tiers("DP0", device_hits=300, host_hits=40, recomputed=9, host_evicted=5, host_used=64),
        *start_up(),
        decode(1),
        tiers(device_hits=3, recomputed=1, device_evicted=6),
        tiers(device_hits=999)[:-30],
    ]
    log = result("logs", saved(lines))
    assert log["recomputed_tokens"] == 10
    assert log["cache_tiers"] == {
        "device": {"hit_tokens": 353, "evicted_tokens": 6, "peak_tokens": None},
        "host": {"hit_tokens": 40, "evicted_tokens": 5, "peak_tokens": 768},
        "disk": {"hit_tokens": 7, "evicted_tokens": 2, "peak_tokens": 64},
    }
    text = printed("logs", saved(lines))
    assert "40 tokens hit (10% of all hits), 5 evicted, at most 768 held" in text


def test_a_log_without_the_lines_has_no_figures(result, saved):
    log = result("logs", saved([*start_up(), decode(1)]))
    assert log["cache_tiers"] is log["recomputed_tokens"] is None


@pytest.mark.parametrize(
    ("stats", "remedy"),
    [
        ({"recomputed": 100, "device_evicted": 9}, None),
        ({"device_evicted": 9}, "set --hicache-size"),
        ({"host_evicted": 9, "host_used": 64}, "add a disk"),
        ({"disk_evicted": 9, "host_used": 64, "disk_used": 64}, "Raise --hicache-storage-size"),
        ({}, "Nothing was evicted"),
    ],
)
def test_much_recomputation_points_to_the_lowest_tier(tiers, result, saved, stats, remedy):
    log = result("logs", saved([*start_up(), prefill(1000), tiers(**{"recomputed": 101} | stats)]))
    found = [each["remedy"] for each in log["findings"] if each["code"] == "recomputation"]
    assert [remedy in each for each in found] == [True] * bool(remedy)
