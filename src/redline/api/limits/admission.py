"""Decides which requests the server takes on, so that overload costs bounded memory."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from aiohttp import web

from redline.api.limits.footprint import Footprint
from redline.engine.frontend.client import CoreClient
from redline.engine.frontend.request_state import RequestState
from redline.spec.settings.table import Settings

# Of all requests together: their connections, bodies, prompts, grammars, tokens and replies. New
# work is taken up to the first figure, which leaves the running requests room to grow.
MAX_ADMITTED_BYTES = 2**31
MAX_HELD_BYTES = 2**31 + 2**29
_CONNECTION_BYTES = 20 * 1024  # aiohttp's objects for one request, and its task


class BusyError(Exception):
    """Nothing is wrong with the request, and it may be sent again."""


class Admission:
    """Counts the requests that the server has accepted, and the memory that they hold.

    The routes wrap each stage of a request in one of its context managers, which gives back what it
    took. So only stored responses are counted while the server is idle.
    """

    def __init__(self, settings: Settings, core: CoreClient) -> None:
        self.draining = False
        self.calls = 0  # accepted, and not yet answered in full
        self.stored_bytes = 0  # of stored responses, which `ResponseStore` counts and bounds
        self._settings = settings
        self._core = core
        self._reserved = 0  # bytes; the tokens of outputs are counted by `core`
        self._shared: dict[int, int] = {}  # the union of the footprints' shared parts
        self._users: Counter[int] = Counter()  # by the same keys
        self._generating: dict[int, Sequence[RequestState]] = {}
        self._no_calls = asyncio.Event()
        core.on_growth = self._shed_output

    @property
    def held_bytes(self) -> int:
        return self._reserved + self._core.output_bytes + self.stored_bytes

    @contextmanager
    def call(self, request: web.Request) -> Iterator[None]:
        """Wraps all the work of one request that generates. A drain waits for it."""
        self.check_open()
        self.check_queue()
        headers = sum(len(name) + len(value) for name, value in request.raw_headers)
        with self.reserved(_CONNECTION_BYTES + 3 * headers):
            self.calls += 1
            self._no_calls.clear()
            try:
                yield
            finally:
                self.calls -= 1
                if not self.calls:
                    self._no_calls.set()

    def check_open(self) -> None:
        if self.draining:
            raise BusyError("the server is shutting down")

    def check_queue(self) -> None:
        """A request is taken whole if the queue has any room, so that a large one gets in too."""
        core, limit = self._core, self._settings.max_queued_requests
        # The core's own count is a step old, so a burst shows only in ours.
        beyond_batch = core.live - self._settings.max_running_requests * self._settings.dp_size
        if beyond_batch >= limit or min(core.load.queued, core.live) >= max(limit, 1):
            raise BusyError(f"the queue is full (--max-queued-requests {limit}); try again later")

    def reserve(self, nbytes: int) -> None:
        if self.held_bytes + nbytes > MAX_ADMITTED_BYTES:
            raise BusyError("the accepted requests hold too much memory; try again later")
        self._reserved += nbytes

    def release(self, nbytes: int) -> None:
        self._reserved -= nbytes

    @contextmanager
    def reserved(self, nbytes: int) -> Iterator[None]:
        self.reserve(nbytes)
        try:
            yield
        finally:
            self.release(nbytes)

    @contextmanager
    def holding(self, footprint: Footprint) -> Iterator[None]:
        """Counts a footprint, with each shared part once for all the calls that hold it."""
        own, shared = footprint
        new = {key: nbytes for key, nbytes in shared.items() if key not in self._shared}
        self.reserve(own + sum(new.values()))
        self._shared |= new
        self._users.update(shared.keys())
        try:
            yield
        finally:
            self.release(own)
            for key in shared:
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    self.release(self._shared.pop(key))

    @contextmanager
    def generating(self, sequences: Sequence[RequestState]) -> Iterator[None]:
        """Counts the tokens that a call gets, until its reply has been written."""
        self._generating[id(sequences)] = sequences
        try:
            yield
        finally:
            del self._generating[id(sequences)]
            self._core.release(sequences)

    async def drain(self) -> None:
        """Refuses new calls, and returns when the accepted ones have been answered."""
        self.draining = True
        if self.calls:
            await self._no_calls.wait()

    def _shed_output(self) -> None:
        """Past the hard limit, this ends the unfinished call whose output is the largest."""
        if self.held_bytes <= MAX_HELD_BYTES:
            return
        growing = [
            call for call in self._generating.values() if any(each.listener for each in call)
        ]
        message = "the server has no memory left for so much output; ask for less in one request"
        self._core.fail(max(growing, key=_output_bytes, default=()), message)


def _output_bytes(sequences: Sequence[RequestState]) -> int:
    return sum(each.counted * each.bytes_per_token for each in sequences)
