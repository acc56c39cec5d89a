"""Formats an explanation, or the changes between two, as sections for a terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

from redline.lab.explain.changes import Change
from redline.lab.explain.explanation import (
    ENGINES,
    Explanation,
    finding_lines,
    findings_of,
)
from redline.lab.explain.sglang_flags import WORKED_OUT
from redline.lab.io.tables import Section, Table, counted, value_text
from redline.spec.settings.table import TABLE

_ROLES = {
    "asked": "Asked differently",
    "followed": "Changed as a result",
    "unexplained": "Different, although nothing was asked differently",
    "incidental": "Different at every start",
}


def explanation_sections(explanation: Explanation, everything: bool) -> Iterator[Section]:
    shown = {
        name: one
        for name, one in explanation.settings.items()
        if everything
        or (one.source != "default" and (one.source != "unknown" or name in {*TABLE, *WORKED_OUT}))
    }
    is_whole = explanation.observed and explanation.engine != "vllm" and not explanation.unread
    none = "None: what was asked holds." if is_whole else "None in what could be read and checked."
    yield Section("Findings", list(_findings(explanation)) or [none])
    yield _about(explanation)
    rows = [
        [
            name,
            value_text(one.requested),
            value_text(one.value),
            one.source,
            "see below"
            if one.source in ("limited", "ignored") and one.requested is not None
            else "inferred: " * (one.inferred and bool(one.reason)) + one.reason,
        ]
        for name, one in shown.items()
    ]
    blocks: list[Table | str] = [
        Table(["Setting", "Requested", "In effect", "Source", "Reason"], rows)
    ]
    if any(one.source == "unknown" for one in shown.values()):
        blocks.append("unknown: the source does not show whether it was given or worked out.")
    if hidden := len(explanation.settings) - len(shown):
        blocks.append(f"--all also lists the other {hidden}.")
    yield Section("Settings", blocks)
    variables = [[name, value_text(value)] for name, value in explanation.environment.items()]
    yield Section("Environment", [Table(["", ""], variables)])


def change_sections(
    a: Explanation, b: Explanation, changes: Sequence[Change], everything: bool
) -> Iterator[Section]:
    nothing = "Nothing."
    if a.unread or b.unread or any(one.role == "one-sided" for one in changes):
        nothing = "Nothing in what both sides show, but that is not all: see below."
    roles = _ROLES | ({"one-sided": "Known on one side only"} if everything else {})
    for role, title in roles.items():
        rows = [
            [one.name, _side(one.a, one.requested_a), _side(one.b, one.requested_b), one.note]
            for one in changes
            if one.role == role
        ]
        blocks: list[Table | str] = [Table(["Setting", "A", "B", "Note"], rows)]
        yield Section(title, blocks if rows or role != "asked" else [nothing])
    if not everything and (count := sum(one.role == "one-sided" for one in changes)):
        yield Section("Known on one side only", [f"--all lists {counted(count, 'setting')}."])
    for side, explanation in ("A", a), ("B", b):
        title, notes = _about(explanation)
        refusals = [one.message for one in explanation.findings if one.code == "refused"]
        yield Section(f"{side}: {title}", [*refusals, *notes])


def _about(explanation: Explanation) -> Section:
    server = " ".join(filter(None, (ENGINES[explanation.engine], explanation.version)))
    basis = "Only what is requested was seen. What is marked inferred is a forecast."
    if explanation.observed:
        basis = "The values were seen. A reason marked inferred is not the server's word."
    title = f"{explanation.label} ({server}, {explanation.kind})"
    return Section(title, [*explanation.unread, basis, *explanation.notes])


def _findings(explanation: Explanation) -> Iterator[str]:
    for finding in findings_of(explanation):
        message, remedy = finding_lines([finding])
        one = explanation.settings.get(finding.setting or "")
        yield message + " (Inferred.)" * bool(one and one.inferred)
        if one and one.seen:
            yield f"  Seen: {'; '.join(one.seen)}."
        yield remedy


def _side(value: Any, requested: Any) -> str:
    asked = "" if requested in (None, value) else f" (asked {value_text(requested)})"
    return value_text(value) + asked
