"""`redline serve` with a simulated device, which writes random words at a set pace.

All else is real: both processes, HTTP, the tokenizer, the scheduler and the grammars. So whatever
slows a stream here is the host's work, and not the model's.
"""

import json
import os
import sys
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.harness.vocabulary import FIRST_WORD
from redline.spec.sampling import MAX_TOP_LOGPROBS
from redline.spec.step import REJECTED, SAMPLE, UNDRAFTED, Ints, Masks, Step, StepResult, unroll
from redline.worker.config import WorkerConfig

SIMULATED = "benchmarks.harness.simulated_server"
_CORE, _PACE = "--core", "SIMULATED_PACE"
_MARKS = 64  # so many of the highest ids may be special tokens, and are never drawn
_GOLDEN = 0.6180339887  # its multiples are spread evenly, so a short run has the mean acceptance


class Pace(NamedTuple):
    """The seconds that a step takes, as a sum of parts. The default is 10 ms for any step."""

    forward: float = 0.01
    sampling: float = 0.0  # this part cannot begin until the host has given the masks
    row: float = 0.0  # for each request that decodes
    prompt_token: float = 0.0
    head_pass: float = 0.0
    draft: float = 0.0  # for each draft of each request
    acceptance: float = 0.0  # the chance of each draft, if those before it were accepted

    @property
    def variables(self) -> tuple[tuple[str, str], ...]:
        """The environment that gives a simulated server this pace."""
        return ((_PACE, json.dumps(self)),)


@dataclass
class _Queued:
    step: Step
    tokens: Ints
    drafts: Ints
    drafted_at: float
    done_at: float
    busy_seconds: float


class SimulatedWorker:
    """Keeps the timeline of a device that runs its steps in order, and sleeps until each ends."""

    weight_bytes = cache_bytes = graph_bytes = 0
    graph_buckets = ()
    copier = None

    def __init__(self, pace: Pace, config: WorkerConfig) -> None:
        self._pace, self._words = pace, (FIRST_WORD, config.shape.vocab - _MARKS)
        self._rng = np.random.default_rng(0)
        self._queue: deque[_Queued] = deque()
        self._drafting_steps = np.zeros(config.rows)
        self._top_ids = self._rng.integers(*self._words, (4096, MAX_TOP_LOGPROBS), np.int32)
        self._top_logprobs = -np.linspace(0.1, 20, MAX_TOP_LOGPROBS, dtype=np.float32)

    def submit(self, step: Step) -> None:
        pace, count, padding = self._pace, step.decoded, step.padding
        words = self._rng.integers(*self._words, len(step.read_targets), np.int32)
        tokens = np.where(step.read_targets == SAMPLE, words, step.read_targets)
        decoded = int(step.lengths[:count].sum())
        drafts = self._draft(step, tokens) if decoded > count else np.empty((count, 0), np.int32)
        began = max(self._queue[-1].done_at if self._queue else 0, time.monotonic())
        drafting = pace.head_pass * padding.head_passes
        seconds = drafting + pace.forward + pace.sampling + pace.row * count
        seconds += pace.draft * (decoded - count) + pace.prompt_token * (padding.tokens - decoded)
        self._queue.append(
            _Queued(step, tokens, drafts, began + drafting, began + seconds, seconds)
        )

    def drafts(self) -> Ints:
        queued = self._queue[-1]
        _sleep_until(queued.drafted_at)
        return queued.drafts

    def sample(self, masks: Masks) -> None:
        """A word that a mask forbids becomes a token that it allows, and rejects later drafts."""
        queued = self._queue[-1]
        step, tokens, reads = queued.step, queued.tokens, queued.step.masked_reads
        drawn = np.maximum(tokens[reads], 0)
        allowed = masks.distinct[masks.numbers, drawn // 32] >> drawn % 32 & 1
        ends = np.cumsum(step.lengths[: step.decoded])
        for at in np.flatnonzero(allowed == 0):
            if tokens[read := reads[at]] >= 0:
                tokens[read] = self._any_of(masks.distinct[masks.numbers[at]])
                if len(later_ends := ends[ends > read]):
                    tokens[read + 1 : later_ends[0]] = REJECTED
        queued.done_at = max(queued.done_at, time.monotonic() + self._pace.sampling)

    def collect(self) -> StepResult:
        queued = self._queue[0]
        _sleep_until(queued.done_at)
        self._queue.popleft()
        ids = self._top_ids[queued.tokens % len(self._top_ids)]
        logprobs = np.broadcast_to(self._top_logprobs, ids.shape)
        first = logprobs[:, 0].copy()
        return StepResult(queued.tokens, first, ids, logprobs, logprobs, True, queued.busy_seconds)

    def close(self) -> None:
        pass

    def _draft(self, step: Step, tokens: Ints) -> Ints:
        """Returns each span's own tokens as its drafts, and marks those past its acceptance."""
        rows, lengths = step.rows[: step.decoded], step.lengths[: step.decoded]
        spans, depths = unroll(lengths)
        drafts = np.full((len(rows), lengths.max()), UNDRAFTED, np.int32)
        drafts[spans, depths] = tokens[: len(spans)]
        self._drafting_steps[rows] += 1
        luck = (self._drafting_steps[rows] + rows) * _GOLDEN % 1
        tokens[: len(spans)][luck[spans] >= self._pace.acceptance**depths] = REJECTED
        return drafts

    def _any_of(self, mask: Ints) -> int:
        words = np.flatnonzero(mask)
        bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
        bit = bits[self._rng.integers(len(bits))]
        return int(32 * words[bit // 32] + bit % 32)


def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


def main() -> int:
    from redline.engine.ipc.spawn import start_module

    if _CORE in sys.argv:
        from redline.engine.process import child

        pace = Pace(*json.loads(os.environ.get(_PACE, "[]")))
        with patch.object(child, "load_worker", partial(SimulatedWorker, pace)):
            child._main()
        return 0

    from redline.cli.main import main as redline

    def start_core(module: str, descriptor: int, flags: object) -> object:
        return start_module(SIMULATED, descriptor, flags=[_CORE])

    with patch("redline.engine.process.prestart.start_module", start_core):
        return redline(["serve", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
