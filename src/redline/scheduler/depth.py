"""How many draft slots each request gets, from what slots have cost and earned so far."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from redline.spec.step import Ints

_RATE = 0.1  # the weight of one observation in a running mean
_PLAIN_EVERY = 64  # steps between two without drafts, which measure what drafts add
# Now and then a step tries one more draft than seems to pay. These bound the steps between two such
# tries. While no draft pays, each failed try doubles the wait.
_SHORTEST_WAIT, _LONGEST_WAIT = 16, 128
_KEPT = 0.98  # the share of the counts of accepted drafts that outlasts a step
_LEAST_KEPT = 0.5  # while no draft pays, one lucky try must not outweigh all the earlier ones
_PRIOR_TRIES = 8  # a depth is taken to be like the one before it, with the weight of so many tries
_RIDGE = 1e-6  # keeps the costs' equations solvable while only one kind of text has been seen


class Depths(NamedTuple):
    """The draft slots for a request that writes new text, and for one that repeats its own."""

    new: int
    repeating: int
    head_passes: int


class _Cost:
    """At one batch size, a step takes `plain` seconds, and more for each draft slot.

    A slot's cost depends on the kind of text, because a copy needs no MTP head, and because a slot
    that finds no draft is cheap. The two costs are a least-squares fit to the recent steps.
    """

    def __init__(self) -> None:
        self.plain, self.since_plain = 0.0, 0
        self.each = [0.0, 0.0]  # seconds for a slot in every row: of new text, and of repeats
        self._moments = [0.0] * 5

    def observe(self, x: float, y: float, seconds: float) -> None:
        """`x` and `y` are the step's slots of the two kinds, divided by its rows."""
        if not x + y:
            # One slow step, or the warm-up of the first, must not make drafts look free.
            rate = 0.5 if seconds < self.plain or self.since_plain else _RATE
            self.plain += (rate if self.plain else 1) * (seconds - self.plain)
            self.since_plain = 0
        elif self.plain:
            self.since_plain += 1
            extra = seconds - self.plain
            observed = zip(self._moments, (x * x, x * y, y * y, x * extra, y * extra), strict=True)
            self._moments = [mean + _RATE * (value - mean) for mean, value in observed]
            xx, xy, yy, x_extra, y_extra = self._moments
            xx, yy = xx + _RIDGE, yy + _RIDGE
            fitted = yy * x_extra - xy * y_extra, xx * y_extra - xy * x_extra
            self.each = [max(value / (xx * yy - xy * xy), 0.0) for value in fitted]


class _Acceptance:
    """For one kind of text, how often each draft is accepted when those before it were."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._tried, self._taken = np.ones(most), np.ones(most)  # by depth; old steps count less
        self._weight = 1.0  # what those counts keep at the next step with drafts
        self._tokens = np.arange(1.0, most + 2)  # expected of a row, by its slots
        self._paying, self._since_deeper, self._wait = 0, 0, _SHORTEST_WAIT

    def best(self, plain: float, each: float) -> tuple[int, float]:
        """Returns the slots to give, and the most tokens a second that a row can expect."""
        rates = self._tokens / (plain + each * np.arange(self._most + 1))
        self._paying = int(rates.argmax())
        depth = min(self._paying + (self._since_deeper >= self._wait), self._most)
        return depth, rates[self._paying]

    def observe(self, slots: Ints, accepted: Ints) -> None:
        deepest = int(slots.max())
        if deepest > self._paying:
            failed = not self._paying and not accepted.any()
            self._wait = min(2 * self._wait, _LONGEST_WAIT) if failed else _SHORTEST_WAIT
        self._since_deeper = 0 if deepest > self._paying else self._since_deeper + 1
        self._weight *= _KEPT
        if not deepest:
            return
        depths, weight = np.arange(self._most)[:, None], max(self._weight, _LEAST_KEPT)
        self._tried = weight * self._tried + ((slots > depths) & (accepted >= depths)).sum(1)
        self._taken = weight * self._taken + (accepted > depths).sum(1)
        self._weight, chances = 1.0, [self._taken[0] / self._tried[0]]
        for taken, tried in zip(self._taken[1:].tolist(), self._tried[1:].tolist(), strict=True):
            chances.append((taken + _PRIOR_TRIES * chances[-1]) / (tried + _PRIOR_TRIES))
        self._tokens[1:] = 1 + np.cumprod(chances).cumsum()


class DraftDepth:
    """Chooses the draft slots with the most expected tokens a second, for the scheduler.

    It follows measured times, so it varies from run to run. It changes no output. In both methods,
    `repeating` says for each row of the step whether its request repeats its own earlier text.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._new, self._repeating = _Acceptance(most), _Acceptance(most)
        self._costs = defaultdict[int, _Cost](_Cost)
        self._is_timed = True  # the last step held only decoding, so the next probably will too

    def choose(self, repeating: NDArray[np.bool_]) -> Depths:
        # Beside prompts, a step without drafts would measure nothing, for as long as those last.
        cost = self._cost(len(repeating)) if self._is_timed else self._nearest(len(repeating))
        if not cost.plain or (self._is_timed and cost.since_plain >= _PLAIN_EVERY):
            return Depths(0, 0, 0)
        new, new_rate = self._new.best(cost.plain, cost.each[0])
        if not repeating.any():
            return Depths(new, 0, new)
        copied, copy_rate = self._repeating.best(cost.plain, cost.each[1])
        if repeating.all() and copy_rate >= new_rate:
            return Depths(0, copied, 0)
        return Depths(new, max(copied, new), new)  # the head drafts for every row or for none

    def observe(
        self, repeating: NDArray[np.bool_], slots: Ints, accepted: Ints, seconds: float | None
    ) -> None:
        """The arrays have an entry for each row. `seconds` is None if the step held other work."""
        shares = []
        for kind, rows in (self._new, ~repeating), (self._repeating, repeating):
            if len(offered := slots[rows]):
                kind.observe(offered, accepted[rows])
            shares.append(int(offered.sum()) / len(slots))
        self._is_timed = seconds is not None
        if seconds is not None:
            self._cost(len(slots)).observe(shares[0], shares[1], seconds)

    def _cost(self, batch: int) -> _Cost:
        return self._costs[_size_of(batch)]

    def _nearest(self, batch: int) -> _Cost:
        """The cost at the nearest batch size at which drafts have been timed, if there is one."""
        own, timed = _size_of(batch), (size for size, cost in self._costs.items() if any(cost.each))
        return self._costs[min(timed, key=lambda size: abs(size - own), default=own)]


def _size_of(batch: int) -> int:
    return round(2 * math.log2(batch))
