"""The load generator: sends conversations from one event loop, and times each reply's tokens."""

import asyncio
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic, process_time

import msgspec

from redline.lab.client.connection import Endpoint, Exchange
from redline.lab.client.progress import Progress
from redline.lab.client.request_format import Conversation, RequestFormat, continued

# Each pass of the event loop opens at most so many connections. Otherwise a burst of new requests
# would delay the timestamps of the running streams.
_CONNECTS_AT_ONCE = 16
_TICK_SECONDS = 0.02
_REPORT_SECONDS = 0.25
_SILENCE_SECONDS = 600
_MAX_EXTRA_TOKENS = 65536
_NOT_SENT = "not sent: "


class Job(msgspec.Struct, frozen=True):
    """The work of one load generator."""

    request_format: RequestFormat
    conversations: dict[int, Conversation]  # keyed by index in the run, in order of arrival
    slots: int | None = None  # the most conversations in flight; None means no limit
    timeout: float | None = None  # seconds, for each request


class Outcome(msgspec.Struct, kw_only=True):
    """What happened to one request.

    Times come from `time.monotonic`, which all processes of a machine share.
    """

    conversation: int
    turn: int
    due: float  # when it would have been sent if a slot had been free
    sent: float
    ended: float
    max_tokens: int
    prompt_estimate: int
    error: str | None = None
    status: int = 0
    # These three are the server's own counts, or None if it gave none.
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    arrivals: array = msgspec.field(default_factory=lambda: array("d"))
    # The running total at each arrival: tokens if every chunk carried a count, or else chunks.
    counts: array = msgspec.field(default_factory=lambda: array("d"))
    text: str = ""

    @property
    def was_sent(self) -> bool:
        return not (self.error or "").startswith(_NOT_SENT)


class Result(msgspec.Struct, frozen=True):
    """All outcomes of one load generator, with figures that show whether it kept up."""

    outcomes: list[Outcome]
    seconds: float
    cpu_seconds: float
    lag: float  # seconds that a ready socket waited to be read, averaged over the run


