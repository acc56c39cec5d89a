"""Receives a request's body, and parses and tokenizes it within a bounded amount of memory."""

import asyncio
import contextvars
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from aiohttp import web

from redline.api.bodies import MAX_BODY_BYTES
from redline.api.limits.admission import Admission
from redline.engine.frontend.images.loader import ImagesPending
from redline.engine.frontend.json_text import parse_json
from redline.spec.allocator import return_free_memory
from redline.spec.cancellation import CLIENT_LEFT

T = TypeVar("T")

# A body may pause for so long, and must otherwise keep up this rate.
BODY_PAUSE_SECONDS, MIN_BYTES_PER_SECOND = 60.0, 4096
# A larger body takes a few milliseconds, so it goes to a thread and stalls no stream.
_INLINE_BYTES = 4096
# Reading takes over a hundred bytes for each of a body's, mostly in the tokenizer. So bodies share
# threads with others of their size, and the huge ones keep no ordinary prompt waiting.
_THREADS_BY_SIZE = {2**18: min((os.cpu_count() or 1) + 2, 8), 2**21: 2, MAX_BODY_BYTES: 1}


class _Larger(NamedTuple):
    size: int


class BodyReader:
    """The server has one. A body counts against `Admission` until it has been read."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._pools = {
            most: ThreadPoolExecutor(threads, "redline-body")
            for most, threads in _THREADS_BY_SIZE.items()
        }

    async def read(
        self,
        request: web.Request,
        read: Callable[[Any], T],
        empty: bytes = b"",
        added_bytes: Callable[[Any], int] | None = None,
    ) -> T:
        """Returns what `read` makes of the request's JSON. `empty` stands in for a missing body.

        Unlike `request.read`, this leaves no copy behind for as long as the reply takes. A body may
        name stored text, whose size `added_bytes` gives. It is then read like one that held that. A
        body with new images is read again once they are loaded, and holds no thread meanwhile.
        """
        data = bytearray()

        def read_unless_larger() -> T | _Larger:
            body = parse_json(data or empty)
            added = added_bytes(body) if added_bytes else 0
            return _Larger(min(len(data) + added, MAX_BODY_BYTES)) if added else read(body)

        try:
            await self._receive(request, data)
            size, work = len(data), read_unless_larger
            while True:  # each time it is parsed again, so that it waits as bytes
                try:
                    found = await self._run(size, work)
                except ImagesPending as pending:
                    load = pending.load
                else:
                    if not isinstance(found, _Larger):
                        return found
                    size, work = found.size, lambda: read(parse_json(data))
                    continue
                await load()
        finally:
            self._admission.release(len(data))

    async def _receive(self, request: web.Request, data: bytearray) -> None:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, 0)
        began = time.monotonic()
        while chunk := await _next_chunk(request, began + len(data) / MIN_BYTES_PER_SECOND):
            if len(data) + len(chunk) > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, 0)
            self._admission.reserve(len(chunk))
            data += chunk

    async def _run(self, size: int, work: Callable[[], T]) -> T:
        if size <= _INLINE_BYTES:
            return work()
        pool = next(pool for most, pool in self._pools.items() if size <= most)
        context, left, pending = contextvars.Context(), threading.Event(), [work]
        context.run(CLIENT_LEFT.set, left)
        try:
            return await asyncio.get_running_loop().run_in_executor(
                pool, context.run, lambda: pending[0]()
            )
        finally:
            left.set()
            pending.clear()  # a cancelled job stays in the pool's queue, and must not keep its body
            if pool is self._pools[MAX_BODY_BYTES]:
                pool.submit(return_free_memory)


async def _next_chunk(request: web.Request, due: float) -> bytes:
    """`due` is when a body at the least rate would have come this far."""
    if request.content.is_eof():  # nearly always, and then no timer is needed
        return await request.content.readany()
    try:
        async with asyncio.timeout(BODY_PAUSE_SECONDS + min(due - time.monotonic(), 0)):
            return await request.content.readany()
    except TimeoutError:
        raise web.HTTPRequestTimeout(reason="the body stopped arriving") from None
