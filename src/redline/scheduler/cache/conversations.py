"""Recognizes that a prompt continues an earlier one, even after that one's pages were evicted."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from redline.scheduler.cache.keys import key_at
from redline.spec.step import PAGE_TOKENS

_REMEMBERED = 1 << 16  # of turns, and of forks
# One more snapshot makes an agent's context about 7% larger. That pays if one prompt in this many
# is an edit that starts from it, and would otherwise be computed from its first token.
_EDIT_ADMISSIONS = 256


class Turn(NamedTuple):
    """The latest prompt of a conversation. Times are counted in admissions."""

    at: int
    wait: float  # the time since the turn before it, or infinity for a first turn
    snapshots: tuple[bytes, ...]  # the prefixes at its end whose state was saved
    earlier: tuple[bytes, ...] = ()  # the keys of the turn before it, and of the first turn
    fallbacks: tuple[bytes, ...] = ()  # those of them whose snapshots are kept for an edit


class Conversations:
    """The latest turn of each conversation, and the prefixes at which prompts are known to fork.

    An *edit* is a prompt that goes back to an earlier turn, and it counts as a new conversation.
    It goes back one turn where an agent rewrites the end of its last prompt. It goes back to the
    first where a chat template drops all the reasoning since the user's previous message.

    `PrefixCache` owns it. It only guides eviction, so a wrong guess costs no more than a hit.
    """

    def __init__(self) -> None:
        self._turns: OrderedDict[bytes, Turn] = OrderedDict()  # by the key near the prompt's end
        self._earlier: dict[bytes, int] = {}  # each key's place in the `earlier` of its turn
        self._edited_at = [-math.inf, -math.inf]  # when an edit last went back to each place
        self._forks: OrderedDict[bytes, int] = OrderedDict()  # how many prompts have forked there

    def previous(self, keys: Sequence[bytes]) -> tuple[int, Turn | None]:
        """The longest earlier turn that these pages continue, and its length."""
        if not self._turns.keys().isdisjoint(keys):
            for index in range(len(keys) - 1, -1, -1):
                if turn := self._turns.get(keys[index]):
                    return (index + 1) * PAGE_TOKENS, turn
        return 0, None

    def advance(
        self, keys: Sequence[bytes], known: int, new: bytes, turn: Turn
    ) -> tuple[Turn, list[bytes]]:
        """Records a turn in place of the one that it continues, which has `known` tokens.

        Returns the record, and the snapshots that it replaces.
        """
        rest = reversed(keys[known // PAGE_TOKENS :])
        if edited := next(filter(self._earlier.__contains__, rest), None):
            self._edited_at[self._earlier[edited]] = turn.at
        old = key_at(keys, known) if known else b""
        before, replaced = self.forget(old), list[bytes]()
        if before and turn.snapshots:
            first = before.earlier[1] if before.earlier else old
            earlier = before.earlier if old == new else (old, first)
            edits = zip(earlier, self._edited_at, strict=False)
            fallbacks = tuple(key for key, at in edits if turn.at - at < _EDIT_ADMISSIONS)
            turn = turn._replace(earlier=earlier, fallbacks=fallbacks)
            replaced = [
                prefix
                for prefix in dict.fromkeys(before.snapshots + before.fallbacks)
                if not (prefix in turn.snapshots + fallbacks or prefix in self._forks)
            ]
        self.forget(new)
        self._turns[new] = turn
        self._earlier |= {key: turn.earlier.index(key) for key in turn.earlier}
        if len(self._turns) > _REMEMBERED:
            self.forget(next(iter(self._turns)))
        return turn, replaced

    def forget(self, key: bytes) -> Turn | None:
        turn = self._turns.pop(key, None)
        for earlier in turn.earlier if turn else ():
            self._earlier.pop(earlier, None)
        return turn

    def is_fork(self, prefix: bytes) -> bool:
        return prefix in self._forks

    def first_common_fork(self, keys: Sequence[bytes]) -> list[bytes]:
        """The first prefix, if any, at which several prompts have forked: a system prompt's."""
        forks = filter(self._forks.__contains__, keys)
        return [*islice((prefix for prefix in forks if self._forks[prefix] > 1), 1)]

    def note_fork(self, prefix: bytes) -> None:
        self._forks[prefix] = self._forks.pop(prefix, 0) + 1
        if len(self._forks) > _REMEMBERED:
            self._forks.popitem(last=False)

    def clear(self) -> None:
        self._turns.clear()
        self._earlier.clear()
        self._forks.clear()
