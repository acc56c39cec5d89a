"""A port on which the core waits for other machines or servers."""

import select
import socket
from contextlib import suppress
from typing import Any

from redline.engine.ipc.link import keep_alive
from redline.spec.errors import SettingError


class Listener:
    events = select.POLLIN

    def __init__(self, bound: socket.socket) -> None:
        self.socket = bound
        self.host, self.port = bound.getsockname()[:2]
        self._accepted: list[socket.socket] = []

    def fileno(self) -> int:
        return self.socket.fileno()

    def on_events(self, events: int) -> None:
        self.socket.setblocking(False)
        with suppress(OSError):  # the caller has gone already
            self._accepted.append(keep_alive(self.socket.accept()[0]))

    def take(self) -> list[socket.socket]:
        accepted, self._accepted = self._accepted, []
        return accepted

    def close(self) -> None:
        self.socket.close()


def address_to_bind(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """IPv4, where the name has both kinds. Raises OSError or UnicodeError."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def listen(host: str, port: int, setting: str) -> Listener:
    """`setting` is the flag to blame."""
    try:
        family, address = address_to_bind(host, port)
        return Listener(socket.create_server(address, family=family, backlog=1024))
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingError(
            f"cannot listen on {host}, port {port}: {cause}; check {setting}"
        ) from None
