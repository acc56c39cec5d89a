"""Which batch sizes and buckets a run has really tested."""

from collections import defaultdict
from collections.abc import Sequence

from redline.lab.verify.buckets import Buckets
from redline.lab.verify.result import Bucket, Level, State
from redline.lab.verify.stages.sweep import Stay, Sweep

__all__ = ["bucket_states", "levels_of", "ran_eagerly"]

_EAGER_SHARE = 0.75  # fewer may be steps with a prompt, or with one request more


def levels_of(sweep: Sweep, planned: Sequence[int], buckets: Buckets) -> list[Level]:
    ledger, counted = sweep.ledger, sweep.gauge.steps is not None
    corrupt = {fault.entry for fault in ledger.faults()}
    by_target: dict[int, list[Stay]] = defaultdict(list, {target: [] for target in planned})
    for stay in sweep.stays:
        by_target[stay.held.target].append(stay)
    levels = []
    for target, own in sorted(by_target.items()):
        judged = [e for stay in own for e in stay.entries if ledger.is_judged(e) or e in corrupt]
        probes = [entry.case.kind for entry in judged if not entry.filler]
        reached = set(map(sweep.batch, own))
        corrupted = sum(entry in corrupt for entry in judged)
        levels.append(
            Level(
                target=target,
                batch=target if target in reached else max(reached, default=0),
                bucket=buckets.holding(target),
                state="corrupt" if corrupted else "clean" if target in reached else "untested",
                compared=len(judged),
                compared_tokens=sum(map(ledger.checked_tokens, judged)),
                agent_turns=probes.count("agent"),
                long_contexts=probes.count("long"),
                corrupted=corrupted,
                timeouts=sum(stay.timeouts for stay in own),
                errors=sum(stay.errors for stay in own),
                steps=sum(max(stay.held.steps, 0) for stay in own) if counted else None,
                eager_steps=sum(max(s.held.eager_steps, 0) for s in own) if counted else None,
            )
        )
    return levels


def ran_eagerly(level: Level) -> bool:
    return (level.eager_steps or 0) > _EAGER_SHARE * (level.steps or 0)


def bucket_states(
    levels: Sequence[Level], buckets: Buckets, sizes: Sequence[int | None], graphed: bool
) -> list[Bucket]:
    """A level counts for the bucket of the batch that it reached, whatever it aimed at."""
    reaching = defaultdict(list)
    for level in levels:
        if level.batch or level.corrupted:
            reaching[buckets.holding(level.batch or level.target)].append(level)
    states = []
    for size in sizes:
        own = reaching[size]
        state: State = "clean" if own else "untested"
        if any(level.corrupted for level in own):
            state = "corrupt"
        elif own and size and graphed and ran_eagerly(max(own, key=lambda level: level.batch)):
            state = "untested"  # its graph did not run
        states.append(Bucket(size, state))
    return states
