"""The load generator: sends conversations from one event loop, and times each reply's tokens."""

import asyncio
import math
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic, process_time

import msgspec

from redline.lab.client.connection import Endpoint, Exchange
from redline.lab.client.history import History, Speller
from redline.lab.client.progress import Progress
from redline.lab.client.request_format import Conversation, RequestFormat, Turn

# Each pass of the event loop opens at most so many connections. Otherwise a burst of new requests
# would delay the timestamps of the running streams.
_CONNECTS_AT_ONCE = 16
_TICK_SECONDS = 0.02
_REPORT_SECONDS = 0.25
_SILENCE_SECONDS = 600
_MAX_EXTRA_TOKENS = 65536
_NOT_SENT = "not sent: "

# Identifies a sub-agent. Each level of nesting has a turn, and an index among its sub-agents.
_Path = tuple[tuple[int, int], ...]


class Job(msgspec.Struct, frozen=True):
    """The work of one load generator."""

    request_format: RequestFormat
    conversations: dict[int, Conversation]  # keyed by index in the run, in order of arrival
    slots: int | None = None  # the most conversations in flight; None means no limit
    timeout: float | None = None  # seconds, for each request
    duration: float | None = None  # seconds after which no turn is sent; those in flight finish
    speller: Speller | None = None
    # If this is set, conversations go on from where an earlier job left them, and the result says
    # where this one did.
    histories: dict[int, History] | None = None


class Outcome(msgspec.Struct, kw_only=True):
    """What happened to one request.

    Times come from `time.monotonic`, which all processes of a machine share.
    """

    conversation: int
    turn: int
    subagent: _Path = ()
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
    start: float
    seconds: float
    cpu_seconds: float
    lag: float  # seconds that a ready socket waited to be read, averaged over the run
    histories: dict[int, History]  # only conversations in which no turn has failed


class LoadGenerator:
    """Runs one `Job` on one event loop.

    `senders.py` starts one in each sender process. A failed turn ends its conversation, whose
    later turns then fail as not sent, unless the job has a duration. Nothing here may block: a
    pause of the loop would be measured as the server's latency.
    """

    def __init__(self, job: Job, report: Callable[[Progress], None]) -> None:
        self._job = job
        self._report = report
        self._endpoint = Endpoint(job.request_format)
        self._histories = dict(job.histories or {})
        self._total = sum(
            turn.requests
            for index, each in job.conversations.items()
            for turn in each.turns[self._histories.get(index, History()).turns :]
        )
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
        self._deadline = start + (self._job.duration or math.inf)
        pending = iter(self._job.conversations.items())
        async with asyncio.TaskGroup() as outer:
            ticker = outer.create_task(self._tick())
            async with asyncio.TaskGroup() as group:
                if self._job.slots:
                    for _ in range(self._job.slots):
                        group.create_task(self._fill_slot(pending))
                else:
                    for index, conversation in pending:
                        if not await self._wait_until(start + conversation.arrival):
                            break
                        group.create_task(self._run_agent(index, conversation))
            ticker.cancel()
        seconds = max(monotonic() - start, 1e-9)
        self._report(self._progress())
        cpu, lag = process_time() - cpu, self._lateness / seconds
        return Result(self._outcomes, start, seconds, cpu, lag, self._histories)

    async def _fill_slot(self, pending: Iterator[tuple[int, Conversation]]) -> None:
        for index, conversation in pending:
            if not await self._wait_until(self._start + conversation.arrival):
                return
            await self._run_agent(index, conversation)

    async def _wait_until(self, due: float) -> bool:
        """Returns whether a turn may still be sent."""
        if (wait := min(due, self._deadline) - monotonic()) > 0 and not self._given_up:
            await asyncio.sleep(wait)
        return max(due, monotonic()) < self._deadline

    async def _run_agent(self, index: int, conversation: Conversation) -> None:
        history = self._histories.pop(index, None) or History()
        due = self._start + conversation.arrival
        intact = await self._run_conversation(index, (), conversation, history, due)
        if intact and self._job.histories is not None:
            self._histories[index] = history

    async def _run_conversation(
        self, index: int, path: _Path, conversation: Conversation, history: History, due: float
    ) -> bool:
        """Sends the turns that `history` lacks. Returns False if one of them failed."""
        for number in range(history.turns, len(conversation.turns)):
            turn = conversation.turns[number]
            if turn.subagents:
                async with asyncio.TaskGroup() as group:
                    for place, each in enumerate(turn.subagents):
                        below = (*path, (number, place))
                        group.create_task(
                            self._run_conversation(index, below, each, History(), due)
                        )
            if turn.subagents or turn.wait:
                due = monotonic() + turn.wait
            if not await self._wait_until(due):
                break
            if self._given_up:
                self._give_up(index, path, conversation.turns, number, "the server fell silent")
                return False
            outcome = await self._send(index, path, conversation, history, due)
            if outcome.error:
                cause = "the server fell silent" if self._given_up else "an earlier turn failed"
                self._give_up(index, path, conversation.turns, number + 1, cause)
                return False
            due = outcome.ended
        return True

    async def _send(
        self, index: int, path: _Path, conversation: Conversation, history: History, due: float
    ) -> Outcome:
        request_format, turn = self._job.request_format, conversation.turns[history.turns]
        await self._wait_to_connect()
        prompt = history.add_turn(turn, request_format.api, self._job.speller)
        body = request_format.body(prompt, turn.max_tokens, conversation.fields)
        exchange = self._endpoint.prepare(body, conversation.routing_key)
        sent = monotonic()
        self._in_flight[exchange] = sent, turn.max_tokens
        await self._endpoint.complete(exchange)
        del self._in_flight[exchange]
        reply = exchange.reply
        outcome = Outcome(
            conversation=index,
            turn=history.turns,
            subagent=path,
            due=due,
            sent=sent,
            ended=monotonic() if reply.error else reply.ended,
            max_tokens=turn.max_tokens,
            prompt_estimate=history.tokens,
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
        history.add_reply(outcome.text, reply.ids, _tokens_in(exchange))
        return outcome

    def _give_up(self, index: int, path: _Path, turns: list[Turn], first: int, cause: str) -> None:
        """Fails the turns from `first` on. With a duration they are spares, and are not counted."""
        if self._job.duration:
            return
        now = monotonic()
        for number, turn in enumerate(turns[first:], first):
            outcome = Outcome(
                conversation=index,
                turn=number,
                subagent=path,
                due=now,
                sent=now,
                ended=now,
                max_tokens=turn.max_tokens,
                prompt_estimate=turn.prompt_tokens,
                error=_NOT_SENT + cause,
            )
            self._keep(outcome, 0)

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
        total = 0 if self._job.duration else self._total
        return Progress("running", done, total, self._failed, in_flight, tokens)


def _tokens_in(exchange: Exchange) -> int:
    return exchange.reply.tokens or exchange.reply.progress
