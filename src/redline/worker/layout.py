"""Where a step's description sits in the one buffer that is copied to the GPU."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from redline.kernels.attention import work
from redline.kernels.batch import AttentionWork, Batch, Reads, Tables
from redline.spec.step import Ints, SpanKind, Step
from redline.worker.inputs import READ_TILE, StepInputs

# The buffer starts with one tile of reads: its count, padded to 16 bytes, and its four columns.
READ_WORDS = 4 + 4 * READ_TILE


def view_reads(buffer: Tensor, size: int) -> Reads:
    return Reads(buffer[:1], *buffer[4:READ_WORDS].view(4, READ_TILE)[:, :size])


def write_reads(words: Ints, tile: Ints) -> None:
    words[0] = tile.shape[1]
    words[4:READ_WORDS].reshape(4, READ_TILE)[:, : tile.shape[1]] = tile


@dataclass(frozen=True)
class BatchLayout:
    """After the reads: three counts, four token columns, and the two attention work lists.

    The longest list comes last, so that only its used part has to be copied.
    """

    tokens: int  # the bucket
    prefill: bool  # the step may hold prompt or replayed tokens
    rows: int
    group: int  # query heads per key head
    width: int  # attention items that the card runs at a time

    @cached_property
    def _starts(self) -> list[int]:
        items = work.max_prefill_items(self.tokens, self.rows, self.group) if self.prefill else 0
        sizes = [4, 4 * self.tokens, items * work.PREFILL_WORDS]
        sizes.append(work.max_decode_items(self.tokens) * work.DECODE_WORDS)
        return np.cumsum([READ_WORDS, *sizes]).tolist()

    @property
    def words(self) -> int:
        return self._starts[-1]

    def view(self, buffer: Tensor, tables: Tables) -> Batch:
        _, counts, columns, prefill, decode, _ = buffer.tensor_split(self._starts)
        lists = AttentionWork(
            decode.view(-1, work.DECODE_WORDS),
            counts[1:2],
            prefill.view(-1, work.PREFILL_WORDS) if self.prefill else None,
            counts[2:3],
        )
        ids, rows, positions, slots = columns.view(4, -1)
        return Batch(counts[:1], ids, rows, positions, slots, tables, lists, not self.prefill)

    def write(self, words: Ints, step: Step, inputs: StepInputs) -> int:
        """Returns how many words must be copied."""
        _, counts, columns, prefill_words, decode_words, _ = np.split(words, self._starts)
        _, rows, positions, _ = inputs.tokens
        prompts = step.kinds == SpanKind.PREFILL
        generated = len(rows) - int(step.lengths[prompts].sum())
        # A replayed token may read what this very step writes, for its own row or a shared prefix.
        decoding = np.repeat(step.kinds == SpanKind.DECODE, step.lengths)
        settled = np.where(decoding, np.repeat(step.starts, step.lengths), 0)
        decode = work.decode_items(
            rows[:generated], positions[:generated], settled[:generated], self.width
        )
        counts[:3] = len(rows), len(decode), 0
        columns.reshape(4, -1)[:, : len(rows)] = inputs.tokens
        decode_words[: decode.size] = decode.ravel()
        if self.prefill:
            spans = step.rows[prompts], step.starts[prompts], step.lengths[prompts]
            prefill = work.prefill_items(generated, *spans, self.group)
            counts[2] = len(prefill)
            prefill_words[: prefill.size] = prefill.ravel()
        return self._starts[-2] + decode.size
