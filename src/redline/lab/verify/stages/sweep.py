"""Runs the probes at each batch size, rechecks doubtful answers, and narrows down a fault."""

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
from redline.lab.verify.probes import Kind, ProbeGenerator, Thread
from redline.lab.verify.stages.batch_monitor import BatchMonitor
from redline.lab.verify.stages.fixed_batch import BatchOutcome, FixedBatch, probe_slots_for
from redline.lab.verify.stages.reference import Recorder, Script

FEWEST_PROBES = 20  # a clean verdict needs so many probes judged under load
_FEWEST_SCRIPTS, _FEWEST_PROBE_SLOTS = 4, 6
_FIXED_COST = 24  # a trial's time is roughly proportional to its batch size plus this
_KINDS: tuple[Kind, ...] = "agent", "long", "twins", "copy"
_SETTLE_READINGS, _SETTLE_SECONDS = 20, 0.05
_MISSES_IN_A_ROW = 2
_RECHECKS = 3


@dataclass
class Trial:
    """One run of a `FixedBatch`, after its answers were judged."""

    outcome: BatchOutcome
    entries: list[Entry]
    timeouts: int
    errors: int


@dataclass
class Sweep:
    """Decides which batch sizes to run, and passes their answers to the `Judge`.

    `run.py` calls `cover`, `recheck_suspects` and `narrow` in that order. Each takes `until`, a
    time of `monotonic`, and shares the time left among its trials.
    """

    recorder: Recorder
    monitor: BatchMonitor
    replicas: int
    report: Report
    trials: list[Trial] = field(default_factory=list)
    first: list[Script] = field(default_factory=list)  # scripts that every trial must include
    _turns: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.client, self.judge = self.recorder.client, self.recorder.judge

    async def cover(self, batches: Sequence[int], tokens: int, until: float) -> None:
        """Runs each batch size once, retries those not reached, and then calls `extend`."""
        if not await self._round(batches, until):
            return
        missed = [trial.outcome.target for trial in self.trials if not self.reached(trial)]
        for batch in missed:
            if self.judge.faults() or (now := monotonic()) >= until:
                return
            trial = await self._run_trial(batch, now + (until - now) / len(missed))
            if trial.outcome.slots < batch:
                break
        await self.extend(batches, tokens, until)

    async def extend(self, batches: Sequence[int], tokens: int, until: float) -> None:
        """Repeats the batch sizes until enough tokens are compared, or a fault shows."""
        before, most = (0, 0), max(trial.outcome.slots for trial in self.trials)
        batches = sorted({min(batch, most) for batch in batches})
        while (size := self.sample()) != before and (size[0] < tokens or size[1] < FEWEST_PROBES):
            if self.judge.faults() or not await self._round(batches, until):
                return
            before = size

    def batch(self, trial: Trial) -> int:
        """Returns the batch that a trial reached, or 0 if most of its requests failed."""
        judged = sum(self.judge.is_judged(entry) and not entry.filler for entry in trial.entries)
        if judged <= trial.timeouts + trial.errors:
            return 0
        return trial.outcome.batch(bool(self.monitor.sources))

    def reached(self, trial: Trial) -> bool:
        return self.batch(trial) == trial.outcome.target

    async def recheck_suspects(self, generator: ProbeGenerator, until: float) -> None:
        """Asks similar prompts, idle and under load, to see if a defect is the model's own."""
        suspects = {entry.case.task: entry for entry in self.judge.suspects()}
        for task, entry in suspects.items():
            self.report(Progress(f"asking the idle server more like {task}"))
            case, wanted = entry.case, 2 * STEADY_ANSWERS - self.judge.idle_answers()[task]
            for _ in range(wanted):
                if self.judge.faults() or all(e.case.task != task for e in self.judge.suspects()):
                    break
                thread = generator.write(case.kind, case.size)
                probes = [probe for probe in thread.probes if probe.task == case.probe.task]
                like = Thread(case.kind, probes, case.size)
                await self.recorder.record(like, until)
        for _ in range(_RECHECKS):
            left = self.judge.suspects()
            if not left or self.judge.faults() or monotonic() >= until:
                return
            tasks = {entry.case.task for entry in left}
            scripts = [s for s in self.judge.scripts if any(case.task in tasks for case in s)]
            await self._run_trial(max(entry.batch for entry in left), until, scripts)

    async def narrow(self, until: float) -> None:
        """Bisects between the smallest batch with a fault and the largest clean one below it."""
        while (faults := self.judge.faults()) and monotonic() < until:
            high = min(fault.entry.batch for fault in faults)
            low = max((s.outcome.target for s in self.trials if s.outcome.target < high), default=0)
            if high - low <= 1:
                return
            cases = {fault.entry.case for fault in faults if fault.entry.batch == high}
            self.first = [script for script in self.judge.scripts if cases.intersection(script)]
            share = (until - monotonic()) / (high - low).bit_length()
            await self._run_trial((low + high) // 2, monotonic() + share)

    async def _round(self, batches: Sequence[int], until: float) -> bool:
        """Runs one trial at each batch size. Returns False if another round would be useless."""
        left, full, failed = sum(batch + _FIXED_COST for batch in batches), 0, 0
        for batch in batches:
            if (now := monotonic()) >= until or failed >= _MISSES_IN_A_ROW:
                return False
            if full >= _MISSES_IN_A_ROW:
                break
            trial = await self._run_trial(batch, now + (until - now) * (batch + _FIXED_COST) / left)
            left -= batch + _FIXED_COST
            full = full + 1 if trial.outcome.slots < batch else 0
            failed = 0 if any(not entry.filler for entry in trial.entries) else failed + 1
        return not failed

    def sample(self) -> tuple[int, int]:
        """Returns how many tokens and how many probes were judged under load."""
        entries = [entry for trial in self.trials for entry in trial.entries]
        probes = sum(self.judge.is_judged(entry) and not entry.filler for entry in entries)
        return sum(map(self.judge.checked_tokens, entries)), probes

    async def _run_trial(self, batch: int, until: float, scripts: Sequence[Script] = ()) -> Trial:
        judge = self.judge
        self.report(Progress(f"batch {batch}; answers so far: {len(judge.entries):,}"))
        await self._settle()
        fillers = [case for case in judge.cases if case.kind == "filler"] or judge.cases[:1]
        scripts = scripts or self._choose(batch * self.replicas, until - monotonic())
        fixed = FixedBatch(self.client, self.monitor, batch, self.replicas, fillers)
        outcome = await fixed.run(scripts, until)
        answers, outcome.answers = outcome.answers, []
        timeouts, errors = judge.timeouts, judge.errors
        for _, answer, filler in answers:
            judge.count(answer, filler)
        trial = Trial(outcome, [], judge.timeouts - timeouts, judge.errors - errors)
        by_case = defaultdict(list)
        for case, answer, filler in answers:
            by_case[case].append((answer, filler))
        for case, given in by_case.items():
            trial.entries += await self._compare_answers(case, given, outcome.slots)
        judge.entries += trial.entries
        judge.measure()
        self.trials.append(trial)
        return trial

    async def _settle(self) -> None:
        """Waits until the last trial's fillers have left the server. A flush succeeds only then."""
        await self.client.flush()
        for _ in range(0 if self.client.flushes or self.monitor.at_start else _SETTLE_READINGS):
            if not await self.monitor.read() or self.client.out_of_time:
                return
            await asyncio.sleep(_SETTLE_SECONDS)

    def _choose(self, slots: int, seconds: float) -> list[Script]:
        """Picks a trial's scripts, cycling through the kinds, until prefill takes half its time."""
        wanted, chosen = max(probe_slots_for(slots), _FEWEST_SCRIPTS), list(self.first)
        for script in self._in_turn():
            cost = script[-1].seconds * (1 + bool(script[0].size) / 2)
            affordable = cost <= seconds / 2 or not chosen
            if len(chosen) < wanted and affordable and script not in chosen:
                chosen.append(script)
                seconds -= 2 * cost
                self._turns[script[0].kind] += 1
        chosen = chosen or self.judge.scripts[:1]
        # A slow server had time for only a few references, so some slots run the same script.
        count = max(len(chosen), min(probe_slots_for(slots), _FEWEST_PROBE_SLOTS))
        return list(itertools.islice(itertools.cycle(chosen), count))

    def _in_turn(self) -> Iterator[Script]:
        """Yields the scripts, alternating their kinds, and starting after those used last time."""
        columns = []
        for kind in _KINDS:
            scripts = [script for script in self.judge.scripts if script[0].kind == kind]
            start = self._turns[kind] % max(len(scripts), 1)
            columns.append(scripts[start:] + scripts[:start])
        for row in itertools.zip_longest(*columns):
            yield from filter(None, row)

    async def _compare_answers(
        self, case: Case, given: list[tuple[Answer, bool]], batch: int
    ) -> list[Entry]:
        def compare() -> list[Entry]:
            entries = (self.judge.compare(case, each, batch, filler) for each, filler in given)
            return [entry for entry in entries if entry]

        before = dataclasses.replace(case)
        entries = compare()
        changed = [entry for entry in entries if not entry.proof and self.judge.violation(entry)]
        reach = max((entry.diff.tokens for entry in changed), default=0)
        if reach > case.confirmed and await self._ask_again(case, before, changed, reach):
            return compare()
        return entries

    async def _ask_again(self, case: Case, before: Case, changed: list[Entry], reach: int) -> bool:
        """Asks the idle server again, in case the reference was the faulty answer.

        Returns True if the reference was confirmed or replaced, so that the answers must be
        compared again.
        """
        if self.client.out_of_time:
            return False
        await self._settle()
        judge, filler = self.judge, case.kind == "filler"
        tokens = max(reach, case.probe.max_tokens) if filler else None
        again, _ = await self.recorder.ask(case.probe, case.kind, tokens)
        judge.count(again)
        if not (second := judge.compare(case, again, 1)):
            return False
        if judge.violation(second):
            agreed = any(e.answer and not judge.differs(again, e.answer) for e in changed)
            if second.proof or before.confirmed or not agreed:
                judge.entries.append(second)
                return False
            first, case.reference = case.reference, again
            second = judge.compare(case, first, 1) or second
        judge.entries.append(second)
        case.longest, case.longest_batch = again if filler else None, 1
        case.confirmed = again.count
        if before.longest and judge.differs(again, before.longest):
            earlier = judge.compare(case, before.longest, before.longest_batch, filler=True)
            judge.entries += filter(None, [earlier])
        return True
