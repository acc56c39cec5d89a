"""The embedding lookup on the CPU."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.jit.compiler import Bytes, Floats, Ints, at, kernel
from redline.kernels.jit.simd import STORAGE, widen
from redline.kernels.jit.threads import ThreadTeam
from redline.spec.step import FEEDBACK


class _Lookup(NamedTuple):
    out: Floats
    table: Bytes
    storage: int
    vocab: int
    width: int
    multiplier: float
    token_ids: Ints
    rows: Ints
    slots: Ints
    history: Ints
    last_tokens: Ints


@kernel(_Lookup)
def embed_kernel(jobs: Any, index: int, scratch: Any) -> None:
    job = jobs[0]
    token = job.token_ids[index]
    if token == FEEDBACK:
        token = job.last_tokens[job.rows[index]]
    job.history[job.slots[index]] = token
    known = 0 <= token < job.vocab  # any other id ends its request as NOT_FINITE
    out = at(job.out, index * job.width)
    widen(out, job.table, token * job.width if known else 0, job.width, job.storage, 1.0)
    multiplier = np.float32(job.multiplier if known else np.nan)
    for i in range(job.width):
        out[i] *= multiplier


def embed(team: ThreadTeam, table: Tensor, multiplier: float, batch: Batch) -> Tensor:
    tokens, (vocab, width) = batch.token_ids.shape[0], table.shape
    out = torch.empty(tokens, width, dtype=torch.float32)
    job = _Lookup(
        out,
        table,
        STORAGE[table.dtype],
        vocab,
        width,
        multiplier,
        batch.token_ids,
        batch.rows,
        batch.slots,
        batch.tables.history,
        batch.tables.last_tokens,
    )
    team.run(embed_kernel, job, tokens)
    if batch.features:
        values, rows = batch.features.values.numpy(), batch.features.rows.numpy()[:tokens]
        out.numpy()[rows >= 0] = values[rows[rows >= 0]]
    return out
