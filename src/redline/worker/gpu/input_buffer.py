"""Where a step's description sits in the one buffer that is copied to the GPU.

In that buffer the PREFILL spans come first, so no token reads what a later one caches. The DECODE
spans come last, so that speculation can shorten them in place.
"""

import dataclasses
from enum import Enum
from typing import NamedTuple

import numpy as np
from torch import Tensor

from redline.kernels.batch import AttentionWork, Batch, LogitsIndices
from redline.kernels.cuda.runtime import Card
from redline.layers.attention.base import Bucket, Spans, StepSpans
from redline.models.decoder import Decoder
from redline.spec.step import Ints, SpanKind, Step
from redline.worker.inputs import READ_TILE, StepInputs
from redline.worker.state import DeviceState

# The buffer starts with one tile of reads: its count, padded to 16 bytes, and its four columns.
READ_WORDS = 4 + 4 * READ_TILE


def view_reads(buffer: Tensor, size: int) -> LogitsIndices:
    return LogitsIndices(buffer[:1], *buffer[4:READ_WORDS].view(4, READ_TILE)[:, :size])


def write_reads(words: Ints, tile: Ints) -> None:
    words[0] = tile.shape[1]
    words[4:READ_WORDS].reshape(4, READ_TILE)[:, : tile.shape[1]] = tile


def decoded_last(step: Step, inputs: StepInputs) -> tuple[StepInputs, Ints]:
    """The inputs in the GPU's order, and each span's first token. The reads keep their order."""
    firsts, tokens = np.cumsum(step.lengths, dtype=np.int32) - step.lengths, len(step.token_ids)
    if step.decoded == len(step.kinds) or step.kinds[0] == SpanKind.PREFILL:
        return inputs, firsts
    order = np.argsort(-np.repeat(step.kinds, step.lengths), kind="stable")
    moved = np.empty(tokens, np.int32)
    moved[order] = np.arange(tokens, dtype=np.int32)
    reads = np.vstack([moved[inputs.reads[0]], inputs.reads[1:]])
    return StepInputs(inputs.tokens.take(order, 1), reads), moved[firsts]


class BatchKind(Enum):
    """What a step may contain. Each kind includes those before it, and needs more launches."""

    DECODE = 0  # one generated token for each request
    DRAFTS = 1  # drafts too, or requests whose attention shares the reads of a prefix
    PROMPTS = 2  # prompt tokens, or generated tokens that are replayed after a preemption

    @classmethod
    def of(cls, step: Step) -> "BatchKind":
        padding = step.padding
        return (
            cls.PROMPTS if padding.has_prompts else cls.DRAFTS if padding.has_drafts else cls.DECODE
        )


class _List(NamedTuple):
    count_at: int  # the index of the word that holds the number of items
    start: int
    most: int  # items
    width: int  # words in an item


class BatchLayout:
    """The buffer's layout for one graph bucket: reads, counts, four token columns and work lists.

    Each attention kind supplies its own work lists. The longest list comes last, so that only its
    used part has to be copied. `only_reads` lets the last layer leave the other tokens' rows wrong.
    """

    def __init__(
        self,
        tokens: int,
        kind: BatchKind,
        card: Card,
        model: Decoder,
        state: DeviceState,
        *,
        only_reads: bool = False,
    ) -> None:
        self.spans, self._state = min(tokens, len(state.pages)), state
        prompts, chained = kind == BatchKind.PROMPTS, kind != BatchKind.DECODE
        gpu = card.sm_count, card.has_wgmma
        self._bucket = Bucket(tokens, self.spans, prompts, chained, *gpu, only_reads)
        by_kind = (each.work_lists(self._bucket, state.memory) for each in model.attention_kinds)
        self._work_lists = list(filter(None, by_kind))
        sizes = [size for lists in self._work_lists for size in lists.sizes.items()]

        # The tokens' count and the range of the prompts' come first, then a constant zero, and then
        # each list's count. All parts start on 16 bytes.
        self._own_words = 3 if prompts and model.shape.fp8_prompts else 1  # in `Batch.count`
        first_column = READ_WORDS + -(-(4 + len(sizes)) // 4) * 4
        self.words = first_column + 4 * tokens
        self._columns, self._lists = slice(first_column, self.words), {}
        sizes.sort(key=lambda size: size[1][0] * size[1][1])
        for count, (name, (most, width)) in enumerate(sizes, READ_WORDS + 4):
            self._lists[name] = _List(count, self.words, most, width)
            self.words += -(-most * width // 4) * 4

    def view(self, buffer: Tensor) -> Batch:
        """The batch that the kernels see. It describes whichever step was last copied in."""
        count, zero = buffer[READ_WORDS:][: self._own_words], buffer[READ_WORDS + 3 :][:1]

        def views(name: str) -> tuple[Tensor | None, Tensor]:
            if name not in self._lists:
                return None, count
            at, start, most, width = self._lists[name]
            return buffer[start:][: most * width].view(most, width), buffer[at:][:1]

        no_work = AttentionWork(buffer[:0], zero, None, count, self._bucket.chained)
        ids, rows, positions, slots = buffer[self._columns].view(4, -1)
        decoding = not self._bucket.has_prompts
        batch = Batch(count, ids, rows, positions, slots, self._state.tables, no_work, decoding)
        if not decoding:  # the prompts' range starts at 0
            batch = dataclasses.replace(batch, prompt_count=buffer[READ_WORDS + 2 :][:1])
        for lists in self._work_lists:
            batch = lists.attach(batch, views)
        return batch

    def write(self, words: Ints, step: Step, inputs: StepInputs, firsts: Ints) -> int:
        """Takes what `decoded_last` gave. Returns how many words must be copied."""
        tokens, used = len(step.token_ids), self._columns.stop
        count = np.count_nonzero(step.kinds != SpanKind.PREFILL)
        start = firsts[count] if count < len(firsts) else 0
        words[READ_WORDS:][:4] = tokens, start, start + step.lengths[count:].sum(), 0
        words[self._columns].reshape(4, -1)[:, :tokens] = inputs.tokens
        if not self._work_lists:
            return used
        columns = firsts, step.rows, step.starts, step.lengths
        spans = StepSpans(
            Spans(*(column[:count] for column in columns)),
            step.kinds[:count] == SpanKind.DECODE,
            Spans(*(column[count:] for column in columns)),
            self._state.snapshot_tables(step),
            inputs.reads[0],
            self._state.pages,
        )
        for lists in self._work_lists:
            for name, items in lists.build(spans).items():
                at, start, _, _ = self._lists[name]
                words[at], words[start : start + items.size] = len(items), items.ravel()
                used = max(used, start + items.size)
        return used
