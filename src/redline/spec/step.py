"""What the scheduler asks of a worker in one step, and what comes back."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from redline.spec.sampling import Sampling

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

PAGE_TOKENS = 64  # also the grid on which prompts are cut into chunks
FEEDBACK = -1  # as an input token: the one last sampled for this row, which the device holds
SAMPLE = -1  # as a read's target: sample a token rather than score a given one
NOT_FINITE = -1  # as a result token: the logits held NaN or infinity
REJECTED = -2  # as a result token: this read followed a wrong draft
UNDRAFTED = -3  # as a result token: the worker had no draft for this slot
MAX_DRAFTS = 16
MAX_DRAFTING_ROWS = 256  # a larger batch is compute-bound, so drafts would gain nothing
# NGRAM matches this many tokens. A shorter match is mostly chance, and a longer one is no surer.
SHORTEST_MATCH, LONGEST_MATCH = 2, 12
COPY_MATCH = 8  # after a match of this length, a copy is a better guess than the MTP head's


def no_ints() -> Ints:
    return np.empty(0, np.int32)


def most_decoded_tokens(rows: int, drafts: int) -> int:
    return max(rows, min(rows, MAX_DRAFTING_ROWS) * (1 + drafts))


def unroll(lengths: Ints) -> tuple[Ints, Ints]:
    """Lays spans of these lengths end to end. Returns each element's span and offset in it."""
    owners = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    firsts = np.cumsum(lengths, dtype=np.int32) - lengths
    return owners, np.arange(len(owners), dtype=np.int32) - firsts[owners]


class SpanKind(IntEnum):
    """Chooses the arithmetic, which depends on what a token is and never on the batch."""

    DECODE = 0  # the newest generated token, and any drafts after it
    REPLAY = 1  # generated tokens computed again after preemption, with decode's arithmetic
    PREFILL = 2  # prompt tokens; starts at a multiple of PAGE_TOKENS


@dataclass(frozen=True, slots=True)
class Admission:
    """A request takes a row, for the first time or after preemption."""

    row: int
    prompt_length: int
    sampling: Sampling
    state_pages: Ints = field(default_factory=no_ints)  # for its recurrent state
    # The pages of a snapshot to copy into those. Admissions are applied in order, and before the
    # step writes anything, so these may belong to anyone by then, even to this row.
    restored: Ints = field(default_factory=no_ints)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The pages that get a copy of a row's state, as it is after its first `tokens`."""

    row: int
    tokens: int
    pages: Ints


@dataclass(frozen=True, slots=True)
class ImageInput:
    """An image for the vision tower, which runs before the step's forward pass."""

    pixels: bytes  # RGB, row by row
    rows: int  # of tokens
    targets: Ints  # the rows of the encoder cache that get its last so many tokens


class DpPadding(NamedTuple):
    """The largest sizes among the DP ranks' steps.

    Under DP attention the ranks share the MoE layers, so each pads its step to these sizes.
    """

    tokens: int = 0
    has_prompts: bool = False  # or replayed tokens
    has_drafts: bool = False
    drafting_rows: int = 0
    head_passes: int = 0


