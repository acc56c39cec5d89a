"""Keeps a pipeline's stages busy, and carries what the last one samples back to the first."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from redline.scheduler.plan import Plan
from redline.scheduler.rows import Indices, Rows
from redline.spec.step import PAGE_TOKENS, UNDRAFTED, Ints, StepResult


class Pipeline:
    """Divides the decoding rows into one micro-batch for each stage, for the scheduler.

    More batches would read the weights more often for the same tokens. A prompt's chunks need no
    results, so they follow each other straight in.
    """

    def __init__(self, rows: Rows, stages: int, drafts: int) -> None:
        self._rows, self._stages = rows, stages
        self._drafts = np.full((len(rows.ids), drafts), UNDRAFTED, np.int32)
        self._accepted = np.zeros(len(rows.ids), np.int32)

    def enter(self, row: int) -> None:
        self._drafts[row], self._accepted[row] = UNDRAFTED, 0

    def next_batch(self, decoding: Indices, in_flight: Sequence[Plan]) -> Indices:
        """Picks the rows that have waited longest, among those whose last token has come back."""
        if sum(len(plan.decoded) > 0 for plan in in_flight) >= self._stages:
            return decoding[:0]
        last_steps = self._rows.last_step
        back = decoding[last_steps[decoding] < in_flight[0].number] if in_flight else decoding
        return self._rows.longest_waiting(back, -(-len(decoding) // self._stages))

    def drafted(self, rows: Indices) -> Ints:
        return np.count_nonzero(self._drafts[rows] != UNDRAFTED, axis=1).astype(np.int32)

    def add_decode_tokens(self, plan: Plan, next_drafts: Ints) -> None:
        """Writes the DECODE spans' tokens and drafts into the step, after `Plan.seal`."""
        rows, decoded = self._rows, plan.decoded
        tokens = np.column_stack([rows.newest(decoded), self._drafts[decoded]])
        known = tokens[np.arange(tokens.shape[1]) < plan.decoded_lengths[:, None]]
        plan.step.token_ids[: len(known)] = known
        if self._drafts.size:
            reach = np.minimum(rows.page_count[decoded] * PAGE_TOKENS, rows.limit[decoded])
            draft_slots = np.minimum(reach - rows.planned[decoded], 1 + next_drafts)
            accepted = self._accepted[decoded]
            plan.step = dataclasses.replace(
                plan.step, accepted=accepted, next_draft_slots=draft_slots
            )

    def keep(self, rows: Indices, spans: np.ndarray, accepted: Ints, result: StepResult) -> None:
        """Keeps the next drafts of `rows`, which hold the DECODE `spans` that still run."""
        assert result.next_drafts is not None
        drafts = result.next_drafts[spans, : self._drafts.shape[1]]
        self._drafts[rows], self._accepted[rows] = UNDRAFTED, accepted[spans]
        self._drafts[rows, : drafts.shape[1]] = drafts
