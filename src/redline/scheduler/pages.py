"""The cache's pages, and the prefix cache that lives in those that no request holds."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from redline.spec.step import PAGE_TOKENS, Ints


def prefix_keys(tokens: Ints, salt: bytes = b"", known: Sequence[bytes] = ()) -> list[bytes]:
    """A hash for each whole page, which covers `salt` and every token up to that page's end.

    `known` holds the first hashes, where they have been computed before.
    """
    keys = list(known)
    for index in range(len(keys), len(tokens) // PAGE_TOKENS):
        page = tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS].tobytes()
        keys.append(hashlib.blake2b((keys[-1] if keys else salt) + page, digest_size=20).digest())
    return keys


def grouped_keys(keys: Sequence[bytes], size: int) -> list[bytes]:
    """Keys for pages that are shared only in groups of `size`. Each covers its whole group."""
    if size == 1:
        return list(keys)
    return [key + bytes([place]) for key in keys[size - 1 :: size] for place in range(size)]


class PagePool:
    """Allocates the KV cache's pages for one scheduler, and finds cached prefixes by their keys.

    A page is free, held by requests, or idle. An idle page has no holder, but its key still finds
    it. Idle pages are evicted least recently used first, and only when no page is free.
    """

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.holders = np.zeros(pages, np.int32)
        # The number of the step that is being planned, and of the step that gave each page its key.
        self.step, self.published_in = 0, np.zeros(pages, np.int64)
        self._free = list(range(pages - 1, -1, -1))  # a stack, so that few pages are touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self, count: int) -> Ints:
        """Allocates pages, and evicts idle ones if too few are free."""
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.holders[pages] = 1
        return np.array(pages, np.int32)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for key in keys:
            page = self._page_of.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: list[int]) -> int:
        return len(pages) - int(np.count_nonzero(self.holders[pages]))

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
        self.holders[pages] += 1

    def release(self, pages: Ints) -> None:
        """Drops one request's hold. Its last pages are evicted first, so that prefixes survive."""
        self.holders[pages] -= 1
        for page in reversed(pages[self.holders[pages] == 0].tolist()):
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, keys: Sequence[bytes], pages: Ints) -> None:
        """Gives held pages their keys. An earlier page keeps a key only if it is held too."""
        for key, page in zip(keys, pages.tolist(), strict=True):
            if self._page_of.get(key) in self._idle:
                self.withdraw([key])
            if key not in self._page_of:
                self._page_of[key] = page
                self._key_of[page] = key
                self.published_in[page] = self.step

    def withdraw(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            page = self._page_of.pop(key, None)
            if page is not None:
                del self._key_of[page]
                if page in self._idle:
                    del self._idle[page]
                    self._free.append(page)

    def withdraw_all(self) -> None:
        self.withdraw(list(self._page_of))

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
