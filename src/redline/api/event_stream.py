"""Server-sent events, written straight to the transport as each step's tokens arrive."""

import asyncio
import logging
from collections.abc import Iterator

from aiohttp import hdrs, web

from redline.api.replies import PIECE_BYTES, LazyEncoder, ReplyPacer, body_writer
from redline.api.request_log import CLIENT_LEFT, RECORD
from redline.api.wire_format import WireFormat
from redline.engine.errors import log_fault
from redline.engine.frontend.client import CoreClient
from redline.engine.frontend.request_state import Call, RequestState
from redline.spec.errors import RequestError

logger = logging.getLogger(__name__)

_BACKLOG_BYTES = 64 * 1024
# A stream is checked for silence after the first of these times, and then at the second's interval.
OPENING_SECONDS, KEEP_ALIVE_SECONDS = 1.0, 5.0
# Readers of server-sent events skip an empty line. SGLang's benchmark would fail on a comment.
_KEEP_ALIVE = b"\n"


class EventStream:
    """Streams one call. Small events are written from the core's callback, while its task sleeps.

    A sequence is only marked as behind if the reader has `_BACKLOG_BYTES` unread, or if the last
    event was large. The task then gives it one event with all that it missed, at the pace that
    `ReplyPacer` allows. So a slow reader costs bounded memory, and large events bounded time.

    A timer writes to a stream that is silent, so that no client or proxy gives up on it.
    """

    def __init__(
        self,
        request: web.Request,
        call: Call,
        core: CoreClient,
        pacer: ReplyPacer,
        wire: WireFormat,
    ) -> None:
        self._describe_error, self._frames, self._end_of_stream = wire
        self._request = request
        self._record = request[RECORD]
        self._call = call
        self._core = core
        self._pacer = pacer
        self._encoder = LazyEncoder()
        self._unfinished = len(call.sequences)
        self._behind: dict[int, RequestState] = {}
        self._has_large_events = False
        self._unsent: Iterator[bytes] | None = None  # the rest of a large event
        self._error: str | None = None
        self._status = 500  # of that error
        self._wake = asyncio.Event()
        self._is_silent = True  # no event has been written since the timer last ran

    async def run(self) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={
                hdrs.CONTENT_TYPE: "text/event-stream; charset=utf-8",
                hdrs.CACHE_CONTROL: "no-cache",
                "X-Accel-Buffering": "no",
            }
        )
        transport = self._request.transport
        if transport is None:
            self._record.status = CLIENT_LEFT
            return response
        self._transport = transport
        transport.set_write_buffer_limits(high=_BACKLOG_BYTES)  # `drain` waits above this
        try:
            await response.prepare(self._request)
            self._send = body_writer(self._request, response)
            if self._core.failure:
                self._error, self._status = str(self._core.failure), 503
            else:
                self._core.submit(self._call.sequences, self._on_output)
            await self._keep_up()
            if (error := self._error) is not None:
                self._record.status = self._status
                self._record.problem = self._record.problem or error
            last = (
                self._call.closing_events()
                if error is None
                else self._call.error_events(self._describe_error(self._status, error, None))
            )
            await response.write_eof(self._frames(last, self._encoder.encode) + self._end_of_stream)
        except ConnectionError:
            self._record.status = CLIENT_LEFT
        finally:
            self._core.abort(self._call.sequences)
        return response

    async def _keep_up(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(OPENING_SECONDS, self._keep_alive)
        try:
            while self._unsent or self._error is None:
                if self._unsent or self._behind:
                    await self._pacer.run(self._catch_up, self._request.writer.drain)
                elif self._unfinished:
                    self._wake.clear()
                    await self._wake.wait()
                else:
                    return
        finally:
            self._timer.cancel()

    def _keep_alive(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._keep_alive)
        if self._is_silent and not (self._unsent or self._transport.get_write_buffer_size()):
            data = self._frames(self._call.waiting_events(), self._encoder.encode)
            self._send(b"".join(self._encoder.pieces(data)) or _KEEP_ALIVE)
        self._is_silent = True

    def _catch_up(self) -> bool:
        """Writes one piece, and returns whether its event has more."""
        if self._unsent:
            self._write(None)
        elif self._error is None:
            self._write(self._behind.pop(next(iter(self._behind))))
        return self._unsent is not None

    def _on_output(self, sequence: RequestState) -> None:
        if finish := sequence.finish:
            self._unfinished -= 1
            self._wake.set()
            if finish.reason == "error":
                self._error = str(error := finish.error())
                if isinstance(error, RequestError):
                    self._record.blame(error)
                self._status = 400 if finish.field else 503 if self._core.failure else 500
        if self._error is not None:
            return
        if (
            self._behind
            or self._has_large_events
            or self._transport.get_write_buffer_size() > _BACKLOG_BYTES
        ):
            self._behind[sequence.index] = sequence
            self._wake.set()
        else:
            self._write(sequence)

    def _write(self, sequence: RequestState | None) -> None:
        """Writes the first piece of a sequence's next event, or with None the next piece."""
        encoder = self._encoder
        try:
            if sequence:
                data = self._frames(self._call.events(sequence), encoder.encode)
                if encoder.iterators:
                    self._unsent = encoder.pieces(data)
            if self._unsent:
                data = next(self._unsent)
        except Exception as error:  # it would otherwise close the core's socket, and every stream
            log_fault(logger, "A stream's event could not be made", error)
            self._error, self._unsent = "the server could not format this reply", None
            self._wake.set()
            return
        is_large = len(data) >= PIECE_BYTES
        if sequence:
            self._has_large_events = is_large
        if is_large:
            self._wake.set()
        else:
            self._unsent = None
        if data:
            self._is_silent = False
            self._send(data)
