"""Recognizes that a prompt continues an earlier one, even after that one's pages were evicted."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from redline.spec.step import PAGE_TOKENS

_REMEMBERED = 1 << 16  # of turns, and of forks


class Turn(NamedTuple):
    """The latest prompt of a conversation. Times are counted in admissions."""

    at: int
    wait: float  # the time since the turn before it, or infinity for a first turn
    snapshots: tuple[bytes, ...]  # the prefixes at its end whose state was saved


class Conversations:
    """The latest turn of each conversation, and the prefixes at which prompts are known to fork.

    `PrefixCache` owns it. It only guides eviction, so a wrong guess costs no more than a hit.
    """

    def __init__(self) -> None:
        self._turns: OrderedDict[bytes, Turn] = OrderedDict()  # by the key near the prompt's end
        self._forks: OrderedDict[bytes, None] = OrderedDict()

    def previous(self, keys: Sequence[bytes]) -> tuple[int, Turn | None]:
        """The longest earlier turn that these pages continue, and its length."""
        if not self._turns.keys().isdisjoint(keys):
            for index in range(len(keys) - 1, -1, -1):
                if turn := self._turns.get(keys[index]):
                    return (index + 1) * PAGE_TOKENS, turn
        return 0, None

    def advance(self, old: bytes | None, new: bytes, turn: Turn) -> list[bytes]:
        """Records a turn in place of the one at `old`. Returns the snapshots that it replaces."""
        before = self._turns.pop(old, None) if old else None
        self._turns[new] = turn
        if len(self._turns) > _REMEMBERED:
            self._turns.popitem(last=False)
        if not (before and turn.snapshots):
            return []
        return [p for p in before.snapshots if p not in turn.snapshots and p not in self._forks]

    def forget(self, key: bytes) -> None:
        self._turns.pop(key, None)

    def is_fork(self, prefix: bytes) -> bool:
        return prefix in self._forks

    def note_fork(self, prefix: bytes) -> None:
        self._forks[prefix] = None
        self._forks.move_to_end(prefix)
        if len(self._forks) > _REMEMBERED:
            self._forks.popitem(last=False)

    def clear(self) -> None:
        self._turns.clear()
        self._forks.clear()
