"""What a worker keeps on its device between steps: the cache, and each request's row."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import Arena, Tables
from redline.kernels.sampling_rows import ROW_WORDS, encode_row, needs_all_logits
from redline.layers.attention.base import CacheMemory
from redline.models.decoder import Decoder
from redline.spec.sampling import mask_words
from redline.spec.step import PAGE_TOKENS, Ints, Masks, Step
from redline.worker.config import WorkerConfig
from redline.worker.images import ImageState
from redline.worker.inputs import READ_TILE

_CACHE_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
}


class DeviceState:
    """The cache, and the tables that say which pages and sampling parameters each row has.

    A worker owns it, and applies each step's changes with `update` before it runs the step. The
    tensors never move, because CUDA graphs hold their addresses.
    """

    def __init__(self, config: WorkerConfig, model: Decoder) -> None:
        shape, device = model.shape, model.kernels.device
        self._device = device

        def zeros(*size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        self.pages = np.zeros((config.rows, -(-config.context // PAGE_TOKENS)), np.int32)
        vision = shape.loaded_vision
        self.images = ImageState(vision, config, model, self._upload) if vision else None
        self.tables = Tables(
            pages=zeros(*self.pages.shape),
            history=zeros(config.pages, PAGE_TOKENS),
            last_tokens=zeros(config.rows),
            images=self.images.tables if self.images else None,
        )
        if shape.uses_draft_head:
            # Embedding writes `history`, and sampling writes `last_tokens`. The MTP head embeds
            # each token one position early and samples drafts, so it writes to copies.
            history, last_tokens = zeros(config.pages, PAGE_TOKENS), zeros(config.rows)
            images = self.tables.images and dataclasses.replace(self.tables.images, features=None)
            self.head_tables = dataclasses.replace(self.tables, history=history, images=images)
            self.draft_tables = dataclasses.replace(self.tables, last_tokens=last_tokens)
        # Lists of state pages: one for each row, and then one for each snapshot of this step.
        self.state_tables = zeros(
            config.rows + config.step_tokens // PAGE_TOKENS, config.state_pages
        )
        self.sampling = zeros(config.rows, ROW_WORDS)
        self.masks = zeros(
            min(READ_TILE, config.step_tokens), mask_words(shape.vocab)
        )  # grammar masks
        self.scored = np.zeros(config.rows, np.bool_)  # the row wants top logprobs or probes
        self.needs_all_logits = np.zeros(config.rows, np.bool_)

        # The cache is not cleared: no kernel reads a position before it is written.
        layout = shape.cache_layout(config.cache_dtype)
        size = layout.chunks, config.pages, layout.chunk_bytes
        data = torch.empty(size, dtype=torch.uint8, device=device)
        snapshots = zeros(len(self.state_tables) - config.rows, 3)
        arena = Arena(data[-1], self.state_tables, snapshots, zeros(1))
        dtype = _CACHE_DTYPES[config.cache_dtype]
        self.memory = CacheMemory(layout, dtype, shape.drafts, data.view(torch.float32), arena)
        self.caches = model.cache_views(self.memory)

    @property
    def page_pools(self) -> list[Tensor]:
        """All that must be copied to move a page. Each is contiguous, and [chunks, pages, any]."""
        return [self.memory.chunks, self.tables.history[None]]

    def update(self, step: Step) -> None:
        """Applies a step's admissions and new pages, in stream order and without waiting."""
        if step.admissions:
            rows = np.array([admission.row for admission in step.admissions], np.int32)
            records = [encode_row(a.sampling, a.prompt_length) for a in step.admissions]
            self.sampling[self._upload(rows)] = self._upload(np.stack(records))
            self.scored[rows] = [
                bool(a.sampling.top_logprobs or a.sampling.probe_ids) for a in step.admissions
            ]
            self.needs_all_logits[rows] = [needs_all_logits(a.sampling) for a in step.admissions]
            if self.images:
                self.images.admit(step)
        if self.state_tables.numel() and (step.admissions or step.snapshots):
            self._update_state(step)
        if self.memory.layout.has_rings:
            due = np.array(self.snapshot_tables(step), np.int32).reshape(-1, 3)
            self.upload_into(self.memory.arena.snapshots, due)
            self.upload_into(self.memory.arena.snapshot_count, np.array([len(due)], np.int32))
        if len(step.new_pages):
            rows, indices, pages = step.new_pages.T
            self.pages[rows, indices] = pages
            flat, values = self._upload(np.stack([rows * self.pages.shape[1] + indices, pages]))
            self.tables.pages.view(-1)[flat] = values

    def set_masks(self, tile: slice, reads: Ints, masks: Masks) -> None:
        """Uploads the masks of those `reads` that are in the tile to be sampled. `reads` ascend."""
        first, stop = np.searchsorted(reads, (tile.start, tile.stop))
        if first < stop:
            used, numbers = np.unique(masks.numbers[first:stop], return_inverse=True)
            columns = np.stack([reads[first:stop] - tile.start, numbers], dtype=np.int32)
            in_tile, sources = self._upload(columns)
            self.masks[in_tile] = self._upload(masks.distinct[used])[sources]

    def snapshot_tables(self, step: Step) -> list[tuple[int, int, int]]:
        """For each snapshot: its row, the tokens before it, and its index in `state_tables`."""
        numbered = enumerate(step.snapshots, len(self.pages))
        return [(snapshot.row, snapshot.tokens, table) for table, snapshot in numbered]

    def _update_state(self, step: Step) -> None:
        tables = [each.row for each in step.admissions]
        tables += [table for _, _, table in self.snapshot_tables(step)]
        pages = [each.state_pages for each in step.admissions]
        pages += [each.pages for each in step.snapshots]
        self.state_tables[self._upload(np.array(tables, np.int32))] = self._upload(np.stack(pages))
        for admission in step.admissions:
            if len(admission.restored):
                target, source = self._upload(np.stack([admission.state_pages, admission.restored]))
                self.memory.chunks[:, target] = self.memory.chunks[:, source]

    def _upload(self, array: Ints) -> Tensor:
        return self._host(array).to(self._device, non_blocking=True)

    def upload_into(self, buffer: Tensor, array: Ints) -> None:
        buffer[: len(array)].copy_(self._host(array), non_blocking=True)

    def upload_rows(self, buffer: Tensor, rows: Ints, array: Ints) -> None:
        buffer[self._upload(rows)] = self._upload(array)

    def _host(self, array: Ints) -> Tensor:
        host = torch.from_numpy(array)
        return host.pin_memory() if self._device.type == "cuda" else host
