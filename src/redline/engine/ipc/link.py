"""The core's non-blocking sockets: to the front end, to a rank, or to another server."""

import select
import socket
import time
from collections.abc import Iterable
from typing import Any, Protocol

import msgspec

from redline.engine.ipc.framing import Decoder, FramingError, encode
from redline.spec.messages import ToCore

_READ_BYTES = 1 << 20
_BACKLOG_BYTES = 64 << 20  # with more unsent than this, the core waits for the front end to read
# A machine that vanishes closes no connection. With these options, Linux notices within 30 s.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_NODELAY": 1}


class LinkClosed(Exception):
    """The front end has gone."""


class Watched(Protocol):
    """Something with a file descriptor that `exchange` can wait on."""

    @property
    def events(self) -> int:
        """The events to wait for, as a `select.poll` mask. With 0, it is not polled."""

    def fileno(self) -> int: ...

    def on_events(self, events: int) -> None: ...


def exchange(watched: Iterable[Watched], milliseconds: int | None) -> None:
    """Reads and writes the sockets that are ready, after waiting at most so long for one."""
    poll, by_number = select.poll(), {each.fileno(): each for each in watched if each.events}
    for number, each in by_number.items():
        poll.register(number, each.events)
    for number, events in poll.poll(milliseconds):
        by_number[number].on_events(events)


def keep_alive(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


class Channel:
    """A socket that carries messages, buffered both ways. It never blocks and never raises.

    `exchange` does its reading and writing. After an error, `fault` says what happened, and nothing
    more goes either way.
    """

    def __init__(self, connection: socket.socket, decoder: Decoder) -> None:
        connection.setblocking(False)
        self.socket, self.decoder = connection, decoder
        self.fault = ""
        self._received: list[Any] = []
        self._unsent = bytearray()

    @property
    def events(self) -> int:
        return 0 if self.fault else select.POLLIN | (select.POLLOUT if self._unsent else 0)

    @property
    def has_input(self) -> bool:
        return bool(self._received or self.fault)

    @property
    def unsent_bytes(self) -> int:
        return len(self._unsent)

    def fileno(self) -> int:
        return self.socket.fileno()

    def on_events(self, events: int) -> None:
        if events & ~select.POLLOUT:
            self._read()
        if events & select.POLLOUT:
            self._write()

    def send(self, message: msgspec.Struct | bytes) -> None:
        """Queues a message, and writes what the socket takes. Bytes must be encoded already."""
        if not self.fault:
            self._unsent += message if isinstance(message, bytes) else encode(message)
            self._write()

    def take(self) -> list[Any]:
        messages, self._received = self._received, []
        return messages

    def close(self) -> None:
        self.fault = self.fault or "the connection was closed"
        self.socket.close()

    def _read(self) -> None:
        try:
            if data := self.socket.recv(_READ_BYTES):
                self._received += self.decoder.feed(data)
            else:
                self.fault = "the connection was closed"
        except BlockingIOError:
            pass
        except OSError as error:
            self.fault = error.strerror or str(error)
        except FramingError as error:
            self.fault = f"it speaks another protocol: {error}"

    def _write(self) -> None:
        try:
            del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError as error:
            self._read()  # the peer may have sent a last message before it closed
            self.fault = self.fault or error.strerror or str(error)


class Link(Channel):
    """The channel to the front end, which raises LinkClosed once that has gone.

    It keeps reading while it waits to write, so the two processes cannot block each other.
    """

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection, Decoder(ToCore))

    def send(self, message: msgspec.Struct | bytes) -> None:
        super().send(message)
        self.drain(_BACKLOG_BYTES)

    def read_on(self, seconds: float) -> None:
        """Waits up to `seconds` for the rest of a large message, or it would take many steps."""
        if self.decoder.unfinished_bytes > _READ_BYTES:
            deadline = time.monotonic() + seconds
            while self.decoder.unfinished_bytes and not self.fault and time.monotonic() < deadline:
                exchange([self], 1)

    def drain(self, left: int = 0) -> None:
        while len(self._unsent) > left and not self.fault:
            exchange([self], None)
        self.check()

    def check(self) -> None:
        if self.fault:
            raise LinkClosed
