"""Takes a server through its batch sizes, and looks again at what seems wrong."""

import asyncio
import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from time import monotonic

from redline.lab.client.progress import Progress, Report
from redline.lab.verify.answer import Answer
from redline.lab.verify.judging.judge import STEADY_ANSWERS, Case, Entry
from redline.lab.verify.probes import Author, Kind, Thread
from redline.lab.verify.stages.batch_monitor import Gauge
from redline.lab.verify.stages.fixed_batch import Held, Hold, lanes_for
from redline.lab.verify.stages.reference import Recorder, Script

__all__ = ["FEWEST_PROBES", "Stay", "Sweep"]

FEWEST_PROBES = 20  # judged under load, for a clean verdict
_FEWEST_SCRIPTS, _FEWEST_LANES = 4, 6
_FIXED_COST = 24  # a hold takes about as long as its batch plus this
_KINDS: tuple[Kind, ...] = "agent", "long", "twins", "copy"
_SETTLE_READINGS, _SETTLE_SECONDS = 20, 0.05
_MISSES_IN_A_ROW = 2
_SECOND_LOOKS = 3


@dataclass
class Stay:
    """One hold, once its answers are in the ledger."""

    held: Held
    entries: list[Entry]
    timeouts: int
    errors: int


@dataclass
class Sweep:
    recorder: Recorder
    gauge: Gauge
    replicas: int
    report: Report
    stays: list[Stay] = field(default_factory=list)
    first: list[Script] = field(default_factory=list)  # that run in every hold
    _turns: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.client, self.ledger = self.recorder.client, self.recorder.ledger

    async def cover(self, batches: Sequence[int], tokens: int, until: float) -> None:
        """One round always. More follow until the sample is large enough, or shows a fault."""
        if not await self._round(batches, until):
            return
        for batch in (
            missed := [stay.held.target for stay in self.stays if not self.reached(stay)]
        ):
            if self.ledger.faults() or (now := monotonic()) >= until:
                return
            if (await self._hold(batch, now + (until - now) / len(missed))).held.seats < batch:
                break
        await self.extend(batches, tokens, until)

    async def extend(self, batches: Sequence[int], tokens: int, until: float) -> None:
        before, most = (0, 0), max(stay.held.seats for stay in self.stays)
        batches = sorted({min(batch, most) for batch in batches})
        while (size := self.sample()) != before and (size[0] < tokens or size[1] < FEWEST_PROBES):
            if self.ledger.faults() or not await self._round(batches, until):
                return
            before = size

    def batch(self, stay: Stay) -> int:
        """At which more probes were judged than requests failed, or 0."""
        judged = sum(self.ledger.is_judged(entry) and not entry.filler for entry in stay.entries)
        return stay.held.batch(bool(self.gauge.sources)) * (judged > stay.timeouts + stay.errors)

    def reached(self, stay: Stay) -> bool:
        return self.batch(stay) == stay.held.target

    async def look_again(self, author: Author, until: float) -> None:
        """Asks like prompts, first idle and then under load, to see if a defect is the model's."""
        suspects = {entry.case.task: entry for entry in self.ledger.suspects()}
        for task, entry in suspects.items():
            self.report(Progress(f"asking the idle server more like {task}"))
            case, wanted = entry.case, 2 * STEADY_ANSWERS - self.ledger.idle_answers()[task]
            for _ in range(wanted):
                if self.ledger.faults() or all(e.case.task != task for e in self.ledger.suspects()):
                    break
                thread = author.write(case.kind, case.size)
                probes = [probe for probe in thread.probes if probe.task == case.probe.task]
                like = Thread(case.kind, probes, case.size)
                await self.recorder.record(like, until)
        for _ in range(_SECOND_LOOKS):
            left = self.ledger.suspects()
            if not left or self.ledger.faults() or monotonic() >= until:
                return
            tasks = {entry.case.task for entry in left}
            scripts = [s for s in self.ledger.scripts if any(case.task in tasks for case in s)]
            await self._hold(max(entry.batch for entry in left), until, scripts)

    async def narrow(self, until: float) -> None:
        """Bisects between the smallest batch that showed a fault and the largest below it."""
        while (faults := self.ledger.faults()) and monotonic() < until:
            high = min(fault.entry.batch for fault in faults)
            low = max((s.held.target for s in self.stays if s.held.target < high), default=0)
            if high - low <= 1:
                return
            cases = {fault.entry.case for fault in faults if fault.entry.batch == high}
            self.first = [script for script in self.ledger.scripts if cases.intersection(script)]
            share = (until - monotonic()) / (high - low).bit_length()
            await self._hold((low + high) // 2, monotonic() + share)

    async def _round(self, batches: Sequence[int], until: float) -> bool:
        """False if another would be of no use."""
        left, full, failed = sum(batch + _FIXED_COST for batch in batches), 0, 0
        for batch in batches:
            if (now := monotonic()) >= until or failed >= _MISSES_IN_A_ROW:
                return False
            if full >= _MISSES_IN_A_ROW:
                break
            stay = await self._hold(batch, now + (until - now) * (batch + _FIXED_COST) / left)
            left -= batch + _FIXED_COST
            full = full + 1 if stay.held.seats < batch else 0
            failed = 0 if any(not entry.filler for entry in stay.entries) else failed + 1
        return not failed

    def sample(self) -> tuple[int, int]:
        """The tokens and the probes that were judged under load."""
        entries = [entry for stay in self.stays for entry in stay.entries]
        probes = sum(self.ledger.is_judged(entry) and not entry.filler for entry in entries)
        return sum(map(self.ledger.checked_tokens, entries)), probes

    async def _hold(self, batch: int, until: float, scripts: Sequence[Script] = ()) -> Stay:
        ledger = self.ledger
        self.report(Progress(f"batch {batch}; answers so far: {len(ledger.entries):,}"))
        await self._settle()
        fillers = [case for case in ledger.cases if case.kind == "filler"] or ledger.cases[:1]
        scripts = scripts or self._choose(batch * self.replicas, until - monotonic())
        hold = Hold(self.client, self.gauge, batch, self.replicas, fillers)
        held = await hold.run(scripts, until)
        answers, held.answers = held.answers, []
        timeouts, errors = ledger.timeouts, ledger.errors
        for _, answer, filler in answers:
            ledger.count(answer, filler)
        stay = Stay(held, [], ledger.timeouts - timeouts, ledger.errors - errors)
        by_case = defaultdict(list)
        for case, answer, filler in answers:
            by_case[case].append((answer, filler))
        for case, given in by_case.items():
            stay.entries += await self._judge(case, given, held.seats)
        ledger.entries += stay.entries
        ledger.measure()
        self.stays.append(stay)
        return stay

    async def _settle(self) -> None:
        """Waits for the last hold's fillers to leave. A flush succeeds only once they have."""
        await self.client.flush()
        for _ in range(0 if self.client.flushes or self.gauge.at_start else _SETTLE_READINGS):
            if not await self.gauge.read() or self.client.out_of_time:
                return
            await asyncio.sleep(_SETTLE_SECONDS)

    def _choose(self, seats: int, seconds: float) -> list[Script]:
        """One of each kind and then more, in turn, while their prompts take half of the time."""
        wanted, chosen = max(lanes_for(seats), _FEWEST_SCRIPTS), list(self.first)
        for script in self._in_turn():
            cost = script[-1].seconds * (1 + bool(script[0].size) / 2)
            affordable = cost <= seconds / 2 or not chosen
            if len(chosen) < wanted and affordable and script not in chosen:
                chosen.append(script)
                seconds -= 2 * cost
                self._turns[script[0].kind] += 1
        chosen = chosen or self.ledger.scripts[:1]
        # A slow server has had time for few references, so some lanes run the same script.
        count = max(len(chosen), min(lanes_for(seats), _FEWEST_LANES))
        return list(itertools.islice(itertools.cycle(chosen), count))

    def _in_turn(self) -> Iterator[Script]:
        columns = []
        for kind in _KINDS:
            scripts = [script for script in self.ledger.scripts if script[0].kind == kind]
            start = self._turns[kind] % max(len(scripts), 1)
            columns.append(scripts[start:] + scripts[:start])
        for row in itertools.zip_longest(*columns):
            yield from filter(None, row)

    async def _judge(self, case: Case, given: list[tuple[Answer, bool]], batch: int) -> list[Entry]:
        def compare() -> list[Entry]:
            entries = (self.ledger.compare(case, each, batch, filler) for each, filler in given)
            return [entry for entry in entries if entry]

        before = dataclasses.replace(case)
        entries = compare()
        changed = [entry for entry in entries if not entry.proof and self.ledger.breach(entry)]
        reach = max((entry.contrast.tokens for entry in changed), default=0)
        if reach > case.confirmed and await self._ask_again(case, before, changed, reach):
            return compare()
        return entries

    async def _ask_again(self, case: Case, before: Case, changed: list[Entry], reach: int) -> bool:
        """What an answer was held against may be the faulty one. True if that is now settled."""
        if self.client.out_of_time:
            return False
        await self._settle()
        ledger, filler = self.ledger, case.kind == "filler"
        tokens = max(reach, case.probe.max_tokens) if filler else None
        again, _ = await self.recorder.ask(case.probe, case.kind, tokens)
        ledger.count(again)
        if not (second := ledger.compare(case, again, 1)):
            return False
        if ledger.breach(second):
            agreed = any(e.answer and not ledger.differs(again, e.answer) for e in changed)
            if second.proof or before.confirmed or not agreed:
                ledger.entries.append(second)
                return False
            first, case.reference = case.reference, again
            second = ledger.compare(case, first, 1) or second
        ledger.entries.append(second)
        case.longest, case.longest_batch = again if filler else None, 1
        case.confirmed = again.count
        if before.longest and ledger.differs(again, before.longest):
            earlier = ledger.compare(case, before.longest, before.longest_batch, filler=True)
            ledger.entries += filter(None, [earlier])
        return True
