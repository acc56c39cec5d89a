"""Describes faults for the user: one finding for each kind, at its smallest batch size."""

from collections import defaultdict
from collections.abc import Iterable

from redline.lab.client.vocabulary import common_length
from redline.lab.verify.answer import Answer
from redline.lab.verify.judging.judge import Fault
from redline.lab.verify.probes import CODE
from redline.lab.verify.result import Finding

_BEFORE, _AFTER = 30, 50  # characters of context around the first difference
_MEANINGS = {
    "wrong-fact": "it gives a code that it was never told",
    "lost-fact": "it leaves out or changes what it was told",
    "broken-call": "its tool call is missing or malformed",
    "invented-call": "it calls a tool that was not asked for",
    "leaked-markup": "it holds the markup of a template",
    "loop": "it repeats itself",
    "garbage": "it holds broken or foreign characters",
}


def findings_of(faults: Iterable[Fault], across: bool = False) -> list[tuple[Finding, Fault]]:
    """Returns each finding with its example. `across` means that two servers were compared."""
    kinds = defaultdict(list)
    for fault in faults:
        kinds[fault.kind].append(fault)
    found = []
    for kind, alike in kinds.items():
        fault = min(alike, key=lambda each: (each.entry.batch, each.entry.filler))
        entry = fault.entry
        assert entry.answer is not None
        expected, got = _excerpts(entry.reference, entry.answer)
        finding = Finding(
            kind=kind,
            message=_message(fault, entry.answer),
            batch=entry.batch,
            count=len(alike),
            task=entry.case.probe.task,
            token=fault.token,
            character=entry.diff.character,
            symptoms=sorted(entry.defects),
            expected=expected,
            got=got,
            across=across,
        )
        found.append((finding, fault))
    return sorted(found, key=lambda pair: (pair[0].batch, pair[0].kind))


def _message(fault: Fault, answer: Answer) -> str:
    entry, at = fault.entry, fault.token
    if fault.kind == "nan":
        return answer.error or "a logprob is not a number"
    if fault.kind == "foreign-fact":
        codes = sorted(set(CODE.findall(answer.written)) - entry.case.probe.codes)
        return f"it holds {', '.join(codes[:3])}, which only another prompt has"
    if fault.kind == "changed-text":
        return f"the text or its ending changed, from character {entry.diff.character}"
    if fault.kind in _MEANINGS or at is None or entry.reference is None:
        return _MEANINGS.get(fault.kind, fault.kind)
    old, new = (
        each.tokens[at] if at < len(each.tokens) else None for each in (entry.reference, answer)
    )
    if old and new and old.name == new.name:
        if old.logprob == new.logprob:
            return f"the rivals of token {at}, {old.name!r}, have other logprobs"
        return f"token {at}, {old.name!r}, has the logprob {new.logprob!r}, not {old.logprob!r}"
    before, after = (repr(each.name) if each else "the end" for each in (old, new))
    margin = f", by a margin of {entry.diff.margin:.2f}" * entry.diff.scored
    return f"token {at} is {after}, not {before}{margin}"


def _excerpts(reference: Answer | None, answer: Answer) -> tuple[str | None, str]:
    texts = [
        each.written or " ".join(token.name.removeprefix("token_id:") for token in each.tokens)
        for each in (reference or answer, answer)
    ]
    at = common_length(*texts) if reference and texts[0] != texts[1] else 0
    start, end = max(at - _BEFORE, 0), at + _AFTER
    before, after = ("..." * bool(start) + t[start:end] + "..." * (len(t) > end) for t in texts)
    return before if reference else None, after
