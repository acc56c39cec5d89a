"""Writes the conversations of an `agentic` run, from drawn turns or from trace files.

A conversation holds only the keys and lengths of its blocks. The sender turns those into text.
"""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from redline.lab.bench.agents.drawn import draw_turns
from redline.lab.bench.agents.trace_file import (
    BlockId,
    Trace,
    TraceFile,
    read_traces,
    trace_paths,
)
from redline.lab.client.request_format import Block, Conversation, Turn
from redline.lab.client.workload import MAX_REQUESTS, Workload
from redline.spec.errors import SettingError

# The rest of the server's context is left for its chat template, and for replies that take more
# tokens once they are sent back as text.
_CONTEXT_SHARE = 0.9
# An agent gets enough turns to last for --duration on a server that is this fast.
_LEAST_TURN_SECONDS, _LEAST_TOKEN_SECONDS = 0.005, 0.0005
_MAX_BLOCKS = 2**24
# An agent starts at any turn of this many conversations, since it spends more time in long ones.
# With one, a short run of real traces had 58% more prefill than a long run; with four it has 9%.
_START_CONVERSATIONS = 4


class Scripts(NamedTuple):
    conversations: list[Conversation]
    # So many conversations, from the first, have their first turn sent before the clock starts.
    started: int
    skipped: list[str]


def write_scripts(workload: Workload, context: int | None) -> Scripts:
    """`context` is the server's limit on a request's tokens."""
    usable = math.floor(context * _CONTEXT_SHARE) if context else math.inf
    most = min(workload.agentic_max_context or math.inf, usable)
    replay = _Replay(workload, most) if workload.dataset_path else None
    is_log = bool(replay and replay.is_log)
    cold = is_log or workload.request_rate or workload.warmup_requests == 0
    started = 0 if cold else workload.streams
    conversations = []
    requests = blocks = 0
    for agent in range(workload.conversations):
        arrival, scale = 0.0, workload.agentic_length_scale
        if replay:
            arrival, turns = replay.next_agent(agent, is_under_way=agent < started)
        else:
            turns = draw_turns(workload.seed, agent, scale, most)
        script = []
        for turn in _enough(turns, workload, started=agent < started):
            script.append(turn)
            requests, blocks = requests + turn.requests, blocks + len(turn.blocks)
            if requests > MAX_REQUESTS or blocks > _MAX_BLOCKS:
                raise SettingError(
                    f"a run may hold {MAX_REQUESTS:,} requests and {_MAX_BLOCKS:,} blocks; "
                    "lower --duration or the number of agents"
                )
        conversations.append(Conversation(script, arrival))
    return Scripts(conversations, started, replay.skipped() if replay else [])


def open_traces(workload: Workload) -> TraceFile:
    """Reads the first file that the run will use, which shows what kind of trace it is."""
    return next(_files(workload))


def _enough(turns: Iterable[Turn], workload: Workload, started: bool) -> Iterator[Turn]:
    """Yields the turns that the run may need, with their waits scaled and limited."""
    seconds, turns = 0.0, iter(turns)
    if started:
        first = next(turns)
        if (second := next(turns, None)) is None:
            yield _paced(first, workload)
            return
        yield replace(_paced(first, workload), max_tokens=1)
        turns = itertools.chain([second], turns)
        seconds = -_paced(second, workload).wait  # the clock starts somewhere within this wait
    for turn in itertools.islice(turns, workload.num_turns):
        yield (turn := _paced(turn, workload))
        seconds += turn.wait + _LEAST_TURN_SECONDS + turn.max_tokens * _LEAST_TOKEN_SECONDS
        if seconds > (workload.seconds or math.inf):
            return


def _paced(turn: Turn, workload: Workload) -> Turn:
    wait = min(turn.wait * workload.agentic_wait_scale, workload.agentic_max_wait)
    subagents = [
        replace(each, turns=[_paced(own, workload) for own in each.turns])
        for each in turn.subagents
    ]
    return replace(turn, wait=wait, subagents=subagents)


def _from_any_turn(turns: list[Turn], rng: random.Random) -> list[Turn]:
    """Drops the turns before a random one, which gets all the blocks of its prompt."""
    starts = [number for number, turn in enumerate(turns) if turn.kept is not None]
    if not starts:
        return turns
    start, blocks = rng.choice(starts), list[Block]()
    for turn in turns[: start + 1]:
        if turn.kept is not None:
            blocks[turn.kept :] = turn.blocks
    return [replace(turns[start], wait=0, blocks=blocks, kept=0, subagents=[]), *turns[start + 1 :]]


