"""Maps values to positions on a chart's axis, and picks round numbers for its ticks."""

import math
from collections.abc import Collection
from dataclasses import dataclass

_STEPS = 8
_MAX_TICKS = 9


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: tuple[float, ...]
    log: bool = False

    def share(self, value: float) -> float:
        """Returns a value's position on the axis, from 0 at the low end to 1 at the high end."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def from_zero(values: Collection[float]) -> Axis:
    """Returns a linear axis that starts at zero, so that a small difference looks small."""
    top = max(values) * 1.05
    power = 10 ** math.floor(math.log10(top / _STEPS))
    step = next(power * size for size in (1, 2, 5, 10, 20) if power * size * _STEPS >= top)
    ticks = tuple(step * index for index in range(math.ceil(top / step) + 1))
    return Axis(0, ticks[-1], ticks)


def logarithmic(values: Collection[float], *, mark_values: bool = False) -> Axis:
    """Returns a log axis. Its ticks are round numbers, or with `mark_values` the values."""
    low, high = min(values) / 1.25, max(values) * 1.25
    if mark_values:
        ticks = _spaced(sorted(set(values)), (high / low) ** (1 / 12))
        return Axis(low, high, tuple(ticks), log=True)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    marks = [size * 10.0**power for power in powers for size in (1, 2, 5)]
    low = max(mark for mark in marks if mark <= min(values) / 1.02 or mark == marks[0])
    high = min(mark for mark in marks if mark >= max(values) * 1.02 or mark == marks[-1])
    ticks = [mark for mark in marks if low <= mark <= high]
    if len(ticks) > _MAX_TICKS:
        decades = [mark for mark in marks[::3] if low <= mark <= high]
        ticks = decades[:: math.ceil(len(decades) / _MAX_TICKS)]
    return Axis(low, high, tuple(ticks), log=True)


def _spaced(values: list[float], ratio: float) -> list[float]:
    kept = values[:1]
    for value in values:
        if value >= kept[-1] * ratio:
            kept.append(value)
    return kept