@dataclass(frozen=True, slots=True)
class Step:
    """Spans of consecutive positions, laid end to end, with the PREFILL spans last.

    A row may have one PREFILL span and one other. Every span's keys and values are stored before
    any span attends. The worker applies `admissions` and `new_pages` before it runs the step.

    A DECODE span longer than one has slots for drafts, which the worker makes and verifies.
    Only the worker knows how many of the last step's were accepted, so with speculation a DECODE
    span's start is an upper bound. DECODE spans come first, and so do their reads, one a token.
    """

    rows: Ints  # [spans]
    starts: Ints  # [spans] first position
    lengths: Ints  # [spans]
    kinds: Ints  # [spans] SpanKind
    token_ids: Ints  # [tokens], or FEEDBACK
    # A read computes the logits that follow one of the step's tokens.
    read_tokens: Ints  # [reads] index into token_ids
    read_targets: Ints  # [reads] the token to score, or SAMPLE
    new_pages: Ints  # [n, 3] row, index in the row's page table, page
    admissions: tuple[Admission, ...] = ()
    snapshots: tuple[Snapshot, ...] = ()
    # [spans that are not DECODE] the known token after each, or 0. An MTP head reads it.
    followers: Ints = field(default_factory=no_ints)
    # The reads that sample for a request with a grammar, sorted. Their masks depend on the step
    # before and on this one's drafts, so the worker is given them while the forward pass runs.
    masked_reads: Ints = field(default_factory=no_ints)
    # In a pipeline, what the last stage samples reaches the others through the scheduler. DECODE
    # spans then have their true starts and all their tokens, and drafts are made at the end of the
    # step before. With speculation, these two have an entry for each such span.
    accepted: Ints | None = None  # how many of the row's last drafts were accepted
    next_draft_slots: Ints | None = None  # its next span's greatest length, which has its pages
    # The most drafts that an MTP head makes for a span. Only a copy fills the slots beyond them.
    head_passes: int = MAX_DRAFTS
    dp_padding: DpPadding | None = None
    images: tuple[ImageInput, ...] = ()
    # [PREFILL tokens] each one's row of the encoder cache, or -1 for text. None if all are text.
    feature_rows: Ints | None = None

    @classmethod
    def empty(cls) -> "Step":
        nothing = no_ints()
        return cls(*[nothing] * 7, new_pages=nothing.reshape(0, 3))  # type: ignore[arg-type,misc]

    @property
    def decoded(self) -> int:
        """How many spans are DECODE."""
        return int(np.count_nonzero(self.kinds == SpanKind.DECODE))

    @property
    def padding(self) -> DpPadding:
        """The sizes to run the step at: `dp_padding` where that is set, or else its own."""
        if self.dp_padding:
            return self.dp_padding
        count, tokens = self.decoded, len(self.token_ids)
        draft_slots = (
            self.lengths[:count] if self.next_draft_slots is None else self.next_draft_slots
        )
        depth = int(draft_slots.max(initial=1)) - 1
        drafting = count * bool(depth), min(depth, self.head_passes)
        return DpPadding(tokens, count < len(self.rows), tokens > count, *drafting)

    def known_drafts(self) -> Ints:
        """[DECODE spans, any width]: the tokens after each span's first, and then UNDRAFTED."""
        lengths = self.lengths[: self.decoded]
        tokens = np.full((len(lengths), lengths.max(initial=1)), UNDRAFTED, np.int32)
        tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = self.token_ids[: lengths.sum()]
        return tokens[:, 1:]


@dataclass(frozen=True, slots=True)
class Masks:
    """The grammars' masks for some reads. Most reads share theirs, so each is held only once."""

    distinct: Ints  # [any, mask_words]
    numbers: Ints  # [reads] index into distinct

    def of(self, reads: NDArray[np.bool_]) -> "Masks":
        return Masks(self.distinct, self.numbers[reads])


@dataclass(frozen=True, slots=True)
class StepResult:
    """One entry per read. The wide arrays are None when no row of the step asked for them."""

    tokens: Ints  # [reads] the sampled token or the target; or NOT_FINITE, REJECTED or UNDRAFTED
    logprobs: Floats  # [reads]
    top_ids: Ints | None = None  # [reads, MAX_TOP_LOGPROBS]; a row's first top_logprobs are set
    top_logprobs: Floats | None = None
    probe_logprobs: Floats | None = None  # [reads, MAX_PROBES]
    graphed: bool = False  # the step ran as a CUDA graph
    busy_seconds: float = 0.0  # the time that the device spent on the step
    # The drafts for `Step.next_draft_slots`, laid out as `Step.known_drafts` returns them.
    next_drafts: Ints | None = None

    @classmethod
    def empty(cls, busy_seconds: float = 0.0) -> "StepResult":
        return cls(no_ints(), np.empty(0, np.float32), busy_seconds=busy_seconds)
