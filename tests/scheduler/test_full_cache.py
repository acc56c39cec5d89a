"""The real scheduler, with each step charged its floor: no clock is read."""

import pytest

from benchmarks.full_cache import WORKLOADS, simulate, sweep


@pytest.mark.parametrize("workload", WORKLOADS)
def test_at_twice_the_caches_capacity_throughput_stays_near_its_peak(workload):
    rates = sweep(simulate, 4096, 256, WORKLOADS[workload], demands=(1, 1.5, 2))
    assert rates[2][0] > 0.8 * max(rate for rate, _ in rates.values())
