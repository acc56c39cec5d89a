"""Simulated servers that check the search on shapes unlike the one that it was tuned on.

Each function takes a random generator, and returns the speed of every setting. A setting with a
speed of 0 does not start.
"""

import itertools
import math
from collections import defaultdict

from tests.lab import tunable


def settings(*sizes):
    return list(itertools.product(*map(range, sizes)))


def effects(rng, sizes, spreads):
    """Each flag moves the speed by the first spread, each pair by the second, and so on."""
    drawn = defaultdict(lambda: rng.gauss(0, 1))
    return {
        values: math.exp(
            sum(
                spread * drawn[group]
                for size, spread in enumerate(spreads, 1)
                for group in itertools.combinations(enumerate(values), size)
            )
        )
        for values in settings(*sizes)
    }


def ridge(rng):
    """Two sizes must grow together, and memory runs out when both are large."""
    x, y = rng.uniform(1, 4), rng.uniform(1, 4)
    return {
        (a, b): (a + b < 7) * math.exp(-0.06 * (a - x - b + y) ** 2 - 0.015 * (a - x + b - y) ** 2)
        for a, b in settings(5, 5)
    }


def bottleneck(rng):
    """The slowest of three parts sets the speed, so one change alone often does nothing."""
    parts = [[rng.uniform(0.5, 1.5) for _ in range(3)] for _ in range(3)]
    return {values: min(map(list.__getitem__, parts, values)) for values in settings(3, 3, 3)}


def needle(rng):
    """One combination is 20% faster, and nothing points to it."""
    speeds = effects(rng, (3, 3, 3), [0.01])
    return speeds | {rng.choice(list(speeds)): 1.2}


def steady(rng, start):
    return rng.lognormvariate(0, tunable.NOISE)


def noisy(rng, start):
    return rng.lognormvariate(0, 0.08)


def drifting(rng, start):
    """The machine loses 1% with each start, and one start in five is 15% slower."""
    return steady(rng, start) * 0.99**start * (0.85 if rng.random() < 0.2 else 1)


# Each has its speeds, and the factor by which one start differs from them.
LANDSCAPES = {
    "scripted": (lambda rng: tunable.speeds(rng.randrange(10**6, 10**9)), steady),
    "independent": (lambda rng: effects(rng, (3, 3, 3), [0.12]), steady),
    "interacting": (lambda rng: effects(rng, (3, 3, 3), [0.06, 0.08, 0.08]), steady),
    "switches": (lambda rng: effects(rng, (2,) * 5, [0.05, 0.02]), steady),
    "large": (lambda rng: effects(rng, (4,) * 4, [0.1, 0.03]), steady),
    "ridge": (ridge, steady),
    "bottleneck": (bottleneck, steady),
    "needle": (needle, steady),
    "noisy": (lambda rng: effects(rng, (3, 3, 3), [0.12, 0.06]), noisy),
    "equal": (lambda rng: effects(rng, (3, 3, 3), []), drifting),
}
