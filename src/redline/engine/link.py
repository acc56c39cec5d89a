"""The core's end of the socket to the front end."""

import select
import socket

from redline.engine.framing import Decoder, encode
from redline.spec.messages import FromCore, ToCore

_READ_BYTES = 1 << 20
_BACKLOG_BYTES = 64 << 20  # unsent; beyond this, the core waits for its reader


class LinkClosed(Exception):
    """The front end has gone."""


class Link:
    """Reads whenever it waits to write, so two busy writers cannot block each other."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._poll = select.poll()
        self._decoder = Decoder(ToCore)
        self._received: list[ToCore] = []
        self._unsent = bytearray()

    def send(self, message: FromCore) -> None:
        self._unsent += encode(message)
        self._write()
        while len(self._unsent) > _BACKLOG_BYTES:
            self._exchange(wait=True)

    def receive(self, *, wait: bool, milliseconds: int = 0) -> list[ToCore]:
        """Waits for a message; or else for at most `milliseconds`."""
        self._exchange(wait=False, milliseconds=milliseconds)
        while wait and not self._received:
            self._exchange(wait=True)
        messages, self._received = self._received, []
        return messages

    def drain(self) -> None:
        while self._unsent:
            self._exchange(wait=True)

    def _exchange(self, *, wait: bool, milliseconds: int = 0) -> None:
        self._poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        for _, events in self._poll.poll(None if wait else milliseconds):
            if events & ~select.POLLOUT:
                self._read()
            if events & select.POLLOUT:
                self._write()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            raise LinkClosed from None
        if not data:
            raise LinkClosed
        self._received += self._decoder.feed(data)

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            raise LinkClosed from None
