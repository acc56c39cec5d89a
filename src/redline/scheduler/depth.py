"""How many drafts a step should verify, from what drafts have cost and earned so far."""

import math
from dataclasses import dataclass

import numpy as np

from redline.spec.step import Ints

_RATE = 0.1  # the weight of one observation in a running mean
_PLAIN_EVERY = 64  # steps between two without drafts, which measure what drafts add
# Now and then a step tries one more draft than seems to pay. These bound the steps between two such
# tries. While no draft pays, each failed try doubles the wait.
_SHORTEST_WAIT, _LONGEST_WAIT = 16, 128


@dataclass
class _Cost:
    """At one batch size, a step takes `plain` seconds, plus `extra / drafts` for each draft."""

    plain: float = 0.0
    extra: float = 0.0
    drafts: float = 0.0
    since_plain: int = 0


class DraftDepth:
    """Chooses the number of drafts with the most expected tokens a second, for the scheduler.

    It follows measured times, so it varies from run to run. It changes no output.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._accepted = np.ones(most)  # by depth, the chance that a draft is accepted
        self._costs: dict[int, _Cost] = {}
        self._since_deeper = 0
        self._wait = _SHORTEST_WAIT
        self._paying = 0

    def choose(self, batch: int) -> int:
        cost = self._cost(batch)
        if not cost.plain or cost.since_plain >= _PLAIN_EVERY:
            return 0
        each = cost.extra / cost.drafts if cost.drafts else 0.0
        tokens = 1 + np.cumsum([0, *np.minimum.accumulate(self._accepted)])
        seconds = cost.plain + max(each, 0.0) * np.arange(self._most + 1)
        self._paying = int(np.argmax(tokens / seconds))
        return min(self._paying + (self._since_deeper >= self._wait), self._most)

    def observe(self, drafted: Ints, accepted: Ints, seconds: float | None) -> None:
        """The counts have an entry for each row. `seconds` is None if the step held other work."""
        deepest = int(drafted.max())
        if deepest > self._paying:
            failed = not self._paying and not accepted.any()
            self._wait = min(2 * self._wait, _LONGEST_WAIT) if failed else _SHORTEST_WAIT
        self._since_deeper = 0 if deepest > self._paying else self._since_deeper + 1
        for depth in range(deepest):
            made = np.count_nonzero(drafted > depth)
            share = np.count_nonzero(accepted > depth) / made
            self._accepted[depth] += (1 - (1 - _RATE) ** made) * (share - self._accepted[depth])
        # Where the drafts ran out while all were accepted, deeper ones deserve a new chance.
        if 0 < deepest < self._most and accepted.max() == deepest:
            beyond = self._accepted[deepest:]
            beyond += _RATE * (self._accepted[deepest - 1] - beyond)
        if seconds is None:
            return
        cost = self._cost(len(drafted))
        if not deepest:
            # One slow step, or the warm-up of the first, must not make drafts look free.
            rate = 0.5 if seconds < cost.plain or cost.since_plain else _RATE
            cost.plain += (rate if cost.plain else 1) * (seconds - cost.plain)
            cost.since_plain = 0
        elif cost.plain:
            cost.extra += _RATE * (seconds - cost.plain - cost.extra)
            cost.drafts += _RATE * (float(drafted.mean()) - cost.drafts)
            cost.since_plain += 1

    def _cost(self, batch: int) -> _Cost:
        return self._costs.setdefault(round(2 * math.log2(batch)), _Cost())
