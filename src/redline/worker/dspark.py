"""One pass of DSpark's drafter, on either device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from redline.kernels.batch import Batch, LogitsIndices, Tables
from redline.kernels.sampling_rows import Samples
from redline.models.decoder import Decoder
from redline.models.dspark import DSparkDecoder
from redline.spec.step import PAGE_TOKENS
from redline.worker.inputs import READ_TILE
from redline.worker.state import DeviceState


class BlockDrafts:
    """Runs a block for each request, and then samples its drafts one position after another.

    A block is never cached, and may reach past the pages that its request has. Kernels find a
    batch's tokens by their slots, so a block gets those of a table in which row r has only page r.
    """

    def __init__(self, model: Decoder, state: DeviceState, context: int) -> None:
        assert isinstance(model, DSparkDecoder) and model.shape.dspark is not None
        self._model, self._state, self._spec = model, state, model.shape.dspark
        self.depth = min(self._spec.block_size, model.shape.drafts)  # the most drafts of a block
        pages, self._last_position = state.tables.pages, context - 1
        rows = torch.arange(len(pages), dtype=pages.dtype, device=pages.device)
        own_pages = rows[:, None].expand_as(pages).contiguous()
        self._tables = Tables(own_pages, pages.new_zeros(len(pages), PAGE_TOKENS), rows * 0)
        self._offsets = torch.arange(self._spec.block_size, dtype=pages.dtype, device=pages.device)

    def logits(self, ids: Tensor, reads: LogitsIndices) -> Iterator[Tensor]:
        """The logits at each position of the blocks that start with `ids`, at `reads.positions`."""
        model, size, batch = self._model, self._spec.block_size, self._batch(ids, reads)
        hidden = model.draft_block(batch, self._state.caches)
        if len(hidden) <= READ_TILE:  # the head's weights are read once, unless memory forbids it
            return iter(model.logits(hidden, batch.count).unflatten(0, (-1, size)).unbind(1))
        return (model.logits(hidden[offset::size], reads.count) for offset in range(size))

    def sample(self, logits: Tensor, previous: Tensor, reads: LogitsIndices, out: Samples) -> None:
        """A draft is sampled with the same noise as the token that verifies it."""
        model, state = self._model, self._state
        corrected = model.with_bigrams(logits, previous, reads.count)
        model.kernels.sample(
            corrected, model.shape.logits_divisor, state.sampling, reads, state.draft_tables, out
        )

    def _batch(self, ids: Tensor, reads: LogitsIndices) -> Batch:
        size = self._spec.block_size
        # A GPU's kernels read the count before they wait, so it is written before all the rest.
        count = reads.count * size
        rows = reads.rows.repeat_interleave(size)
        positions = (reads.positions[:, None] + self._offsets).clamp(max=self._last_position)
        slots = reads.rows[:, None] * PAGE_TOKENS + positions % PAGE_TOKENS
        token_ids = torch.where(self._offsets == 0, ids[:, None], self._spec.noise_token)
        columns = token_ids.flatten(), rows, positions.flatten(), slots.flatten()
        return Batch(count, *columns, self._tables, decoding=True, block=size)
