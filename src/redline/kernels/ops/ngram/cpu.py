"""N-gram embeddings on the CPU. A task is one token."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.host_table import HostTable, PlacedTable
from redline.kernels.jit.compiler import (
    BYTES,
    INT,
    Bytes,
    Floats,
    Ints,
    at,
    cast,
    kernel,
    primitive,
)
from redline.kernels.jit.rows import RingRows, Tokens, recent_row, ring_rows, tokens_of
from redline.kernels.jit.simd import STORAGE, rms_norm, widen
from redline.kernels.jit.threads import ThreadTeam
from redline.spec.layers.ngram import row_width
from redline.spec.step import PAGE_TOKENS

_pointer_to = primitive(BYTES, INT)(lambda b, to: b.inttoptr(to, ir.IntType(8).as_pointer()))


def place_table(table: HostTable) -> PlacedTable:
    return PlacedTable(table, table.constants([each.ctypes.data for each in table.mappings]))


class _Embed(NamedTuple):
    out: Floats
    constants: Bytes
    order: int
    heads: int
    shard_rows: int
    width: int
    storage: int
    scale: float
    eos: int
    history: Ints
    tokens: Tokens


@kernel(_Embed)
def embed_kernel(jobs: Any, token: int, scratch: Any) -> None:
    job = jobs[0]
    multipliers = cast(job.constants, np.int64)
    sizes = at(multipliers, job.order)
    offsets, shards = at(sizes, job.heads), at(sizes, 2 * job.heads)
    pages = at(job.tokens.pages, job.tokens.rows[token] * job.tokens.pages_per_row)
    hashed, ended, each = 0, False, job.heads // (job.order - 1)
    for back in range(job.order):
        position, token_id = job.tokens.positions[token] - back, job.eos
        if position >= 0 and not ended:
            index, within = divmod(position, PAGE_TOKENS)
            token_id = job.history[pages[index] * PAGE_TOKENS + within]
        ended = back > 0 and token_id == job.eos
        hashed ^= token_id * multipliers[back]
        for head in range(max(back - 1, 0) * each, back * each):
            shard, row = divmod(offsets[head] + hashed % sizes[head], job.shard_rows)
            out, rows = at(job.out, (token * job.heads + head) * job.width), shards[shard]
            widen(out, _pointer_to(rows), row * job.width, job.width, job.storage, job.scale)


def embed_ngrams(team: ThreadTeam, table: PlacedTable, eos: int, batch: Batch) -> Tensor:
    host, tokens = table.host, tokens_of(batch)
    out = torch.empty(tokens.size, len(host.head_rows) * host.width, dtype=torch.float32)
    sizes = len(host.multipliers), len(host.head_rows), host.shard_rows, host.width
    values = STORAGE[host.dtype], host.scale
    job = _Embed(out, table.constants, *sizes, *values, eos, batch.tables.history, tokens)
    team.run(embed_kernel, job, tokens.size)
    return out


class _Gate(NamedTuple):
    rows: Floats
    row_width: int
    queries: Floats
    projected: Floats
    gain: Floats
    n: int
    hidden: int
    eps: float


@kernel(_Gate)
def gate_kernel(jobs: Any, token: int, key: Any) -> None:
    job = jobs[0]
    n, hidden, row = job.n, job.hidden, at(job.rows, token * job.row_width)
    keys, squares = at(job.projected, token * (n + 1) * hidden), 0.0
    for i in range(job.row_width):
        row[i] = keys[n * hidden + i] if i < hidden else 0
        squares += row[i] * row[i]
    for stream in range(n):
        rms_norm(key, at(keys, stream * hidden), at(job.gain, stream * hidden), hidden, job.eps)
        query, match = at(job.queries, (token * n + stream) * hidden), 0.0
        for i in range(hidden):
            match += key[i] * query[i]
        logit = np.sign(match) * math.sqrt(max(abs(match) / math.sqrt(hidden), 1e-6))
        gate = 1 / (1 + math.exp(-logit))
        row[hidden + stream] = gate
        row[hidden + n + stream] = gate / math.sqrt(gate * gate * squares / hidden + job.eps)


def gate_ngrams(
    team: ThreadTeam, queries: Tensor, projected: Tensor, gain: Tensor, eps: float, count: Tensor
) -> Tensor:
    hidden = projected.shape[1] - queries.shape[1]
    n = queries.shape[1] // hidden
    rows = queries.new_empty(len(queries), row_width(hidden, n))
    job = _Gate(rows, rows.shape[1], queries, projected, gain, n, hidden, eps)
    team.run(gate_kernel, job, len(rows), hidden)
    return rows


class _Add(NamedTuple):
    streams: Floats
    taps: Floats
    tap_count: int
    dilation: int
    n: int
    hidden: int
    ring: RingRows
    tokens: Tokens


@kernel(_Add)
def add_kernel(jobs: Any, token: int, sums: Any) -> None:
    job = jobs[0]
    n, hidden, request = job.n, job.hidden, job.tokens.rows[token]
    own = at(cast(job.ring.fresh, np.float32), token * job.ring.format.width)
    for stream in range(n):
        for i in range(hidden):
            sums[i] = 0
        for tap in range(job.tap_count):
            position = job.tokens.positions[token] - (job.tap_count - 1 - tap) * job.dilation
            if position >= 0:
                row = cast(recent_row(job.ring, job.tokens, request, position), np.float32)
                taps, factor = at(job.taps, (tap * n + stream) * hidden), row[hidden + n + stream]
                for i in range(hidden):
                    sums[i] += taps[i] * (factor * row[i])
        out = at(job.streams, (token * n + stream) * hidden)
        for i in range(hidden):
            out[i] += own[hidden + stream] * own[i] + sums[i] / (np.float32(1) + np.exp(-sums[i]))


def add_ngrams(
    team: ThreadTeam,
    streams: Tensor,
    n: int,
    rows: Tensor,
    taps: Tensor,
    dilation: int,
    cache: SparseCache,
    slot_tokens: Tensor,
    batch: Batch,
) -> None:
    ring, hidden = ring_rows(cache.arena, cache.layer.ngram_tail, rows), streams.shape[1] // n
    job = _Add(streams, taps, len(taps), dilation, n, hidden, ring, tokens_of(batch, slot_tokens))
    team.run(add_kernel, job, len(rows), hidden)
