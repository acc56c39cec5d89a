"""A model with random weights and steps made up for it, for tuning and profiling."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.attention.work import decode_width
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.token_sizes import MAX_NOMINAL_TOKENS
from redline.models.decoder import Cache
from redline.models.load import load_model
from redline.parallel.ranks import first_alone
from redline.spec.parallel import ParallelConfig, tensor_share
from redline.spec.shape import ModelShape
from redline.spec.step import PAGE_TOKENS
from redline.worker.gpu.graphs import buckets
from redline.worker.inputs import READ_TILE

_CONTEXT = 1152  # of each decoding request
_DECODE_ROWS = 256
_PAGE_PAIR = 2 * PAGE_TOKENS
_TUNING_LAYERS = 4  # enough that a layer's weights have left L2 by its next turn


def some_layers(shape: ModelShape, count: int) -> ModelShape:
    first = max(0, min(shape.expert_layers, default=0) - 1)  # keeps at most one dense layer
    chosen, replace = range(first, min(shape.layers, first + count)), msgspec.structs.replace

    def kept(numbers: tuple[int, ...]) -> tuple[int, ...]:
        """The MTP head's layer comes after the others."""
        return tuple(i for i, number in enumerate([*chosen, shape.layers]) if number in numbers)

    delta, indexer, window = shape.delta, shape.indexer, shape.window
    if indexer:  # without a window, a first layer has nobody's picks to share
        indexed = {*kept(indexer.layers), *(() if window else (0,))}
        indexer = replace(indexer, layers=tuple(sorted(indexed)))
    if window:
        window = replace(window, ratios=(*(window.ratios[i] for i in chosen), 0))
    return replace(
        shape,
        layers=len(chosen),
        expert_layers=kept(shape.expert_layers),
        delta=delta and replace(delta, layers=kept(delta.layers)),
        indexer=indexer,
        window=window,
    )


class TrialModel:
    """Up to `rows` requests decode, each at the end of `context` tokens."""

    def __init__(
        self,
        kernels: GpuKernels,
        shape: ModelShape,
        layers: int,
        oea_baseline: int = 0,
        *,
        rows: int | None = None,
        context: int = _CONTEXT,
        layout: ParallelConfig | None = None,
    ) -> None:
        """With a `layout`, it is one rank's share, and that rank's exchanges are mere copies."""
        whole, layout = (
            some_layers(shape, layers),
            dataclasses.replace(layout or ParallelConfig(), pp=1),
        )
        self.shape = shape = tensor_share(whole, layout)
        self._inputs = inputs = Inputs(kernels.device)
        self.model = load_model(
            Path(),
            whole,
            kernels,
            context=max(context, MAX_NOMINAL_TOKENS),
            dummy=True,
            oea_baseline=oea_baseline,
            ranks=first_alone(layout),
        )
        self.rows, self.context = rows or _DECODE_ROWS, context
        self._sm_count = kernels.runtime.card.sm_count
        self._rows = inputs.tables(self.rows, context + -context % _PAGE_PAIR)
        self._prompt = inputs.tables(1, MAX_NOMINAL_TOKENS)
        widest = max(self._rows, self._prompt, key=lambda tables: len(tables.history))
        self.caches: Sequence[Cache]
        if shape.indexer:
            self.caches = inputs.sparse_caches(shape, len(widest.history), self.rows)
        else:
            self.caches = [
                inputs.cache(widest, shape.kv_heads, shape.head_dim, torch.bfloat16)
                for _ in range(shape.cached_layers)
            ]
        self._states = None
        if shape.delta:
            chunks = 2 * shape.cached_layers, shape.kv_heads * PAGE_TOKENS * shape.head_dim // 2
            self._states = inputs.states(shape.delta, self.rows, 0, chunks)
            self._states[0].zero_()

    def batch(self, tokens: int) -> Batch:
        """Decoding requests, or one prompt where there would be too many of them."""
        shape, decoding = self.shape, tokens <= self.rows
        generated = [(row, self.context - 1, 1) for row in range(tokens if decoding else 0)]
        prompts, tables = ([], self._rows) if decoding else ([(0, 0, tokens)], self._prompt)
        width = decode_width(self._sm_count, tokens, shape.heads, shape.kv_heads, shape.head_dim)
        batch = self._inputs.batch(tables, generated, prompts, shape.heads // shape.kv_heads, width)
        if self._states:
            state = self._inputs.state_lists(self._states, 0, generated, prompts)
            batch = dataclasses.replace(batch, state=state)
        batch.token_ids.copy_(self._inputs.below(self.shape.vocab, tokens))
        return batch

    def forward(self, tokens: int) -> Callable[[], object]:
        batch = self.batch(tokens)
        return lambda: self.model.forward(batch, self.caches)

    def draft(self, rows: int) -> Callable[[], object]:
        batch, hidden = self.batch(rows), self._hidden(rows)
        return lambda: self.model.draft(hidden, batch, self.caches)

    def head(self, reads: int) -> Callable[[], object]:
        hidden, count = self._hidden(reads), self._inputs.ints([reads])
        return lambda: self.model.logits(hidden, count)

    def _hidden(self, rows: int) -> Tensor:
        return self._inputs.normal(rows, self.shape.residual_width, dtype=self.model.hidden_dtype)


def tuning_workloads(
    kernels: GpuKernels, shape: ModelShape, layout: ParallelConfig | None = None
) -> list[Callable[[], object]]:
    """Together they launch every product that serving this model can."""
    fewest = _TUNING_LAYERS if shape.delta or shape.window else 2  # that hold every kind of layer
    drafting = msgspec.structs.replace(shape, uses_draft_head=shape.has_draft_head)
    deep, shallow = (
        TrialModel(kernels, shape, _TUNING_LAYERS, layout=layout),
        TrialModel(kernels, drafting, fewest, layout=layout),
    )
    return [
        *((deep if size <= 128 else shallow).forward(size) for size in buckets(MAX_NOMINAL_TOKENS)),
        *(shallow.head(reads) for reads in buckets(READ_TILE)),
        *(shallow.draft(rows) for rows in buckets(_DECODE_ROWS) if shape.has_draft_head),
    ]
