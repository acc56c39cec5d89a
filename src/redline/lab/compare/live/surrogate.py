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
_CORRELATIONS = (0.2, 0.4, 0.6, 0.8)  # between two settings that differ in one flag
_NOISE = (0.003, 0.03, 0.3)  # a run's variance, over the variance between settings
_LEAST_SPREAD = 0.03  # a few equal scores do not show that all settings are equal


def estimate(grid: NDArray[np.str_], tried: list[int], scores: Floats) -> tuple[Floats, Floats]:
    """Returns each setting's expected score, and its expected improvement over the leader.

    `grid` has a row of values for each setting. Run i was of row `tried[i]`, and got `scores[i]`.
    """
    differing = (grid[:, None] != grid[tried]).sum(2)
    centred, count = scores - scores.mean(), len(tried)
    fits, log_likelihoods = [], []
    for correlation, noise in itertools.product(_CORRELATIONS, _NOISE):
        covariance = 1 + correlation**differing
        inverse = np.linalg.inv(covariance[tried] + noise * np.eye(count))
        residual = centred @ inverse @ centred
        scale = max(residual / count, _LEAST_SPREAD**2)
        log_likelihoods.append(np.linalg.slogdet(inverse / scale)[1] / 2 - residual / scale / 2)
        fits.append((correlation, scale, covariance, inverse))
    weights = softmax(log_likelihoods)
    expected = weights @ [covariance @ inverse @ centred for *_, covariance, inverse in fits]
    leader = max(tried, key=lambda index: expected[index])
    variances = []  # each setting's difference from the leader has this variance
    for correlation, scale, covariance, inverse in fits:
        prior, apart = (
            2 - 2 * correlation ** (grid != grid[leader]).sum(1),
            covariance - covariance[leader],
        )
        variances.append(scale * (prior - (apart @ inverse * apart).sum(1)))
    spread = np.sqrt((weights @ variances).clip(1e-18))
    z = (expected - expected[leader]) / spread
    density = np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    return expected + scores.mean(), spread * (z * ndtr(z) + density)
