"""Decides which requests the server takes on, so that overload costs bounded memory."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from aiohttp import web

from redline.api.bodies import MAX_BODY_BYTES
from redline.engine.frontend.client import CoreClient
from redline.engine.frontend.request_state import RequestState
from redline.spec.errors import RequestError
from redline.spec.settings.table import Settings

# In one request, with each prompt and grammar counted once for every choice.
MAX_PROMPT_TOKENS = 2**25
MAX_PROMPT_SCORES = 2**25
MAX_GRAMMAR_CHARACTERS = 2**27
# In all requests together.
MAX_UNREAD_BYTES = 2**30  # of bodies that have arrived, and are not tokenized yet
MAX_HELD_BYTES = 2**31  # of the prompts and grammars of sequences that have not ended

BODY_PAUSE_SECONDS = 60.0


class BusyError(Exception):
    """Nothing is wrong with the request, and it may be sent again."""


class Admission:
    def __init__(self, settings: Settings, core: CoreClient) -> None:
        self.draining = False
        self.calls = 0  # accepted, and not yet answered in full
        self._settings = settings
        self._core = core
        self._unread = 0
        self._no_calls = asyncio.Event()

    @contextmanager
    def call(self) -> Iterator[None]:
        """Around all the work of one request that generates. A drain waits for it."""
        self.check_open()
        self.check_room()
        self.calls += 1
        self._no_calls.clear()
        try:
            yield
        finally:
            self.calls -= 1
            if not self.calls:
                self._no_calls.set()

    def check_open(self) -> None:
        if self.draining:
            raise BusyError("the server is shutting down")

    def check_room(self) -> None:
        """A request is taken whole if there is any room, so that none is too large for ever."""
        core, limit = self._core, self._settings.max_queued_requests
        # The core's own count is a step old, so a burst shows only in ours.
        beyond_batch = core.live - self._settings.max_running_requests * self._settings.dp_size
        if beyond_batch >= limit or min(core.load.queued, core.live) >= max(limit, 1):
            raise BusyError(f"the queue is full (--max-queued-requests {limit}); try again later")
        if core.held_bytes >= MAX_HELD_BYTES:
            raise BusyError("the queue holds too many prompt tokens; try again later")

    async def drain(self) -> None:
        """Refuses new calls, and returns when the accepted ones have been answered."""
        self.draining = True
        if self.calls:
            await self._no_calls.wait()

    @contextmanager
    def body(self) -> Iterator[bytearray]:
        """A buffer for `receive`, which counts against the server's allowance until it is left."""
        buffer = bytearray()
        try:
            yield buffer
        finally:
            self._unread -= len(buffer)

    async def receive(self, request: web.Request, buffer: bytearray) -> None:
        """Unlike `request.read`, this leaves no copy behind for as long as the reply takes."""
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, 0)
        while chunk := await _next_chunk(request):
            if len(buffer) + len(chunk) > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, 0)
            if self._unread + len(chunk) > MAX_UNREAD_BYTES:
                raise BusyError("too many large requests wait to be read; try again later")
            buffer += chunk
            self._unread += len(chunk)


async def _next_chunk(request: web.Request) -> bytes:
    if request.content.is_eof():  # nearly always, and then no timer is needed
        return await request.content.readany()
    try:
        async with asyncio.timeout(BODY_PAUSE_SECONDS):
            return await request.content.readany()
    except TimeoutError:
        raise web.HTTPRequestTimeout(reason="the body stopped arriving") from None


def check_size(sequences: Sequence[RequestState]) -> None:
    """Prompts times choices can make a small body stand for a vast amount of memory."""
    if sum(len(each.prompt) for each in sequences) > MAX_PROMPT_TOKENS:
        raise RequestError("n", f"a request may hold {MAX_PROMPT_TOKENS} prompt tokens")
    if sum(len(each.sampling.grammar) for each in sequences) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            "n", f"a request's sequences may have {MAX_GRAMMAR_CHARACTERS} characters of grammar"
        )
    scores = sum(
        (len(each.prompt) - first) * each.scores_per_position
        for each in sequences
        if (first := each.sampling.prompt_logprobs_from)
    )
    if scores > MAX_PROMPT_SCORES:
        raise RequestError(
            "logprobs", f"a request may ask for {MAX_PROMPT_SCORES} of its prompts, not {scores}"
        )
