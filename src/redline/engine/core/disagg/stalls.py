"""Measures for how long a pair's held pages have kept requests from starting."""

import time
from collections.abc import Callable

from redline.engine.core.dp_rank import DpRank


class StallClock:
    """A DP rank is stalled while requests wait for its pages and it has no step in flight."""

    def __init__(self, has_waiting_requests: Callable[[DpRank], bool]) -> None:
        self._has_waiting_requests = has_waiting_requests
        self._since: dict[DpRank, float] = {}

    def seconds(self, dp_rank: DpRank) -> float:
        """Call it in every turn of the step loop, so that it sees each step."""
        if dp_rank.scheduler.in_flight or not self._has_waiting_requests(dp_rank):
            self._since.pop(dp_rank, None)
            return 0.0
        now = time.monotonic()
        return now - self._since.setdefault(dp_rank, now)
