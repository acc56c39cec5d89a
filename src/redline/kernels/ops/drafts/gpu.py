"""Launches the kernels of speculative decoding. In a step they run in this order:

1. for each of the MTP head's passes: prepare_mtp_batch, the head, store_drafts; and then ngram
2. insert_drafts, then the model
3. for each tile of logits: remap_logits_indices, sampling, store_samples
4. verify
"""

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import AttentionWork, Batch, LogitsIndices, StateLists, Tables
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Argument, Runtime
from redline.kernels.ops.attention import work
from redline.spec.step import (
    COPY_MATCH,
    LONGEST_MATCH,
    MAX_DRAFTING_ROWS,
    MAX_DRAFTS,
    SAMPLE,
    SHORTEST_MATCH,
    Ints,
)

# The sizes of the structs in drafts.cuh, in int32 words.
_HEADER_WORDS, _SPAN_WORDS, _ROW_WORDS, _LOCATION_WORDS = 4, 3, 5 + MAX_DRAFTS, 4


def row_states(positions: Ints, accepted: Ints, counts: Ints, drafts: Ints) -> Ints:
    """Entries for `Drafts.row_states`, for requests whose drafts were made on another GPU."""
    states = np.zeros((len(positions), _ROW_WORDS), np.int32)
    states[:, 0], states[:, 1], states[:, -MAX_DRAFTS - 1] = positions, accepted, counts
    states[:, -MAX_DRAFTS:][:, : drafts.shape[1]] = drafts
    return states


class Drafts:
    """Owns the GPU's state of speculation: each request's true position, drafts and hidden state.

    The host plans a step before it knows how many drafts were accepted, so only this state has the
    true positions. The GPU worker calls these methods inside its graphs. `width` is that of the
    hidden states kept for an MTP head, or 0 without one.
    """

    def __init__(
        self,
        runtime: Runtime,
        tables: Tables,
        tokens: int,
        width: int,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self._runtime, self._tables = runtime, tables
        zeros, (rows, self._pages_per_row) = tables.pages.new_zeros, tables.pages.shape
        items = work.max_decode_items(MAX_DRAFTING_ROWS), work.decode_words(1)
        self._first_item = _HEADER_WORDS + -(-rows // 4) * 4 * _SPAN_WORDS  # aligned to 16 bytes
        # The host uploads the result of `describe` to this buffer.
        self.plan = zeros(self._first_item + items[0] * items[1])
        self.next_tokens = zeros(tokens)  # for each token, the known or sampled token after it
        self.verdicts = zeros(rows, 2)  # for each span, how many drafts were made and accepted
        self.last_hidden = zeros(rows, width, dtype=dtype) if width else None
        self.row_states = zeros(rows, _ROW_WORDS)  # a RowState ends with `drafted` and the drafts
        self._step = self.plan, self.plan[_HEADER_WORDS:], self.row_states
        self._locations = zeros(tokens, _LOCATION_WORDS)
        self._hidden = self.last_hidden, width * dtype.itemsize // 16
        self._head_items, self._head_columns = zeros(items), zeros(7, MAX_DRAFTING_ROWS)
        self._head_columns[5] = torch.arange(MAX_DRAFTING_ROWS)
        self._head_columns[6] = SAMPLE

    def describe(self, rows: Ints, draft_slots: Ints, known: int, head_items: Ints | None) -> Ints:
        """The words to upload to `plan`, for DECODE spans that follow `known` other tokens."""
        spans = np.stack(
            [rows, draft_slots, known + np.cumsum(draft_slots) - draft_slots], 1
        ).ravel()
        words = np.concatenate([(len(rows), known, 0, 0), spans], dtype=np.int32)
        if head_items is None:
            return words
        words[3] = len(head_items)
        return np.concatenate(
            [np.resize(words, self._first_item), head_items], None, dtype=np.int32
        )

    def ngram(self, spans: int) -> None:
        tables = self._tables
        self._launch(
            *("ngram", 1024, spans, *self._step),
            *(tables.pages, tables.history, tables.last_tokens, self._pages_per_row),
            SHORTEST_MATCH=SHORTEST_MATCH,
            LONGEST_MATCH=LONGEST_MATCH,
            COPY_MATCH=COPY_MATCH,
        )

    def prepare_mtp_batch(self, spans: int, tables: Tables) -> tuple[Batch, LogitsIndices]:
        """Prepares one pass of the MTP head. The batch's `rows` also index `last_hidden`."""
        ids, rows, positions, slots, read_positions, order, targets = self._head_columns[:, :spans]
        items = self._head_items[: work.max_decode_items(spans)]
        self._launch(
            *("prepare_mtp_batch", MAX_DRAFTING_ROWS, 1, *self._step),
            *(self._tables.pages, self._tables.last_tokens, self.plan[self._first_item :], items),
            *(ids, rows, positions, slots, read_positions, self._pages_per_row),
            MAX_DRAFTING_ROWS=MAX_DRAFTING_ROWS,
            TOKENS=1,
        )
        count, item_count = self.plan[:1], self.plan[3:4]
        lists = AttentionWork(items, item_count, None, item_count, chained=False)
        batch = Batch(count, ids, rows, positions, slots, tables, lists, decoding=True)
        return batch, LogitsIndices(count, order, rows, read_positions, targets)

    def store_drafts(self, tokens: Tensor, hidden: Tensor) -> None:
        self._launch("store_drafts", 256, len(hidden), *self._step, tokens, hidden, *self._hidden)

    def insert_drafts(self, batch: Batch) -> None:
        assert batch.work is not None
        runs = batch.state.runs if isinstance(batch.state, StateLists) else None
        self._launch(
            *("insert_drafts", 1024, 1, *self._step, self._locations),
            *(self._tables.pages, self._tables.last_tokens),
            *(batch.count, batch.token_ids, batch.rows, batch.positions, batch.slots),
            *(batch.work.decode, batch.work.decode_count, runs, self._pages_per_row),
            TOKENS=max(1, work.places_in(batch.work.decode.shape[-1])),
        )

    def remap_logits_indices(self, reads: LogitsIndices) -> None:
        columns = reads.count, reads.tokens, reads.positions, reads.targets
        self._launch("remap_logits_indices", 256, 1, self.plan, self._locations, *columns)

    def store_samples(self, reads: LogitsIndices, sampled: Tensor, hidden: Tensor) -> None:
        header, _, rows = self._step
        self._launch(
            *("store_samples", 256, len(reads.tokens), header, rows),
            *(reads.count, reads.tokens, reads.rows, reads.positions, reads.targets),
            *(sampled, self.next_tokens, hidden, *self._hidden),
        )

    def verify(self, spans: int, hidden: Tensor) -> None:
        results = self.next_tokens, self._tables.last_tokens, self.verdicts
        self._launch("verify", 256, spans, *self._step, *results, hidden, *self._hidden)

    def _launch(
        self, name: str, threads: int, blocks: int, *arguments: Argument, **defines: int
    ) -> None:
        build = kernel(f"ops/drafts/{name}.cu", threads, MAX_DRAFTS=MAX_DRAFTS, **defines)
        self._runtime.launch(build, blocks, *arguments)
