"""Works out which batch sizes and buckets a run has really tested."""

from collections import defaultdict
from collections.abc import Sequence

from redline.lab.verify.buckets import Buckets
from redline.lab.verify.result import Bucket, Level, State
from redline.lab.verify.stages.sweep import Sweep, Trial

# Above this share of eager steps, the bucket's graph did not run. A smaller share can be steps that
# held a prompt, or one request too many.
_EAGER_SHARE = 0.75


def levels_of(sweep: Sweep, planned: Sequence[int], buckets: Buckets) -> list[Level]:
    """Sums up the trials by the batch size that they aimed at."""
    judge, counted = sweep.judge, sweep.monitor.steps is not None
    corrupt = {fault.entry for fault in judge.faults()}
    by_target: dict[int, list[Trial]] = defaultdict(list, {target: [] for target in planned})
    for trial in sweep.trials:
        by_target[trial.outcome.target].append(trial)
    levels = []
    for target, own in sorted(by_target.items()):
        judged = [e for trial in own for e in trial.entries if judge.is_judged(e) or e in corrupt]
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
                compared_tokens=sum(map(judge.checked_tokens, judged)),
                agent_turns=probes.count("agent"),
                long_contexts=probes.count("long"),
                corrupted=corrupted,
                timeouts=sum(trial.timeouts for trial in own),
                errors=sum(trial.errors for trial in own),
                steps=sum(max(trial.outcome.steps, 0) for trial in own) if counted else None,
                eager_steps=sum(max(s.outcome.eager_steps, 0) for s in own) if counted else None,
            )
        )
    return levels


def ran_eagerly(level: Level) -> bool:
    return (level.eager_steps or 0) > _EAGER_SHARE * (level.steps or 0)


def bucket_states(
    levels: Sequence[Level], buckets: Buckets, sizes: Sequence[int | None], graphed: bool
) -> list[Bucket]:
    """Returns each bucket's state. A level counts for the batch that it reached, not its target."""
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
