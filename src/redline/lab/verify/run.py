"""Runs one verification: records the references, sweeps the batch sizes, and builds the result."""

import contextlib
import dataclasses
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import uvloop

from redline import __version__
from redline.lab.client.control import Control
from redline.lab.client.progress import Progress, Report, ignore_progress
from redline.lab.client.target import Target
from redline.lab.io.redaction import redact
from redline.lab.verify.buckets import MAX_BATCH, find_buckets
from redline.lab.verify.client import Client
from redline.lab.verify.files import Reference, SavedFinding
from redline.lab.verify.findings import findings_of
from redline.lab.verify.judging.judge import Case, Judge
from redline.lab.verify.judging.standard import arithmetic, choose_standard
from redline.lab.verify.options import Options
from redline.lab.verify.probes import Thread
from redline.lab.verify.result import Result, Server
from redline.lab.verify.stages.batch_monitor import BatchMonitor, LogTail, tailing
from redline.lab.verify.stages.reference import Recorder, Script
from redline.lab.verify.stages.sweep import Sweep
from redline.lab.verify.verdict import Plan, conclude
from redline.spec.files import raise_open_file_limit

# Each stage may use this share of the time that is left when it starts.
_LOG_SHARE, _REFERENCE_SHARE, _COVER_SHARE, _CLOSING_SHARE = 0.2, 0.3, 0.85, 0.8
_SPARE_FILES = 64
_MORE_FOR_SUSPECTS = 3


@dataclass(frozen=True)
class Outcome:
    result: Result
    reference: Reference | None
    findings: list[SavedFinding]  # in the same order as `result.findings`
    interrupted: bool


def verify(
    target: Target,
    options: Options,
    *,
    against: Target | Reference | None = None,
    replay: SavedFinding | None = None,
    report: Report = ignore_progress,
) -> Outcome:
    """Verifies `target`. After Ctrl-C it returns what it has found so far.

    `against` also compares the idle answers with another server's, or with saved ones. `replay`
    asks only a finding's prompts at that finding's batch, against new references.
    """
    began, started = monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
    deadline = began + options.duration
    saved = replay.reference if replay else against if isinstance(against, Reference) else None
    options = _completed(options, saved, replay)
    if replay and replay.finding.across:
        against = replay.reference
    with contextlib.ExitStack() as stack:
        report(Progress("connecting"))
        log = stack.enter_context(tailing(options.server_log, options.duration * _LOG_SHARE))
        if log and log.error:
            report(Progress("connecting", note=f"So far, {log.error}."))
        control = stack.enter_context(Control(target, deadline))
        monitor, like = BatchMonitor(control, log), (saved.api, saved.form) if saved else None
        client = Client(control, options, report, like)
        other: Client | Reference | None = against if isinstance(against, Reference) else None
        if isinstance(against, Target):
            control = stack.enter_context(Control(against, deadline))
            other = Client(control, options, report, (client.api, client.form))
        run = _Run(client, monitor, options, _plan(client, options, log, replay), report)
        try:
            uvloop.run(run.go(saved, other, replay is not None))
            interrupted = False
        except KeyboardInterrupt:
            interrupted = True
    replayed, seconds = replay and replay.finding.kind, round(monotonic() - began, 3)
    return run.outcome(interrupted, replayed=replayed, started_at=started, seconds=seconds)


def _completed(options: Options, saved: Reference | None, replay: SavedFinding | None) -> Options:
    """Fills in what the user left open: a random seed, and the settings of a saved file."""
    return dataclasses.replace(
        options,
        seed=secrets.randbelow(2**31) if options.seed is None else options.seed,
        standard=options.standard or (replay.standard if replay else None),
        tolerance=options.tolerance or (replay.tolerance if replay else None),
        extra_request_body=options.extra_request_body
        or (saved.extra_request_body if saved else {}),
    )


