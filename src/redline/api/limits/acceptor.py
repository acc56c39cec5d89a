"""Takes new connections many at a time.

uvloop's own server takes one in each turn of its loop. A turn that writes to thousands of streams
lasts tens of milliseconds, so a burst would wait in the kernel while the device lacks prompts.
"""

import asyncio
import errno
import logging
import math
import socket
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

# Reading this many short requests takes about as long as a step full of their prompts. With fewer
# in a turn of the loop the device would wait for prompts, and with more the streams would stall.
ACCEPTS_PER_TURN = 128
_PAUSE_SECONDS = 0.05
_WARNING_SECONDS = 60


class Acceptor:
    """Accepts from when it is made until `close`. The caller still owns `listener`."""

    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        make_room: Callable[[int], None],
    ) -> None:
        """`make_room` is asked to close so many connections, when no descriptor is left."""
        self._listener, self._protocol, self._make_room = listener, protocol, make_room
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._resumption: asyncio.TimerHandle | None = None
        self._warned_at = -math.inf
        listener.setblocking(False)
        self._resume()

    async def close(self) -> None:
        """Returns once every connection that was taken has its protocol."""
        if self._resumption:
            self._resumption.cancel()
        self._loop.remove_reader(self._listener)
        await asyncio.gather(*self._opening)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            except ConnectionError:  # the caller has gone already
                continue
            except OSError as error:
                self._pause(error)
                return
            task = self._loop.create_task(self._open(connection))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, connection)
        except OSError:
            connection.close()

    def _pause(self, error: OSError) -> None:
        """The listener stays readable, so trying again at once would spin."""
        self._make_room(ACCEPTS_PER_TURN)
        self._loop.remove_reader(self._listener)
        self._resumption = self._loop.call_later(_PAUSE_SECONDS, self._resume)
        if (now := time.monotonic()) - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = now
            advice = "; raise the hard limit of `ulimit -n`" * (error.errno == errno.EMFILE)
            logger.warning("New connections must wait: %s%s.", error.strerror, advice)
