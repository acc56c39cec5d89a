"""Runs the scheduler's copies between the cache's tiers on threads, beside the steps."""

import queue
import threading
from collections.abc import Callable, Sequence

from torch import Tensor

from redline.spec.copies import CopyKind, CopyResults, PageCopy, TierContents
from redline.worker.config import TierConfig
from redline.worker.disk_cache import DiskCache
from redline.worker.host_cache import HostCache

_READERS = 4  # checking a file's sum is slower than an SSD
_CLOSING_SECONDS = 2.0


class PageCopier:
    """Owns one worker's `HostCache` and `DiskCache`. `start` and `ended` never block.

    Ranks that hold the same pages share one host memory and one folder. Each of them loads every
    page to its device, and does its share of the other copies.
    """

    def __init__(
        self,
        pools: Sequence[Tensor],
        config: TierConfig,
        disk: DiskCache | None,
        stored: list[bytes],
    ) -> None:
        self._host, self._disk = HostCache(pools, config.host_pages, config.shared_file), disk
        self._share = slice(config.sharer.number, None, config.sharer.parts)
        self.contents = TierContents(config.host_pages, config.disk_pages, stored)
        self._running = 0
        self._ended: queue.SimpleQueue[tuple[int, list[int] | Exception]] = queue.SimpleQueue()
        self._threads: list[tuple[threading.Thread, queue.SimpleQueue[PageCopy | None]]] = []
        self._queues = {CopyKind.STORE: self._serve(1), CopyKind.LOAD: self._serve(1)}
        if disk:
            self._queues[CopyKind.WRITE] = self._queues[CopyKind.DELETE] = self._serve(1)
            self._queues[CopyKind.READ] = self._serve(_READERS)

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(self, copy: PageCopy) -> None:
        self._running += 1
        self._queues[copy.kind].put(copy)

    def ended(self) -> CopyResults:
        """The copies that have ended since the last call. Raises a fault of the device."""
        results = {}
        while not self._ended.empty():
            number, outcome = self._ended.get()
            if isinstance(outcome, Exception):
                raise outcome
            results[number] = outcome
        self._running -= len(results)
        return results

    def close(self) -> None:
        """Waits for the device's copies, but only briefly for a disk, which may be stuck."""
        for _, copies in self._threads:
            copies.put(None)
        for number, (thread, _) in enumerate(self._threads):
            thread.join(None if number < 2 else _CLOSING_SECONDS / _READERS)
        self._host.close()
        if self._disk and not any(thread.is_alive() for thread, _ in self._threads):
            self._disk.close()

    def _serve(self, threads: int) -> "queue.SimpleQueue[PageCopy | None]":
        """Starts daemon threads. Those of a `ThreadPoolExecutor` would keep Python from exiting."""
        copies: queue.SimpleQueue[PageCopy | None] = queue.SimpleQueue()

        def work() -> None:
            while copy := copies.get():
                try:
                    self._ended.put((copy.number, self._run(copy)))
                except Exception as error:
                    self._ended.put((copy.number, error))

        for _ in range(threads):
            thread = threading.Thread(target=work, name="redline-copy", daemon=True)
            thread.start()
            self._threads.append((thread, copies))
        return copies

    def _run(self, copy: PageCopy) -> list[int]:
        host, disk, share = self._host, self._disk, self._share
        if copy.kind == CopyKind.LOAD:
            host.load(copy.device_pages, copy.host_pages)
        elif copy.kind == CopyKind.STORE:
            host.store(copy.device_pages[share], copy.host_pages[share])
        elif disk:
            # A key always falls to the same rank, so that its writes and deletions stay in order.
            own = [
                (i, key) for i, key in enumerate(copy.keys) if sum(key) % share.step == share.start
            ]
            if copy.kind == CopyKind.DELETE:
                for _, key in own:
                    disk.delete(key)
                return []
            move: Callable[[bytes, memoryview], bool]
            move = disk.write if copy.kind == CopyKind.WRITE else disk.read
            return [i for i, key in own if not move(key, host.page(int(copy.host_pages[i])))]
        return []
