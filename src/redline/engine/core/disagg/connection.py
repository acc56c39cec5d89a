"""A decode server's connection to one prefill server."""

import logging
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from redline.checkpoint.fingerprint import difference
from redline.engine.allowed_hosts import FLAG, AllowedHosts
from redline.engine.core.disagg.messages import (
    KEEP_ALIVE_SECONDS,
    Expired,
    Greeting,
    KeepAlive,
    Offer,
    Released,
    ToDecode,
    bootstrap_handshake,
    pair_fingerprint,
)
from redline.engine.ipc.framing import Decoder
from redline.engine.ipc.link import Channel, keep_alive
from redline.engine.launch import Launch

_log = logging.getLogger(__name__)

MAX_CONNECTING = 64

_CONNECT_SECONDS = 5.0  # for the look-up, the connection and the handshake together
_MESSAGE_BYTES = 16 << 20
_UNREACHABLE = (
    f"cannot be reached; check bootstrap_host, bootstrap_port, {FLAG} and --api-key. "
    "The decode server's log has the cause"
)


class Connector:
    """Opens connections on threads, since even a DNS look-up can take seconds."""

    def __init__(self, launch: Launch) -> None:
        self._allowed = AllowedHosts(launch.settings.disaggregation_allowed_hosts)
        self._handshake = bootstrap_handshake(launch.settings)
        self._fingerprint = pair_fingerprint(launch)
        self._threads = ThreadPoolExecutor(MAX_CONNECTING, "redline-connect")

    def open(self, host: str, port: int) -> "PrefillConnection":
        deadline = time.monotonic() + _CONNECT_SECONDS
        connecting = self._threads.submit(self._connect, host, port, deadline)
        name = f"the prefill server at {host}:{port}"
        return PrefillConnection(name, connecting, deadline, self._fingerprint)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _connect(self, host: str, port: int, deadline: float) -> socket.socket:
        failure: OSError = TimeoutError("timed out")
        for address in self._allowed.addresses_of(host):
            if (seconds := deadline - time.monotonic()) <= 0:
                break
            try:
                with socket.create_connection((address, port), seconds) as connection:
                    self._handshake.call(keep_alive(connection), deadline)
                    return connection.dup()
            except OSError as error:
                failure = error
        raise failure


class PrefillConnection:
    """Takes messages at once, and sends them when the server has shown an equal fingerprint.

    A client chooses the host and port, so it must not learn what listens there. Every failure
    before the end of the handshake therefore gives the same `fault`, at the same moment.
    """

    def __init__(
        self,
        name: str,
        connecting: Future[socket.socket],
        deadline: float,
        fingerprint: dict[str, str],
    ) -> None:
        self.name, self._fingerprint = name, fingerprint
        self._connecting, self._deadline = connecting, deadline
        self.channel: Channel | None = None  # once the handshake has succeeded
        self.addresses: list[list[bytes]] = []  # once the greeting has been accepted
        self.claims: set[int] = set()  # the requests that use this connection
        self.fault = ""  # the end of a sentence that starts with `name`
        self.asked_at: float | None = None  # when the oldest unanswered `KeepAlive` was sent
        self._kept_alive_at = time.monotonic()
        self._unsent: list[msgspec.Struct] = []

    def send(self, message: msgspec.Struct) -> None:
        if self.channel and self.addresses:
            self.channel.send(message)
        else:
            self._unsent.append(message)

    def take(self) -> list[Offer | Released | Expired]:
        """Call it in every turn of the step loop. It also keeps the claims alive."""
        now = time.monotonic()
        if not (channel := self.channel or self._finish_connecting(now)):
            return []
        answers = []
        for message in channel.take():
            self.asked_at = None
            if isinstance(message, Greeting):
                self._accept(message)
            elif self.addresses and not isinstance(message, KeepAlive):
                answers.append(message)
        if self.claims and self.addresses and now - self._kept_alive_at >= KEEP_ALIVE_SECONDS:
            self._kept_alive_at, self.asked_at = now, self.asked_at or now
            channel.send(KeepAlive())
        if channel.fault:
            self.fault = self.fault or f"is gone: {channel.fault}"
        elif not self.claims and not self.addresses:
            self.fault = self.fault or "has not greeted"
        return answers

    def close(self) -> None:
        self._connecting.cancel()
        self._connecting.add_done_callback(_close_result)

    def _finish_connecting(self, now: float) -> Channel | None:
        is_done = self._connecting.done()
        if is_done and not self._connecting.exception():
            self.channel = Channel(self._connecting.result(), Decoder(ToDecode, _MESSAGE_BYTES))
        elif now >= self._deadline:
            cause = self._connecting.exception() if is_done else "timed out"
            _log.warning("Cannot use %s: %s.", self.name, cause)
            self.fault = _UNREACHABLE
        return self.channel

    def _accept(self, greeting: Greeting) -> None:
        if differing := difference(self._fingerprint, greeting.fingerprint):
            self.fault = f"differs from this server in {differing}"
            return
        self.addresses = greeting.addresses
        unsent, self._unsent = self._unsent, []
        for message in unsent:
            self.send(message)


def _close_result(connecting: Future[socket.socket]) -> None:
    if not connecting.cancelled() and not connecting.exception():
        connecting.result().close()
