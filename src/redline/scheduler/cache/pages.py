"""The pages of one tier, and the order in which those that nothing holds are evicted."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import islice, takewhile

import numpy as np

from redline.spec.step import Ints, no_ints

_GUESS_AGING = 8  # a GUESS lasts this many times less than a LIVE page


class Worth(IntEnum):
    """Why a page is kept. They are evicted in this order, except that age decides GUESS or LIVE."""

    STALE = 0  # a snapshot that a later turn replaced, or a page that may not leave the device
    COPIED = 1  # another tier has it too
    UNLIKELY = 2  # its conversation has twice been away for longer than the cache keeps anything
    GUESS = 3  # a snapshot inside a prompt, in case another prompt forks there
    LIVE = 4
    RUNNING = 5  # the snapshot from which a running request's next turn will start


class PagePool:
    """Allocates one tier's pages for one scheduler, and finds pages by their keys.

    A page is free, held or idle. Requests and copies hold pages. An idle page has no holder, but
    its key still finds it. Idle pages are evicted only when no page is free: by their `Worth`, and
    then in the order of their release. Times are counted in admissions.
    """

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.holders = np.zeros(pages, np.int32)
        self.worth = np.zeros(pages, np.int8)
        self.used_at = np.zeros(pages, np.int64)
        self.page_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}
        self.incoming: dict[bytes, int] = {}  # held pages that a copy is filling, by future key
        self.evictions = 0  # not counting STALE and COPIED pages
        self.evicted: list[bytes] | None = None  # if it is a list, it collects all evicted keys
        self._newest = 0  # the latest `used_at`
        self._unused = 0  # the pages from here on have never been taken
        self._free: list[int] = []
        self._idle = [OrderedDict[int, None]() for _ in Worth]

    @property
    def free(self) -> int:
        return len(self._free) + self.size - self._unused

    @property
    def available(self) -> int:
        return self.free + sum(map(len, self._idle))

    @property
    def disposable(self) -> int:
        """How many pages can be taken before one is evicted that is worth saving."""
        return self.free + len(self._idle[Worth.STALE]) + len(self._idle[Worth.COPIED])

    @property
    def oldest_use(self) -> int | None:
        """When the LIVE page that is next to be evicted was last used."""
        live = self._idle[Worth.LIVE]
        return int(self.used_at[next(iter(live))]) if live else None

    def idle_at(self, *worths: Worth) -> int:
        """How many idle pages have one of these worths."""
        return sum(len(self._idle[worth]) for worth in worths)

    def take(self, count: int, now: int = 0) -> Ints:
        """Allocates LIVE pages, and evicts idle ones if too few are free."""
        if not count:
            return no_ints()
        pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
        new = min(count - len(pages), self.size - self._unused)
        pages += range(self._unused, self._unused + new)
        self._unused += new
        pages += self._evict(count - len(pages))
        taken = np.array(sorted(pages), np.int32)  # neighbours on the host are copied in one call
        self.holders[taken], self.worth[taken], self.used_at[taken] = 1, int(Worth.LIVE), now
        return taken

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of keys that are here."""
        return list(map(self.page_of.__getitem__, takewhile(self.page_of.__contains__, keys)))

    def pages_of(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of those keys that are here."""
        return list(map(self.page_of.__getitem__, filter(self.page_of.__contains__, keys)))

    def pages_with_incoming(self, keys: Iterable[bytes]) -> list[int]:
        """The same, with those that a copy is filling."""
        pages = (self.page_of.get(key, self.incoming.get(key)) for key in keys)
        return [page for page in pages if page is not None]

    def count_idle(self, pages: list[int]) -> int:
        return len(pages) - int(np.count_nonzero(self.holders[pages]))

    def hold(self, pages: Sequence[int] | Ints) -> Ints:
        held = np.array(pages, np.int32)
        if not len(held):
            return held
        idle = held[self.holders[held] == 0]
        for page, worth in zip(idle.tolist(), self.worth[idle].tolist(), strict=True):
            del self._idle[worth][page]
        self.holders[held] += 1
        return held

    def hold_next_victims(self, count: int) -> Ints:
        """Holds the pages that would be evicted after the disposable ones."""
        pages = np.array(self._pop_victims(count, Worth.UNLIKELY), np.int32)
        self.holders[pages] = 1
        return pages

    def release(self, pages: Ints) -> None:
        """Drops one hold on each. The last pages are evicted first, so that prefixes survive."""
        if not len(pages):
            return
        self.holders[pages] -= 1
        idle = pages[self.holders[pages] == 0][::-1]
        for page, worth in zip(idle.tolist(), self.worth[idle].tolist(), strict=True):
            if page in self.key_of:
                self._idle[worth][page] = None
            else:
                self._free.append(page)

    def rate(
        self,
        pages: Sequence[int] | Ints,
        worth: int | np.ndarray,
        used_at: int | np.ndarray | None = None,
    ) -> None:
        """Sets the worth of held or idle pages. Idle ones become the newest of that worth."""
        if not len(pages):
            return
        pages = np.asarray(pages)
        held = None if self.holders[pages].all() else self.hold(pages)
        self.worth[pages] = np.asarray(worth, np.int8)  # NumPy is slow to store an enum
        if used_at is not None:
            self.used_at[pages] = used_at
            self._newest = max(self._newest, int(self.used_at[pages[-1]]))
        if held is not None:
            self.release(held)

    def publish(self, keys: Sequence[bytes], pages: Ints) -> None:
        """Gives held pages their keys. An earlier page keeps a key only if it is held too."""
        for key, page in zip(keys, pages.tolist(), strict=True):
            if (earlier := self.page_of.get(key)) is not None and not self.holders[earlier]:
                self.withdraw([key])
            if key not in self.page_of:
                self.page_of[key], self.key_of[page] = page, key

    def expect(self, keys: Sequence[bytes], now: int = 0) -> Ints:
        """Allocates pages for a copy to fill. Their keys find them only after `arrive`."""
        pages = self.take(len(keys), now)
        self.incoming.update(zip(keys, pages.tolist(), strict=True))
        return pages

    def arrive(self, keys: Sequence[bytes], pages: Ints, failed: Iterable[int] = ()) -> list[int]:
        """Publishes expected pages, unless they failed or were withdrawn. Returns which it did."""
        bad, good = set(failed), []
        for index, (key, page) in enumerate(zip(keys, pages.tolist(), strict=True)):
            if self.incoming.get(key) == page:
                del self.incoming[key]
                if index not in bad:
                    good.append(index)
        self.publish([keys[index] for index in good], pages[good])
        return good

    def withdraw(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self.incoming.pop(key, None)
            if (page := self.page_of.pop(key, None)) is not None:
                del self.key_of[page]
                if not self.holders[page]:
                    del self._idle[self.worth[page]][page]
                    self._free.append(page)
                if self.evicted is not None:
                    self.evicted.append(key)

    def withdraw_all(self) -> None:
        self.withdraw([*self.page_of, *self.incoming])

    def evict(self, count: int) -> None:
        """Frees up to so many idle pages."""
        self._free += self._evict(min(count, self.available - self.free))

    def _evict(self, count: int) -> list[int]:
        if not count:
            return []
        pages = self._pop_victims(count, Worth.STALE)
        keys = list(map(self.key_of.pop, pages))
        for key in keys:
            del self.page_of[key]
        self.evictions += int(np.count_nonzero(self.worth[pages] > Worth.COPIED.value))
        if self.evicted is not None:
            self.evicted += keys
        return pages

    def _pop_victims(self, count: int, least: Worth) -> list[int]:
        """Removes the next idle pages to be evicted, among those of at least this worth."""
        *lesser, guesses, live, running = self._idle[least:]
        victims: list[int] = []
        while len(victims) < count:
            queue = next(filter(None, lesser), None)
            is_choice = queue is None and guesses and live
            if is_choice:
                guess_age, live_age = (
                    self._newest + 1 - self.used_at[next(iter(each))] for each in (guesses, live)
                )
                queue = guesses if guess_age * _GUESS_AGING >= live_age else live
            queue = queue or guesses or live or running
            pages = list(islice(queue, count - len(victims)))
            if not pages:
                raise RuntimeError("the scheduler took more pages than are available")
            if is_choice:  # the choice holds for the pages that were last used together
                times = self.used_at[pages]
                pages = pages[: int(np.argmax(times != times[0])) or None]
            for page in pages:
                del queue[page]
            victims += pages
        return victims
