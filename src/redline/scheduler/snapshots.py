"""Copies of recurrent state at page boundaries, without which cached pages cannot be reused.

A snapshot is some keyed pages of the pool. It is evicted like any prefix, so it never keeps a
running request from its memory, and losing any one page loses the snapshot.
"""

from redline.scheduler.pages import PagePool
from redline.scheduler.request import Request
from redline.spec.step import PAGE_TOKENS, Ints


class Snapshots:
    """Finds and allocates snapshots in the scheduler's `PagePool`. The workers copy the state."""

    def __init__(self, pool: PagePool, size: int) -> None:
        self._pool = pool
        self.size = size  # in pages

    def deepest(self, keys: list[bytes], tokens: int) -> tuple[int, list[int]]:
        """The length and pages of the latest snapshot within the first `tokens` tokens."""
        for length in range(tokens, 0, -PAGE_TOKENS):
            if pages := self.find(keys, length):
                return length, pages
        return 0, []

    def find(self, keys: list[bytes], tokens: int) -> list[int]:
        stem = keys[tokens // PAGE_TOKENS - 1]
        pages = self._pool.match(_key(stem, index) for index in range(self.size))
        return pages if len(pages) == self.size else []

    def take(self, request: Request, tokens: int) -> Ints:
        """Pages for a new snapshot, which the caller holds until they are written."""
        pages = self._pool.take(self.size)
        self._pool.publish(self.keys(request.keys, tokens), pages)
        request.snapshots_seen += (tokens,)
        return pages

    def withdraw(self, request: Request) -> None:
        for tokens in request.snapshots_seen:
            self._pool.withdraw(self.keys(request.keys, tokens))

    def keys(self, page_keys: list[bytes], tokens: int) -> list[bytes]:
        stem = page_keys[tokens // PAGE_TOKENS - 1]
        return [_key(stem, index) for index in range(self.size)]


def _key(stem: bytes, index: int) -> bytes:
    return stem + index.to_bytes(4, "little")
