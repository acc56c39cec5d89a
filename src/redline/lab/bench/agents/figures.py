"""The figures of an `agentic` run: turns a second, the ideal hit rate, and agents well served."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from redline.lab.bench.knee import GOOD_SHARE
from redline.lab.bench.metrics import within_limits
from redline.lab.bench.timeline import Timeline
from redline.lab.client.load import Job, Outcome, Result
from redline.lab.client.request_format import Turn


def agent_figures(
    job: Job,
    results: Sequence[Result],
    timeline: Timeline,
    limits: Mapping[str, float],
    earlier: Sequence[Outcome] = (),
) -> dict[str, Any]:
    """Returns fields of a `RunRecord`. `earlier` are these conversations' turns before the job."""
    start, seconds = results[0].start, max(result.seconds for result in results)
    seconds = min(seconds, job.duration or seconds)
    turns = Counter(each.conversation for each in timeline.outcomes)
    figures: dict[str, Any] = {
        "agents": len(turns),
        "turn_throughput": sum(e.ended <= start + seconds for e in timeline.successes) / seconds,
    }
    if timeline.successes:
        cache = _UnlimitedCache(job)
        for outcome in sorted(earlier, key=lambda each: each.sent):
            if outcome.error is None:
                cache.serve(outcome)
        hits = sum(map(cache.serve, timeline.successes))
        figures["ideal_cache_hit_rate"] = hits / int(timeline.inputs.sum())
    if limits:
        met = zip(timeline.successes, within_limits(timeline, limits), strict=True)
        good = Counter(each.conversation for each, within in met if within)
        figures["agents_within_limits"] = sum(good[k] / n >= GOOD_SHARE for k, n in turns.items())
    return figures


class _UnlimitedCache:
    """A prefix cache that keeps every token of every prompt and reply, from when it is sent.

    It is a tree of blocks. `serve` must see the successful turns in the order of sending.
    """

    def __init__(self, job: Job) -> None:
        self._conversations = job.conversations
        self._nodes: dict[tuple[int, str], int] = {}  # by the parent node and the block's key
        self._tokens: Counter[int] = Counter()  # how much of each node's block has been seen
        # For each conversation: the node at each block, with the prompt's length up to its end.
        self._paths: dict[object, list[tuple[int, int]]] = {}
        self._latest: dict[object, Outcome] = {}

    def serve(self, outcome: Outcome) -> float:
        """Returns how many of the prompt's tokens, as the server counts them, were in the cache."""
        name, turn = (outcome.conversation, outcome.subagent), self._turn(outcome)
        before, self._latest[name] = self._latest.get(name), outcome
        tokens = _inputs(outcome)
        if turn.kept is None and before:
            # A reply's last token is never computed. Some back ends cannot send a reply back.
            replied = min(
                (before.output_tokens or 1) - 1, tokens - turn.prompt_tokens - _inputs(before)
            )
            return min(_inputs(before) + max(replied, 0), tokens)
        path = self._paths.setdefault(name, [(0, 0)])
        del path[(turn.kept or 0) + 1 :]
        hit = path[-1][1]
        for key, size in turn.blocks:
            parent, length = path[-1]
            node = self._nodes.setdefault((parent, key), len(self._nodes) + 1)
            if hit == length:
                hit += min(self._tokens[node], size)
            self._tokens[node] = max(self._tokens[node], size)
            path.append((node, length + size))
        return tokens * hit / path[-1][1]

    def _turn(self, outcome: Outcome) -> Turn:
        conversation = self._conversations[outcome.conversation]
        for turn, place in outcome.subagent:
            conversation = conversation.turns[turn].subagents[place]
        return conversation.turns[outcome.turn]


def _inputs(outcome: Outcome) -> int:
    return outcome.prompt_tokens or outcome.prompt_estimate
