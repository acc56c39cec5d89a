"""Lays out a step's work on recurrent state."""

import numpy as np
import torch

from redline.kernels.batch import StateWork
from redline.spec.step import Ints, SpanKind, Step, unroll
from redline.worker.inputs import StepInputs
from redline.worker.state import DeviceState


def state_work(
    step: Step, inputs: StepInputs, state: DeviceState, drafts: int, accepted: Ints
) -> StateWork:
    """`accepted` has, by row, the drafts of its last step that the state has yet to take in."""
    _, rows, positions, _ = inputs.tokens
    order = np.lexsort((positions, rows))  # a row's replay lies before its prompt in a step
    owners, places, counts = np.unique(rows[order], return_index=True, return_counts=True)
    spans, offsets = unroll(step.lengths)
    is_settled = (step.kinds[spans] != SpanKind.DECODE) | (offsets == 0)
    settled = np.add.reduceat(is_settled[order], places, dtype=np.int32)
    columns = places, counts, settled, accepted[owners], positions[order[places]]

    saves = np.full(len(rows), -1)
    for number, snapshot in enumerate(step.snapshots, len(owners)):
        saves[(rows == snapshot.row) & (positions == snapshot.tokens - 1)] = number
    tables = np.vstack([state.state_tables.numpy()[owners], *(s.pages for s in step.snapshots)])
    arrays = tables, np.stack(columns, axis=1), order, saves
    return StateWork(
        state.chunks, drafts, *(torch.from_numpy(array.astype(np.int32)) for array in arrays)
    )
