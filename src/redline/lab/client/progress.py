"""The progress updates that a run passes to its caller."""

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    """A snapshot of a run, or a note for the user."""

    stage: str
    done: int = 0  # finished requests, failed ones included
    total: int = 0
    failed: int = 0
    in_flight: int = 0
    tokens: int = 0
    note: str | None = None  # a message to show once, such as a choice made for the user


Report = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """The `Report` callback for a caller that shows no progress."""
