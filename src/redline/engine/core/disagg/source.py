"""A decode server's connection to one prefill server."""

import socket
from concurrent.futures import Executor

import msgspec

from redline.engine.core.disagg.messages import MESSAGE_BYTES, Greeting, Offer, Released, ToDecode
from redline.engine.ipc.framing import Decoder
from redline.engine.ipc.link import Channel, keep_alive

_CONNECT_SECONDS = 10


class Source:
    """Takes messages at once, and sends them when the server has agreed to the `terms`."""

    def __init__(self, host: str, port: int, terms: dict[str, str], threads: Executor) -> None:
        self.name, self._terms = f"the prefill server at {host}:{port}", terms
        self.channel: Channel | None = None
        self.addresses: list[list[bytes]] = []
        self.fault = ""  # the end of a sentence about it
        self._unsent: list[msgspec.Struct] = []
        address = host.strip("[]"), port  # a thread, since even looking a name up can take seconds
        self._connecting = threads.submit(socket.create_connection, address, _CONNECT_SECONDS)

    def send(self, message: msgspec.Struct) -> None:
        if self.channel and self.addresses:
            self.channel.send(message)
        else:
            self._unsent.append(message)

    def take(self) -> list[Offer | Released]:
        if self.channel is None and not self._has_connected():
            return []
        assert self.channel is not None
        news = []
        for message in self.channel.take():
            if isinstance(message, Greeting):
                self._meet(message)
            else:
                news.append(message)
        if self.channel.fault:
            self.fault = self.fault or f"is gone: {self.channel.fault}"
        return news

    def close(self) -> None:
        if self.channel:
            self.channel.close()
        else:
            self._connecting.cancel()

    def _has_connected(self) -> bool:
        if self._connecting.done():
            try:
                connection = keep_alive(self._connecting.result())
                self.channel = Channel(connection, Decoder(ToDecode, MESSAGE_BYTES))
            except (OSError, ValueError) as error:
                self.fault = f"cannot be reached: {error}"
        return self.channel is not None

    def _meet(self, greeting: Greeting) -> None:
        for name, ours in self._terms.items():
            if (theirs := greeting.terms.get(name)) != ours:
                self.fault = f"differs from this server in {name}: {theirs!r}, not {ours!r}"
                return
        self.addresses = greeting.addresses
        unsent, self._unsent = self._unsent, []
        for message in unsent:
            self.send(message)
