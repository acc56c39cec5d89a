"""Fills a step's room for drafts, and then decides which of them stand."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from redline.spec.step import REJECTED, SAMPLE, UNDRAFTED, Ints, SpanKind, Step, StepResult, unroll
from redline.worker.cpu.drafters import Drafter
from redline.worker.inputs import StepInputs


class Speculation:
    """A draft stands if the model samples that very token, so the output is the same without."""

    def __init__(self, drafter: Drafter, last_tokens: Ints) -> None:
        self._drafter = drafter
        self._last_tokens = last_tokens
        self._positions = np.zeros_like(last_tokens)  # by row, of its last sampled token
        self.accepted = np.zeros_like(last_tokens)  # by row, of its last step's drafts

    def draft(self, planned: Step) -> Step:
        """The step as it will run: at its true positions, with drafts and without unused room."""
        self.accepted[[admission.row for admission in planned.admissions]] = 0
        count = planned.decoded
        rows, room = planned.rows[:count], planned.lengths[:count]
        if planned.accepted is not None:
            self.accepted[rows] = planned.accepted
            return planned
        starts, lengths = planned.starts.copy(), planned.lengths.copy()
        starts[:count] = self._positions[rows]
        drafts = self._propose(planned, room)
        tokens = np.column_stack([self._last_tokens[rows], drafts])
        lengths[:count] = np.count_nonzero(tokens != UNDRAFTED, axis=1)
        ids, reserved = tokens[tokens != UNDRAFTED], int(room.sum())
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
        """Returns the result of `step` as that of `planned`."""
        ids, rows, positions, _ = inputs.tokens
        count = step.decoded
        spans, offsets = unroll(step.lengths[:count])
        decoded, ends = len(spans), np.cumsum(step.lengths)
        wrong = np.cumsum((offsets > 0) & (ids[:decoded] != np.roll(result.tokens[:decoded], 1)))
        stands = np.ones(len(ids), np.bool_)
        stands[:decoded] = wrong == wrong[np.arange(decoded) - offsets]
        self.accepted[step.rows[:count]] = np.bincount(spans, stands[:decoded], count) - 1

        followers = np.roll(ids, -1)
        followers[ends[count:] - 1] = step.followers
        draws = (step.read_targets == SAMPLE) & stands[step.read_tokens]
        drew, drawn = step.read_tokens[draws], np.maximum(result.tokens[draws], 0)
        followers[drew] = drawn
        self._last_tokens[rows[drew]] = drawn  # of a row's several, NumPy keeps the last
        self._positions[rows[drew]] = positions[drew] + 1
        settled = torch.from_numpy(hidden.numpy()[stands])
        self._drafter.observe(settled, rows[stands], positions[stands], followers[stands])

        result.tokens[:decoded][~stands[:decoded]] = REJECTED
        if step.next_draft_slots is not None:
            return dataclasses.replace(
                result, next_drafts=self._propose(step, step.next_draft_slots)
            )
        return _spread(result, reads_kept(planned, step))

    def _propose(self, step: Step, draft_slots: Ints) -> Ints:
        rows, counts = step.rows[: len(draft_slots)], np.maximum(draft_slots - 1, 0)
        return self._drafter.propose(rows, self._positions[rows], counts, step.pace.draft_depth)


def reads_kept(planned: Step, step: Step) -> np.ndarray:
    """Which of the planned reads the step still has, now that its drafts are made."""
    owners, depths = unroll(planned.lengths[planned.kinds == SpanKind.DECODE])
    kept = np.ones(len(planned.read_tokens), np.bool_)
    kept[: len(owners)] = depths < step.lengths[owners]
    return kept


def _spread(result: StepResult, ran: np.ndarray) -> StepResult:
    """With an entry for each planned read. Those that never ran are UNDRAFTED."""
    arrays = {}
    for field in dataclasses.fields(result):
        if isinstance(values := getattr(result, field.name), np.ndarray):
            arrays[field.name] = np.full((len(ran), *values.shape[1:]), UNDRAFTED, values.dtype)
            arrays[field.name][ran] = values
    return dataclasses.replace(result, **arrays)  # type: ignore[arg-type]
