"""The noise behind sampling: a pure function of seed, position and token.

The sampled token is the allowed one with the largest logit / temperature + noise. That is the
Gumbel-max trick, which samples from the softmax over the allowed tokens. Every kernel computes the
same uniform numbers.
"""

import numpy as np
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def gumbel_noise(seed: int, position: int, vocab: int) -> NDArray[np.float64]:
    """One value per token id. `position` is the position of the token being sampled."""
    stream = _mix(np.array([seed], np.uint64) + _GOLDEN)
    stream = _mix(stream + np.array([position], np.uint64) * _GOLDEN)
    bits = _mix(stream + np.arange(1, vocab + 1, dtype=np.uint64) * _GOLDEN) >> np.uint64(32)
    # Small uniforms give the large noise, so fp32 kernels keep the tail that lets rare tokens win.
    uniform = np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -np.log(-np.log1p(-uniform))
