"""How two servers prove to each other that they share an API key, without sending it.

1. The listener sends the name of its service and a nonce. The caller sends nothing before it has
   seen that name, so no other service ever gets a byte from it.
2. The caller sends a nonce of its own, and an HMAC of both nonces under each of its keys.
3. The listener answers with its own HMAC under a key that matched, or with zeros.
4. The caller sends its first message, which may be empty, behind its length.

A server without keys uses the empty key, so it meets only others without keys. What follows the
handshake is neither encrypted nor signed.
"""

import hmac
import os
import socket
import time
from collections.abc import Sequence

_SERVICE_BYTES = _NONCE_BYTES = _PROOF_BYTES = 32
_LENGTH_BYTES = 4
_MAX_FIELD_BYTES = 1 << 18  # of the caller's proofs together, and of its first message
_REFUSAL = bytes(_PROOF_BYTES)


class HandshakeError(OSError):
    """The other side did not complete the handshake."""


class KeyMismatchError(HandshakeError):
    def __init__(self) -> None:
        super().__init__("it shares no --api-key with this server")


class Handshake:
    """Both sides of the handshake for one service. Its methods block, and raise OSError."""

    def __init__(self, service: str, keys: Sequence[str] | None) -> None:
        self._service = f"redline {service}".encode().ljust(_SERVICE_BYTES)
        self._keys = [key.encode() for key in keys or [""]]

    def call(self, connection: socket.socket, deadline: float, first_message: bytes = b"") -> None:
        """The caller's side. `deadline` is on the clock of `time.monotonic`."""
        if _receive(connection, _SERVICE_BYTES, deadline) != self._service:
            raise HandshakeError("it speaks another protocol")
        nonce = os.urandom(_NONCE_BYTES)
        nonces = _receive(connection, _NONCE_BYTES, deadline) + nonce
        proofs = [self._proof(key, b"caller", nonces) for key in self._keys]
        connection.sendall(nonce + _with_length(b"".join(proofs)))
        answer = _receive(connection, _PROOF_BYTES, deadline)
        if not any(
            hmac.compare_digest(answer, self._proof(key, b"listener", nonces)) for key in self._keys
        ):
            raise KeyMismatchError
        connection.sendall(_with_length(first_message))

    def answer(self, connection: socket.socket, deadline: float) -> bytes:
        """The listener's side. Returns the caller's first message."""
        nonce = os.urandom(_NONCE_BYTES)
        connection.sendall(self._service + nonce)
        nonces = nonce + _receive(connection, _NONCE_BYTES, deadline)
        data = _receive_field(connection, deadline)
        # Timing this search reveals nothing, because every connection has a new nonce.
        proofs = {data[at : at + _PROOF_BYTES] for at in range(0, len(data), _PROOF_BYTES)}
        for key in self._keys:
            if self._proof(key, b"caller", nonces) in proofs:
                connection.sendall(self._proof(key, b"listener", nonces))
                return _receive_field(connection, deadline)
        connection.sendall(_REFUSAL)
        raise KeyMismatchError

    def _proof(self, key: bytes, role: bytes, nonces: bytes) -> bytes:
        return hmac.digest(key, self._service + role + nonces, "sha256")


def _with_length(field: bytes) -> bytes:
    return len(field).to_bytes(_LENGTH_BYTES, "little") + field


def _receive_field(connection: socket.socket, deadline: float) -> bytes:
    length = int.from_bytes(_receive(connection, _LENGTH_BYTES, deadline), "little")
    if length > _MAX_FIELD_BYTES:
        raise HandshakeError("it speaks another protocol")
    return _receive(connection, length, deadline)


def _receive(connection: socket.socket, count: int, deadline: float) -> bytes:
    """Reads exactly `count` bytes, so that what follows the handshake stays in the socket."""
    data = bytearray()
    while len(data) < count:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        connection.settimeout(seconds)
        if not (part := connection.recv(count - len(data))):
            raise HandshakeError("it closed the connection")
        data += part
    return bytes(data)
