"""Whole comparisons, with their order of runs and early stops, on a machine that drifts."""

import math
import random

import pytest

from redline.lab.compare.comparison import compare
from redline.lab.compare.live.rounds import DEFAULT_STOPS
from tests.lab.compare.made_up import compared, record, rounds_of

COMPARISONS = 200


class Machine:
    """Its speed has a trend, a random walk, a slow wave, and noise in each run and each metric."""

    def __init__(self, seed, noise=0.02, stalls=0.0):
        self.rng, self.noise, self.stalls = random.Random(seed), noise, stalls
        self.trend, self.phase = self.rng.uniform(-0.01, 0.01), self.rng.uniform(0, 7)
        self.level = 0.0

    def run(self, speed, users=8):
        self.level += self.trend + self.rng.gauss(0, 0.01)
        self.phase += 0.3
        luck = self.level + 0.03 * math.sin(self.phase) + self.rng.gauss(0, self.noise)
        luck -= 0.15 * (self.rng.random() < self.stalls)
        return record(speed * math.exp(luck), users, jitter=lambda: self.rng.gauss(1, 0.01))


def simulate(machine, speed_of_b, users=(8,)):
    def measure(host, workload, salt):
        return machine.run(speed_of_b if host == "b" else 1, workload.max_concurrency)

    rounds = rounds_of(measure, users=users)
    rounds.run(DEFAULT_STOPS)
    return compare(rounds.series, rounds.criteria)


def claims_a_difference(comparison):
    return any(row.verdict in ("better", "worse") for row in comparison.rows)


HARSHER = [
    pytest.param(conditions, users, marks=pytest.mark.slow, id=name)
    for name, conditions, users in [
        ("noisy", {"noise": 0.04}, (8,)),
        ("stalls", {"stalls": 0.05}, (8,)),
        ("sweep", {}, (1, 8, 64, 256)),
    ]
]
CONDITIONS = [pytest.param({}, (8,), id="usual"), *HARSHER]


@pytest.mark.parametrize(("conditions", "users"), CONDITIONS)
def test_equal_servers_seldom_get_better_or_worse_in_any_row(conditions, users):
    results = [simulate(Machine(seed, **conditions), 1, users) for seed in range(COMPARISONS)]
    wrong = sum(map(claims_a_difference, results))
    print(f"{wrong} of {COMPARISONS} comparisons claim a difference")
    assert wrong <= 0.05 * COMPARISONS


@pytest.mark.parametrize(("conditions", "users"), CONDITIONS)
def test_a_change_of_a_tenth_is_found(conditions, users):
    found = 0
    for seed in range(COMPARISONS):
        speed, verdict = (1.1, "better") if seed % 2 else (0.9, "worse")
        found += simulate(Machine(seed, **conditions), speed, users).verdict == verdict
    print(f"{found} of {COMPARISONS} comparisons find it")
    assert found >= 0.9 * COMPARISONS


def test_this_drift_would_fool_runs_that_do_not_take_turns():
    machines = [Machine(seed) for seed in range(40)]
    results = [compared(*([m.run(1) for _ in range(8)] for _ in "ab")) for m in machines]
    assert sum(map(claims_a_difference, results)) > 0.25 * len(results)
