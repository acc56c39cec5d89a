"""Where a step's description sits in the one buffer that is copied to the GPU.

There, a step's DECODE spans come last, so that speculation can shorten them and move nothing else.
"""

import dataclasses
from collections.abc import Iterable
from enum import Enum

import numpy as np
from torch import Tensor

from redline.kernels.batch import AttentionWork, Batch, LogitsIndices, StateLists, Tables
from redline.kernels.ops.attention import work
from redline.kernels.ops.delta import work as delta
from redline.spec.shape import ModelShape
from redline.spec.step import Ints, SpanKind, Step, unroll
from redline.worker.inputs import READ_TILE, StepInputs

# The buffer starts with one tile of reads: its count, padded to 16 bytes, and its four columns.
READ_WORDS = 4 + 4 * READ_TILE
_COUNT_WORDS = 8


def view_reads(buffer: Tensor, size: int) -> LogitsIndices:
    return LogitsIndices(buffer[:1], *buffer[4:READ_WORDS].view(4, READ_TILE)[:, :size])


def write_reads(words: Ints, tile: Ints) -> None:
    words[0] = tile.shape[1]
    words[4:READ_WORDS].reshape(4, READ_TILE)[:, : tile.shape[1]] = tile


def decoded_last(step: Step, inputs: StepInputs) -> tuple[StepInputs, Ints]:
    """The inputs in the GPU's order, and each span's first token. The reads keep their order."""
    firsts, tokens = np.cumsum(step.lengths, dtype=np.int32) - step.lengths, len(step.token_ids)
    decoded = int(step.lengths[step.kinds == SpanKind.DECODE].sum())
    if decoded in (0, tokens):
        return inputs, firsts
    reads = np.vstack([(inputs.reads[0] - decoded) % tokens, inputs.reads[1:]])
    return StepInputs(np.roll(inputs.tokens, -decoded, 1), reads), (firsts - decoded) % tokens


class BatchKind(Enum):
    """The most that a step may hold. Each needs more launches than the one before."""

    ONE_EACH = 0  # a generated token for each request
    DRAFTS = 1
    PROMPTS = 2  # or replayed tokens

    @classmethod
    def of(cls, step: Step) -> "BatchKind":
        pace = step.pace
        return cls.PROMPTS if pace.has_prompts else cls.DRAFTS if pace.has_drafts else cls.ONE_EACH


class BatchLayout:
    """After the reads: the counts, four token columns, and the kernels' work lists.

    The longest list comes last, so that only its used part has to be copied.
    """

    def __init__(
        self, tokens: int, holds: BatchKind, rows: int, shape: ModelShape, sm_count: int
    ) -> None:
        self.tokens, self.holds, self.spans = tokens, holds, min(tokens, rows)
        self._group, self._recurrent = shape.heads // shape.kv_heads, bool(shape.delta_layers)
        self._drafts, self._listed = shape.drafts, not shape.indexer  # sparse attention needs none
        heads = shape.heads, shape.kv_heads, shape.head_dim
        self._width = work.decode_width(sm_count, tokens, *heads)
        sizes: dict[str, tuple[int, int]] = {}  # of each list: its entries, and their words
        if self._recurrent:
            sizes["runs"] = self.spans, delta.RUN_WORDS
        if holds == BatchKind.PROMPTS and self._listed:
            sizes["prefill"] = work.max_prefill_items(tokens, rows, self._group), work.PREFILL_WORDS
            if self._recurrent:
                sizes["chunks"] = delta.max_chunks(tokens, rows), delta.CHUNK_WORDS
                sizes["prompts"] = self.spans, delta.PROMPT_WORDS
        sizes["decode"] = self._listed * work.max_decode_items(tokens), work.DECODE_WORDS

        self.words = READ_WORDS + _COUNT_WORDS + 4 * tokens
        self._columns = slice(READ_WORDS + _COUNT_WORDS, self.words)
        self._lists: dict[str, _List] = {}
        for count, (name, (entries, width)) in enumerate(sizes.items(), READ_WORDS + 1):
            self._lists[name] = _List(count, self.words, entries, width)
            self.words += -(-entries * width // 4) * 4

    def view(self, buffer: Tensor, tables: Tables, arena: Tensor, state_tables: Tensor) -> Batch:
        count = buffer[READ_WORDS:][:1]

        def optional(name: str) -> tuple[Tensor | None, Tensor]:
            return self._lists[name].view(buffer) if name in self._lists else (None, count)

        decode, state = self._lists["decode"].view(buffer), None
        lists = AttentionWork(*decode, *optional("prefill"), self.holds != BatchKind.ONE_EACH)
        if self._recurrent:
            state = StateLists(
                arena,
                self._drafts,
                state_tables,
                *self._lists["runs"].view(buffer),
                *optional("chunks"),
                *optional("prompts"),
            )
        ids, rows, positions, slots = buffer[self._columns].view(4, -1)
        decoding = self.holds != BatchKind.PROMPTS
        return Batch(count, ids, rows, positions, slots, tables, lists, decoding, state)

    def write(
        self,
        words: Ints,
        step: Step,
        inputs: StepInputs,
        firsts: Ints,
        snapshots: Iterable[tuple[int, int, int]] = (),
    ) -> int:
        """Takes what `decoded_last` gave. Returns how many words must be copied."""
        _, rows, positions, _ = inputs.tokens
        words[READ_WORDS] = len(rows)
        words[self._columns].reshape(4, -1)[:, : len(rows)] = inputs.tokens
        if not self._listed:
            return self._lists["decode"].write(words, rows[:0])
        count = np.count_nonzero(step.kinds != SpanKind.PREFILL)
        lengths, decoding = step.lengths[:count], step.kinds[:count] == SpanKind.DECODE
        if self._recurrent:
            settled = np.where(decoding, 1, lengths)
            runs = delta.run_items(firsts[:count], step.rows[:count], lengths, settled)
            self._lists["runs"].write(words, runs)
        if self.holds == BatchKind.PROMPTS:
            prompts = firsts[count:], step.rows[count:], step.starts[count:], step.lengths[count:]
            self._lists["prefill"].write(words, work.prefill_items(*prompts, self._group))
            if self._recurrent:
                lists = delta.chunk_items(*prompts, snapshots)
                for name, items in zip(("chunks", "prompts"), lists, strict=True):
                    self._lists[name].write(words, items)
        # A replayed token may read what this very step writes, for its own row or a shared prefix.
        spans, offsets = unroll(lengths)
        tokens, cached = firsts[spans] + offsets, np.where(decoding, step.starts[:count], 0)[spans]
        decode = work.decode_items(tokens, rows[tokens], positions[tokens], cached, self._width)
        return self._lists["decode"].write(words, decode)


@dataclasses.dataclass(frozen=True)
class _List:
    count: int  # the word that holds it
    start: int
    entries: int
    width: int

    def view(self, buffer: Tensor) -> tuple[Tensor, Tensor]:
        words = buffer[self.start :][: self.entries * self.width]
        return words.view(self.entries, self.width), buffer[self.count :][:1]

    def write(self, words: Ints, items: Ints) -> int:
        words[self.count] = len(items)
        words[self.start :][: items.size] = items.ravel()
        return self.start + items.size
