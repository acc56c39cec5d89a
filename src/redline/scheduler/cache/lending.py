"""Lends and reserves whole cached prefixes: their pages, and the snapshot at their end.

A prefill server lends one, and a decode server copies it and then has an ordinary prefix hit. So
moving a prompt can change no bit, and whatever is lost on the way is only computed again.
"""

from typing import NamedTuple

import numpy as np

from redline.scheduler.cache.keys import key_at, snapshot_keys
from redline.scheduler.cache.pages import Worth
from redline.scheduler.cache.prefix_cache import PrefixCache
from redline.spec.step import PAGE_TOKENS, Ints


class CachedPrefix(NamedTuple):
    """The pages of one prefix, which stay held until `CachedPrefixes.release`."""

    tokens: int
    pages: Ints  # the KV pages, and then the snapshot's
    missing: int = 0  # this many pages at the end are still to be written


class CachedPrefixes:
    """A scheduler's prefix cache, as disaggregated serving and the choice of a DP rank use it."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache, self._pool = cache, cache.device
        self.state_pages, self.keys_of = cache.state_pages, cache.keys_of
        self.continued_tokens = cache.continued_tokens

    @property
    def cached_pages(self) -> int:
        return sum(len(pool.page_of) for pool in self._cache.tiers.pools[:2])

    def cached_tokens(self, keys: list[bytes]) -> int:
        """The longest prefix in any tier."""
        return self._cache.find(keys, self._cache.tiers.pools).tokens

    def lend(self, keys: list[bytes]) -> CachedPrefix:
        """Holds the longest prefix on the device. It may be read only after `written_after`."""
        hit = self._cache.find(keys, [self._pool])
        return CachedPrefix(hit.tokens, self._pool.hold(hit.pages + hit.snapshot))

    def written_after(self, prefix: CachedPrefix) -> int:
        """How many steps must be committed first, since pages get keys when they are planned."""
        return int(self._cache.tiers.busy_until[prefix.pages].max(initial=0))

    def reserve(self, keys: list[bytes]) -> CachedPrefix:
        """Allocates the missing pages of a prefix. Steps in flight may still read those pages."""
        present = self._pool.hold(self._pool.match(keys))
        new = self._pool.take(len(keys) - len(present) + self.state_pages)
        return CachedPrefix(len(keys) * PAGE_TOKENS, np.concatenate([present, new]), len(new))

    def publish(self, keys: list[bytes], prefix: CachedPrefix) -> None:
        """Adds a reserved prefix to the cache, once its pages have been written."""
        all_keys = keys + snapshot_keys(key_at(keys, prefix.tokens), self.state_pages)
        first = len(prefix.pages) - prefix.missing
        self._cache.publish(all_keys[first:], prefix.pages[first:])
        self._pool.rate(prefix.pages, Worth.LIVE)

    def release(self, prefix: CachedPrefix) -> None:
        self._pool.release(prefix.pages)
