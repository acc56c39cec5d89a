"""Closes connections that send no request, which would otherwise use up the file descriptors."""

import asyncio
import heapq
import socket
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from redline.api.limits.acceptor import Acceptor

FIRST_REQUEST_SECONDS = 20.0  # for a new connection to send a request's headers
KEEP_ALIVE_SECONDS = 900.0  # for a used one; longer than the pools of clients and proxies keep it
_SWEEP_SECONDS = 2.0
_EVICTION_GRACE_SECONDS = 2.0  # a newer connection's request may simply not have been read yet


class IdleConnections:
    """Knows the connections that have no request in progress, and since when.

    `accept` adds each new one, and `track`, the outermost middleware, follows it from then on.
    """

    def __init__(self) -> None:
        self._idle: dict[web.RequestHandler, tuple[float, float]] = {}  # since, and until
        self._sweep: asyncio.TimerHandle | None = None

    def add(self, connection: web.RequestHandler, *, is_new: bool = True) -> None:
        now = time.monotonic()
        seconds = FIRST_REQUEST_SECONDS if is_new else KEEP_ALIVE_SECONDS
        self._idle[connection] = now, now + seconds
        self._schedule()

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._idle.pop(request.protocol, None)
        response = None
        try:
            response = await handler(request)
            return response
        finally:
            # A caller that was refused access gets only the wait of a new connection.
            self.add(request.protocol, is_new=response is None or response.status in (401, 403))

    def evict(self, count: int) -> None:
        """Closes some of those that would expire first, to make room for new connections."""
        self._forget_closed()
        latest = time.monotonic() - _EVICTION_GRACE_SECONDS
        old = [each for each, (since, _) in self._idle.items() if since <= latest]
        self._close(heapq.nsmallest(count, old, key=lambda each: self._idle[each][1]))

    def _schedule(self) -> None:
        if self._idle and self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._expire)

    def _expire(self) -> None:
        self._forget_closed()
        now, self._sweep = time.monotonic(), None
        self._close([each for each, (_, until) in self._idle.items() if until <= now])
        self._schedule()

    def _forget_closed(self) -> None:
        self._idle = {each: times for each, times in self._idle.items() if each.transport}

    def _close(self, connections: list[web.RequestHandler]) -> None:
        for connection in connections:
            del self._idle[connection]
            connection.force_close()


IDLE = web.AppKey("idle", IdleConnections)


def accept(listener: socket.socket, runner: web.AppRunner) -> Acceptor:
    """Starts to serve the runner's routes on the listener."""
    server, idle = runner.server, runner.app[IDLE]
    assert server is not None

    def protocol() -> web.RequestHandler:
        idle.add(connection := server())
        return connection

    return Acceptor(listener, protocol, idle.evict)
