"""Drafts and verifies on a GPU, so that the host can plan the next step without waiting."""

import dataclasses
from functools import partial

import numpy as np
from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.ops.drafts.gpu import Drafts, row_states
from redline.kernels.sampling_rows import Samples
from redline.models.decoder import Decoder
from redline.spec.buckets import buckets
from redline.spec.step import (
    MAX_DRAFTING_ROWS,
    MAX_DRAFTS,
    REJECTED,
    UNDRAFTED,
    Ints,
    SpanKind,
    Step,
    unroll,
)
from redline.worker.config import WorkerConfig
from redline.worker.draft_picks import DraftPicks
from redline.worker.dspark import BlockDrafts
from redline.worker.gpu.graphs import Bucketed
from redline.worker.gpu.sampler import GpuSampler
from redline.worker.state import DeviceState


class GpuSpeculation:
    """Drafts before a step's forward pass and verifies after its sampling, all on the device.

    `GpuWorker` owns it. `worker/cpu/speculation.py` and `worker/cpu/drafters.py` follow the same
    rules, and are easier to read.
    """

    def __init__(
        self, config: WorkerConfig, model: Decoder, runtime: Runtime, state: DeviceState
    ) -> None:
        self._model, self._state, self._sm_count = model, state, runtime.card.sm_count
        self._has_head = model.shape.uses_draft_head
        self._blocks = BlockDrafts(model, state, config.context) if model.shape.dspark else None
        width = config.shape.hidden_width if self._has_head and not self._blocks else 0
        self.drafts = Drafts(runtime, state.tables, config.step_tokens, width, model.hidden_dtype)
        sizes = buckets(min(config.rows, MAX_DRAFTING_ROWS))
        self._picks = DraftPicks(model, state.caches, sizes[-1])
        run_head = self._run_block if self._blocks else self._run_head
        self._head = Bucketed(sizes if self._has_head else (), run_head)
        # A head that shares its picks needs other graphs for the passes after the first.
        shares = self._has_head and self._picks.shared
        self._later = Bucketed(sizes if shares else (), partial(self._run_head, reused=True))
        self._ngram = Bucketed(sizes, self.drafts.ngram)
        self.drafting = [*self._head, *self._later, *self._ngram]
        self._sampler = GpuSampler(model, runtime, state)
        self._samples = Samples.empty(sizes[-1], model.kernels.device)

    def draft(self, step: Step) -> Ints:
        """Queues the drafting, before the forward pass. Returns the DECODE spans' lengths."""
        count = step.decoded
        rows, draft_slots = step.rows[:count], step.lengths[:count]
        decoded = int(draft_slots.sum())
        known = len(step.token_ids) - decoded
        if self._has_head and known:
            followers = np.roll(step.token_ids[decoded:], -1)
            followers[np.cumsum(step.lengths[count:]) - 1] = step.followers
            replayed = step.lengths[step.kinds == SpanKind.REPLAY].sum()  # they follow the prompts
            self._state.upload_into(self.drafts.next_tokens, np.roll(followers, -replayed))
        if step.accepted is not None:
            self._load_from_scheduler(step, step.accepted)
        elif self._run_drafter(step, draft_slots, step.starts[:count], known):
            return draft_slots
        self._state.upload_into(
            self.drafts.plan, self.drafts.describe(rows, draft_slots, known, None)
        )
        return draft_slots

    def draft_for_next_step(self, step: Step, draft_slots: Ints) -> None:
        """A pipeline's last stage drafts after `verify`, and leaves the drafts in `row_states`."""
        self._run_drafter(step, draft_slots, (step.starts + step.lengths)[: len(draft_slots)], 0)

    def _run_drafter(self, step: Step, draft_slots: Ints, latest: Ints, known: int) -> bool:
        """Returns whether `drafts.plan` now describes the step's DECODE spans.

        `latest` is an upper bound on each row's newest position. `known` counts the other tokens.
        """
        padding, deepest = step.padding, int(draft_slots.max(initial=1)) - 1
        passes = padding.head_passes * self._has_head
        if not passes and not deepest:
            return False
        # With DP attention, a rank without drafts still runs the head's experts for the others.
        count, items = len(draft_slots) * bool(deepest), None
        rows, draft_slots = step.rows[:count], draft_slots[:count]
        if passes:
            size, reach = self._head.covering(padding.drafting_rows).size, latest[:count] - 1
            attention = self._model.attention[-1]
            items = attention.draft_items(size, self._sm_count, rows, reach + draft_slots)
        self._state.upload_into(
            self.drafts.plan, self.drafts.describe(rows, draft_slots, known, items)
        )
        for depth in range(min(passes, 1) if self._blocks else passes):
            head = self._later if depth and self._picks.shared else self._head
            head.covering(padding.drafting_rows).run()
        if deepest > passes:
            self._ngram.covering(count).run()
        return bool(deepest)

    def _load_from_scheduler(self, step: Step, accepted: Ints) -> None:
        """In a pipeline, the rows' positions, last tokens and drafts arrive with the step."""
        count, drafts = len(accepted), step.known_drafts()
        rows, lengths = step.rows[:count], step.lengths[:count]
        states = row_states(step.starts[:count], accepted, lengths - 1, drafts)
        self._state.upload_rows(self.drafts.row_states, rows, states)
        newest = step.token_ids[np.cumsum(lengths) - lengths]
        self._state.upload_rows(self._state.tables.last_tokens, rows, newest)

    def verify(self, batch: Batch, spans: int, hidden: Tensor) -> None:
        """Runs after sampling. The MTP head caches every token; later steps overwrite rejects."""
        self.drafts.verify(spans, hidden)
        if self._has_head:
            followers = self.drafts.next_tokens[: len(hidden)]
            shifted = dataclasses.replace(
                batch, token_ids=followers, tables=self._state.head_tables
            )
            self._model.fill_draft_cache(hidden, shifted, self._state.caches)

    def _run_head(self, spans: int, reused: bool = False) -> None:
        model, kernels, state = self._model, self._model.kernels, self._state
        batch, reads = self.drafts.prepare_mtp_batch(spans, state.head_tables)
        assert self.drafts.last_hidden is not None
        latest = kernels.gather(
            self.drafts.last_hidden, dataclasses.replace(reads, tokens=batch.rows)
        )
        hidden = model.draft(latest, batch, self._picks.caches(slice(spans), reused=reused))
        self._sampler(hidden, reads, self._samples, drafting=True)
        self.drafts.store_drafts(self._samples.tokens, hidden)

    def _run_block(self, spans: int) -> None:
        """DSpark's one pass. It makes all its drafts, and a span takes as many as it has slots."""
        assert self._blocks is not None
        for depth in range(self._blocks.depth):
            batch, reads = self.drafts.prepare_mtp_batch(spans, self._state.head_tables)
            if not depth:
                by_depth = self._blocks.logits(batch.token_ids, reads)
            logits = next(by_depth)
            self._blocks.sample(logits, batch.token_ids, reads, self._samples)
            self.drafts.store_drafts(self._samples.tokens, logits)  # it keeps no hidden state


def read_drafts(states: Ints, rows: Ints, draft_slots: Ints) -> Ints:
    """Returns each span's drafts, and then UNDRAFTED."""
    counts, drafts = states[rows, -MAX_DRAFTS - 1], states[rows, -MAX_DRAFTS:]
    drafts[np.arange(MAX_DRAFTS) >= np.minimum(counts, draft_slots - 1)[:, None]] = UNDRAFTED
    return drafts


def mark_drafts(tokens: Ints, draft_slots: Ints, verdicts: Tensor) -> None:
    """Marks the results of the reads that followed a wrong draft or an empty draft slot."""
    spans, depths = unroll(draft_slots)
    drafted, accepted = verdicts.numpy()[spans].T
    tokens[: len(spans)][depths > accepted] = REJECTED
    tokens[: len(spans)][depths > drafted] = UNDRAFTED
