"""Messages on a byte stream: MessagePack behind its length as four little-endian bytes."""

import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

_HEADER = 4
_ARRAY_TYPES = {"i": np.int32, "f": np.float32}


class FramingError(ValueError):
    """The bytes are not our messages."""


def encode(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=_flatten)
    return len(body).to_bytes(_HEADER, "little") + body


class Decoder:
    """Reads messages of the given type, or union of types, however the stream is cut."""

    def __init__(self, type: Any, most_bytes: int = 2**32) -> None:
        self.most_bytes = most_bytes  # the limit on one message
        self._decoder = msgspec.msgpack.Decoder(type, dec_hook=_restore)
        self._buffer = bytearray()

    @property
    def unfinished_bytes(self) -> int:
        """The whole size of the message that has begun to arrive, or 0."""
        return int.from_bytes(self._buffer[:_HEADER], "little")

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        buffer, messages, start = self._buffer, [], 0
        buffer += data
        while len(buffer) - start >= _HEADER:
            body = start + _HEADER
            end = body + int.from_bytes(buffer[start:body], "little")
            if end - body > self.most_bytes:
                raise FramingError(f"a message claims to have {end - body} bytes")
            if end > len(buffer):
                break
            try:
                messages.append(self._decoder.decode(buffer[body:end]))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise FramingError(str(error)) from None
            start = end
        del buffer[:start]
        return messages


def _flatten(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        kind = value.dtype.kind
        return kind, value.shape, value.astype(_ARRAY_TYPES[kind], copy=False).tobytes()
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, Path):
        return bytes(value)
    raise NotImplementedError(type(value))


def _restore(kind: Any, value: Any) -> Any:
    if kind is Path:
        return Path(os.fsdecode(value))
    code, shape, data = value
    if code not in _ARRAY_TYPES:
        raise ValueError(f"no array has the type {code!r}")
    return np.frombuffer(bytearray(memoryview(data)), _ARRAY_TYPES[code]).reshape(shape)
