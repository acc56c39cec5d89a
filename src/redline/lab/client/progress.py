"""What a run tells its caller while it goes."""

from collections.abc import Callable
from typing import NamedTuple

__all__ = ["Progress", "Report", "ignore_progress"]


class Progress(NamedTuple):
    stage: str
    done: int = 0  # requests, failed ones too
    total: int = 0
    failed: int = 0
    in_flight: int = 0
    tokens: int = 0
    note: str | None = None  # a choice that was made for the user, to be shown once


Report = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """The report of a caller that shows no progress."""
