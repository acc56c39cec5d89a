"""The parameters of rotary position embeddings. `layers/rotary.py` computes the tables."""

import msgspec


class Llama3Scaling(msgspec.Struct, frozen=True, tag=True):
    """Stretches the slow frequencies by `factor` and leaves the fast ones alone."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


class YarnScaling(msgspec.Struct, frozen=True, tag=True):
    """Stretches the frequencies that turn less than `slow_turns` in the original context."""

    factor: float
    fast_turns: float
    slow_turns: float
    original_context: int
    magnitude: float = 1.0  # multiplies the cosines and the sines
    whole_pairs: bool = True  # the blend of old and stretched frequencies spans whole pairs


class RopeSpec(msgspec.Struct, frozen=True):
    """Layers with equal specs share one table of cosines and sines."""

    dims: int  # the rotated dimensions of a head
    theta: float
    scaling: Llama3Scaling | YarnScaling | None = None
