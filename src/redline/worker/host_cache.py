"""The host's tier of the cache on one worker, and the copies between it and the device."""

import logging
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.spec.cost.memory import STAGING_BYTES
from redline.spec.step import Ints

_log = logging.getLogger(__name__)

_HUGE_PAGE = 2 << 20
_BLOCKS_AHEAD = 32  # so many more are pinned than are in use, since pinning is slower than copying


class _CopyStream(NamedTuple):
    """What the copies in one direction use."""

    staging: Tensor  # [pages, words] on the device, where pages are gathered or scattered
    stream: torch.cuda.Stream | None  # None on a CPU


class HostCache:
    """Owns the host's pages. Each holds a device page's slices of all the pools, end to end.

    The memory is mapped at once, but taken from the system and pinned only block by block, on a
    thread, from the first copy on. `store` and `load` return when their copy is done. Each is
    called from one thread of `PageCopier`, and has a CUDA stream of its own, so steps run on.
    """

    def __init__(self, pools: Sequence[Tensor], pages: int, shared_file: int | None) -> None:
        """`pools` are `DeviceState.page_pools`. Ranks that share their pages map the same file."""
        self._pools = [pool.view(torch.int64) for pool in pools]  # wide elements copy faster
        self._device, self._is_shared = pools[0].device, shared_file is not None
        self._words = sum(pool[:, 0].numel() for pool in self._pools)
        self._pages, self._block_pages = (
            pages,
            min(max(STAGING_BYTES // (8 * self._words), 1), pages),
        )
        # A block is pinned as one range, so it starts on a boundary of the system's pages.
        self._stride = -(-8 * self._words * self._block_pages // _HUGE_PAGE) * _HUGE_PAGE
        self._blocks = -(-pages // self._block_pages)
        self._memory = np.frombuffer(_map(self._blocks * self._stride, shared_file), np.int64)
        self._pinner = ThreadPoolExecutor(1, "redline-pin")
        self._pinning: list[Future[bool]] = []  # by block
        self._lock, self._has_warned = threading.Lock(), False
        self._storing, self._loading = self._new_stream(), self._new_stream()
        if self._device.type == "cuda":
            self._warm_up()

    def store(self, device_pages: Ints, host_pages: Ints) -> None:
        with self._use(self._storing) as staging:
            for index, runs in self._batches(device_pages, host_pages):
                self._gather(index, staging[: len(index)])
                for part, rows in runs:
                    rows.copy_(staging[part], non_blocking=True)

    def load(self, device_pages: Ints, host_pages: Ints) -> None:
        with self._use(self._loading) as staging:
            for index, runs in self._batches(device_pages, host_pages):
                for part, rows in runs:
                    staging[part].copy_(rows, non_blocking=True)
                self._scatter(index, staging[: len(index)])

    def page(self, page: int) -> memoryview:
        """One page's bytes, for the disk to read or write."""
        return self._rows(page, 1).data.cast("B")

    def close(self) -> None:
        self._pinner.shutdown(cancel_futures=True)
        for block, pinning in enumerate(self._pinning):
            if not pinning.cancelled() and pinning.result():
                from cuda.bindings import driver

                driver.cuMemHostUnregister(self._block(block).ctypes.data)

    def _warm_up(self) -> None:
        """CUDA loads a kernel at its first use, which would stall the steps."""
        torch.cuda.synchronize(self._device)
        with self._use(self._loading) as staging:
            for count in 1, len(staging):
                index = torch.zeros(count, dtype=torch.int64, device=self._device)
                self._gather(index, staging[:count])
                self._scatter(index, staging[:count])

    def _batches(
        self, device_pages: Ints, host_pages: Ints
    ) -> Iterator[tuple[Tensor, list[tuple[slice, Tensor]]]]:
        """Cuts a copy to fit the staging buffer. A run is contiguous within one host block."""
        order = np.argsort(host_pages)
        host_pages, size = host_pages[order], self._block_pages
        index = torch.from_numpy(device_pages[order].astype(np.int64)).to(self._device)
        for first in range(0, len(order), size):
            pages = host_pages[first : first + size]
            is_start = (np.diff(pages, prepend=-2) != 1) | (pages % size == 0)
            cuts = [*np.flatnonzero(is_start).tolist(), len(pages)]
            runs = [
                (slice(start, stop), torch.from_numpy(self._rows(int(pages[start]), stop - start)))
                for start, stop in pairwise(cuts)
            ]
            yield index[first : first + size], runs

    def _gather(self, index: Tensor, staging: Tensor) -> None:
        for pool, part in self._parts(staging):
            part.copy_(pool.index_select(1, index))

    def _scatter(self, index: Tensor, staging: Tensor) -> None:
        for pool, part in self._parts(staging):
            pool.index_copy_(1, index, part)

    def _parts(self, staging: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each pool, with its columns of the staging buffer as [chunks, pages, words]."""
        widths = [pool[:, 0].numel() for pool in self._pools]
        for pool, columns in zip(self._pools, staging.split(widths, 1), strict=True):
            yield pool, columns.unflatten(1, (len(pool), -1)).transpose(0, 1)

    def _new_stream(self) -> _CopyStream:
        size, device = (self._block_pages, self._words), self._device
        # A high priority starts the short gather kernels as soon as any SM is free.
        stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        return _CopyStream(torch.empty(size, dtype=torch.int64, device=device), stream)

    @contextmanager
    def _use(self, copies: _CopyStream) -> Iterator[Tensor]:
        """Yields the staging buffer, and afterwards waits for what was queued."""
        staging, stream = copies
        if stream is None:
            yield staging
            return
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            yield staging
            stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def _rows(self, page: int, count: int) -> np.ndarray:
        block, first = divmod(page, self._block_pages)
        if self._device.type == "cuda":
            with self._lock:
                for new in range(len(self._pinning), min(block + 1 + _BLOCKS_AHEAD, self._blocks)):
                    self._pinning.append(self._pinner.submit(self._pin, new))
            self._pinning[block].result()
        return self._block(block).reshape(-1, self._words)[first : first + count]

    def _block(self, block: int) -> np.ndarray:
        pages = min(self._block_pages, self._pages - block * self._block_pages)
        return self._memory[block * self._stride // 8 :][: pages * self._words]

    def _pin(self, block: int) -> bool:
        from cuda.bindings import driver

        # Page faults are slow, and the driver would take them under a lock that launches need.
        memory = self._block(block)
        samples = memory[:: mmap.PAGESIZE // 8]
        if self._is_shared:
            samples.max()  # another rank may have written here, and reading allocates shared memory
        else:
            samples.fill(0)
        assert self._storing.stream is not None
        with torch.cuda.device(self._device):
            self._storing.stream.query()  # this makes the context current on this thread
            [status] = driver.cuMemHostRegister(memory.ctypes.data, memory.nbytes, 0)
        if status and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Host memory cannot be pinned (%s), so its copies are slower.", status.name
            )
        return not status


def _map(size: int, shared_file: int | None) -> mmap.mmap:
    if shared_file is not None:
        os.ftruncate(shared_file, size)
        return mmap.mmap(shared_file, size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # the system may lack either
        memory.madvise(mmap.MADV_DONTFORK)  # so that a program with an `Engine` can still fork
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
