"""Finds and reserves whole cached prefixes: their pages, and the snapshot at their end.

A prefill server lends one, and a decode server copies it and then has an ordinary prefix hit. So
moving a prompt can change no bit, and whatever is lost on the way is only computed again.
"""

from typing import NamedTuple

import numpy as np

from redline.scheduler.pages import PagePool, grouped_keys, prefix_keys
from redline.scheduler.snapshots import Snapshots
from redline.spec.step import PAGE_TOKENS, Ints


class CachedPrefix(NamedTuple):
    """The pages of one prefix, which stay held until `CachedPrefixes.release`."""

    tokens: int
    pages: Ints  # the KV pages, and then the snapshot's
    missing: int = 0  # this many pages at the end are still to be written


class CachedPrefixes:
    """A scheduler's prefix cache, as disaggregated serving and the choice of a DP rank use it."""

    def __init__(self, pool: PagePool, snapshots: Snapshots, page_group: int) -> None:
        self._pool, self._snapshots, self._group = pool, snapshots, page_group
        self.state_pages = snapshots.size
        self._last_hashed: tuple[bytes, bytes, list[bytes]] = b"", b"", []

    def keys_of(self, tokens: Ints, salt: bytes) -> list[bytes]:
        """Hashes a prompt's pages. Its choices arrive together and share one read-only list."""
        if self._last_hashed[:2] != (asked := (tokens.tobytes(), salt)):
            self._last_hashed = *asked, grouped_keys(prefix_keys(tokens, salt), self._group)
        return self._last_hashed[2]

    def cached_tokens(self, keys: list[bytes]) -> int:
        return self._find(keys)[0]

    def lend(self, keys: list[bytes]) -> CachedPrefix:
        """Holds the longest cached prefix. Its pages may be read only after `written_after`."""
        tokens, pages = self._find(keys)
        self._pool.share(pages)
        return CachedPrefix(tokens, np.array(pages, np.int32))

    def written_after(self, prefix: CachedPrefix) -> int:
        """How many steps must be committed first, since pages get keys when they are planned."""
        return int(self._pool.published_in[prefix.pages].max(initial=-1)) + 1

    def reserve(self, keys: list[bytes]) -> CachedPrefix:
        """Allocates the missing pages of a prefix. Steps in flight may still read those pages."""
        present = self._pool.match(keys)
        self._pool.share(present)
        new = self._pool.take(len(keys) - len(present) + self.state_pages)
        pages = np.concatenate([np.array(present, np.int32), new])
        return CachedPrefix(len(keys) * PAGE_TOKENS, pages, len(new))

    def publish(self, keys: list[bytes], prefix: CachedPrefix) -> None:
        """Adds a reserved prefix to the cache, once its pages have been written."""
        all_keys, first = (
            keys + self._snapshots.keys(keys, prefix.tokens),
            len(prefix.pages) - prefix.missing,
        )
        self._pool.publish(all_keys[first:], prefix.pages[first:])

    def release(self, prefix: CachedPrefix) -> None:
        self._pool.release(prefix.pages)

    def _find(self, keys: list[bytes]) -> tuple[int, list[int]]:
        pages = self._pool.match(keys)
        if not self.state_pages:
            return len(pages) * PAGE_TOKENS, pages
        tokens, state = self._snapshots.deepest(keys, len(pages) * PAGE_TOKENS)
        return tokens, pages[: tokens // PAGE_TOKENS] + state
