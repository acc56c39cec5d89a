"""Records the references: what a server answers to each probe when it is otherwise idle."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

from redline.lab.verify.answer import Answer
from redline.lab.verify.client import Client, is_refused
from redline.lab.verify.judging.judge import Case, Judge
from redline.lab.verify.options import Options
from redline.lab.verify.probes import Kind, Probe, ProbeGenerator, Thread

Script = list[Case]  # the probes of one thread that got a reference, in order

_FILLERS = 12
_LONG_TOKENS, _SHORTEST_LONG = 8192, 384
# For a server that reports no limit. `transformers serve` hangs on a prompt longer than its cache.
_CAUTIOUS_LONG_TOKENS = 1000
_LONG_SHARE = 0.02  # one long prompt may take this share of --duration
_SPARE_TOKENS = 256
_FAILURES_IN_A_ROW = 6


@dataclass
class Recorder:
    """Asks probes one at a time, and adds their answers to the `Judge` as references."""

    client: Client
    judge: Judge
    refusal: str | None = None  # the first refusal that made us leave a probe out
    _failures: int = 0

    async def write_and_record(
        self, generator: ProbeGenerator, options: Options, batch: int, until: float
    ) -> None:
        """Generates and records probes until `until`, the most important kinds first."""
        for kind in _order(options.conversations, min(batch // 2, _FILLERS)):
            if not self._goes_on(until):
                return
            if kind != "long":
                await self.record(generator.write(kind), until)
                continue
            tokens = self._long_tokens(options)
            least = min(options.long_context or _SHORTEST_LONG, _SHORTEST_LONG)
            while tokens >= least and self._goes_on(until):
                words = math.ceil(tokens / self.client.scale)
                if await self.record(generator.write(kind, words), until):
                    break
                tokens //= 2

    async def record(self, thread: Thread, until: float) -> Script:
        script: Script = []
        self.judge.register_codes(thread)
        for probe in thread.probes:
            if not self._goes_on(until) or not (case := await self._record(thread, probe)):
                break
            script.append(case)
        if script:
            self.judge.add(script)
        return script

    async def ask(
        self, probe: Probe, kind: Kind, tokens: int | None = None
    ) -> tuple[Answer, float]:
        """Returns a probe's answer and the seconds to its first token.

        The cache is flushed first, so that a faulty prefix hit cannot get into the reference.
        """
        await self.client.flush()
        exchange, transcript = self.client.prepare(probe, kind == "filler", tokens)
        sent = monotonic()
        answer = await self.client.complete(exchange, transcript)
        return answer, min(transcript.arrivals, default=sent) - sent

    async def _record(self, thread: Thread, probe: Probe) -> Case | None:
        for _ in range(2):
            answer, seconds = await self.ask(probe, thread.kind)
            case = Case(probe, thread.kind, thread.size, answer, seconds)
            if is_refused(answer) and not answer.nan:  # as for a prompt that is too long
                self.refusal = self.refusal or f"{probe.task}: {answer.error}"
                return None
            self.judge.note_reference(case)
            if not (answer.error or answer.nan):
                self._failures = 0
                return case
            self._failures += 1
            if answer.timed_out:
                break
        return None

    def _goes_on(self, until: float) -> bool:
        return monotonic() < until and self._failures < _FAILURES_IN_A_ROW

    def _long_tokens(self, options: Options) -> int:
        """Returns the length of a long prompt, within the server's limits and the run's time."""
        facts = self.client.facts
        available = (facts.context or math.inf) * 0.9 - _SPARE_TOKENS
        if options.long_context is not None:
            return int(min(options.long_context, available))
        cache = facts.number("max_total_num_tokens")
        usual = _LONG_TOKENS if facts.context or cache else _CAUTIOUS_LONG_TOKENS
        limits = [usual, available, (cache or math.inf) / 4]
        timed = [case for case in self.judge.cases if case.kind == "twins"]
        if timed and (seconds := min(case.seconds for case in timed)):
            rate = timed[0].size * self.client.scale / seconds
            limits.append(rate * options.duration * _LONG_SHARE)
        return int(min(limits))


def _order(conversations: int, fillers: int) -> Iterator[Kind]:
    yield from ("filler", "filler", "agent", "twins", "copy", "long")
    for number in range(1, max(conversations, fillers)):
        kinds: dict[Kind, bool] = {
            "filler": number < fillers - 1,
            "agent": number < conversations,
            "copy": number < conversations,
            "twins": number < conversations and number % 3 == 0,
        }
        yield from (kind for kind, wanted in kinds.items() if wanted)