class LoadGenerator:
    """Runs one `Job` on one event loop.

    `senders.py` starts one in each sender process. It gives every turn exactly one `Outcome`, even
    a turn that was never sent. Nothing here may block: a pause of the loop would be measured as the
    server's latency.
    """

    def __init__(self, job: Job, report: Callable[[Progress], None]) -> None:
        self._job = job
        self._report = report
        self._endpoint = Endpoint(job.request_format)
        self._total = sum(len(each.turns) for each in job.conversations.values())
        self._outcomes: list[Outcome] = []
        # Each request in flight maps to the time when it was sent, and its max_tokens.
        self._in_flight: dict[Exchange, tuple[float, int]] = {}
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._opened = 0
        self._failed = 0
        self._tokens = 0
        self._lateness = 0.0  # the event loop's lag, integrated over time
        self._given_up = False

    async def run(self, start: float) -> Result:
        """Starts at `start`, a time of `monotonic` that all sender processes share."""
        await asyncio.sleep(start - monotonic())
        self._start, cpu = start, process_time()
        pending = iter(self._job.conversations.items())
        async with asyncio.TaskGroup() as outer:
            ticker = outer.create_task(self._tick())
            async with asyncio.TaskGroup() as group:
                if self._job.slots:
                    for _ in range(self._job.slots):
                        group.create_task(self._fill_slot(pending))
                else:
                    for index, conversation in pending:
                        await self._arrival(conversation)
                        group.create_task(self._run_conversation(index, conversation))
            ticker.cancel()
        seconds = max(monotonic() - start, 1e-9)
        self._report(self._progress())
        return Result(self._outcomes, seconds, process_time() - cpu, self._lateness / seconds)

    async def _fill_slot(self, pending: Iterator[tuple[int, Conversation]]) -> None:
        for index, conversation in pending:
            await self._arrival(conversation)
            await self._run_conversation(index, conversation)

    async def _arrival(self, conversation: Conversation) -> None:
        if (wait := self._start + conversation.arrival - monotonic()) > 0 and not self._given_up:
            await asyncio.sleep(wait)

    async def _run_conversation(self, index: int, conversation: Conversation) -> None:
        request_format, due = self._job.request_format, self._start + conversation.arrival
        prompt, estimate, reply = conversation.turns[0].prompt, 0, None
        for number, turn in enumerate(conversation.turns):
            await self._wait_to_connect()
            if reply is not None:
                prompt = continued(request_format.api, prompt, reply.text, reply.ids, turn.prompt)
            estimate += turn.prompt_tokens
            body = request_format.body(prompt, turn.max_tokens, conversation.fields)
            exchange = self._endpoint.prepare(body, conversation.routing_key)
            sent = monotonic()
            if self._given_up or (reply is not None and reply.error):
                cause = "the server fell silent" if self._given_up else "an earlier turn failed"
                exchange.abandon(_NOT_SENT + cause)
            else:
                self._in_flight[exchange] = sent, turn.max_tokens
                await self._endpoint.complete(exchange)
                del self._in_flight[exchange]
            reply = exchange.reply
            outcome = Outcome(
                conversation=index,
                turn=number,
                due=due,
                sent=sent,
                ended=monotonic() if reply.error else reply.ended,
                max_tokens=turn.max_tokens,
                prompt_estimate=estimate,
                error=reply.error,
                status=exchange.status,
                prompt_tokens=reply.usage.prompt_tokens,
                output_tokens=reply.tokens or None,
                cached_tokens=reply.cached_tokens,
                arrivals=reply.arrivals,
                counts=reply.counts,
                text=reply.text,
            )
            self._keep(outcome, _tokens_in(exchange))
            due, estimate = outcome.ended, estimate + _tokens_in(exchange)

    def _keep(self, outcome: Outcome, tokens: int) -> None:
        # A request may have passed a limit and ended between two ticks, so check it once more.
        seconds = outcome.ended - outcome.sent
        outcome.error = outcome.error or self._excess(seconds, tokens, outcome.max_tokens)
        self._outcomes.append(outcome)
        self._failed += outcome.error is not None
        self._tokens += tokens

    async def _wait_to_connect(self) -> None:
        """Waits for a pass of the event loop that has not yet opened its share of connections."""
        loop = asyncio.get_running_loop()
        if not self._opened:
            loop.call_soon(self._admit)
        if self._opened < _CONNECTS_AT_ONCE:
            self._opened += 1
        else:
            self._waiting.append(turn := loop.create_future())
            await turn

    def _admit(self) -> None:
        self._opened = min(len(self._waiting), _CONNECTS_AT_ONCE)
        for _ in range(self._opened):
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
        if self._opened:
            asyncio.get_running_loop().call_soon(self._admit)

    async def _tick(self) -> None:
        """Measures the event loop's lag, expires requests and reports progress."""
        reported = monotonic()
        while True:
            before = monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            now = monotonic()
            late = max(now - before - _TICK_SECONDS, 0)
            self._lateness += late * (_TICK_SECONDS + late / 2)
            if now - reported >= _REPORT_SECONDS:
                reported = now
                self._expire(now)
                self._report(self._progress())

    def _expire(self, now: float) -> None:
        """Fails the requests that passed a limit.

        Without a timeout, a request may wait for any time as long as some other one receives bytes.
        """
        for exchange, (sent, asked) in self._in_flight.items():
            if problem := self._excess(now - sent, _tokens_in(exchange), asked):
                exchange.abandon(problem)
        last_read = max((each.last_read for each in self._in_flight), default=now)
        if not self._job.timeout and now - last_read > _SILENCE_SECONDS:
            self._given_up = True
            for exchange in self._in_flight:
                exchange.abandon(f"timed out: the server was silent for {_SILENCE_SECONDS:g} s")

    def _excess(self, seconds: float, tokens: int, asked: int) -> str | None:
        if self._job.timeout and seconds > self._job.timeout:
            return f"timed out after {self._job.timeout:g} s"
        if tokens > asked + _MAX_EXTRA_TOKENS:
            return f"the reply ran more than {_MAX_EXTRA_TOKENS:,} tokens past its limit"
        return None

    def _progress(self) -> Progress:
        tokens = self._tokens + sum(map(_tokens_in, self._in_flight))
        done, in_flight = len(self._outcomes), len(self._in_flight)
        return Progress("running", done, self._total, self._failed, in_flight, tokens)


def _tokens_in(exchange: Exchange) -> int:
    return exchange.reply.tokens or exchange.reply.progress
