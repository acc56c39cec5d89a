"""Estimates every setting's score from a search's runs so far, and picks the one to run next.

The model is a Gaussian process in which two settings are more alike the more values they share. So
a run also says something about settings that were never started.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The pair of these that makes the scores likeliest is used.
_LIKENESS = (0.2, 0.4, 0.6, 0.8)  # the correlation of two settings that differ in one flag
_NOISE = (0.003, 0.01, 0.03, 0.1, 0.3, 1)  # a run's variance, over the variance between settings
_LEAST_SPREAD = 0.03  # a few equal scores do not show that all settings are equal
_ERRORS = 3.5  # standard errors that a setting may be better than expected
_POOR = 0.8  # of the median


def estimate(grid: NDArray[np.str_], tried: list[int], scores: Floats) -> tuple[Floats, Floats]:
    """Returns each setting's expected score, and the most that it may gain over the leader.

    `grid` has a row of values for each setting. Run i was of row `tried[i]`, and got `scores[i]`.
    """
    differing = (grid[:, None] != grid[tried]).sum(2)
    # The best setting is often next to one that fails or collapses, which must not drag it down.
    scores = scores.clip(_POOR * np.median(scores))
    centred, count = scores - scores.mean(), len(tried)
    fits = []
    for likeness, noise in itertools.product(_LIKENESS, _NOISE):
        covariance = 1 + likeness ** differing[tried] + noise * np.eye(count)
        inverse = np.linalg.inv(covariance)
        residual = centred @ inverse @ centred
        scale = max(residual / count, _LEAST_SPREAD**2)
        misfit = count * np.log(scale) + np.linalg.slogdet(covariance)[1] + residual / scale
        fits.append((misfit, likeness, scale, inverse))
    _, likeness, scale, inverse = min(fits, key=lambda fit: fit[0])
    shared = 1 + likeness**differing
    expected = shared @ inverse @ centred + scores.mean()
    leader = max(tried, key=lambda index: expected[index])
    apart = shared - shared[leader]
    variance = 2 - 2 * likeness ** (grid != grid[leader]).sum(1) - (apart @ inverse * apart).sum(1)
    return expected, expected - expected[leader] + _ERRORS * np.sqrt(scale * variance.clip(0))
