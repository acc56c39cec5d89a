"""Every answer of a run beside its reference, and which of them are corrupt."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from redline.lab.verify.answer import Answer
from redline.lab.verify.judging.content import defects, related_defects
from redline.lab.verify.judging.diff import AnswerDiff, diff_answers
from redline.lab.verify.judging.standard import Standard, measure_noise
from redline.lab.verify.probes import CODE, Kind, Probe, Thread

__all__ = ["STEADY_ANSWERS", "Case", "Entry", "Fault", "Judge"]

# Without logprobs, a defect can come from a near tie. These are what it takes to rule that out.
STEADY_ANSWERS = 8  # idle answers to like prompts, none with such a defect
_DISTINCT_PROMPTS = 3  # that then show one under load
_IDENTICAL_ANSWERS = 30  # that show a server not to round differently at all
_CHANCE = 0.001  # that rounding breaks so many more prompts than it mends
_TOKENS_AFTER = 16


@dataclass(eq=False)
class Case:
    probe: Probe
    kind: Kind
    size: int
    reference: Answer
    seconds: float = 0.0  # to its first token, when idle
    longest: Answer | None = None  # of a filler's answers that agree with the reference
    longest_batch: int = 1  # in which that was given
    confirmed: int = 0  # tokens of the reference that a second answer has borne out

    @property
    def task(self) -> str:
        return self.probe.task if self.kind == "agent" else self.kind


@dataclass(eq=False, slots=True)
class Entry:
    case: Case
    batch: int  # the requests in flight
    reference: Answer | None
    answer: Answer | None  # these two are kept only for a finding
    diff: AnswerDiff
    proof: str | None = None  # a fault under any standard
    defects: frozenset[str] = frozenset()  # that the reference does not have
    right_when_idle: bool = False
    repaired: bool = False  # the reference has a defect, and this has none
    filler: bool = False


class Fault(NamedTuple):
    entry: Entry
    kind: str
    token: int | None


@dataclass
class Judge:
    standard: Standard = field(default_factory=lambda: Standard("content", "nothing was answered"))
    scripts: list[list[Case]] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    timeouts: int = 0
    errors: int = 0
    finished: int = 0  # probes, idle ones too
    failures: Counter[str] = field(default_factory=Counter)
    across: bool = False  # the references are another server's
    _codes: set[str] = field(default_factory=set)
    _idle_defects: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    @property
    def cases(self) -> list[Case]:
        return [case for script in self.scripts for case in script]

    def register_codes(self, thread: Thread) -> None:
        self._codes.update(*(probe.codes for probe in thread.probes))

    def add(self, script: list[Case]) -> None:
        self.scripts.append(script)
        for case in script:
            self._idle_defects[case.task] |= defects(case.probe, case.reference)

    def note_reference(self, case: Case) -> None:
        """No model makes NaN, or knows a code that it was not told, even when idle."""
        answer = case.reference
        self.count(answer)
        if proof := self._proof(case, answer, None):
            self.entries.append(
                Entry(case, 1, None, answer, AnswerDiff(tokens=answer.count), proof)
            )

    def count(self, answer: Answer, filler: bool = False) -> None:
        if answer.error and not answer.nan:
            self.timeouts += answer.timed_out
            self.errors += not answer.timed_out
            self.failures[answer.error] += 1
        elif not filler:
            self.finished += 1

    def compare(self, case: Case, answer: Answer, batch: int, filler: bool = False) -> Entry | None:
        """None if there is nothing to judge: a request that failed is not thereby corrupt."""
        reference = (filler and case.longest) or case.reference
        proof = self._proof(case, answer, reference)
        if not proof and (answer.error or not (answer.count or answer.finish)):
            return None
        found = AnswerDiff() if answer.error else diff_answers(reference, answer)
        if self.across and found.character is None and reference.written:
            found.split, found.margin = None, 0.0  # two engines may spell one token differently
        entry = Entry(case, batch, reference, answer, found, proof, filler=filler)
        if found.same and not proof:
            entry.reference = entry.answer = None
            case.confirmed = max(case.confirmed, min(found.tokens, case.reference.count))
        elif not answer.error:
            idle = defects(case.probe, case.reference)
            now = defects(case.probe, answer, len(case.reference.written) + 1 if filler else None)
            entry.defects, entry.repaired = now - idle, bool(idle and not now)
            entry.right_when_idle = bool(case.probe.facts and not idle)
        # A filler runs on past its reference, where the others with its prompt vouch for it.
        if filler and not proof and answer.count > reference.count and answer.tokens:
            agrees = found.scored and found.split is None and not self.standard.violation(found)
            if found.same or (agrees and self.standard.name == "margins"):
                case.longest, case.longest_batch = answer, batch
        self._drop_unneeded(entry)
        return entry

    def measure(self) -> None:
        batches = defaultdict(list)
        for entry in self.entries:
            batches[entry.batch].append(entry.diff)
        self.standard = self.standard._replace(noise=measure_noise(batches.values()))

    def is_judged(self, entry: Entry) -> bool:
        """Whether a fault in it would have shown."""
        return bool(self._by_bits(entry) or entry.diff.same or entry.right_when_idle)

    def checked_tokens(self, entry: Entry) -> int:
        if self._by_bits(entry) or entry.proof:
            return entry.diff.tokens
        return entry.diff.tokens * (self.is_judged(entry) and entry.case.kind != "filler")

    def violation(self, entry: Entry) -> Fault | None:
        found = entry.diff
        if entry.proof and entry.answer and entry.answer.error:
            return Fault(entry, entry.proof, entry.answer.count)
        if entry.proof:
            return Fault(entry, entry.proof, found.first if found.split is None else found.split)
        violation = self.standard.violation(found)
        return Fault(entry, *violation) if violation else None

    def differs(self, reference: Answer, answer: Answer) -> bool:
        return self.standard.violation(diff_answers(reference, answer)) is not None

    def faults(self) -> list[Fault]:
        proven = [fault for entry in self.entries if (fault := self.violation(entry))]
        return proven + [
            Fault(entry, min(entry.defects), entry.diff.split)
            for entry in self._corrupt_by_content()
        ]

    def suspects(self) -> list[Entry]:
        """Answers with a defect that the idle model has not shown in any like prompt."""
        return [
            entry
            for entry in self._defective()
            if entry.defects - related_defects(frozenset(self._idle_defects[entry.case.task]))
        ]

    def idle_answers(self) -> Counter[str]:
        return Counter(case.task for case in self.cases)

    def _drop_unneeded(self, entry: Entry) -> None:
        """Keeps only the answers that may yet become a finding, and a filler's up to its fault."""
        if entry.proof or not (answer := entry.answer):
            return
        strictest = self.standard._replace(noise=None)
        if not (strictest.violation(entry.diff) if self._by_bits(entry) else entry.defects):
            entry.reference = entry.answer = None
        elif entry.filler and len(answer.tokens) > (kept := entry.diff.tokens + _TOKENS_AFTER):
            entry.answer = replace(answer, tokens=answer.tokens[:kept], finish=None)

    def _by_bits(self, entry: Entry) -> bool:
        name = self.standard.name
        return name == "exact" or (name == "margins" and entry.diff.scored)

    def _defective(self) -> list[Entry]:
        """The answers with a defect that their bits neither prove nor excuse."""
        return [
            entry
            for entry in self.entries
            if entry.defects and not entry.proof
            if not self._by_bits(entry) or self.standard.is_doubtful(entry.diff)
        ]

    def _corrupt_by_content(self) -> list[Entry]:
        if not (defective := self._defective()):
            return []
        suspects, idle = self.suspects(), self.idle_answers()
        broken = [entry for entry in defective if entry.right_when_idle]
        worse = len({entry.case for entry in broken})
        better = len({e.case for e in self.entries if e.repaired and e.case.probe.facts})
        if _sign_test(worse, better) < _CHANCE:
            return list(dict.fromkeys(broken + suspects))
        others = [entry for entry in self.entries if not entry.defects and not entry.proof]
        if len(others) >= _IDENTICAL_ANSWERS and all(entry.diff.same for entry in others):
            return suspects
        steady = [entry for entry in suspects if idle[entry.case.task] >= STEADY_ANSWERS]
        return steady if len({entry.case for entry in steady}) >= _DISTINCT_PROMPTS else []

    def _proof(self, case: Case, answer: Answer, reference: Answer | None) -> str | None:
        # SGLang writes NaN as null.
        gapless = reference is not None and bool(reference.tokens) and not _has_gaps(reference)
        if answer.nan or (gapless and _has_gaps(answer)):
            return "nan"
        said = self._codes.intersection(CODE.findall(answer.written))
        return "foreign-fact" if said and said - case.probe.codes else None


def _has_gaps(answer: Answer) -> bool:
    return any(token.logprob is None for token in answer.tokens)


def _sign_test(worse: int, better: int) -> float:
    total = worse + better
    return sum(math.comb(total, count) for count in range(better + 1)) / 2**total
