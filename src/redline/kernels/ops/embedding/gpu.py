"""Launches embed.cu and gather.cu."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch, LogitsIndices
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime

_EMBED = kernel("ops/embedding/embed.cu", 256)
_EMBED_WITH_FEATURES = kernel("ops/embedding/embed.cu", 256, FEATURES=True)
_GATHER = kernel("ops/embedding/gather.cu", 256)


def embed(runtime: Runtime, table: Tensor, multiplier: float, batch: Batch) -> Tensor:
    tokens, hidden = len(batch.rows), table.shape[1]
    residual = table.new_empty((tokens, hidden), dtype=torch.float32)
    step = batch.count, batch.token_ids, batch.rows, batch.slots
    tables = batch.tables.last_tokens, batch.tables.history
    variant, arguments = _EMBED, [*step, *tables]
    if features := batch.features:
        variant, arguments = _EMBED_WITH_FEATURES, [*step, *features, *tables]
    runtime.launch(variant, tokens, table, *arguments, residual, hidden, float(multiplier))
    return residual


def gather(runtime: Runtime, x: Tensor, reads: LogitsIndices) -> Tensor:
    y = x.new_empty(len(reads.tokens), x.shape[1])
    runtime.launch(_GATHER, len(y), x, reads.count, reads.tokens, y, x.shape[1] * x.itemsize // 16)
    return y
