"""A port on which the core waits for other nodes, or for decode servers."""

import logging
import select
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from redline.engine.ipc.handshake import Handshake
from redline.engine.ipc.link import keep_alive
from redline.spec.errors import SettingError

_log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 10.0
_MAX_HANDSHAKES = 64  # at once; one more ends the oldest, so silent callers lock nobody out
_MAX_UNTAKEN = 1024  # callers that have passed the handshake while the core was loading or busy
_RETRY_SECONDS = 0.1  # after `accept` has failed, as it does while no file descriptor is left


class Listener:
    """Accepts connections, and hands the core only those that have passed the handshake.

    The handshakes run on threads. So the step loop never sees a stranger, and a long step does not
    make a real caller time out. The core polls this object like a socket, and then calls `take`.
    """

    events = select.POLLIN

    def __init__(self, bound: socket.socket, handshake: Handshake) -> None:
        self._socket, self._handshake = bound, handshake
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._lock = threading.Lock()
        self._pending: dict[socket.socket, None] = {}  # in their handshake, oldest first
        self._passed: deque[tuple[socket.socket, bytes]] = deque()
        self._is_closed = False
        threading.Thread(target=self._accept, name="redline-listener", daemon=True).start()

    def fileno(self) -> int:
        return self._wakeup.fileno()

    def on_events(self, events: int) -> None:
        self._wakeup.recv(_MAX_UNTAKEN)

    def take(self) -> list[tuple[socket.socket, bytes]]:
        """The new callers, each with its first message."""
        return [self._passed.popleft() for _ in range(len(self._passed))]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for each in self._socket, *self._pending:
                _interrupt(each)
            self._pending.clear()
            for each in self._socket, self._wakeup, self._waker, *dict(self.take()):
                each.close()

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                time.sleep(_RETRY_SECONDS)
                continue
            with self._lock:
                if len(self._pending) >= _MAX_HANDSHAKES:
                    _interrupt(oldest := next(iter(self._pending)))
                    del self._pending[oldest]
                self._pending[connection] = None
            threading.Thread(target=self._greet, args=[connection], daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        message = None
        try:
            deadline = time.monotonic() + _HANDSHAKE_SECONDS
            message = self._handshake.answer(keep_alive(connection), deadline)
        except OSError as error:
            _log.debug("A caller was turned away: %s.", error)
        with self._lock:
            has_room = len(self._passed) < _MAX_UNTAKEN and not self._is_closed
            if message is not None and connection in self._pending and has_room:
                self._passed.append((connection, message))
                with suppress(BlockingIOError):  # the core has wake-ups to read already
                    self._waker.send(b"\0")
            else:
                connection.close()
            self._pending.pop(connection, None)


def _interrupt(connection: socket.socket) -> None:
    """Wakes a thread that is blocked on the socket, which `close` would not do."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def address_to_bind(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """Resolves a host to listen on, preferring IPv4. Raises OSError or UnicodeError."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def listen(host: str, port: int, setting: str) -> socket.socket:
    """Opens a listening socket. An error tells the user to check the flag `setting`."""
    try:
        family, address = address_to_bind(host, port)
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingError(
            f"cannot listen on {host}, port {port}: {cause}; check {setting}"
        ) from None
