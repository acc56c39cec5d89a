"""A step while it is being put together, and while it is in flight."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from redline.scheduler.request import Request
from redline.scheduler.rows import Indices
from redline.spec.step import FEEDBACK, SAMPLE, Admission, Ints, SpanKind, Step


@dataclass(frozen=True, slots=True)
class Fill:
    """A request's share of a step's budget: positions `start` to `end`, whose tokens are known."""

    request: Request
    row: int
    start: int
    end: int
    scored: range  # the positions whose logits score the next prompt token
    samples: bool  # a token is drawn after the last position


@dataclass(frozen=True, slots=True)
class Retraction:
    """The ratios are the share of the running requests' possible growth that is set aside."""

    requests: int
    tokens_gained: int
    old_ratio: float
    new_ratio: float


@dataclass(slots=True)
class Plan:
    """The step's reads are the decoded rows, then the fills that sample, then the prompt scores."""

    number: int
    decoded: Indices  # rows
    decoded_at: Ints  # their positions
    new_pages: list[Ints] = field(default_factory=list)
    fills: list[Fill] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    cached_tokens: int = 0
    retraction: Retraction | None = None
    # Pages whose request has ended, and that no later step uses.
    releases: list[Ints] = field(default_factory=list)

    # Set by `seal`. The last three have an entry for each read that samples.
    step: Step = field(init=False)
    sampled: Indices = field(init=False)
    sampled_at: Ints = field(init=False)
    epochs: NDArray[np.int64] = field(init=False)

    def seal(self, epoch: NDArray[np.int64]) -> None:
        count = len(self.decoded)
        # Columns of the spans: row, start, length, kind.
        spans = np.empty((4, count), np.int32)
        spans[0], spans[1], spans[2], spans[3] = self.decoded, self.decoded_at, 1, SpanKind.DECODE
        tokens = [np.full(count, FEEDBACK, np.int32)]
        reads = [np.arange(count, dtype=np.int32)]
        targets = [np.full(count, SAMPLE, np.int32)]
        self.sampled, self.sampled_at = self.decoded, self.decoded_at
        if self.fills:
            spans = np.concatenate([spans, self._lay_fills(tokens, reads, targets)], axis=1)
        self.epochs = epoch[self.sampled]
        self.step = Step(
            rows=spans[0],
            starts=spans[1],
            lengths=spans[2],
            kinds=spans[3],
            token_ids=np.concatenate(tokens),
            read_tokens=np.concatenate(reads),
            read_targets=np.concatenate(targets),
            new_pages=np.concatenate([np.empty((0, 3), np.int32), *self.new_pages]),
            admissions=tuple(self.admissions),
        )

    def _lay_fills(self, tokens: list[Ints], reads: list[Ints], targets: list[Ints]) -> Ints:
        """Extends the three lists, and returns the columns of the fills' spans."""
        spans, offset = [], len(self.decoded)
        index_of_zero = {}  # by row and kind: add a position to get its index in the step
        for kind in (SpanKind.REPLAY, SpanKind.PREFILL):
            for fill in self.fills:
                start, end, boundary = fill.start, fill.end, fill.request.prompt_length
                if kind == SpanKind.REPLAY:
                    start = max(start, boundary)
                else:
                    end = min(end, boundary)
                if start < end:
                    spans.append((fill.row, start, end - start, kind))
                    tokens.append(fill.request.tokens[start:end])
                    index_of_zero[fill.row, kind] = offset - start
                    offset += end - start

        def index(fill: Fill, position: int) -> int:
            kind = SpanKind.PREFILL if position < fill.request.prompt_length else SpanKind.REPLAY
            return index_of_zero[fill.row, kind] + position

        last = [(f.row, f.end - 1, index(f, f.end - 1)) for f in self.fills if f.samples]
        rows, positions, indices = np.array(last, np.int32).reshape(-1, 3).T
        self.sampled = np.concatenate([self.decoded, rows])
        self.sampled_at = np.concatenate([self.decoded_at, positions])
        reads.append(indices)
        targets.append(np.full(len(last), SAMPLE, np.int32))
        for fill in self.fills:
            if scored := fill.scored:
                first = index(fill, scored.start)
                reads.append(np.arange(first, first + len(scored), dtype=np.int32))
                targets.append(fill.request.tokens[scored.start + 1 : scored.stop + 1])
        return np.array(spans, np.int32).T
