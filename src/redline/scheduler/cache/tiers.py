"""The cache's three tiers, and the copies that move pages down: to the host, and on to the disk."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from redline.scheduler.cache.copy_queue import CopyQueue
from redline.scheduler.cache.pages import PagePool, Worth
from redline.spec.copies import CopyKind, TierContents
from redline.spec.step import Ints

# Pages are copied to the host until this share of the device's can be taken without a loss. They
# are then in both tiers, so the share is smaller once the host is full.
_READY_SHARE, _READY_SHARE_WHEN_FULL = 8, 32
_WRITES_IN_FLIGHT = 4  # copies' worth of pages on their way to the disk


class Tiers:
    """Owns a `PagePool` for each tier. A key may be in any of them, or in several.

    A page is copied to the host shortly before the device would evict it, so the two tiers hold
    mostly different pages, and nothing is copied while the device has room. Every prompt is also
    written to the disk, through the host, so that it outlives a crash. Only `finite` pages leave
    the device. No device page ever waits for the disk.
    """

    def __init__(self, device_pages: int, contents: TierContents, copy_pages: int) -> None:
        """`copy_pages` is the most pages in one copy."""
        self.device = PagePool(device_pages)
        self.host, self.disk = PagePool(contents.host_pages), PagePool(contents.disk_pages)
        self.pools = [pool for pool in (self.device, self.host, self.disk) if pool.size]
        self.copies, self.copy_pages = CopyQueue(), copy_pages
        # By device page: whether a committed step has sampled a token from it without a NaN.
        self.finite = np.zeros(device_pages, np.bool_)
        # By device page: how many steps must end before none writes it, or restores state from it.
        self.busy_until = np.zeros(device_pages, np.int64)
        self.storing = np.zeros(device_pages, np.int32)  # by device page, the STOREs that hold it
        self.stores = 0  # STOREs in flight
        self.saving = 0  # the pages in those that become disposable when they end
        self._unwritten: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # worth and last use
        self._writing = 0
        self._most_writing = max(min(_WRITES_IN_FLIGHT * copy_pages, contents.host_pages // 4), 1)
        self._deleted = self.disk.evicted = []
        kept = max(len(contents.stored) - contents.disk_pages, 0)
        self._deleted += contents.incomplete + contents.stored[:kept]
        pages = self.disk.take(len(contents.stored) - kept)
        self.disk.publish(contents.stored[kept:], pages)
        self.disk.release(pages[::-1])

    @property
    def owes_disk(self) -> bool:
        return bool(self._unwritten or self._deleted)

    @property
    def _ready(self) -> int:
        share = _READY_SHARE if self.host.free >= self.copy_pages else _READY_SHARE_WHEN_FULL
        return min(self.device.size // share, self.host.size // 2)

    def has_room(self, pages: int) -> bool:
        """Whether this many device pages can be taken without anything being saved first."""
        return not self.host.size or self.device.disposable >= pages + self._ready

    def make_room(self, pages: int = 0) -> bool:
        """Saves the pages that are next to be evicted, so that this many more can be taken.

        Returns False if the caller should wait for that. It need not if nothing can be saved.
        """
        device = self.device
        while self.host.size:
            short = pages + self._ready - device.disposable - self.saving
            count = min(device.available - device.disposable, self.host.available, self.copy_pages)
            if short <= 0 or not count:
                break
            # A few more than needed are saved, or each decoded page would cause a copy of its own.
            self._save(device.hold_next_victims(min(count, short + self._ready // 8)))
        return device.disposable >= pages or not self.saving

    def persist(self, keys: Sequence[bytes], worth: Worth, now: int) -> None:
        """Has finite pages written to the disk, and marks those that are there as just used."""
        disk = self.disk
        if disk.size:
            disk.rate(disk.pages_of(keys), worth, now)
            self._unwritten.update((key, (worth, now)) for key in keys if key not in disk.page_of)
            while len(self._unwritten) > self.device.size + self.host.size:
                self._unwritten.popitem(last=False)

    def discard(self, keys: Sequence[bytes]) -> None:
        """Makes these the first pages that every tier evicts."""
        for pool in self.pools:
            pool.rate(pool.pages_of(keys), Worth.STALE)
        for key in keys:
            self._unwritten.pop(key, None)

    def withdraw(self, keys: Sequence[bytes]) -> None:
        for pool in self.pools:
            pool.withdraw(keys)

    def withdraw_all(self) -> None:
        for pool in self.pools:
            pool.withdraw_all()
        self._unwritten.clear()

    def advance(self) -> None:
        """Orders the copies that are due."""
        self.make_room()
        while self._unwritten and self._writing < self._most_writing and self._write_next():
            pass
        self._delete_evicted()

    def _save(self, pages: Ints) -> None:
        """Makes held device pages disposable, and releases them once the host has a copy."""
        device, host = self.device, self.host
        keys = [device.key_of[page] for page in pages.tolist()]
        is_kept = self.finite[pages]
        # UNLIKELY pages must not evict LIVE ones.
        if host.available - host.idle_at(Worth.LIVE, Worth.RUNNING) < len(pages):
            is_kept &= device.worth[pages] != Worth.UNLIKELY
        is_there = np.array([key in host.page_of or key in host.incoming for key in keys])
        # The host should evict them in the order given, and `release` queues its last page first.
        there = pages[is_there][::-1]
        copies = host.pages_with_incoming(_keys(device, there))
        host.rate(copies, device.worth[there], device.used_at[there])
        device.worth[there] = Worth.COPIED
        device.worth[pages[~is_there & ~is_kept]] = Worth.STALE
        device.release(pages[is_there | ~is_kept][::-1])
        if len(new := pages[is_kept & ~is_there][::-1]):
            worth, used_at = device.worth[new], device.used_at[new]
            device.worth[new] = Worth.COPIED
            self.saving += len(new)
            host.rate(self._store(new, is_saving=True), worth, used_at)

    def _store(self, pages: Ints, *, is_saving: bool) -> Ints:
        """Copies held device pages to the host, and then releases them. Returns the host's."""
        keys = _keys(self.device, pages)
        targets = self.host.expect(keys)
        self.storing[pages] += 1
        self.stores += 1

        def stored(failed: list[int]) -> None:
            self.storing[pages] -= 1
            self.stores -= 1
            self.saving -= len(pages) * is_saving
            self.device.release(pages)
            self.host.arrive(keys, targets, failed)
            if not is_saving:
                self._writing -= len(keys)
                self._write(keys)
            self.host.release(targets)

        self.copies.add(CopyKind.STORE, stored, host=targets, device=pages)
        return targets

    def _write_next(self) -> bool:
        """Starts the oldest unwritten pages on their way. Returns False if they must wait."""
        device, host = self.device, self.host
        room = min(self.copy_pages, self._most_writing - self._writing, host.available)
        on_host, on_device, gone = list[bytes](), list[bytes](), list[bytes]()
        for key in self._unwritten:
            if len(on_host) + len(on_device) >= room or key in host.incoming:
                break
            page = device.page_of.get(key)
            is_finite = page is not None and self.finite[page]
            (on_host if key in host.page_of else on_device if is_finite else gone).append(key)
        for key in gone:
            del self._unwritten[key]
        self._write(on_host)
        if on_device:
            self._writing += len(on_device)
            pages = device.hold(device.pages_of(on_device))
            host.rate(self._store(pages, is_saving=False), Worth.COPIED)
        return bool(on_host or on_device or gone)

    def _write(self, keys: Iterable[bytes], *, is_retry: bool = False) -> None:
        """Writes those of the keys that are still owed, and on the host."""
        host, disk = self.host, self.disk
        owed = {key: rating for key in keys if (rating := self._unwritten.pop(key, None))}
        new = [
            key
            for key in owed
            if key in host.page_of and key not in disk.page_of and key not in disk.incoming
        ][: disk.available]
        if not new:
            return
        sources, targets = host.hold(host.pages_of(new)), disk.expect(new)
        disk.rate(targets, *np.array([owed[key] for key in new]).T)
        self._delete_evicted()  # first, so that the files never exceed the limit
        self._writing += len(new)
        written = partial(self._written, new, sources, targets, is_retry)
        self.copies.add(CopyKind.WRITE, written, host=sources, keys=new)

    def _written(
        self, keys: list[bytes], sources: Ints, targets: Ints, is_retry: bool, failed: list[int]
    ) -> None:
        disk = self.disk
        self._writing -= len(keys)
        self.host.release(sources)
        disk.arrive(keys, targets, failed)
        disk.release(targets)
        self._deleted += (key for key in keys if not (key in disk.page_of or key in disk.incoming))
        if failed and not is_retry:
            # The file system may be full. Older pages make room, since a gap would spoil a prefix.
            for index in failed:
                page = targets[index]
                self._unwritten[keys[index]] = int(disk.worth[page]), int(disk.used_at[page])
            disk.evict(len(failed))
            self._write([keys[index] for index in failed], is_retry=True)

    def _delete_evicted(self) -> None:
        if self._deleted:
            self.copies.add(CopyKind.DELETE, lambda failed: None, keys=self._deleted)
            self._deleted.clear()


def _keys(pool: PagePool, pages: Ints) -> list[bytes]:
    return [pool.key_of[page] for page in pages.tolist()]
