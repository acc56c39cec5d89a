"""Keeps a server's decode batch at one size, while probes run inside it.

A batch of n has n slots. Fillers take about a quarter of them first, and decode until the end. Each
other slot is a probe slot: it runs scripts, one probe after another, and changes to a filler when
no script is left.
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
from redline.lab.verify.stages.batch_monitor import BatchMonitor
from redline.lab.verify.stages.reference import Script

_TICK_SECONDS, _CONFIRMED_SECONDS, _RETRY_SECONDS = 0.02, 0.25, 0.05
_FAILURES_IN_A_ROW = 3
# The server counts as full once a request has waited so many decode steps, for so many ticks in a
# row, and the batch has not grown for so many seconds.
_STALL_STEPS, _STALL_TICKS, _STALL_SECONDS = 64, 3, 1.0
# Wait so many steps and readings for the server to report the batch. SGLang reports it only once in
# 40 steps.
_WAIT_STEPS, _WAIT_READINGS = 400, 100
_LONGEST_FILLER, _CAUTIOUS_FILLER = 1024, 256
_FILLER_PROMPT = 256  # an upper bound on a filler's prompt, in tokens


@dataclass
class BatchOutcome:
    """What happened at one batch size. All sizes are those of one data-parallel replica."""

    target: int
    slots: int  # the target, or less if the server would not run so many
    estimate: int = 0  # the most streams that were seen decoding at once during a probe
    reported: set[int] = field(default_factory=set)  # the server's own figures
    steps: int = 0
    eager_steps: int = 0
    # The flag in each tuple is True if the request ran as a filler.
    answers: list[tuple[Case, Answer, bool]] = field(default_factory=list)

    def batch(self, confirmed: bool) -> int:
        """Returns the batch that was reached. With `confirmed`, the server's reports count too.

        A server also counts requests that are still in prefill, so its figure and ours must agree.
        """
        if not confirmed:
            return self.estimate
        seen = {each if each > self.slots else min(each, self.estimate) for each in self.reported}
        return self.slots if self.slots in seen else max(seen, default=0)


def probe_slots_for(slots: int) -> int:
    """Returns how many of a batch's slots may run probes. Fillers take the rest."""
    return slots - slots // 4