def _plan(
    client: Client, options: Options, log: LogTail | None, replay: SavedFinding | None
) -> Plan:
    """Chooses the batch sizes to run, and the buckets that a clean verdict must cover."""
    facts = client.facts
    asked = options.max_concurrency and max(options.max_concurrency // facts.replicas, 1)
    limits = {
        "the server": facts.capacity_per_rank or facts.capacity,
        "--max-concurrency": asked,
        "`ulimit -n`": max((raise_open_file_limit() - _SPARE_FILES) // facts.replicas, 1),
        "verify": MAX_BATCH,
    }
    limit, limited_by = min(
        ((value, name) for name, value in limits.items() if value), key=lambda pair: pair[0]
    )
    most = asked or (replay.finding.batch if replay else None)
    buckets = find_buckets(facts, options.buckets, log.buckets if log else (), most)
    batches = buckets.batches(limit)
    sizes: list[int | None] = [*buckets.sizes, *[None] * (batches[-1] > buckets.sizes[-1])]
    if replay:  # a replay tests only the finding's batch
        batch = replay.finding.batch
        buckets = buckets._replace(sizes=[size for size in (batch - 1, batch) if size])
        batches, sizes = [min(batch, limit)], [batch]
    graphed = buckets.graphs and facts.graph_buckets != [] and not replay
    return Plan(buckets, batches, sizes, limit, limited_by, graphed, options.tokens)


class _Run:
    """The state of one verification. `outcome` can be called however far `go` has come."""

    def __init__(
        self, client: Client, monitor: BatchMonitor, options: Options, plan: Plan, report: Report
    ) -> None:
        self._client, self._options, self._plan, self._report = client, options, plan, report
        self._judge = Judge()
        self._recorder = Recorder(client, self._judge)
        replicas = min(client.facts.replicas, options.max_concurrency or MAX_BATCH)
        self._sweep = Sweep(self._recorder, monitor, replicas, report)
        self._other: tuple[Judge, Server] | None = None
        self._doubts: list[str] = []

    async def go(
        self, saved: Reference | None, other: Client | Reference | None, replaying: bool
    ) -> None:
        client, options, judge, sweep = self._client, self._options, self._judge, self._sweep
        await client.negotiate()
        self._report(Progress("recording the idle server's answers"))
        generator = client.generator(options.seed or 0)
        until = self._after(_REFERENCE_SHARE)
        if saved:
            for thread in saved.threads:
                judge.register_codes(thread)
            for thread in saved.threads:
                await self._recorder.record(thread, until)
        else:
            await self._recorder.write_and_record(generator, options, self._plan.batches[-1], until)
        if not judge.scripts:
            return
        scored = any(case.reference.scored for case in judge.cases)
        why = "the server does not declare itself exact"
        standard = choose_standard(options.standard, client.facts.exact, scored, why)
        judge.standard = standard._replace(fixed_tolerance=options.tolerance)
        if other:
            await self._compare_with(other, scored)
        judges = judge, *(self._other or ())[:1]
        if options.tolerance and all(each.standard.name != "margins" for each in judges):
            self._note("--tolerance has no effect: the standard is not margins.")
        if replaying and saved:
            if _thread(judge.scripts[0]) != saved.threads[0]:
                self._doubts.append("The idle server did not answer the finding's own prompts.")
            sweep.first = judge.scripts[:1]
        await sweep.cover(self._plan.batches, options.tokens, self._after(_COVER_SHARE))
        generator = client.generator(-1 - (options.seed or 0))
        await sweep.recheck_suspects(generator, self._after(_CLOSING_SHARE))
        if judge.suspects() and not judge.faults():  # a rare fault needs a larger sample
            tokens = _MORE_FOR_SUSPECTS * options.tokens
            await sweep.extend(self._plan.batches, tokens, self._after(_CLOSING_SHARE))
            await sweep.recheck_suspects(generator, self._after(_CLOSING_SHARE))
        if not replaying:
            await sweep.narrow(self._after(_CLOSING_SHARE))

    def outcome(self, interrupted: bool, **more: Any) -> Outcome:
        """`more` has further fields of the `Result`."""
        client, options, server = self._client, self._options, _server(self._client)
        saved = []
        for judge, source in filter(None, [(self._judge, server), self._other]):
            for finding, fault in findings_of(judge.faults(), judge is not self._judge):
                entry = fault.entry
                assert entry.answer is not None
                own = [script for script in judge.scripts if entry.case in script]
                rest = [script for script in judge.scripts if entry.case not in script]
                saved.append(
                    SavedFinding(
                        finding=finding,
                        standard=options.standard,
                        tolerance=options.tolerance,
                        expected=entry.reference,
                        got=entry.answer,
                        reference=self._reference((own or [[entry.case]]) + rest, source),
                    )
                )
        longest = max((case.size for case in self._judge.cases if case.kind == "long"), default=0)
        doubts = ["The run was interrupted."] * interrupted + self._doubts
        result = Result(
            **conclude(self._sweep, self._plan, self._other, doubts),
            **more,
            findings=[each.finding for each in saved],
            server=server,
            api=client.api,
            form=client.form,
            long_context_tokens=round(longest * client.scale),
            seed=options.seed,
            client_version=__version__,
        )
        scripts = self._judge.scripts
        reference = self._reference(scripts, server) if scripts else None
        return Outcome(result, reference, saved, interrupted)

    async def _compare_with(self, other: Client | Reference, scored: bool) -> None:
        """Compares the two servers' idle answers, so that load plays no part in a difference."""
        theirs = Judge(across=True)
        if isinstance(other, Client):
            self._report(Progress("recording the other server's answers"))
            await other.negotiate()
            recorder, until = Recorder(other, theirs), self._after(_REFERENCE_SHARE)
            for script in self._judge.scripts:
                await recorder.record(_thread(script), until)
            server = _server(other)
            if problem := recorder.refusal or next(iter(theirs.failures), None):
                self._note(f"The other server did not answer every prompt: {problem}")
            if faults := theirs.faults():
                self._note(f"The other server has a fault of its own: {faults[0].kind}.")
            theirs.entries.clear()
        else:
            for thread, answers in zip(other.threads, other.answers, strict=True):
                pairs = zip(thread.probes, answers, strict=True)
                cases = [Case(p, thread.kind, thread.size, answer) for p, answer in pairs]
                theirs.add(cases)
            server = other.server
        ours = _server(self._client)
        names = ours.arithmetic | server.arithmetic
        changed = [n for n in names if ours.arithmetic.get(n) != server.arithmetic.get(n)]
        exact = ours.exact and server.exact
        why = f"the two differ in {', '.join(changed)}" if exact else "not both are declared exact"
        scored = scored and any(case.reference.scored for case in theirs.cases)
        standard = choose_standard(self._options.standard, exact and not changed, scored, why)
        if standard.name == "exact" and not self._options.standard:
            standard = standard._replace(reason="both are declared exact, with equal arithmetic")
        theirs.standard = standard._replace(fixed_tolerance=self._options.tolerance)
        mine = {id(case.probe): case.reference for case in self._judge.cases}
        for case in theirs.cases:
            if (answer := mine.get(id(case.probe))) and (entry := theirs.compare(case, answer, 1)):
                theirs.entries.append(entry)
        theirs.measure()
        self._other = theirs, server

    def _reference(self, scripts: list[Script], server: Server) -> Reference:
        return Reference(
            server=server,
            api=self._client.api,
            form=self._client.form,
            extra_request_body=redact(
                self._options.extra_request_body, self._client.target.secrets
            ),
            threads=list(map(_thread, scripts)),
            answers=[[case.reference for case in script] for script in scripts],
        )

    def _after(self, share: float) -> float:
        now = monotonic()
        return now + (self._client.deadline - now) * share

    def _note(self, note: str) -> None:
        self._report(Progress("running", note=note))


def _thread(script: Script) -> Thread:
    return Thread(script[0].kind, [case.probe for case in script], script[0].size)


def _server(client: Client) -> Server:
    facts, host = client.facts, urlsplit(client.target.base_url).hostname
    # Two types of GPU round differently. Unnamed cards count as equal only on the same host.
    on_gpu = facts.settings.get("device") == "cuda"
    gpu = {"gpu": facts.gpu_name or f"unnamed, at {host}"} if on_gpu else {}
    return Server(
        base_url=client.target.base_url,
        model=redact(client.request_format.model, client.target.secrets),
        version=facts.version,
        exact=facts.exact,
        arithmetic=arithmetic(facts.settings, facts.version) | gpu,
    )
