"""A model with random weights and steps made up for it, for tuning and profiling."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import torch

from redline.kernels.attention.work import decode_width
from redline.kernels.batch import Batch
from redline.kernels.gpu import GpuKernels
from redline.kernels.matmul.tiles import MAX_NOMINAL_TOKENS
from redline.kernels.selftest.inputs import Inputs
from redline.models.load import load_model
from redline.spec.shape import ModelShape
from redline.worker.gpu_steps import buckets
from redline.worker.inputs import READ_TILE

_CONTEXT = 1152  # of each decoding request
_DECODE_ROWS = 256
_TUNING_LAYERS = 6  # enough that a layer's weights have left L2 by its next turn


class TrialModel:
    def __init__(
        self, kernels: GpuKernels, shape: ModelShape, layers: int, oea_baseline: int = 0
    ) -> None:
        first = max(0, min(shape.expert_layers, default=0) - 1)  # keeps at most one dense layer
        chosen = range(first, min(shape.layers, first + layers))
        self.shape = shape = msgspec.structs.replace(
            shape,
            layers=len(chosen),
            expert_layers=tuple(i for i, at in enumerate(chosen) if at in shape.expert_layers),
        )
        self._inputs = inputs = Inputs(kernels.device)
        self.model = load_model(
            Path(),
            shape,
            kernels,
            context=MAX_NOMINAL_TOKENS,
            dummy=True,
            oea_baseline=oea_baseline,
        )
        self._width = decode_width(kernels.runtime.card.processors, shape.kv_heads)
        self._rows = inputs.tables(_DECODE_ROWS, _CONTEXT)
        self._prompt = inputs.tables(1, MAX_NOMINAL_TOKENS)
        self.caches = [
            inputs.cache(self._rows, shape.kv_heads, shape.head_dim, torch.bfloat16) for _ in chosen
        ]

    def batch(self, tokens: int) -> Batch:
        """Decoding requests, or one prompt where there would be too many of them."""
        group = self.shape.heads // self.shape.kv_heads
        if tokens <= _DECODE_ROWS:
            spans = [(row, _CONTEXT - 1, 1) for row in range(tokens)]
            batch = self._inputs.batch(self._rows, spans, [], group, self._width)
        else:
            batch = self._inputs.batch(self._prompt, [], [(0, 0, tokens)], group)
        batch.token_ids.copy_(self._inputs.below(self.shape.vocab, tokens))
        return batch

    def forward(self, tokens: int) -> Callable[[], object]:
        batch = self.batch(tokens)
        return lambda: self.model.forward(batch, self.caches)

    def head(self, reads: int) -> Callable[[], object]:
        hidden, count = self._inputs.normal(reads, self.shape.hidden), self._inputs.ints([reads])
        return lambda: self.model.logits(hidden, count)


def tuning_workloads(kernels: GpuKernels, shape: ModelShape) -> list[Callable[[], object]]:
    """Together they launch every product that serving this model can."""
    deep, shallow = (TrialModel(kernels, shape, layers) for layers in (_TUNING_LAYERS, 2))
    return [
        *((deep if size <= 128 else shallow).forward(size) for size in buckets(MAX_NOMINAL_TOKENS)),
        *(shallow.head(reads) for reads in buckets(READ_TILE)),
    ]
