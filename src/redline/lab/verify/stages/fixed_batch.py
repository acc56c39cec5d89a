"""Holds a server's decode batch at one size, while probes run inside it.

Fillers take their seats first and decode for as long as the hold lasts. Each of the other seats
is a lane, which runs scripts one probe after another, and seats a filler when none is left.
"""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic

from redline.lab.client.connection import Exchange
from redline.lab.verify.answer import STOPPED, Answer, Transcript
from redline.lab.verify.client import Client
from redline.lab.verify.judging.judge import Case
from redline.lab.verify.probes import FILLER_TOKENS
from redline.lab.verify.stages.batch_monitor import Gauge
from redline.lab.verify.stages.reference import Script

__all__ = ["Held", "Hold", "lanes_for"]

_PULSE_SECONDS, _CONFIRMED_SECONDS, _RETRY_SECONDS = 0.02, 0.25, 0.05
_FAILURES_IN_A_ROW = 3
# The server is full once a request has waited so many steps, and the batch has not grown so long.
_STALL_STEPS, _STALL_PULSES, _STALL_SECONDS = 64, 3, 1.0
# How long to wait for a server to report the batch. SGLang does so once in 40 steps.
_PATIENT_STEPS, _PATIENT_READINGS = 400, 100
_LONGEST_FILLER, _CAUTIOUS_FILLER = 1024, 256
_FILLER_PROMPT = 256  # tokens, at most


@dataclass
class Held:
    """Batches are those of one replica."""

    target: int
    seats: int  # fewer, if the server would not run so many
    estimate: int = 0  # the most streams that were decoding beside a probe, itself included
    reported: set[int] = field(default_factory=set)  # by the server, while probes ran
    steps: int = 0
    eager_steps: int = 0
    answers: list[tuple[Case, Answer, bool]] = field(default_factory=list)  # True for a filler's

    def batch(self, confirmed: bool) -> int:
        """A server also counts the requests that are still in prefill, so both must agree."""
        if not confirmed:
            return self.estimate
        seen = {each if each > self.seats else min(each, self.estimate) for each in self.reported}
        return self.seats if self.seats in seen else max(seen, default=0)


def lanes_for(seats: int) -> int:
    return seats - seats // 4


