"""The scheduler's record of one step, from when it is planned until it is committed."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from redline.scheduler.request import Request
from redline.scheduler.rows import Indices
from redline.spec.step import (
    FEEDBACK,
    SAMPLE,
    Admission,
    ImageInput,
    Ints,
    Snapshot,
    SpanKind,
    Step,
)


@dataclass(frozen=True, slots=True)
class PrefillChunk:
    """A request's share of a step's budget: positions `start` to `end`, whose tokens are known."""

    request: Request
    row: int
    start: int
    end: int
    scored: range  # the positions whose logits score the next prompt token
    samples: bool  # a token is sampled after the last position


@dataclass(frozen=True, slots=True)
class Retraction:
    """A preemption, for the log.

    The ratios are the share of the running requests' possible growth that admission sets aside.
    """

    requests: int
    tokens_gained: int
    old_ratio: float
    new_ratio: float


class MaskedSpan(NamedTuple):
    """The reads of one request with a grammar. Spans are in the order of `Step.masked_reads`."""

    request: int
    reads: int
    span: int  # its index among the DECODE spans, to find its drafts; unused with one read


@dataclass(slots=True)
class Plan:
    """The scheduler fills it in, calls `seal` to build `step`, and keeps it until the commit.

    The step's reads come in this order: the decoded tokens, the chunks that sample, and then the
    prompt positions to score.
    """

    number: int
    decoded: Indices  # the rows that decode
    decoded_at: Ints  # their positions, if every draft in flight is accepted
    decoded_lengths: Ints  # one token, plus the slots for drafts
    repeating: NDArray[np.bool_]  # whether each repeats its earlier text; unset without drafts
    head_passes: int
    new_pages: list[Ints] = field(default_factory=list)
    chunks: list[PrefillChunk] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    images: list[ImageInput] = field(default_factory=list)
    feature_rows: dict[int, Ints] = field(default_factory=dict)  # by the row of a chunk with images
    cached_tokens: int = 0
    work: float = 0.0  # of the chunks, as `ChunkTimer` counts it
    retraction: Retraction | None = None
    # The commit releases these pages: those of `snapshots`, and those of ended requests that no
    # later step uses.
    releases: list[Ints] = field(default_factory=list)

    masked: list[MaskedSpan] = field(default_factory=list)

    # Set by `seal`. The last three have an entry for each read that samples.
    step: Step = field(init=False)
    sampled: Indices = field(init=False)
    depths: Ints = field(init=False)  # how many drafts come before the read in its span
    epochs: NDArray[np.int64] = field(init=False)

    @property
    def decoded_tokens(self) -> int:
        return int(self.decoded_lengths.sum())

    def seal(self, epoch: NDArray[np.int64]) -> None:
        lengths, count = self.decoded_lengths, self.decoded_tokens
        # Columns of the spans: row, start, length, kind.
        spans = np.empty((4, len(lengths)), np.int32)
        spans[0], spans[1], spans[2] = self.decoded, self.decoded_at, lengths
        spans[3] = SpanKind.DECODE
        tokens = [np.full(count, FEEDBACK, np.int32)]
        reads = [np.arange(count, dtype=np.int32)]
        targets = [np.full(count, SAMPLE, np.int32)]
        followers: list[int] = []
        self.sampled, self.depths = self.decoded, np.zeros(count, np.int32)
        if count > len(lengths):
            self.sampled = np.repeat(self.decoded, lengths)
            self.depths = reads[0] - np.repeat(
                np.cumsum(lengths, dtype=np.int32) - lengths, lengths
            )
        if self.chunks:
            chunks = self._add_chunks(tokens, reads, targets, followers)
            spans = np.concatenate([spans, chunks], axis=1)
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
            snapshots=tuple(self.snapshots),
            followers=np.array(followers, np.int32),
            images=tuple(self.images),
            feature_rows=self._feature_rows(spans) if self.feature_rows else None,
            head_passes=self.head_passes,
        )

    def mark_masked(self, masked: NDArray[np.bool_], ids: NDArray[np.int64]) -> None:
        """Marks the reads that need a grammar's mask, after `seal`. The arguments are by row."""
        reads = np.flatnonzero(masked[self.sampled]).astype(np.int32)
        starts = np.flatnonzero(self.depths[reads] == 0)
        spans = np.cumsum(self.depths == 0)[reads[starts]] - 1
        columns = ids[self.sampled[reads[starts]]], np.diff(starts, append=len(reads)), spans
        self.masked = list(map(MaskedSpan, *(column.tolist() for column in columns)))
        self.step = replace(self.step, masked_reads=reads)

    def _feature_rows(self, spans: Ints) -> Ints:
        rows, _, lengths, _ = spans[:, spans[3] == SpanKind.PREFILL].tolist()
        text = np.full(max(lengths), -1, np.int32)
        return np.concatenate(
            [self.feature_rows.get(row, text[:n]) for row, n in zip(rows, lengths, strict=True)]
        )

    def _add_chunks(
        self, tokens: list[Ints], reads: list[Ints], targets: list[Ints], followers: list[int]
    ) -> Ints:
        """Extends the four lists, and returns the columns of the chunks' spans."""
        spans, offset = [], self.decoded_tokens
        index_of_zero = {}  # by row and kind: add a position to get its index in the step
        for kind in (SpanKind.REPLAY, SpanKind.PREFILL):
            for chunk in self.chunks:
                start, end, boundary = chunk.start, chunk.end, chunk.request.prompt_length
                if kind == SpanKind.REPLAY:
                    start = max(start, boundary)
                else:
                    end = min(end, boundary)
                if start < end:
                    spans.append((chunk.row, start, end - start, kind))
                    tokens.append(chunk.request.tokens[start:end])
                    followers.append(int(chunk.request.tokens[end : end + 1].sum()))
                    index_of_zero[chunk.row, kind] = offset - start
                    offset += end - start

        def index(chunk: PrefillChunk, position: int) -> int:
            kind = SpanKind.PREFILL if position < chunk.request.prompt_length else SpanKind.REPLAY
            return index_of_zero[chunk.row, kind] + position

        last = [(f.row, index(f, f.end - 1)) for f in self.chunks if f.samples]
        rows, indices = np.array(last, np.int32).reshape(-1, 2).T
        self.sampled = np.concatenate([self.sampled, rows])
        self.depths = np.concatenate([self.depths, np.zeros_like(rows)])
        reads.append(indices)
        targets.append(np.full(len(last), SAMPLE, np.int32))
        for chunk in self.chunks:
            if scored := chunk.scored:
                first = index(chunk, scored.start)
                reads.append(np.arange(first, first + len(scored), dtype=np.int32))
                targets.append(chunk.request.tokens[scored.start + 1 : scored.stop + 1])
        return np.array(spans, np.int32).T
