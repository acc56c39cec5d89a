"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """Releases text only once it cannot be the start of a stop string.

    The stop that is completed first wins, and the longest of those that end together, so the
    result does not depend on where the pieces were cut.
    """

    __slots__ = ("_held", "_keep_stop", "_stops", "matched")

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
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
        safe = min((_open_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text has ended, so what was held is not a stop."""
        held, self._held = self._held, ""
        return held


def _open_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
