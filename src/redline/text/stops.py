"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopFinder:
    """Releases text only once it cannot be the start of a stop string.

    `RequestState` uses one for plain text, and `ReplyParser` one for a parsed reply's answer. The
    stop string that ends first wins, and among those that end together the longest. So the result
    does not depend on where the pieces were cut.
    """

    __slots__ = ("_held", "_keep_stop", "_stops", "matched")

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self._stops = sorted(stops)
        self._keep_stop = keep_stop
        self._held = ""
        self.matched: str | None = None

    def add(self, piece: str) -> str:
        """Returns the text that is now safe to show. Add nothing after `matched` is set."""
        text = self._held + piece
        if any(map(text.__contains__, self._stops)):
            found = ((at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0)
            end, start = min(found)
            self.matched = text[start:end]
            self._held = ""
            return text[: end if self._keep_stop else start]
        # What is released is never looked at again, so each character is given up only once.
        safe = 0
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text has ended, so what was held is not a stop."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
