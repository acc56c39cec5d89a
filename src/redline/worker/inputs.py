"""A step's spans, spelled out token by token."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from redline.spec.step import PAGE_TOKENS, Ints, Step, unroll

# A read is a token whose logits are needed. Taking this many at a time bounds the logits' memory.
READ_TILE = 256


def slots_of(pages: Ints, rows: Ints, positions: Ints) -> Ints:
    return pages[rows, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS


@dataclass(frozen=True)
class StepInputs:
    tokens: Ints  # [4, tokens] id, row, position, slot: as in `Batch`
    reads: Ints  # [4, reads] token, row, position, target: as in `LogitsIndices`

    @classmethod
    def of(cls, step: Step, pages: Ints) -> "StepInputs":
        spans, offsets = unroll(step.lengths)
        rows, positions = step.rows[spans], step.starts[spans] + offsets
        slots, read = slots_of(pages, rows, positions), step.read_tokens
        return cls(
            np.stack([step.token_ids, rows, positions, slots], dtype=np.int32),
            np.stack([read, rows[read], positions[read], step.read_targets], dtype=np.int32),
        )

    def read_tiles(self) -> Iterator[tuple[slice, Ints]]:
        for first in range(0, self.reads.shape[1], READ_TILE):
            tile = self.reads[:, first : first + READ_TILE]
            yield slice(first, first + tile.shape[1]), tile
