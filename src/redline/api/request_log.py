"""Gives each request an id, and logs a line for each refusal, or for each request."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from redline.engine.frontend.request_state import RequestState
from redline.spec.errors import RequestError

logger = logging.getLogger(__name__)

HEALTH_ROUTES = ("/health", "/health_generate", "/ready")
ID_HEADERS = ("X-Request-Id", "Request-Id")  # OpenAI's clients read one, and Anthropic's the other
MAX_REFUSALS_A_SECOND = 100  # that are logged, unless every request is
CLIENT_LEFT = 499  # nginx's status for a request whose client did not wait for its end
_POLLED_ROUTES = ("/metrics", "/v1/loads", "/get_load")
_USABLE_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_MAX_QUOTED = 300  # characters
# A refusal may go on with a value, or with another program's message. Those may quote a prompt.
_DETAILS = re.compile(r", not |: |\n")
_QUOTED = re.compile(r"""(?<!\w)(?:['"].*['"](?!\w)|['"].*)""")


@dataclass(slots=True)
class RequestRecord:
    """What is known of one request. The route, the guard and the event stream fill it in."""

    id: str
    began: float
    sequences: Sequence[RequestState] = ()
    status: int | None = None  # of an error that ended the reply after its headers were sent
    problem: str = ""  # it must hold none of the client's text

    def blame(self, error: RequestError) -> None:
        problem = error.problem if error.code else _DETAILS.split(error.problem, 1)[0]
        self.problem = f"{error.field}: {_QUOTED.sub('...', problem[:_MAX_QUOTED])}"


RECORD = web.RequestKey("record", RequestRecord)


class RequestLog:
    """The server has one. `track` is a middleware outside of `Guard`, so it sees every reply.

    No line holds a prompt, a reply or a key. A path, or whatever else a client chose, is escaped.
    """

    def __init__(self, log_requests: bool) -> None:
        self._log_requests = log_requests
        self._refusals = 0  # in the current second

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get(ID_HEADERS[0], "")
        own = given if _USABLE_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        record = request[RECORD] = RequestRecord(own, time.monotonic())
        status = CLIENT_LEFT  # aiohttp then cancels the handler
        try:
            response = await handler(request)
            status = record.status or response.status
            return response
        finally:
            if request.path not in HEALTH_ROUTES:
                self._log(request, record, status)
            record.sequences = ()  # an idle connection keeps its last request

    async def add_id(self, request: web.Request, response: web.StreamResponse) -> None:
        if record := request.get(RECORD):
            response.headers.update(dict.fromkeys(ID_HEADERS, record.id))

    def _log(self, request: web.Request, record: RequestRecord, status: int) -> None:
        if status >= 400 and status != CLIENT_LEFT:
            if self._log_requests or self._has_room_for_refusal():
                logger.warning("%s", _line(request, record, status))
        elif self._log_requests and request.path not in _POLLED_ROUTES:
            logger.info("%s", _line(request, record, status))

    def _has_room_for_refusal(self) -> bool:
        if not self._refusals:
            asyncio.get_running_loop().call_later(1, self._end_second)
        self._refusals += 1
        return self._refusals <= MAX_REFUSALS_A_SECOND

    def _end_second(self) -> None:
        if (unlogged := self._refusals - MAX_REFUSALS_A_SECOND) > 0:
            logger.warning("%d more request(s) were refused in the last second.", unlogged)
        self._refusals = 0


def _line(request: web.Request, record: RequestRecord, status: int) -> str:
    """It starts as an access log's line does, and goes on with keys and values."""
    major, minor = request.version
    asked = f"{_word(request.method)} {_word(request.path)} HTTP/{major}.{minor}"
    pairs = [("request_id", record.id), *_figures(record)]
    pairs.append(("total_s", f"{time.monotonic() - record.began:.3f}"))
    if record.problem:
        pairs.append(("error", '"{}"'.format(_word(record.problem, " ,;'()[]<>$?"))))
    return " ".join([f'{request.remote} "{asked}" {status}', *(f"{k}={v}" for k, v in pairs)])


def _figures(record: RequestRecord) -> Iterator[tuple[str, object]]:
    """A request's times are those of its first sequence to start, and to give a token."""
    if not (sequences := record.sequences):
        return
    prompts = {id(each.prompt): each for each in reversed(sequences)}.values()  # choices share one
    yield "rid", _word(sequences[0].rid)
    yield "sequences", len(sequences)
    yield "prompt_tokens", sum(len(each.prompt) for each in prompts)
    yield "cached_tokens", sum(each.cached_tokens for each in prompts)
    yield "output_tokens", sum(len(each.tokens) for each in sequences)
    if reasons := {each.finish.reason for each in sequences if each.finish}:
        yield "finish", ",".join(sorted(reasons))
    if waits := [each.queue_seconds for each in sequences if each.queue_seconds is not None]:
        yield "queue_s", f"{min(waits):.3f}"
    if firsts := [each.first_token_at for each in sequences if each.counted]:
        yield "ttft_s", f"{min(firsts) - record.began:.3f}"


def _word(text: str, also_safe: str = "") -> str:
    return quote(text[:_MAX_QUOTED], safe=f"/:{also_safe}", errors="replace")
