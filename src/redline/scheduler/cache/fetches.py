"""Brings a prefix back to the device from the host and the disk, while other requests run."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from redline.scheduler.cache.pages import Worth
from redline.scheduler.cache.tiers import Tiers
from redline.scheduler.request import Request
from redline.spec.copies import CopyKind
from redline.spec.step import Ints

_STALL_SECONDS = 5.0  # a disk that ends no READ for so long is given up on


@dataclass(eq=False)
class Fetch:
    """One prefix on its way. It holds the prefix's device pages, old and new, until it ends."""

    requests: list[Request]  # the first started it, and the others want some of the same pages
    held: Ints
    reserved: int  # the other pages that its first request needs to start
    patience: float  # the seconds for which reading from the disk beats computing
    unread: deque[tuple[bytes, int]] = field(default_factory=deque)  # keys and device pages
    expected: dict[bytes, int] = field(default_factory=dict)  # the missing pages with no LOAD yet
    deadline: float | None = None  # set once the fetches before it have been read
    reads: int = 0
    loads: int = 0
    has_ended: bool = False
    is_late: bool = False  # it ended because the disk was too slow


class Fetches:
    """Owns the fetches in progress, and the requests that wait for them.

    When a fetch ends, for whatever reason, its pages are an ordinary cached prefix and `on_end`
    gets its requests back. So a page that could not be read is only a miss.
    """

    def __init__(self, tiers: Tiers, on_end: Callable[[Request], None]) -> None:
        self._tiers, self._on_end = tiers, on_end
        self.clock = time.monotonic
        self.active: list[Fetch] = []
        self.loads = 0  # LOADs in flight, those of ended fetches included
        self._reading = 0  # pages in READs
        self._read_at = 0.0  # when a READ last ended, or the disk began on another fetch
        self._late_reads = 0  # READs of fetches that ran out of time

    @property
    def is_disk_usable(self) -> bool:
        return not self._late_reads

    @property
    def reserved(self) -> int:
        return sum(fetch.reserved for fetch in self.active)

    def join(self, request: Request, keys: list[bytes]) -> bool:
        """Makes the request wait for a fetch that is already bringing some of these pages."""
        device = self._tiers.device
        page = next((device.incoming[key] for key in keys if key in device.incoming), None)
        for fetch in self.active if page is not None else ():
            if page in fetch.held:
                fetch.requests.append(request)
                return True
        return False

    def start(self, fetch: Fetch, missing: list[bytes], now: int) -> None:
        """`fetch.held` has the prefix's pages that the device has. `missing` are the others."""
        host = self._tiers.host
        targets = self._tiers.device.expect(missing, now)
        fetch.held = np.concatenate([fetch.held, targets])
        fetch.expected = dict(zip(missing, targets.tolist(), strict=True))
        fetch.unread += (each for each in fetch.expected.items() if each[0] not in host.page_of)
        self.active.append(fetch)
        self._load(fetch, [key for key in missing if key in host.page_of])

    def leave(self, request: Request) -> None:
        for fetch in self.active:
            if request in fetch.requests:
                fetch.requests.remove(request)
                if not fetch.requests:
                    self._end(fetch)
                return

    def cancel_all(self) -> None:
        while self.active:
            self._end(self.active[0])

    def advance(self) -> None:
        """Orders reads for the oldest fetch that needs any, and ends those that are too slow."""
        for fetch in [fetch for fetch in self.active if fetch.unread or fetch.reads]:
            now = self.clock()
            if fetch.deadline is None:
                fetch.deadline, self._read_at = now + fetch.patience, now
            if now > min(fetch.deadline, self._read_at + _STALL_SECONDS) or not self.is_disk_usable:
                for request in fetch.requests:
                    request.skips_disk = True
                self._late_reads += fetch.reads
                fetch.is_late = True
                self._end(fetch)
                continue
            self._read(fetch)
            if fetch.unread or fetch.reads:
                return

    def _read(self, fetch: Fetch) -> None:
        host, disk = self._tiers.host, self._tiers.disk
        while fetch.unread:
            # A stuck disk may keep these host pages for good, so it gets half of them at most.
            room = min(self._tiers.copy_pages, host.available, -(-host.size // 2) - self._reading)
            on_host, on_disk = list[bytes](), list[bytes]()
            while fetch.unread and len(on_host) + len(on_disk) < room:
                key = fetch.unread[0][0]
                if key in host.incoming:
                    break
                fetch.unread.popleft()
                if key in host.page_of:
                    on_host.append(key)
                elif key in disk.page_of:
                    on_disk.append(key)
                else:  # it was evicted meanwhile, and the pages after it are of no use
                    fetch.unread.clear()
            self._load(fetch, on_host)
            if on_disk:
                files, targets = disk.hold(disk.pages_of(on_disk)), host.expect(on_disk)
                fetch.reads += 1
                self._reading += len(on_disk)
                ended = partial(self._was_read, fetch, on_disk, files, targets)
                self._tiers.copies.add(CopyKind.READ, ended, host=targets, keys=on_disk)
            if not (on_host or on_disk):
                break
        self._settle(fetch)

    def _was_read(
        self, fetch: Fetch, keys: list[bytes], files: Ints, targets: Ints, failed: list[int]
    ) -> None:
        host, disk = self._tiers.host, self._tiers.disk
        fetch.reads -= 1
        self._reading, self._read_at = self._reading - len(keys), self.clock()
        self._late_reads -= fetch.is_late
        disk.release(files)
        disk.withdraw([keys[index] for index in failed])
        arrived = [keys[index] for index in host.arrive(keys, targets, failed)]
        if not fetch.has_ended:
            self._load(fetch, arrived)
            for request in fetch.requests[:1]:
                request.fetched |= dict.fromkeys(arrived, "disk")
            if failed:
                fetch.unread.clear()
        host.release(targets)
        self._settle(fetch)

    def _load(self, fetch: Fetch, keys: list[bytes]) -> None:
        """Orders one copy. The worker splits it, and the request needs all of it anyway."""
        if not keys:
            return
        device, host = self._tiers.device, self._tiers.host
        sources = host.hold(host.pages_of(keys))
        targets = device.hold([fetch.expected.pop(key) for key in keys])
        fetch.loads += 1
        self.loads += 1

        def loaded(failed: list[int]) -> None:
            fetch.loads -= 1
            self.loads -= 1
            self._tiers.finite[targets] = True
            arrived = device.arrive(keys, targets, failed)
            host.worth[sources[arrived]] = Worth.COPIED
            host.release(sources)
            host.withdraw([keys[index] for index in failed])
            device.release(targets)
            for request in fetch.requests[:1]:
                for index in arrived:
                    request.fetched.setdefault(keys[index], "host")
            self._settle(fetch)

        after = int(self._tiers.busy_until[targets].max())
        self._tiers.copies.add(
            CopyKind.LOAD, loaded, host=sources, device=targets, after_steps=after
        )

    def _settle(self, fetch: Fetch) -> None:
        if not (fetch.has_ended or fetch.unread or fetch.reads or fetch.loads):
            self._end(fetch)

    def _end(self, fetch: Fetch) -> None:
        """Its copies may go on. They hold their own pages, and publish what they bring."""
        fetch.has_ended = True
        self.active.remove(fetch)
        keys, pages = list(fetch.expected), np.array([*fetch.expected.values()], np.int32)
        self._tiers.device.arrive(keys, pages, failed=range(len(keys)))
        self._tiers.device.release(fetch.held)
        for request in fetch.requests:
            request.has_fetched = True
            self._on_end(request)
