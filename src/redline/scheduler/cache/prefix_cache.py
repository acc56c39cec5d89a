"""Finds a request's prefix in any tier, and decides what its pages and snapshots are worth."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse, takewhile
from typing import NamedTuple

import msgspec
import numpy as np

from redline.scheduler.cache import snapshots
from redline.scheduler.cache.conversations import Conversations, Turn
from redline.scheduler.cache.fetches import Fetch, Fetches
from redline.scheduler.cache.keys import grouped_keys, key_at, prefix_keys, snapshot_keys
from redline.scheduler.cache.pages import PagePool, Worth
from redline.scheduler.cache.tiers import Tiers
from redline.scheduler.config import SchedulerConfig
from redline.scheduler.request import CacheUse, Request
from redline.spec.images import ImageSpan
from redline.spec.messages import CacheStats
from redline.spec.step import PAGE_TOKENS, Ints, no_ints

_GUESS_SHARE = 4  # the snapshots inside one prompt take at most this share of the device's pages


class Hit(NamedTuple):
    """The longest prefix that a request can start from."""

    tokens: int
    matched: int  # tokens whose KV pages are cached; more than `tokens` if a snapshot is lacking
    pages: list[int]  # those of its KV pages that are on the device
    snapshot: list[int]  # the same for the snapshot at its end
    missing: list[bytes]  # the keys of the others, which must be fetched first


class PrefixCache:
    """Owns the tiers, the fetches and the record of conversations, for one scheduler.

    The scheduler tells it when a request starts, passes a position, samples its first token and
    leaves. A hit gives the same bits from any tier, so nothing here can change an answer.
    """

    def __init__(self, config: SchedulerConfig, on_fetched: Callable[[Request], None]) -> None:
        self.tiers = Tiers(config.pages, config.tiers, config.copy_pages)
        self.device, self.fetches = self.tiers.device, Fetches(self.tiers, on_fetched)
        self.state_pages, self.grid = config.state_pages, config.page_group * PAGE_TOKENS
        self.step = 0  # the number of the step that is being planned
        self._now = 0  # counts admissions
        self._written_in = np.full(config.pages, -1)  # by page, the step that saved a snapshot
        self._conversations = Conversations()
        self._stats = CacheStats()
        self._last_hashed: tuple[object, list[bytes]] = None, []

    @property
    def held_pages(self) -> int:
        """The device pages that requests hold, and so not those held only to be copied."""
        device, storing = self.device, self.tiers.storing
        copied = (
            np.count_nonzero(storing >= np.maximum(device.holders, 1)) if self.tiers.stores else 0
        )
        return device.size - device.available - int(copied)

    @property
    def is_moving_pages(self) -> bool:
        """Whether copies hold device pages. Those end soon, whatever the disk does."""
        return bool(self.tiers.stores or self.fetches.loads)

    def stats(self) -> CacheStats:
        host, disk = self.tiers.host, self.tiers.disk
        return msgspec.structs.replace(
            self._stats,
            device_evicted=self.device.evictions * PAGE_TOKENS,
            host_evicted=host.evictions * PAGE_TOKENS,
            disk_evicted=disk.evictions * PAGE_TOKENS,
            host_used=len(host.page_of) * PAGE_TOKENS,
            disk_used=len(disk.page_of) * PAGE_TOKENS,
        )

    def keys_of(self, tokens: Ints, salt: bytes, images: Sequence[ImageSpan] = ()) -> list[bytes]:
        """Hashes a prompt's pages. Its choices arrive together and share one read-only list."""
        if self._last_hashed[0] != (asked := (tokens.tobytes(), salt, images)):
            keys = prefix_keys(tokens, salt, images=images)
            self._last_hashed = asked, grouped_keys(keys, self.grid // PAGE_TOKENS)
        return self._last_hashed[1]

    def find(self, keys: Sequence[bytes], pools: Sequence[PagePool]) -> Hit:
        """Looks in these tiers, of which the device is the first."""
        pages = self.device.match(keys)
        absent = keys[len(pages) :]
        for pool in reversed(pools):
            absent = list(filterfalse(pool.page_of.__contains__, absent))
        count = keys.index(absent[0], len(pages)) if absent else len(keys)
        matched, state = count * PAGE_TOKENS, list[bytes]()
        if self.state_pages:
            count, state = self._deepest_snapshot(keys, count, pools)
        rest = [*keys[len(pages) : count], *state]
        missing = list(filterfalse(self.device.page_of.__contains__, rest))
        pages = pages[:count] + self.device.pages_of(keys[len(pages) : count])
        return Hit(count * PAGE_TOKENS, matched, pages, self.device.pages_of(state), missing)

    def hit_for(self, request: Request) -> Hit:
        uses_disk = self.fetches.is_disk_usable and not request.skips_disk
        keys = request.keys[: request.reusable_tokens // PAGE_TOKENS]
        return self.find(keys, self.tiers.pools[: 3 if uses_disk else 2])

    def renew(self, request: Request, hit: Hit) -> None:
        """Counts a waiting request's prefix as just used, so that idle ones are evicted first."""
        keys = request.keys[: hit.tokens // PAGE_TOKENS]
        keys += self._snapshot(keys[-1])
        for pool in self.tiers.pools[:2]:
            pages = np.array(pool.pages_of(keys), np.int32)
            pool.rate(pages[pool.worth[pages] == Worth.LIVE], Worth.LIVE, self._now)

    def continued_tokens(self, keys: Sequence[bytes], prompt_length: int) -> int:
        """The length of an earlier turn here that this prompt extends, or 0."""
        ends = snapshots.turn_ends(prompt_length, self.grid)
        return self._conversations.previous(keys[: ends[0] // PAGE_TOKENS - 1] if ends else [])[0]

    def is_being_written(self, hit: Hit) -> bool:
        """Whether the step being planned writes the snapshot, so that only the next can use it."""
        # Some of its pages may remain from an earlier copy of the same snapshot.
        return bool(hit.snapshot) and self.step in self._written_in[hit.snapshot]

    def make_room(self, request: Request, hit: Hit, pages: int) -> bool:
        """Returns False while the pages that these would evict are being copied to the host.

        It adds the pages for the snapshots inside the prompt, which cannot wait once it runs.
        """
        tiers, host = self.tiers, self.tiers.host
        if self.state_pages and host.size:
            known, _ = self._conversations.previous(request.keys)
            pages += self.state_pages * len(self._guesses(request, max(hit.tokens, known)))
        if tiers.has_room(pages + len(hit.pages) + len(hit.snapshot)):
            return True
        held = self.device.hold(hit.pages + hit.snapshot), host.hold(host.pages_of(hit.missing))
        has_room = tiers.make_room(pages)
        self.device.release(held[0])
        host.release(held[1])
        return has_room

    def fetch(self, request: Request, hit: Hit, reserved: int, patience: float) -> None:
        held = self.device.hold(hit.pages + hit.snapshot)
        self.device.rate(held, Worth.LIVE, self._now)
        self.fetches.start(Fetch([request], held, reserved, patience), hit.missing, self._now)

    def admit(self, request: Request, hit: Hit, pages: int, spare: bool) -> tuple[Ints, Ints]:
        """Returns the request's table of so many pages, and the pages for its state.

        With `spare`, it also takes the pages for the snapshot at the prompt's end.
        """
        device, host = self.device, self.tiers.host
        self._now += 1
        use = request.use = CacheUse(hit.tokens)
        shared = device.hold(hit.pages)
        if host.size:
            host.rate(host.pages_of(request.keys[: len(shared)]), Worth.COPIED)
        if hit.snapshot:
            # It is not held: the worker restores it before the step writes to any page.
            device.rate(hit.snapshot, Worth.LIVE, self._now)
            self.tiers.busy_until[hit.snapshot] = self.step + 1
            use.snapshots.append(key_at(request.keys, hit.tokens))
        known = self._follow_conversation(request, use, hit) if request.keys else 0
        self._count(request, hit, known)
        takes_spare = spare and request.prompt_length - hit.tokens > self.grid
        if takes_spare and hit.snapshot and use.snapshots[0] in use.replaces:
            # Its next snapshot is certain, so no other conversation should make room for both.
            replaced = self._snapshots(use.replaces)
            device.rate(device.pages_of(replaced), Worth.STALE)
        table = np.concatenate([shared, device.take(pages - len(shared), self._now)])
        state = device.take(self.state_pages, self._now)
        if takes_spare:
            use.spare = device.take(self.state_pages, self._now)
        return table, state

    def publish(self, keys: Sequence[bytes], pages: Ints, after_steps: int = 0) -> None:
        """Gives keys to held pages, which are written once so many steps have been committed."""
        self.device.publish(keys, pages)
        self.tiers.finite[pages], self.tiers.busy_until[pages] = False, after_steps

    def expect_fork(self, request: Request, other: Request) -> None:
        """Has a running request save its state where a waiting one's prompt leaves its own."""
        pairs = zip(request.keys, other.keys[: other.reusable_tokens // PAGE_TOKENS], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) * PAGE_TOKENS
        tokens = shared // self.grid * self.grid
        if self.state_pages and tokens and tokens not in request.use.due:
            request.use.due[tokens] = Worth.LIVE
            self._conversations.note_fork(key_at(request.keys, tokens))

    def take_snapshots(
        self, request: Request, start: int, end: int, reserved: int
    ) -> list[tuple[int, Ints]]:
        """The snapshots that a chunk saves, with pages that the caller holds until its commit."""
        use, device, taken = request.use, self.device, []
        for tokens, worth in use.due.items():
            if not start < tokens <= end:
                continue
            prefix = key_at(request.keys, tokens)
            keys = snapshot_keys(prefix, self.state_pages)
            use.snapshots.append(prefix)
            if len(device.match(keys)) == len(keys):
                continue
            if len(use.spare) and prefix in use.ends:
                pages, use.spare = use.spare, no_ints()
            elif prefix in use.ends[1:] and device.disposable < len(keys):
                continue  # it would save only one page more than the end before it
            elif reserved + len(keys) <= self._room_for(len(keys) + reserved):
                pages = device.take(len(keys))
            else:
                continue
            self.publish(keys, pages, self.step + 1)
            self._written_in[pages] = self.step
            taken.append((tokens, pages))
            if worth == Worth.GUESS:  # it is LIVE until `leave`, or the next one would evict it
                device.rate(pages, Worth.LIVE, self._now)
                use.guesses.append(prefix)
            else:
                device.rate(pages, worth, self._now)
                use.unconfirmed = np.concatenate([use.unconfirmed, device.hold(pages)])
        return taken

    def confirm(self, request: Request, table: Ints, committed_steps: int) -> None:
        """The request has sampled a token without a NaN, so its prefix may leave the device."""
        use, tiers, device = request.use, self.tiers, self.device
        tiers.finite[table] = True
        if request.unlikely_from is None:  # a long reply would otherwise outlast them
            device.rate(device.pages_of(self._end_keys(use)), Worth.RUNNING, self._now)
        device.release(use.unconfirmed)
        use.unconfirmed = no_ints()
        if not request.keys:
            return
        unlikely = self._unlikely_from(request)
        saved = self._snapshots(use.snapshots)
        pages = np.array(device.pages_of(saved), np.int32)
        # Another request may have saved one of them again, in a step that is still in flight.
        tiers.finite[pages[self._written_in[pages] < committed_steps]] = True
        tiers.persist(request.keys[:unlikely], Worth.LIVE, self._now)
        tiers.persist(request.keys[unlikely:], Worth.UNLIKELY, self._now)
        tiers.persist(saved, self._end_worth(request), self._now)
        if any(len(device.match(self._snapshot(end))) == self.state_pages for end in use.ends):
            tiers.discard(self._snapshots(use.replaces))

    def leave(self, request: Request, table: Ints, state: Ints, planned: int) -> Ints:
        """Rates the pages of a request that gives up its row. Returns all that it held."""
        use, device = request.use, self.device
        if request.keys and planned < request.prompt_length:
            self._conversations.forget(self._turn_key(request))
            if self.state_pages and planned > use.cached and not planned % self.grid:
                # Its state is that of the last chunk's end, so the pages themselves are a snapshot.
                keys = self._snapshot(prefix := key_at(request.keys, planned))
                device.withdraw(keys)
                self.publish(keys, state, self.step)
                self._written_in[state] = self.step - 1
                use.snapshots.append(prefix)
        unused = filterfalse(self._conversations.is_fork, use.guesses)
        guessed = self._snapshots(unused)
        # A conversation's last pages are useless without its snapshots, so both get the same age.
        ends = self._end_keys(use)
        # Nor should a system prompt's snapshot age while the conversations on it go on.
        forked = self._snapshots(self._conversations.first_common_fork(request.keys))
        for pool in self.tiers.pools[:2]:
            pool.rate(pool.pages_of(guessed), Worth.GUESS, self._now)
            pool.rate(pool.pages_with_incoming(ends), self._end_worth(request), self._now)
            pool.rate(pool.pages_of(forked), Worth.LIVE, self._now)
        unlikely = self._unlikely_from(request)
        device.rate(np.concatenate([table[:unlikely], state]), Worth.LIVE, self._now)
        device.rate(table[unlikely:], Worth.UNLIKELY, self._now)
        return np.concatenate([table, state, use.spare, use.unconfirmed])

    def withdraw(self, request: Request) -> None:
        """Removes a request's prefix and snapshots from every tier."""
        saved = self._snapshots(request.use.snapshots)
        self.tiers.withdraw([*request.keys, *saved])

    def clear(self) -> None:
        self.tiers.withdraw_all()
        self._conversations.clear()

    def _deepest_snapshot(
        self, keys: Sequence[bytes], count: int, pools: Sequence[PagePool]
    ) -> tuple[int, list[bytes]]:
        """The latest whole snapshot within `count` pages: the pages before it, and its keys."""
        first = snapshot_keys(b"", 1)[0]
        device, host, disk = (pool.page_of for pool in (*pools, pools[0], pools[0])[:3])
        for pages in range(count, 0, -1):
            if (key := keys[pages - 1] + first) in device or key in host or key in disk:
                state = self._snapshot(keys[pages - 1])
                if all(key in device or key in host or key in disk for key in state):
                    return pages, state
        return 0, []

    def _follow_conversation(self, request: Request, use: CacheUse, hit: Hit) -> int:
        """Records the turn and plans its snapshots. Returns how much an earlier turn computed."""
        keys, conversations = request.keys, self._conversations
        ends = snapshots.turn_ends(request.prompt_length, self.grid)
        if not ends:
            return 0
        known, before = conversations.previous(keys)
        if self.state_pages:
            use.ends = tuple(key_at(keys, end) for end in ends)
        wait = self._now - before.at if before else math.inf
        if not request.preemptions:
            lost = min(known, request.reusable_tokens // self.grid * self.grid) > hit.tokens
            is_too_late = before and lost and self._outlasts_cache(min(wait, before.wait))
            if is_too_late and not self._has_room_to_keep(request, hit):
                request.unlikely_from = hit.tokens
        turn = Turn(self._now, wait, use.ends)
        turn, use.replaces = conversations.advance(keys, known, self._turn_key(request), turn)
        use.fallbacks = turn.fallbacks
        if not self.state_pages:
            return known

        use.due = dict.fromkeys(ends, self._end_worth(request))
        continued = before.snapshots if before else ()
        for tokens in filter(None, {hit.tokens, hit.matched // self.grid * self.grid}):
            if tokens < known:  # an eviction cut its prefix here, so this need not be a fork
                use.due.setdefault(tokens, Worth.GUESS)
            elif key_at(keys, tokens) not in continued:
                use.due[tokens] = Worth.LIVE
                conversations.note_fork(key_at(keys, tokens))
        for tokens in self._guesses(request, max(hit.tokens, known)):
            use.due.setdefault(tokens, Worth.GUESS)
        return known

    def _guesses(self, request: Request, start: int) -> list[int]:
        ends = snapshots.turn_ends(request.prompt_length, self.grid)
        if not (request.keys and ends):
            return []
        most = max(self.device.size // _GUESS_SHARE // self.state_pages, 1)
        return snapshots.guesses(start, ends[0], self.grid, self.state_pages)[:most]

    def _outlasts_cache(self, wait: float) -> bool:
        """Whether a conversation that waits so long would lose its pages again.

        Keeping those would only evict a conversation that is about to return. So when more take
        turns than the tiers hold, some stay whole, and the others miss. The factor of two allows
        for turns that come out of order.
        """
        uses = [use for pool in self.tiers.pools if (use := pool.oldest_use) is not None]
        return bool(uses) and 2 * wait > self._now - min(uses)

    def _has_room_to_keep(self, request: Request, hit: Hit) -> bool:
        """Whether UNLIKELY pages could make room for this conversation and two turns that miss.

        Without this, the conversations that one burst has evicted would never hit again.
        """
        pages = len(request.keys) - len(hit.pages) + self.state_pages
        largest = max(self.tiers.pools, key=lambda pool: pool.size)
        return largest.idle_at(Worth.UNLIKELY) >= 3 * pages

    def _count(self, request: Request, hit: Hit, known: int) -> None:
        stats, fetched, request.fetched = self._stats, request.fetched, {}
        if request.preemptions:
            stats.recomputed += max(request.computed - hit.tokens, 0)
            return
        reusable = request.reusable_tokens // self.grid * self.grid
        stats.recomputed += max(min(max(known, hit.matched), reusable) - hit.tokens, 0)
        tiers = list(map(fetched.get, request.keys[: len(hit.pages)] if fetched else ()))
        host, disk = request.use.from_tiers = (
            tiers.count("host") * PAGE_TOKENS,
            tiers.count("disk") * PAGE_TOKENS,
        )
        stats.device_hits += hit.tokens - host - disk
        stats.host_hits += host
        stats.disk_hits += disk

    def _room_for(self, pages: int) -> int:
        """The pages available for a snapshot: none while it would evict any that are unsaved."""
        return self.device.available if self.tiers.make_room(pages) else 0

    def _turn_key(self, request: Request) -> bytes:
        ends = snapshots.turn_ends(request.prompt_length, self.grid)
        return key_at(request.keys, ends[0]) if ends else b""

    def _snapshot(self, prefix: bytes) -> list[bytes]:
        return snapshot_keys(prefix, self.state_pages)

    def _snapshots(self, prefixes: Iterable[bytes]) -> list[bytes]:
        return [key for prefix in prefixes for key in self._snapshot(prefix)]

    def _end_keys(self, use: CacheUse) -> list[bytes]:
        return self._snapshots(dict.fromkeys(use.fallbacks + use.ends))

    def _unlikely_from(self, request: Request) -> int:
        """The index of its first UNLIKELY page, or one past any page."""
        tokens = request.unlikely_from
        return self.device.size if tokens is None else tokens // PAGE_TOKENS

    def _end_worth(self, request: Request) -> Worth:
        return Worth.LIVE if request.unlikely_from is None else Worth.UNLIKELY
