"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """Releases text only once it cannot be the start of a stop string.

    `RequestState` uses one for plain text, and `ReplyParser` one for a parsed reply's answer. The
    stop string that ends first wins, and among those that end together the longest. So the result
    does not depend on where the pieces were cut.
    """

    __slots__ = ("_held", "_keep_stop", "_open", "_stops", "matched")

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self._open = [0] * len(stops)  # for each stop, the length of its prefix that ends the text
        self.matched: str | None = None

    def add(self, piece: str) -> str:
        """Returns the text that is now safe to show. Add nothing after `matched` is set."""
        text = self._held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched = text[start:end]
            self._held = ""
            return text[: end if self._keep_stop else start]
        self._open = [
            _open_match(text, stop, len(self._held) - length)
            for stop, length in zip(self._stops, self._open, strict=True)
        ]
        safe = len(text) - max(self._open, default=0)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Returns the held text, which can no longer become a stop string."""
        held, self._held, self._open = self._held, "", [0] * len(self._stops)
        return held


def _open_match(text: str, stop: str, first: int) -> int:
    """The length of the longest suffix of `text` that is a prefix of `stop`.

    Earlier pieces ruled out the indices before `first`, so each index is rejected only once.
    """
    at = text.find(stop[0], max(first, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return 0 if at < 0 else len(text) - at
