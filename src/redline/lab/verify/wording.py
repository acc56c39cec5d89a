"""Formats a verification's result as the sections that a terminal or a report shows."""

import shlex
from collections.abc import Iterator

from redline.lab.io.tables import Section, Table, counted
from redline.lab.verify.result import Finding, Judgement, Result

_RULES = {
    "exact": "any changed bit is corruption",
    "margins": "a token may change only at a near tie",
    "content": "only the answers' content is checked",
}


def sections(result: Result) -> list[Section]:
    server = result.server
    about = [server.base_url, server.model, server.version and f"version {server.version}"]
    findings = [line for finding in result.findings for line in _finding(result, finding)]
    warnings = [f"[{warning.code}] {warning.message}" for warning in result.warnings]
    warnings += [f"{count:,} x {message}" for message, count in result.failures.items()]
    return [
        Section("; ".join(filter(None, about)), [Table(["", ""], list(map(list, _facts(result))))]),
        Section("Coverage", [coverage_table(result)]),
        Section("Findings", findings),
        Section("Warnings", warnings),
        Section(f"Verdict: {result.verdict}", [conclusion(result), *result.reasons]),
    ]


def conclusion(result: Result) -> str:
    if not result.compared:
        return "No answer was compared."
    text = f"{result.corrupted:,} of {counted(result.compared, 'answer')} corrupt."
    if result.replayed and not result.corrupted:
        text = f"The finding ({result.replayed}) did not show again: {text}"
    bounds = (result.corruption_rate_bound, "answers"), (result.token_rate_bound, "tokens")
    rates = [f"{100 * bound:.2g}% of {noun}" for bound, noun in bounds if bound and bound < 0.995]
    bound = f" At 95% confidence, the rate is at most {' and '.join(rates)}." if rates else ""
    return text + bound


def coverage_table(result: Result) -> Table:
    header = ["Batch", "Reached", "Bucket", "Answers", "Tokens", "Agent turns", "Long"]
    header += ["Corrupt", "Timeouts", "Errors", "Eager steps", "State"]
    rows = []
    for level in result.levels:
        counts = (
            *(level.compared, level.compared_tokens, level.agent_turns, level.long_contexts),
            *(level.corrupted, level.timeouts, level.errors),
        )
        rows.append(
            [
                str(level.target),
                str(level.batch or "-"),
                str(level.bucket or "past"),
                *(f"{count:,}" for count in counts),
                "-" if level.eager_steps is None else f"{level.eager_steps:,}",
                level.state,
            ]
        )
    hidden = () if result.graphs else ("Bucket", "Eager steps")
    kept = [at for at, name in enumerate(header) if name not in hidden]
    header, *rows = ([row[at] for at in kept] for row in (header, *rows))
    return Table(header, rows, frozenset(range(len(header) - 1)))


def _facts(result: Result) -> Iterator[tuple[str, str]]:
    yield "Standard", _standard(result)
    if against := result.against:
        other = " ".join(filter(None, (against.server.base_url, against.server.version)))
        counts = f"{against.identical:,} of {against.compared:,} idle answers identical"
        yield "Against", f"{other}: {counts}, {against.corrupted:,} corrupt"
        yield "", _standard(against)
    forms = {"tools": "chat with tools", "chat": "chat without tools", "ids": "token ids"}
    long = f"; long contexts of about {result.long_context_tokens:,} tokens"
    yield "Prompts", forms.get(result.form, result.form) + long * bool(result.long_context_tokens)
    tokens = counted(result.compared_tokens, "token")
    yield (
        "Compared",
        f"{counted(result.compared, 'answer')}, {tokens}; {result.identical:,} identical",
    )
    yield "Not counted", f"{counted(result.timeouts, 'timeout')}, {counted(result.errors, 'error')}"
    source = "estimated" if result.batch_source == "estimate" else f"from the {result.batch_source}"
    yield "Peak batch", f"{result.peak_batch:,}, {source}"
    if not result.replayed:
        sizes = [bucket for bucket in result.buckets if bucket.size]
        tested = f"{len(sizes) - len(result.untested_buckets)} of {len(sizes)} tested"
        yield "Buckets", f"{tested}; from {result.bucket_source}"
    yield "Run", f"{result.seconds:,.0f} s, --seed {result.seed}"


def _standard(judgement: Judgement) -> str:
    text = f"{judgement.standard}, since {judgement.standard_reason}: {_RULES[judgement.standard]}"
    if judgement.tolerance is not None:
        text += f" (noise {judgement.noise or 0:.2g}, tolerance {judgement.tolerance:.2g} nats)"
    return text


def _finding(result: Result, finding: Finding) -> Iterator[str]:
    where = "against the other server" if finding.across else f"from batch {finding.batch}"
    also = [symptom for symptom in finding.symptoms if symptom != finding.kind]
    yield (
        f"[{finding.kind}] {counted(finding.count, 'answer')}, {where}. In {finding.task}, "
        f"{finding.message}" + (f"; also {', '.join(also)}." if also else ".")
    )
    if finding.expected != finding.got:
        if finding.expected is not None:
            yield f"  expected: {finding.expected}"
        yield f"       got: {finding.got}"
    if finding.file:
        words = "redline", "verify", result.server.base_url, "--replay", finding.file
        yield f"$ {shlex.join(words)}"
