"""Estimates every setting's score from a search's runs so far, and what trying it may gain.

The model is a Gaussian process in which two settings are more alike the more values they share. So
a run also says something about settings that were never started.
"""

import itertools

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, softmax

Floats = NDArray[np.float64]

# The estimate averages over the pairs of these, weighted by how likely each makes the scores.
_LIKENESS = (0.2, 0.4, 0.6, 0.8)  # the correlation of two settings that differ in one flag
_NOISE = (0.003, 0.03, 0.3)  # a run's variance, over the variance between settings
_LEAST_SPREAD = 0.03  # a few equal scores do not show that all settings are equal


def estimate(grid: NDArray[np.str_], tried: list[int], scores: Floats) -> tuple[Floats, Floats]:
    """Returns each setting's expected score, and its expected improvement over the leader.

    `grid` has a row of values for each setting. Run i was of row `tried[i]`, and got `scores[i]`.
    """
    differing = (grid[:, None] != grid[tried]).sum(2)
    centred, count = scores - scores.mean(), len(tried)
    fits, fitness = [], []
    for likeness, noise in itertools.product(_LIKENESS, _NOISE):
        shared = 1 + likeness**differing
        inverse = np.linalg.inv(shared[tried] + noise * np.eye(count))
        residual = centred @ inverse @ centred
        scale = max(residual / count, _LEAST_SPREAD**2)
        fitness.append(np.linalg.slogdet(inverse / scale)[1] / 2 - residual / scale / 2)
        fits.append((likeness, scale, shared, inverse))
    weights = softmax(fitness)
    expected = weights @ [shared @ inverse @ centred for *_, shared, inverse in fits]
    leader = max(tried, key=lambda index: expected[index])
    variances = []  # of each setting's difference from the leader
    for likeness, scale, shared, inverse in fits:
        prior, apart = 2 - 2 * likeness ** (grid != grid[leader]).sum(1), shared - shared[leader]
        variances.append(scale * (prior - (apart @ inverse * apart).sum(1)))
    spread = np.sqrt((weights @ variances).clip(1e-18))
    z = (expected - expected[leader]) / spread
    return expected + scores.mean(), spread * (
        z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    )
