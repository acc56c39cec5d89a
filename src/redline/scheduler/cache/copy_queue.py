"""The copies between tiers that the scheduler has ordered, until the workers report their ends."""

import itertools
from collections.abc import Callable, Sequence

from redline.spec.copies import CopyKind, CopyResults, PageCopy
from redline.spec.step import Ints, no_ints

# It is called when a copy ends, with the indices of the pages that failed.
OnEnd = Callable[[list[int]], None]

_NO_PAGES = no_ints()


class CopyQueue:
    """Numbers the copies, and holds one back while a step in flight may still read its targets."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._unsent: list[tuple[int, PageCopy]] = []  # each waits for so many committed steps
        self._on_end: dict[int, OnEnd] = {}

    def __len__(self) -> int:
        return len(self._on_end)

    def add(
        self,
        kind: CopyKind,
        on_end: OnEnd,
        *,
        host: Ints = _NO_PAGES,
        device: Ints = _NO_PAGES,
        keys: Sequence[bytes] = (),
        after_steps: int = 0,
    ) -> None:
        copy = PageCopy(next(self._numbers), kind, host, device, list(keys))
        self._unsent.append((after_steps, copy))
        self._on_end[copy.number] = on_end

    def take(self, committed_steps: int) -> list[PageCopy]:
        """The copies that may start now."""
        due = [copy for steps, copy in self._unsent if steps <= committed_steps]
        self._unsent = [each for each in self._unsent if each[0] > committed_steps]
        return due

    def end(self, results: CopyResults) -> None:
        for number, failed in results.items():
            self._on_end.pop(number)(failed)
