"""What the scheduler asks of a worker in one step, and what comes back."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from redline.spec.sampling import Sampling

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

PAGE_TOKENS = 64  # also the grid on which prompts are cut into chunks
FEEDBACK = -1  # as an input token: the one last sampled for this row, which the device holds
SAMPLE = -1  # as a read's target: draw a token rather than score a given one
NOT_FINITE = -1  # as a result token: the logits held NaN or infinity
REJECTED = -2  # as a result token: this read followed a wrong draft
UNDRAFTED = -3  # as a result token: the worker had no draft for this place
MAX_DRAFTS = 16
MAX_DRAFTING_ROWS = 256  # a larger batch is bound by arithmetic, where drafts cannot pay
# For NGRAM. A shorter repeat is mostly chance, and a longer one makes the next token no surer.
SHORTEST_MATCH, LONGEST_MATCH = 2, 12


def no_ints() -> Ints:
    return np.empty(0, np.int32)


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
class Step:
    """Spans of consecutive positions, laid end to end, with the PREFILL spans last.

    A row may have one PREFILL span and one other. Every span's keys and values are stored before
    any span attends. The worker applies `admissions` and `new_pages` before it runs the step.

    A DECODE span longer than one leaves room for drafts, which the worker makes and verifies.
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
    # The reads that draw for a request with a grammar, rising. Their masks depend on the step
    # before and on this one's drafts, so the worker is given them while the forward pass runs.
    masked_reads: Ints = field(default_factory=no_ints)


@dataclass(frozen=True, slots=True)
class StepResult:
    """One entry per read. The wide arrays are None when no row of the step asked for them."""

    tokens: Ints  # [reads] the sampled token or the target; or NOT_FINITE, REJECTED or UNDRAFTED
    logprobs: Floats  # [reads]
    top_ids: Ints | None = None  # [reads, MAX_TOP_LOGPROBS]; a row's first top_logprobs are set
    top_logprobs: Floats | None = None
    probe_logprobs: Floats | None = None  # [reads, MAX_PROBES]
    graphed: bool = False  # the step ran as a CUDA graph
    busy_seconds: float = 0.0  # that the device spent on it
