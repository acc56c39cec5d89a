"""A model with random weights and made-up steps, for tuning and profiling kernels."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.gpu import GpuKernels
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.token_sizes import MAX_NOMINAL_TOKENS, nominal_tokens
from redline.models.load import load_model
from redline.parallel.ranks import Ranks, first_alone
from redline.spec.buckets import bucket_of, buckets
from redline.spec.cost.memory import pages_for, state_pages
from redline.spec.layers.blocks import MoeSpec
from redline.spec.parallel import ParallelConfig
from redline.spec.shape import ModelShape
from redline.spec.step import PAGE_TOKENS, SpanKind, Step
from redline.worker.config import WorkerConfig
from redline.worker.gpu.input_buffer import BatchKind, BatchLayout, decoded_last
from redline.worker.inputs import READ_TILE, StepInputs
from redline.worker.state import DeviceState

_CONTEXT = 1152  # tokens of each decoding request
_DECODE_ROWS = 256
_TUNING_LAYERS = 4  # enough that a layer's weights have left L2 by its next turn


def some_layers(shape: ModelShape, count: int) -> ModelShape:
    """A model of `count` consecutive layers, with at most one dense layer before the first MoE."""
    with_moe = [i for i, layer in enumerate(shape.layers) if isinstance(layer.mlp, MoeSpec)]
    start = max(0, min(with_moe, default=0) - 1)
    first, *others = shape.layers[start : start + count]
    if first.attention.needs_previous_layer:
        first = replace(first, attention=shape.layers[0].attention)
    return replace(shape, layers=(first, *others))


class TrialModel:
    """Up to `rows` requests decode, each at the end of `context` tokens of a random cache.

    With a `layout`, the model is one rank's share, and that rank's collectives are only copies.
    `ranks` gives it other groups instead.
    """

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
        ranks: Ranks | None = None,
    ) -> None:
        self.rows, self.context = rows or _DECODE_ROWS, context
        self._card, self._inputs = kernels.runtime.card, Inputs(kernels.device)
        ranks = ranks or first_alone(dataclasses.replace(layout or ParallelConfig(), pp=1))
        shape, longest = some_layers(shape, layers), max(context, MAX_NOMINAL_TOKENS)
        self.model = load_model(
            Path(),
            shape,
            kernels,
            context=longest,
            dummy=True,
            oea_baseline=oea_baseline,
            ranks=ranks,
        )
        self.shape = self.model.shape

        each, per_state = pages_for(context) + 1, state_pages(self.shape, "bf16")
        pages = max(self.rows * each, pages_for(longest))
        config = WorkerConfig(
            folder=Path(),
            shape=shape,
            device=str(kernels.device),
            cache_dtype="bfloat16",
            rows=self.rows,
            pages=pages + self.rows * per_state,
            context=longest + PAGE_TOKENS,
            step_tokens=1,
            state_pages=per_state,
        )
        self._state = state = DeviceState(config, self.model)
        self.caches, self.request_states = state.caches, state.memory.chunks[:, pages:].zero_()
        for chunk in state.memory.chunks[:, :pages]:  # two bf16 values also make a fair fp32 one
            chunk.view(torch.bfloat16).normal_()
        state.state_tables.view(-1).copy_(torch.arange(pages, config.pages))
        in_order = each * np.arange(self.rows)[:, None] + np.arange(state.pages.shape[1])
        state.pages[:] = np.random.default_rng(0).permutation(pages)[in_order % pages]
        state.tables.pages.copy_(torch.from_numpy(state.pages))

    def batch(self, tokens: int, beside: int | None = None) -> Batch:
        """Decoding requests, or one prompt where there would be too many of them.

        With `beside`, the tokens are a prompt, and that many other requests decode.
        """
        if beside is None and tokens > self.rows:
            beside = 0
        decoding = range(tokens if beside is None else beside)
        spans = [(row, self.context - 1, 1, SpanKind.DECODE) for row in decoding]
        if beside is not None:
            spans.append((beside, 0, tokens, SpanKind.PREFILL))
            tokens += beside
        rows, starts, lengths, kinds = np.array(spans, np.int32).T
        ids = np.random.default_rng(tokens).integers(self.shape.vocab, size=tokens, dtype=np.int32)
        step = dataclasses.replace(
            Step.empty(), rows=rows, starts=starts, lengths=lengths, kinds=kinds, token_ids=ids
        )
        padded = bucket_of(tokens) if beside else tokens
        layout = BatchLayout(padded, BatchKind.of(step), self._card, self.model, self._state)
        words = np.zeros(layout.words, np.int32)
        layout.write(words, step, *decoded_last(step, StepInputs.of(step, self._state.pages)))
        return layout.view(self._inputs.ints(words))

    def forward(self, tokens: int, beside: int | None = None) -> Callable[[], object]:
        batch = self.batch(tokens, beside)
        return lambda: self.model.forward(batch, self.caches)

    def draft(self, rows: int) -> Callable[[], object]:
        batch, hidden = self.batch(rows), self._hidden(rows)
        return lambda: self.model.draft(hidden, batch, self.caches)

    def head(self, reads: int, drafted: bool = False) -> Callable[[], object]:
        hidden, count = self._hidden(reads), self._inputs.ints([reads])
        return lambda: self.model.logits(hidden, count, drafted=drafted)

    def _hidden(self, rows: int) -> Tensor:
        return self._inputs.normal(rows, self.shape.hidden_width, dtype=self.model.hidden_dtype)


def tuning_workloads(
    kernels: GpuKernels, shape: ModelShape, layout: ParallelConfig | None = None
) -> list[Callable[[], object]]:
    """Together they launch every GEMM that serving this model can."""
    kinds = {layer.attention for layer in some_layers(shape, _TUNING_LAYERS).layers}
    fewest = _TUNING_LAYERS if len(kinds) > 1 else 2  # layers that include every kind of block
    deep = TrialModel(kernels, shape, _TUNING_LAYERS, layout=layout)
    has_head = bool(shape.draft and not shape.draft.dspark)  # DSpark's layers are like the model's
    drafting = replace(shape, uses_draft_head=has_head, rounds_draft_head=True)
    shallow = TrialModel(kernels, drafting, fewest, layout=layout)
    return [
        *((deep if size <= 128 else shallow).forward(size) for size in buckets(MAX_NOMINAL_TOKENS)),
        *(shallow.head(reads) for reads in buckets(READ_TILE)),
        *(shallow.draft(rows) for rows in buckets(_DECODE_ROWS) if has_head),
        *(shallow.head(rows, drafted=True) for rows in buckets(_DECODE_ROWS) if has_head),
    ]


def usual_workloads(kernels: GpuKernels, config: WorkerConfig) -> list[Callable[[], object]]:
    """The steps that a server runs most: one request, eight, and a full chunk of a prompt."""
    sizes = [nominal_tokens(min(n, config.rows) * (1 + config.shape.drafts)) for n in (1, 8)]
    shape = replace(config.shape, drafts=0, uses_draft_head=False, uses_vision=False)
    trial = TrialModel(kernels, shape, _TUNING_LAYERS, rows=sizes[-1], layout=config.rank.layout)
    chunk = min(1 << config.step_tokens.bit_length() - 1, MAX_NOMINAL_TOKENS)
    return [trial.forward(size) for size in sorted({*sizes, chunk})]
