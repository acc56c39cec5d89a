"""The real scheduler, with each step charged its floor: no clock is read."""

import pytest

from benchmarks.full_cache import WORKLOADS, simulate, sweep


@pytest.mark.parametrize(
    "workload",
    [
        "long replies",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("even", "long prompts")),
    ],
)
def test_at_twice_the_caches_capacity_throughput_stays_near_its_peak(workload):
    rates = sweep(simulate, 4096, 256, WORKLOADS[workload], demands=(1, 1.5, 2))
    assert rates[2][0] > 0.8 * max(rate for rate, _ in rates.values())
