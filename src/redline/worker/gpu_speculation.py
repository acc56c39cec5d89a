"""Drafts and verifies on a GPU, so that the host can plan the next step without waiting."""

import dataclasses

import numpy as np
from torch import Tensor

from redline.kernels.attention import work
from redline.kernels.batch import Batch
from redline.kernels.drafts.gpu import Drafts
from redline.kernels.gpu import GpuKernels
from redline.kernels.sampling.rows import Samples
from redline.models.load import Model
from redline.spec.step import (
    MAX_DRAFTING_ROWS,
    MAX_DRAFTS,
    REJECTED,
    UNDRAFTED,
    Ints,
    SpanKind,
    Step,
)
from redline.worker.config import WorkerConfig
from redline.worker.gpu_graphs import Bucketed, buckets
from redline.worker.head import draw_tokens
from redline.worker.state import DeviceState


class GpuSpeculation:
    """The rules are those of `speculation.py` and `drafters.py`."""

    def __init__(
        self, config: WorkerConfig, model: Model, kernels: GpuKernels, state: DeviceState
    ) -> None:
        self._model, self._kernels, self._state, self._shape = model, kernels, state, config.shape
        self._has_head = config.shape.uses_draft_head
        width = config.shape.residual_width if self._has_head else 0
        self.drafts = Drafts(
            kernels.runtime, state.tables, config.step_tokens, width, model.hidden_dtype
        )
        sizes = buckets(min(config.rows, MAX_DRAFTING_ROWS))
        self.drafting = Bucketed(sizes, self._run_head if self._has_head else self.drafts.ngram)
        self._samples = Samples.empty(sizes[-1], kernels.device)

    def draft(self, step: Step) -> Ints:
        """Call it before the forward pass. Returns the lengths of the step's DECODE spans."""
        count = int(np.count_nonzero(step.kinds == SpanKind.DECODE))
        rows, rooms = step.rows[:count], step.lengths[:count]
        decoded, depth = int(rooms.sum()), int(rooms.max(initial=1)) - 1
        known, items = len(step.token_ids) - decoded, None
        if self._has_head and known:
            followers = np.roll(step.token_ids[decoded:], -1)
            followers[np.cumsum(step.lengths[count:]) - 1] = step.followers
            self._state.upload_into(self.drafts.followers, followers)
        if self._has_head and depth:
            shape, size = self._shape, self.drafting.holding(count).size
            heads = shape.heads, shape.kv_heads, shape.head_dim
            width = work.decode_width(self._kernels.runtime.card.processors, size, *heads)
            latest = step.starts[:count] + rooms - 1  # that any pass can reach
            items = work.decode_items(np.arange(count, dtype=np.int32), rows, latest, latest, width)
        self._state.upload_into(self.drafts.plan, self.drafts.describe(rows, rooms, known, items))
        for _ in range(depth if self._has_head else min(depth, 1)):
            self.drafting.holding(count).run()
        return rooms

    def verify(self, batch: Batch, spans: int, hidden: Tensor) -> None:
        """After the last draw. The head caches every token; later steps overwrite the rejected."""
        self.drafts.verify(spans, hidden)
        if self._has_head:
            followers = self.drafts.followers[: len(hidden)]
            shifted = dataclasses.replace(
                batch, token_ids=followers, tables=self._state.head_tables
            )
            self._model.remember(hidden, shifted, self._state.caches)

    def _run_head(self, spans: int) -> None:
        model, kernels, state = self._model, self._kernels, self._state
        batch, reads = self.drafts.aim_head(spans, state.head_tables)
        assert self.drafts.latest is not None
        latest = kernels.gather(self.drafts.latest, dataclasses.replace(reads, tokens=batch.rows))
        hidden = model.draft(latest, batch, state.caches)
        draw_tokens(model, kernels, state, hidden, reads, self._samples, drafting=True)
        self.drafts.keep_drafts(self._samples.tokens, hidden)


def read_drafts(row_states: Ints, rows: Ints, rooms: Ints) -> Ints:
    """Each span's drafts, and then UNDRAFTED."""
    counts, drafts = row_states[rows, -MAX_DRAFTS - 1], row_states[rows, -MAX_DRAFTS:]
    drafts[np.arange(MAX_DRAFTS) >= np.minimum(counts, rooms - 1)[:, None]] = UNDRAFTED
    return drafts


def mark_drafts(tokens: Ints, rooms: Ints, verdicts: Tensor) -> None:
    """Marks the results of the reads that followed a wrong draft, or none."""
    spans, depths = work.runs(rooms)
    drafted, accepted = verdicts.numpy()[spans].T
    tokens[: len(spans)][depths > accepted] = REJECTED
    tokens[: len(spans)][depths > drafted] = UNDRAFTED
