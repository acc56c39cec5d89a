"""Fills a step's draft slots on the CPU, and then decides which drafts are accepted."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from redline.models.decoder import Decoder
from redline.spec.step import REJECTED, SAMPLE, UNDRAFTED, Ints, SpanKind, Step, StepResult, unroll
from redline.worker.cpu.drafters import DSparkDrafter, HeadDrafter, NgramDrafter
from redline.worker.inputs import StepInputs
from redline.worker.state import DeviceState


class Speculation:
    """A draft is accepted only if the model samples that token, so the output never changes."""

    def __init__(self, model: Decoder, state: DeviceState, context: int) -> None:
        self._head: HeadDrafter | None = None
        if model.shape.dspark:
            self._head = DSparkDrafter(model, state, context)
        elif model.shape.uses_draft_head:
            self._head = HeadDrafter(model, state)
        self._ngram = NgramDrafter(state)
        self._last_tokens = last_tokens = state.tables.last_tokens.numpy()
        self._positions = np.zeros_like(last_tokens)  # by row: that of its last sampled token
        self.accepted = np.zeros_like(last_tokens)  # by row: how many of its last drafts

    def draft(self, planned: Step) -> Step:
        """Returns the step as it will run: at true positions, with drafts and no unused slots."""
        self.accepted[[admission.row for admission in planned.admissions]] = 0
        count = planned.decoded
        rows, slots = planned.rows[:count], planned.lengths[:count]
        if planned.accepted is not None:
            self.accepted[rows] = planned.accepted
            return planned
        starts, lengths = planned.starts.copy(), planned.lengths.copy()
        starts[:count] = self._positions[rows]
        drafts = self._propose(planned, slots)
        tokens = np.column_stack([self._last_tokens[rows], drafts])
        lengths[:count] = np.count_nonzero(tokens != UNDRAFTED, axis=1)
        ids, reserved = tokens[tokens != UNDRAFTED], int(slots.sum())
        other_reads = planned.read_tokens[reserved:] - (reserved - len(ids))
        return dataclasses.replace(
            planned,
            starts=starts,
            lengths=lengths,
            token_ids=np.concatenate([ids, planned.token_ids[reserved:]]),
            read_tokens=np.concatenate([np.arange(len(ids), dtype=np.int32), other_reads]),
            read_targets=planned.read_targets[reserved - len(ids) :],
        )

    def verify(
        self, planned: Step, step: Step, inputs: StepInputs, hidden: Tensor, result: StepResult
    ) -> StepResult:
        """Accepts drafts, and returns the result of `step` with the reads of `planned`."""
        ids, rows, positions, _ = inputs.tokens
        count = step.decoded
        spans, offsets = unroll(step.lengths[:count])
        decoded, ends = len(spans), np.cumsum(step.lengths)
        wrong = np.cumsum((offsets > 0) & (ids[:decoded] != np.roll(result.tokens[:decoded], 1)))
        is_kept = np.ones(len(ids), np.bool_)
        is_kept[:decoded] = wrong == wrong[np.arange(decoded) - offsets]
        self.accepted[step.rows[:count]] = np.bincount(spans, is_kept[:decoded], count) - 1

        followers = np.roll(ids, -1)
        followers[ends[count:] - 1] = step.followers
        sampling = (step.read_targets == SAMPLE) & is_kept[step.read_tokens]
        sampled_at, sampled = step.read_tokens[sampling], np.maximum(result.tokens[sampling], 0)
        followers[sampled_at] = sampled
        self._last_tokens[rows[sampled_at]] = sampled  # NumPy keeps a row's last
        self._positions[rows[sampled_at]] = positions[sampled_at] + 1
        if self._head:
            settled = torch.from_numpy(hidden.numpy()[is_kept])
            self._head.observe(settled, rows[is_kept], positions[is_kept], followers[is_kept])

        result.tokens[:decoded][~is_kept[:decoded]] = REJECTED
        if step.next_draft_slots is not None:
            return dataclasses.replace(
                result, next_drafts=self._propose(step, step.next_draft_slots)
            )
        return _as_planned(result, reads_kept(planned, step))

    def _propose(self, step: Step, draft_slots: Ints) -> Ints:
        rows, counts = step.rows[: len(draft_slots)], np.maximum(draft_slots - 1, 0)
        positions, passes = self._positions[rows], step.padding.head_passes
        drafts = np.full((len(rows), max(counts.max(initial=0), passes)), UNDRAFTED, np.int32)
        if self._head:  # it runs even without rows, for the DP ranks that share its experts
            drafts[:, :passes] = self._head.propose(rows, positions, counts, passes)
        self._ngram.overwrite(drafts, rows, positions, counts)
        return drafts


def reads_kept(planned: Step, step: Step) -> np.ndarray:
    """Which of the planned reads the step still has, now that its drafts are made."""
    owners, depths = unroll(planned.lengths[planned.kinds == SpanKind.DECODE])
    kept = np.ones(len(planned.read_tokens), np.bool_)
    kept[: len(owners)] = depths < step.lengths[owners]
    return kept


def _as_planned(result: StepResult, ran: np.ndarray) -> StepResult:
    """Gives the result an entry for each planned read. Those that never ran are UNDRAFTED."""
    arrays = {}
    for field in dataclasses.fields(result):
        if isinstance(values := getattr(result, field.name), np.ndarray):
            arrays[field.name] = np.full((len(ran), *values.shape[1:]), UNDRAFTED, values.dtype)
            arrays[field.name][ran] = values
    return dataclasses.replace(result, **arrays)  # type: ignore[arg-type]