def _files(workload: Workload) -> Iterator[TraceFile]:
    """Yields the files in shuffled order. Each is read only once a run needs it."""
    paths = trace_paths(workload.dataset_path or "")
    return map(read_traces, random.Random(f"files {workload.seed}").sample(paths, len(paths)))


class _Replay:
    """Assigns the trace files' conversations to a run's agents, and repeats them without end.

    Each pass gives the blocks new keys, so that it gets no cache hits from another.
    """

    def __init__(self, workload: Workload, context: float) -> None:
        self._workload = workload
        self._context = context
        self.is_log = open_traces(workload).is_log
        self._warnings: dict[str, None] = {}
        self._left_out = 0
        self._conversations = self._read_all()

    def next_agent(self, agent: int, is_under_way: bool) -> tuple[float, Iterable[Turn]]:
        """Returns when the agent starts, and its turns."""
        arrival, turns = next(self._conversations)
        if self.is_log:
            timed = not (self._workload.max_concurrency or self._workload.request_rate)
            return (arrival * self._workload.agentic_wait_scale if timed else 0), turns
        if self._workload.duration:  # an agent that has finished takes another conversation
            more = (later for _, later in self._conversations)
            if is_under_way:  # or a short run would see only the short contexts of first turns
                turns = [*itertools.chain(turns, *itertools.islice(more, _START_CONVERSATIONS - 1))]
                turns = _from_any_turn(turns, random.Random(f"start {self._workload.seed} {agent}"))
            return 0, itertools.chain(turns, itertools.chain.from_iterable(more))
        return 0, turns

    def skipped(self) -> list[str]:
        if not self._left_out:
            return list(self._warnings)
        long = f"turns of over {self._context:,.0f} tokens were left out ({self._left_out})"
        return [*self._warnings, f"{self._workload.dataset_path}: {long}"]

    def _read_all(self) -> Iterator[tuple[float, list[Turn]]]:
        numbers, latest = itertools.count(), 0.0
        for lap in itertools.count():
            found = False
            for place, file in enumerate(_files(self._workload)):
                self._warnings |= dict.fromkeys(file.warnings)
                traces, origin = file.traces, latest
                if not file.is_log:
                    rng = random.Random(f"traces {self._workload.seed}")
                    traces = rng.sample(traces, len(traces))
                for trace in traces:
                    own = str(next(numbers))
                    common = f"lap {lap}" + f" file {place}" * file.is_log
                    latest = origin + (trace.arrival or 0)
                    if turns := self._turns(trace, common if trace.shares_ids else own, own):
                        found = True
                        yield latest, turns
            if not found:
                raise SettingError(
                    f"no turn of {self._workload.dataset_path} fits in {self._context:,.0f} "
                    "tokens; shorten them with --agentic-length-scale"
                )

    def _turns(self, trace: Trace, scope: str, own: str) -> list[Turn]:
        """Block ids get their keys within `scope`. `own` is unique to this conversation."""
        scale = self._workload.agentic_length_scale
        # Blocks are scaled to whole tokens, and prompts by the same factor.
        size = max(round(trace.block_tokens * scale), 1)
        turns: list[Turn] = []
        ids: list[BlockId] = []
        # `kept` counts the previous turn's whole blocks that remain, and `held` all its tokens.
        kept = held = 0
        for number, request in enumerate(trace.requests):
            tokens = math.ceil(request.input_tokens * size / trace.block_tokens)
            output = max(round(request.output_tokens * scale), 1)
            if request.kept is not None:
                ids[request.kept :] = request.added
                kept = min(kept, request.kept, tokens // size)
            appends = request.kept is None and bool(turns)
            if held * appends + tokens + output > self._context:
                self._left_out += 1
                continue
            blocks: list[Block] = []
            rest = tokens
            if request.kept is not None:
                blocks = [
                    Block(f"{scope}/{ids[place]}", min(size, tokens - place * size))
                    for place in range(kept, min(len(ids), math.ceil(tokens / size)))
                ]
                rest -= len(ids) * size
            if rest > 0:
                blocks.append(Block(f"{own} turn {number}", rest))
            subagents = [
                Conversation(nested)
                for place, each in enumerate(request.subagents)
                if (nested := self._turns(each, scope, f"{own}.{number}.{place}"))
            ]
            wait = request.wait if turns else 0
            turns.append(
                Turn("", tokens, output, wait, blocks, None if appends else kept, subagents)
            )
            held = held * appends + tokens + output
            if request.kept is not None:
                kept = min(len(ids), tokens // size)
        return turns