class FixedBatch:
    """Runs probes at one batch size, once.

    `Sweep` creates one for each trial. It keeps one request in flight for each slot, and gives up
    slots if the server will not run so many. It collects the answers, but does not judge them.
    """

    def __init__(
        self,
        client: Client,
        monitor: BatchMonitor,
        batch: int,
        replicas: int,
        fillers: Sequence[Case],
    ) -> None:
        self.outcome = BatchOutcome(batch, batch)
        self._client, self._monitor, self._replicas = client, monitor, replicas
        self._slots = batch * replicas
        self._spare = fillers[0]
        self._filler_cases = itertools.cycle(fillers)
        self._filler_tokens = _filler_tokens(client, batch)
        self._fillers: dict[Transcript, Exchange] = {}
        # Each request that has no token yet maps to the step at which it was sent.
        self._waiting: dict[Transcript, float] = {}
        self._decoding: dict[Transcript, int] = {}  # running requests, and their tokens so far
        self._steps = 0.0  # the server's decode steps, estimated from the streams
        self._peak, self._peak_step, self._peak_time = 0, 0.0, monotonic()
        self._starting = 0  # first fillers that have no token yet
        self._surplus = 0  # slots that are still to be given up
        self._probe_slots = self._readings = self._stalls = 0
        self._over = False

    @property
    def in_flight(self) -> int:
        return len(self._waiting) + len(self._decoding)

    async def run(self, scripts: Sequence[Script], until: float) -> BatchOutcome:
        """Runs the scripts. Each probe slot runs one probe, and starts more only before `until`."""
        began, monitor, queue = monotonic(), self._monitor, deque(scripts)
        probe_slots = min(len(scripts), probe_slots_for(self._slots))
        self._starting = (self._slots - probe_slots) * self._client.streams
        async with asyncio.TaskGroup() as group:
            for _ in range(self._slots - probe_slots):
                group.create_task(self._fill(first_wave=self._client.streams))
            while self._starting and self.outcome.slots == self.outcome.target:
                await asyncio.sleep(_TICK_SECONDS / 4)
                self._notice_stall()
            await monitor.read()
            steps, eager = monitor.steps or 0, monitor.eager_steps
            watcher = group.create_task(self._watch())
            self._probe_slots = probe_slots
            overtime = min(2 * until - began, self._client.deadline)
            await asyncio.gather(
                *(self._run_probes(queue, until, overtime, group) for _ in range(probe_slots))
            )
            self._over = True
            watcher.cancel()
            for exchange in self._fillers.values():
                exchange.abandon(STOPPED)
        await monitor.read()
        self.outcome.steps = (monitor.steps or 0) - steps
        self.outcome.eager_steps = monitor.eager_steps - eager
        return self.outcome

    @property
    def _reached(self) -> bool:
        confirmed = self._monitor.expected or bool(self._monitor.sources)
        return self.outcome.batch(confirmed) == self.outcome.slots

    async def _run_probes(
        self, queue: deque[Script], until: float, overtime: float, group: asyncio.TaskGroup
    ) -> None:
        going = True
        while queue and going:
            for case in queue.popleft():
                answer = await self._ask(case)
                if not (going := monotonic() < until) or answer.timed_out:
                    break
        self._probe_slots -= 1
        if self._probe_slots:
            group.create_task(self._fill())
            return
        # This is the last probe slot. All others now hold fillers, so the batch is full in nearly
        # every step. Keep probing until the server confirms its size.
        failures = 0
        steps, readings = self._steps + _WAIT_STEPS, self._readings + _WAIT_READINGS
        while not self._reached and monotonic() < overtime and failures < _FAILURES_IN_A_ROW:
            if self._steps >= steps and self._readings >= readings:
                self._monitor.expected = False
                break
            answer = await self._ask(self._spare)
            failures = failures + 1 if answer.error or not answer.count else 0

    async def _fill(self, first_wave: bool = False) -> None:
        """Keeps one slot busy with fillers until the probes are done."""
        failures = 0

        def started() -> None:
            nonlocal first_wave
            self._starting -= first_wave
            first_wave = False

        def on_tokens(transcript: Transcript) -> None:
            started()
            self._on_tokens(transcript)

        while not self._over and failures < _FAILURES_IN_A_ROW and not self._client.out_of_time:
            if self._surplus:
                self._surplus -= 1
                break
            case = next(self._filler_cases)
            exchange, transcript = self._client.prepare(
                case.probe, True, self._filler_tokens, on_tokens
            )
            self._fillers[transcript] = exchange
            answer = await self._complete(case, exchange, transcript, filler=True)
            del self._fillers[transcript]
            if answer.timed_out or not (answer.finish or answer.error):
                break
            failures = failures + 1 if answer.error or not answer.count else 0
            await asyncio.sleep(_RETRY_SECONDS * failures)
        started()

    async def _ask(self, case: Case) -> Answer:
        def on_tokens(transcript: Transcript) -> None:
            in_flight, decoding = self.in_flight, self._on_tokens(transcript)
            streams = decoding if self._client.streams else in_flight
            self.outcome.estimate = max(self.outcome.estimate, math.ceil(streams / self._replicas))

        exchange, transcript = self._client.prepare(
            case.probe, case.kind == "filler", on_tokens=on_tokens
        )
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
        self.outcome.answers.append((case, answer, filler))
        return answer

    def _on_tokens(self, transcript: Transcript) -> int:
        """Counts a stream's new tokens, and returns how many streams are decoding."""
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

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_CONFIRMED_SECONDS if self._reached else _TICK_SECONDS)
            self._notice_stall()
            self.outcome.reported.update(await self._monitor.read())
            self._readings += 1

    def _notice_stall(self) -> None:
        """Drops fillers if the server runs fewer requests than we sent, or probes would starve."""
        if not self._waiting or not self._client.streams or not 0 < self._peak < self._slots:
            return
        waited = self._steps - max(min(self._waiting.values()), self._peak_step)
        # A client that falls behind sees the same wait, so several ticks in a row must agree.
        self._stalls = self._stalls + 1 if waited >= _STALL_STEPS else 0
        if self._stalls < _STALL_TICKS or monotonic() - self._peak_time < _STALL_SECONDS:
            return
        surplus, self._slots = self._slots - self._peak, self._peak
        self.outcome.slots = math.ceil(self._slots / self._replicas)
        dropped = sorted(self._fillers, key=lambda each: each not in self._waiting)[:surplus]
        self._surplus = surplus - len(dropped)
        for transcript in dropped:
            self._fillers[transcript].abandon(STOPPED)


def _filler_tokens(client: Client, batch: int) -> int:
    """Returns a filler's max_tokens, so that the fillers use at most half of the KV cache."""
    cache = client.facts.number("max_total_num_tokens")
    limits = [
        _CAUTIOUS_FILLER if client.api == "generate" or not cache else _LONGEST_FILLER,
        (client.facts.context or math.inf) - _FILLER_PROMPT,
        (cache or math.inf) / (2 * batch),
    ]
    return max(int(min(limits)), FILLER_TOKENS)
