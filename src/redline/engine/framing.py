"""Messages on a byte stream: MessagePack behind its length as four little-endian bytes."""

from typing import Any

import msgspec

_HEADER = 4


def encode(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_HEADER, "little") + body


class Decoder:
    """Reads messages of the given type, or union of types, however the stream is cut."""

    def __init__(self, type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        buffer, messages, start = self._buffer, [], 0
        buffer += data
        while len(buffer) - start >= _HEADER:
            body = start + _HEADER
            end = body + int.from_bytes(buffer[start:body], "little")
            if end > len(buffer):
                break
            messages.append(self._decoder.decode(buffer[body:end]))
            start = end
        del buffer[:start]
        return messages
