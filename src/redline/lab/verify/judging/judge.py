"""Compares every answer of a run with its reference, and decides which ones are corrupt."""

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

# Without logprobs, rounding at a near tie can also cause a defect. The thresholds below rule that
# out; `Judge._corrupt_by_content` applies them.
STEADY_ANSWERS = 8  # so many idle answers to similar prompts must be free of the defect
_DISTINCT_PROMPTS = 3  # and so many prompts must then show it under load
_IDENTICAL_ANSWERS = 30  # so many unchanged answers show that rounding does not vary
_CHANCE = 0.001  # the p-value at which load breaks more prompts than it repairs
# A finding keeps so many of a filler's tokens after the first wrong one.
_TOKENS_AFTER = 16


@dataclass(eq=False)
class Case:
    """A probe with its reference, which is the idle server's answer."""

    probe: Probe
    kind: Kind
    size: int
    reference: Answer
    seconds: float = 0.0  # the idle server's time to the first token
    longest: Answer | None = None  # a filler's longest answer that agrees with the reference
    longest_batch: int = 1  # the batch size at which `longest` was generated
    confirmed: int = 0  # how many tokens of the reference a second answer has matched

    @property
    def task(self) -> str:
        return self.probe.task if self.kind == "agent" else self.kind


@dataclass(eq=False, slots=True)
class Entry:
    """One answer, compared with its reference."""

    case: Case
    batch: int  # the batch size at which it was generated
    reference: Answer | None
    answer: Answer | None  # this and `reference` are dropped unless a finding may need them
    diff: AnswerDiff
    proof: str | None = None  # "nan" or "foreign-fact", which are faults under any standard
    defects: frozenset[str] = frozenset()  # only those that the reference does not have
    right_when_idle: bool = False
    repaired: bool = False  # the reference has a defect, and this answer has none
    filler: bool = False


class Fault(NamedTuple):
    """A corrupt answer, with the kind of fault and the position of its first wrong token."""

    entry: Entry
    kind: str
    token: int | None


@dataclass
class Judge:
    """Holds a run's references and compared answers, and applies the standard to them.

    `Recorder` adds the references, and `Sweep` the answers under load. The tolerance depends on the
    noise measured so far, so `faults` judges all entries anew at each call. A failed request is
    counted, but is never a fault unless it names NaN.
    """

    standard: Standard = field(default_factory=lambda: Standard("content", "nothing was answered"))
    scripts: list[list[Case]] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    timeouts: int = 0
    errors: int = 0
    finished: int = 0  # probes that got an answer, idle ones included
    failures: Counter[str] = field(default_factory=Counter)
    across: bool = False  # True if the references come from another server
    _codes: set[str] = field(default_factory=set)
    _idle_defects: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    @property
    def cases(self) -> list[Case]:
        return [case for script in self.scripts for case in script]

    def register_codes(self, thread: Thread) -> None:
        """Remembers a thread's random codes, to notice one in the answer to another prompt."""
        self._codes.update(*(probe.codes for probe in thread.probes))

    def add(self, script: list[Case]) -> None:
        self.scripts.append(script)
        for case in script:
            self._idle_defects[case.task] |= defects(case.probe, case.reference)

    def note_reference(self, case: Case) -> None:
        """Counts an idle answer. NaN and another prompt's code are faults even when idle."""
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
        """Compares an answer with its reference. Returns None for a request that merely failed."""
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
        # A filler is longer than its reference. Its longest agreeing answer becomes the reference
        # for the other fillers with the same prompt.
        if filler and not proof and answer.count > reference.count and answer.tokens:
            agrees = found.scored and found.split is None and not self.standard.violation(found)
            if found.same or (agrees and self.standard.name == "margins"):
                case.longest, case.longest_batch = answer, batch
        self._drop_unneeded(entry)
        return entry

    def measure(self) -> None:
        """Updates the standard's noise from all answers so far."""
        batches = defaultdict(list)
        for entry in self.entries:
            batches[entry.batch].append(entry.diff)
        self.standard = self.standard._replace(noise=measure_noise(batches.values()))

    def is_judged(self, entry: Entry) -> bool:
        """Whether a fault in this answer would have been noticed."""
        return bool(self._by_bits(entry) or entry.diff.same or entry.right_when_idle)

    def checked_tokens(self, entry: Entry) -> int:
        if self._by_bits(entry) or entry.proof:
            return entry.diff.tokens
        return entry.diff.tokens * (self.is_judged(entry) and entry.case.kind != "filler")

    def violation(self, entry: Entry) -> Fault | None:
        """Returns the fault that this answer proves by itself, if any."""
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
        """The answers with a defect that the idle model has not shown for any similar prompt."""
        return [
            entry
            for entry in self._defective()
            if entry.defects - related_defects(frozenset(self._idle_defects[entry.case.task]))
        ]

    def idle_answers(self) -> Counter[str]:
        """Counts the references of each task."""
        return Counter(case.task for case in self.cases)

    def _drop_unneeded(self, entry: Entry) -> None:
        """Saves memory: drops an answer that cannot become a finding, and cuts a filler's short."""
        if entry.proof or not (answer := entry.answer):
            return
        strictest = self.standard._replace(noise=None)
        if not (strictest.violation(entry.diff) if self._by_bits(entry) else entry.defects):
            entry.reference = entry.answer = None
        elif entry.filler and len(answer.tokens) > (kept := entry.diff.tokens + _TOKENS_AFTER):
            entry.answer = replace(answer, tokens=answer.tokens[:kept], finish=None)

    def _by_bits(self, entry: Entry) -> bool:
        """Whether the standard judges this answer by its tokens and logprobs."""
        name = self.standard.name
        return name == "exact" or (name == "margins" and entry.diff.scored)

    def _defective(self) -> list[Entry]:
        """The answers with a defect that their logprobs neither prove to be a fault nor excuse."""
        return [
            entry
            for entry in self.entries
            if entry.defects and not entry.proof
            if not self._by_bits(entry) or self.standard.is_doubtful(entry.diff)
        ]

    def _corrupt_by_content(self) -> list[Entry]:
        """The defective answers that rounding cannot explain, by the rules in docs/verify.md."""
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
        # SGLang writes a NaN logprob as null, so a new gap in the logprobs counts as NaN.
        gapless = reference is not None and bool(reference.tokens) and not _has_gaps(reference)
        if answer.nan or (gapless and _has_gaps(answer)):
            return "nan"
        said = self._codes.intersection(CODE.findall(answer.written))
        return "foreign-fact" if said and said - case.probe.codes else None


def _has_gaps(answer: Answer) -> bool:
    return any(token.logprob is None for token in answer.tokens)


def _sign_test(worse: int, better: int) -> float:
    """The chance that a fair coin gives `better` or fewer heads in `worse + better` tosses."""
    total = worse + better
    return sum(math.comb(total, count) for count in range(better + 1)) / 2**total