class Hold:
    def __init__(
        self, client: Client, gauge: Gauge, batch: int, replicas: int, fillers: Sequence[Case]
    ) -> None:
        self.held = Held(batch, batch)
        self._client, self._gauge, self._replicas = client, gauge, replicas
        self._seats = batch * replicas
        self._spare = fillers[0]
        self._stories = itertools.cycle(fillers)
        self._filler_tokens = _filler_tokens(client, batch)
        self._fillers: dict[Transcript, Exchange] = {}
        self._waiting: dict[Transcript, float] = {}  # since which step
        self._decoding: dict[Transcript, int] = {}  # tokens so far
        self._steps = 0.0  # as the streams show them
        self._peak, self._peak_step, self._peak_time = 0, 0.0, monotonic()
        self._seating = 0  # fillers of the first wave that have not begun
        self._surplus = 0  # seats to give up
        self._lanes = self._readings = self._stalls = 0
        self._over = False

    @property
    def in_flight(self) -> int:
        return len(self._waiting) + len(self._decoding)

    async def run(self, scripts: Sequence[Script], until: float) -> Held:
        """Each lane runs a probe however late it is. Others start only before `until`."""
        began, gauge, queue = monotonic(), self._gauge, deque(scripts)
        lanes = min(len(scripts), lanes_for(self._seats))
        self._seating = (self._seats - lanes) * self._client.streams
        async with asyncio.TaskGroup() as group:
            for _ in range(self._seats - lanes):
                group.create_task(self._fill(first_wave=self._client.streams))
            while self._seating and self.held.seats == self.held.target:
                await asyncio.sleep(_PULSE_SECONDS / 4)
                self._notice_stall()
            await gauge.read()
            steps, eager = gauge.steps or 0, gauge.eager_steps
            watcher = group.create_task(self._watch())
            self._lanes = lanes
            overtime = min(2 * until - began, self._client.deadline)
            await asyncio.gather(*(self._lane(queue, until, overtime, group) for _ in range(lanes)))
            self._over = True
            watcher.cancel()
            for exchange in self._fillers.values():
                exchange.abandon(STOPPED)
        await gauge.read()
        self.held.steps, self.held.eager_steps = (
            (gauge.steps or 0) - steps,
            gauge.eager_steps - eager,
        )
        return self.held

    @property
    def _reached(self) -> bool:
        return self.held.batch(self._gauge.expected or bool(self._gauge.sources)) == self.held.seats

    async def _lane(
        self, queue: deque[Script], until: float, overtime: float, group: asyncio.TaskGroup
    ) -> None:
        going = True
        while queue and going:
            for case in queue.popleft():
                answer = await self._ask(case)
                if not (going := monotonic() < until) or answer.timed_out:
                    break
        self._lanes -= 1
        if self._lanes:
            group.create_task(self._fill())
            return
        # With one lane, the batch is full in nearly every step.
        failures = 0
        steps, readings = self._steps + _PATIENT_STEPS, self._readings + _PATIENT_READINGS
        while not self._reached and monotonic() < overtime and failures < _FAILURES_IN_A_ROW:
            if self._steps >= steps and self._readings >= readings:
                self._gauge.expected = False
                break
            answer = await self._ask(self._spare)
            failures = failures + 1 if answer.error or not answer.count else 0

    async def _fill(self, first_wave: bool = False) -> None:
        failures = 0

        def seated() -> None:
            nonlocal first_wave
            self._seating -= first_wave
            first_wave = False

        def heard(transcript: Transcript) -> None:
            seated()
            self._heard(transcript)

        while not self._over and failures < _FAILURES_IN_A_ROW and not self._client.out_of_time:
            if self._surplus:
                self._surplus -= 1
                break
            case = next(self._stories)
            exchange, transcript = self._client.prepare(
                case.probe, True, self._filler_tokens, heard
            )
            self._fillers[transcript] = exchange
            answer = await self._complete(case, exchange, transcript, filler=True)
            del self._fillers[transcript]
            if answer.timed_out or not (answer.finish or answer.error):
                break
            failures = failures + 1 if answer.error or not answer.count else 0
            await asyncio.sleep(_RETRY_SECONDS * failures)
        seated()

    async def _ask(self, case: Case) -> Answer:
        def heard(transcript: Transcript) -> None:
            in_flight, decoding = self.in_flight, self._heard(transcript)
            self._note_batch(decoding if self._client.streams else in_flight)

        exchange, transcript = self._client.prepare(case.probe, case.kind == "filler", heard=heard)
        return await self._complete(case, exchange, transcript, filler=False)

    async def _complete(
        self, case: Case, exchange: Exchange, transcript: Transcript, filler: bool
    ) -> Answer:
        self._waiting[transcript] = self._steps
        try:
            answer = await self._client.complete(exchange, transcript, endless=filler)
        finally:
            self._waiting.pop(transcript, None)
            self._decoding.pop(transcript, None)
        self.held.answers.append((case, answer, filler))
        return answer

    def _heard(self, transcript: Transcript) -> int:
        """Returns how many streams are decoding."""
        self._waiting.pop(transcript, None)
        added = transcript.length - self._decoding.get(transcript, 0)
        self._decoding[transcript] = transcript.length
        count = len(self._decoding)
        self._steps += added / count
        if count > self._peak:
            self._peak, self._peak_step, self._peak_time = count, self._steps, monotonic()
        if transcript.done:
            del self._decoding[transcript]
        return count

    def _note_batch(self, streams: int) -> None:
        self.held.estimate = max(self.held.estimate, math.ceil(streams / self._replicas))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_CONFIRMED_SECONDS if self._reached else _PULSE_SECONDS)
            self._notice_stall()
            self.held.reported.update(await self._gauge.read())
            self._readings += 1

    def _notice_stall(self) -> None:
        """Probes would starve behind the fillers of a server that runs fewer than were sent."""
        if not self._waiting or not self._client.streams or not 0 < self._peak < self._seats:
            return
        waited = self._steps - max(min(self._waiting.values()), self._peak_step)
        # A client that has fallen behind sees this too, until it has read what has come.
        self._stalls = self._stalls + 1 if waited >= _STALL_STEPS else 0
        if self._stalls < _STALL_PULSES or monotonic() - self._peak_time < _STALL_SECONDS:
            return
        surplus, self._seats = self._seats - self._peak, self._peak
        self.held.seats = math.ceil(self._seats / self._replicas)
        unseated = sorted(self._fillers, key=lambda each: each not in self._waiting)[:surplus]
        self._surplus = surplus - len(unseated)
        for transcript in unseated:
            self._fillers[transcript].abandon(STOPPED)


def _filler_tokens(client: Client, batch: int) -> int:
    """Together they leave half of the cache to the probes."""
    cache = client.facts.number("max_total_num_tokens")
    limits = [
        _CAUTIOUS_FILLER if client.api == "generate" or not cache else _LONGEST_FILLER,
        (client.facts.context or math.inf) - _FILLER_PROMPT,
        (cache or math.inf) / (2 * batch),
    ]
    return max(int(min(limits)), FILLER_TOKENS)
