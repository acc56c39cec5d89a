"""Writes replies of any size without holding them in memory, and without stalling streams.

A reply with logprobs can be gigabytes of JSON. So the wire formats put iterators in place of its
long lists, `LazyEncoder` encodes those a piece at a time, and `ReplyPacer` shares the event loop
between those pieces and everything else.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from aiohttp import hdrs, web

from redline.engine.frontend.client import CoreClient

PIECE_BYTES = 16 * 1024  # of JSON, which take under a millisecond to make
_LOOP_SHARE = 0.25  # that all large replies together may take, while tokens are being generated
_BURST_SECONDS = 0.008  # of that share that may be saved up, since timers are coarse
_GAP = b"\0"  # JSON never holds this byte


class LazyEncoder:
    """Encodes JSON for one reply or stream, in which an iterator stands for a list."""

    def __init__(self) -> None:
        # The hook must not refer to `self`: that cycle would keep replies until a collection.
        iterators: list[Iterable[Any]] = []

        def leave_gap(items: Iterable[Any]) -> msgspec.Raw:
            iterators.append(items)
            return msgspec.Raw(_GAP)

        self.iterators = iterators  # one for each gap that `encode` has left
        self.encode = msgspec.json.Encoder(enc_hook=leave_gap).encode

    def pieces(self, data: bytes) -> Iterator[bytes]:
        """Fills the gaps in what `encode` has just made. Only the last piece is a short one."""
        piece = bytearray()
        for part in self._parts(data):
            piece += part
            if len(piece) >= PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
        yield bytes(piece)

    def _parts(self, data: bytes) -> Iterator[bytes]:
        iterators = self.iterators.copy()
        self.iterators.clear()
        head, *tails = data.split(_GAP)
        yield head
        for items, tail in zip(map(iter, iterators), tails, strict=True):
            opening, count = b"[", 1
            while batch := list(islice(items, count)):
                encoded = self.encode(batch)
                has_room = len(encoded) < PIECE_BYTES // 4 and not self.iterators
                count = 2 * count if has_room else max(count // 2, 1)
                yield from self._parts(opening + encoded[1:-1])
                opening = b","
            yield (b"[]" if opening == b"[" else b"]") + tail


class ReplyPacer:
    """The server has one. Large replies and events take turns in it, a piece each."""

    def __init__(self, core: CoreClient) -> None:
        self._core = core
        self._turn = asyncio.Lock()
        self._free_at = 0.0  # when the pieces so far are within their share of the time

    async def run(self, work: Callable[[], bool], drain: Callable[[], Awaitable[None]]) -> None:
        """Repeats `work`, which writes one piece, until it returns False."""
        more = True
        while more:
            await drain()
            async with self._turn:
                wait = self._free_at - time.monotonic() if self._core.live else 0.0
                await asyncio.sleep(max(wait, 0))
                start = time.monotonic()
                more = work()
                counted_from = min(max(self._free_at, start - _BURST_SECONDS), start)
                self._free_at = counted_from + (time.monotonic() - start) / _LOOP_SHARE

    async def reply(self, request: web.Request, pieces: Iterator[bytes]) -> web.StreamResponse:
        """Sends JSON, and returns once the client has been sent all of it, or has left."""
        first = next(pieces)
        second = next(pieces, b"")
        response = web.StreamResponse() if second else web.Response(body=first)
        response.content_type = "application/json"
        with suppress(ConnectionError):
            await response.prepare(request)
            if second:
                await response.write(first + second)
                await self._write_rest(request, response, pieces)
            await response.write_eof()
        return response

    async def _write_rest(
        self, request: web.Request, response: web.StreamResponse, pieces: Iterator[bytes]
    ) -> None:
        write = body_writer(request, response)

        def write_next() -> bool:
            write(piece := next(pieces, b""))
            return bool(piece)

        try:
            await self.run(write_next, request.writer.drain)
        except Exception:
            request.protocol.force_close()  # no error can be sent in the middle of a body
            raise


def json_pieces(document: Any) -> Iterator[bytes]:
    encoder = LazyEncoder()
    return encoder.pieces(encoder.encode(document))


def slices(data: bytes) -> Iterator[bytes]:
    """Cuts JSON that is already encoded into pieces, so that no socket buffers all of it."""
    size = 16 * PIECE_BYTES
    return (data[start : start + size] for start in range(0, len(data), size))


def body_writer(request: web.Request, response: web.StreamResponse) -> Callable[[bytes], None]:
    """Writes to a prepared response without a coroutine, which costs more than a token's event."""
    if (transport := request.transport) is None:
        raise ConnectionResetError
    chunked = hdrs.TRANSFER_ENCODING in response.headers  # not with HTTP/1.0

    def write(data: bytes) -> None:
        if data and not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)

    return write
