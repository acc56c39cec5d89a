"""Computes a verification's verdict, its reasons and its warnings from the judged answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from redline.lab.io.tables import counted
from redline.lab.records import RunWarning
from redline.lab.verify.buckets import Buckets
from redline.lab.verify.coverage import bucket_states, levels_of, ran_eagerly
from redline.lab.verify.judging.judge import Judge
from redline.lab.verify.result import Against, Bucket, Level, Server
from redline.lab.verify.stages.sweep import FEWEST_PROBES, Sweep

_CONFIDENCE = 0.95
_MOST_FAILED = 0.1
_FAILURE_KINDS = 10
_LISTED = 12


@dataclass(frozen=True)
class Plan:
    """The batch sizes that a run intends to test, and what limits them."""

    buckets: Buckets
    batches: list[int]
    sizes: list[int | None]  # buckets that a clean run must cover; None is above the last
    limit: int
    limited_by: str
    graphed: bool  # whether steps within the buckets should run as CUDA graphs
    tokens: int


def upper_bound(faults: int, trials: int) -> float | None:
    """The Clopper-Pearson upper bound on the fault rate, for independent trials."""
    from scipy.special import betaincinv

    if faults >= trials:
        return 1.0 if trials else None
    return float(betaincinv(faults + 1, trials - faults, _CONFIDENCE))


def listed(sizes: Sequence[int | None]) -> str:
    names = ["past the last" if size is None else str(size) for size in sizes]
    if len(names) > _LISTED:
        names[_LISTED - 2 : -1] = ["..."]
    return ", ".join(names)


def conclude(
    sweep: Sweep, plan: Plan, other: tuple[Judge, Server] | None, doubts: list[str]
) -> dict[str, Any]:
    """Returns the fields of `Result` that follow from the answers."""
    judge, monitor = sweep.judge, sweep.monitor
    own = _judgement(judge)
    against = other and Against(server=other[1], **_judgement(other[0]))
    levels = levels_of(sweep, plan.batches, plan.buckets)
    buckets = bucket_states(levels, plan.buckets, plan.sizes, plan.graphed)
    if against:
        for name in "compared", "compared_tokens", "identical", "corrupted", "suspects":
            own[name] += getattr(against, name)
    reasons = [*doubts, *_doubts(sweep, own["suspects"], other and other[0])]
    reasons += _gaps(plan, levels, buckets, sweep)
    return own | {
        "verdict": "corrupt" if own["corrupted"] else "inconclusive" if reasons else "clean",
        "reasons": reasons,
        "timeouts": judge.timeouts,
        "errors": judge.errors,
        "failures": dict(judge.failures.most_common(_FAILURE_KINDS)),
        "corruption_rate_bound": upper_bound(own["corrupted"], own["compared"]),
        "token_rate_bound": upper_bound(own["corrupted"], own["compared_tokens"]),
        "peak_batch": max(
            (trial.outcome.batch(bool(monitor.sources)) for trial in sweep.trials), default=0
        ),
        "batch_source": " and ".join(sorted(monitor.sources)) or "estimate",
        "untested_buckets": [b.size for b in buckets if b.size and b.state == "untested"],
        "bucket_source": plan.buckets.source,
        "graphs": plan.buckets.graphs,
        "eager_steps": None if monitor.steps is None else monitor.eager_steps,
        "buckets": buckets,
        "levels": levels,
        "against": against,
        "warnings": [RunWarning(*each) for each in _warnings(sweep, plan, levels, own)],
    }


def _judgement(judge: Judge) -> dict[str, Any]:
    standard, corrupt = judge.standard, {fault.entry for fault in judge.faults()}
    judged = [entry for entry in judge.entries if judge.is_judged(entry) or entry in corrupt]
    margins = standard.name == "margins"
    return {
        "standard": standard.name,
        "standard_reason": standard.reason,
        "noise": standard.noise if margins else None,
        "tolerance": standard.tolerance if margins else None,
        "compared": len(judged),
        "compared_tokens": sum(map(judge.checked_tokens, judged)),
        "identical": sum(entry.diff.same and not entry.proof for entry in judged),
        "corrupted": len(corrupt),
        "suspects": sum(entry not in corrupt for entry in judge.suspects()),
    }


def _doubts(sweep: Sweep, suspects: int, other: Judge | None) -> Iterator[str]:
    """Yields each reason why the answers are too few or too noisy for a clean verdict."""
    judge = sweep.judge
    if not judge.scripts:
        yield "The idle server finished no answer, so there is no reference."
    elif (probes := sweep.sample()[1]) < FEWEST_PROBES:
        yield (
            f"Only {counted(probes, 'probe')} could be judged under load, and {FEWEST_PROBES} are "
            "needed. A longer --duration gives a slow server the time."
        )
    failed = judge.timeouts + judge.errors
    if failed > _MOST_FAILED * (total := failed + judge.finished):
        yield (
            f"Of {counted(total, 'request')}, {judge.timeouts:,} timed out and {judge.errors:,} "
            "failed. That is not corruption, but those answers went unchecked."
        )
    if suspects:
        yield (
            f"{counted(suspects, 'answer')} had a defect that the idle model did not show, too few "
            "to rule out rounding. Logprobs or more --tokens would tell."
        )
    for each, what in (judge, "Rounding under load"), (other, "The other server's arithmetic"):
        if each and each.standard.name == "margins" and each.standard.too_noisy:
            yield (
                f"{what} moves margins by {each.standard.noise:.1f} nats, which could hide a "
                "fault. --tolerance sets a limit of your own."
            )
    if other and not any(map(other.is_judged, other.entries)):
        yield "No answer could be compared with the other server's."


def _gaps(plan: Plan, levels: list[Level], buckets: list[Bucket], sweep: Sweep) -> Iterator[str]:
    """Yields the untested buckets, grouped by cause."""
    untested = [bucket.size for bucket in buckets if bucket.state == "untested"]
    top = plan.buckets.holding(plan.limit)
    beyond = [size for size in untested if size and top and size > top]
    idle = {level.bucket for level in levels if plan.graphed and ran_eagerly(level)} - {None}
    eager = [size for size in untested if size in idle]
    missed = [size for size in untested if size not in beyond and size not in eager]
    if beyond:
        yield (
            f"Untested: {listed(beyond)}, since {plan.limited_by} limits the batch to "
            f"{plan.limit}. --buckets names the ones that matter."
        )
    if eager:
        yield f"Untested: {listed(eager)}, since the steps there ran without a graph."
    if missed:
        cause = "no probe was judged at such a batch"
        outcomes = [trial.outcome for trial in sweep.trials]
        if short := [each.slots for each in outcomes if each.slots < each.target]:
            cause = f"the server ran only {max(short)} requests at once"
        elif any(level.timeouts + level.errors and not level.batch for level in levels):
            cause = "most requests there timed out or failed"
        elif not {level.target for level in levels} <= {each.target for each in outcomes}:
            cause = "the run ended before it got there"
        yield f"Untested: {listed(missed)}, since {cause}."


def _warnings(
    sweep: Sweep, plan: Plan, levels: list[Level], own: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    client, monitor, judge = sweep.client, sweep.monitor, sweep.judge
    if monitor.at_start:
        running = counted(monitor.at_start, "request")
        yield "server-busy", f"The server reported {running} before the run; it should be idle."
    if not sweep.trials:
        return
    if not monitor.sources:
        basis = "streams that were decoding at once" if client.streams else "requests in flight"
        remedy = "Metrics (SGLang's --enable-metrics) or a growing --server-log would confirm it."
        yield "batch-estimated", f"The batch is only estimated, from the {basis}. {remedy}"
    if not client.flushes:
        effect = "so a prompt is computed once, and under load comes from the cache if there is one"
        yield "cache-kept", f"The prefix cache was not flushed, {effect}."
    eager = [each.target for each in levels if each.bucket and each.eager_steps]
    if plan.graphed and eager:
        yield "eager-steps", f"Steps ran without a graph at batch {listed(eager)}."
    kinds = {"agent_turns": "agent turn", "long_contexts": "long context"}
    for key, noun in kinds.items():
        held = [level for level in levels if level.batch and level.target in plan.batches]
        if lacking := [level.target for level in held if not getattr(level, key)]:
            yield (
                f"no-{noun.replace(' ', '-')}",
                f"No {noun} was judged at batch {listed(lacking)}.",
            )
    if sweep.recorder.refusal:
        yield "prompt-refused", f"A prompt was left out or shortened. {sweep.recorder.refusal}"
    if unjudged := sum(not judge.is_judged(entry) for entry in judge.entries):
        cause = "They have no logprobs, and no facts that the idle model gets right"
        yield "unjudged", f"{counted(unjudged, 'answer')} changed and could not be judged. {cause}."
    if not own["corrupted"] and own["compared_tokens"] < plan.tokens:
        sample = f"{own['compared_tokens']:,} of the {plan.tokens:,} tokens"
        yield "small-sample", f"Only {sample} that --tokens asks for were compared."
