"""The gated delta rule on the CPU. It goes token by token, so chunk boundaries change no bit.

A task is one request and one key head, with the value heads that share it. It reads its record of
the state once and writes it once. A record is:

    matrices  [value heads, key dim, value dim]
    past      [conv width - 1, channels], oldest first; its channels are [query, key, values]
    inputs    [drafts, channels + decays + value heads]: channels, decay gates, write gates
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import StateWork
from redline.kernels.jit.compiler import Floats, Ints, at, kernel, subroutine
from redline.kernels.jit.simd import copy, rms_norm
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.layer_weights import DeltaWeights

_RUN_WORDS = 5
_L2_EPS = 1e-6


class _Delta(NamedTuple):
    out: Floats
    inputs: Floats
    gates: Floats
    conv: Floats
    log_rates: Floats
    rate_biases: Floats
    gain: Floats
    eps: float
    sigmoid_gate: int
    max_decay: float
    decays: int  # decay gates per value head
    key_heads: int
    group: int  # value heads per key head
    key_dim: int
    value_dim: int
    conv_width: int
    arena: Floats
    chunks: int
    pages: int
    chunk_floats: int
    tables: Ints
    table_pages: int
    first_record: int
    record_floats: int
    runs: Ints
    order: Ints
    saves: Ints


@subroutine
def _transfer(job: Any, table: int, first: int, mine: Any, count: int, store: bool) -> None:
    """Copies `count` floats of a paged state, from index `first`, to `mine`; or back if `store`."""
    done = 0
    while done < count:
        chunk, offset = divmod(first + done, job.chunk_floats)
        page = job.tables[table * job.table_pages + chunk // job.chunks]
        theirs = at(job.arena, (chunk % job.chunks * job.pages + page) * job.chunk_floats + offset)
        size = min(count - done, job.chunk_floats - offset)
        if store:
            copy(theirs, at(mine, done), size)
        else:
            copy(at(mine, done), theirs, size)
        done += size


@subroutine
def _channel(job: Any, head: int, own: int) -> int:
    """Maps the index of a channel within one key head to its index within the layer."""
    if own < 2 * job.key_dim:
        return (own // job.key_dim * job.key_heads + head) * job.key_dim + own % job.key_dim
    return 2 * (job.key_heads - 1) * job.key_dim + head * job.group * job.value_dim + own


@subroutine
def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


@subroutine
def _l2_normalize(x: Any, count: int, scale: float) -> None:
    squares = _L2_EPS
    for i in range(count):
        squares += x[i] * x[i]
    factor = np.float32(scale / math.sqrt(squares))
    for i in range(count):
        x[i] *= factor


@subroutine
def _decay(job: Any, value_head: int, matrix: Any, gates: Any) -> float:
    """Returns the factor for the whole matrix. A decay for each channel is applied here instead."""
    rate, biases = math.exp(job.log_rates[value_head]), at(job.rate_biases, value_head * job.decays)
    if not job.max_decay:
        a = np.float64(gates[0] + biases[0])
        return math.exp(-rate * (max(a, 0.0) + math.log1p(math.exp(-abs(a)))))
    for k in range(job.key_dim):
        kept = np.float32(math.exp(-job.max_decay * _sigmoid(rate * (gates[k] + biases[k]))))
        row = at(matrix, k * job.value_dim)
        for v in range(job.value_dim):
            row[v] *= kept
    return 1.0


@subroutine
def _advance(job: Any, head: int, record: Any, given: Any, work: Any) -> Any:
    """Updates the record with one token's input, and returns its value heads' outputs."""
    keys, dim, taps = job.key_dim, job.value_dim, job.conv_width - 1
    channels = 2 * keys + job.group * dim
    past = at(record, job.group * keys * dim)
    for own in range(channels):
        weights = at(job.conv, _channel(job, head, own) * job.conv_width)
        total = weights[taps] * given[own]
        for tap in range(taps):
            index = tap * channels + own
            total += weights[tap] * past[index]
            past[index] = past[index + channels] if tap + 1 < taps else given[own]
        work[own] = total * _sigmoid(total)
    query, key, outputs = work, at(work, keys), at(work, channels)
    _l2_normalize(query, keys, keys**-0.5)
    _l2_normalize(key, keys, 1.0)

    for member in range(job.group):
        matrix, gates = at(record, member * keys * dim), at(given, channels + member * job.decays)
        kept = np.float32(_decay(job, head * job.group + member, matrix, gates))
        beta = np.float32(_sigmoid(given[channels + job.group * job.decays + member]))
        change, out = at(work, 2 * keys + member * dim), at(outputs, member * dim)
        for v in range(dim):
            out[v] = 0
        for k in range(keys):
            row, factor = at(matrix, k * dim), key[k]
            for v in range(dim):
                out[v] += row[v] * factor
        for v in range(dim):
            change[v] = beta * (change[v] - kept * out[v])
            out[v] = 0
        for k in range(keys):
            row, factor, asked = at(matrix, k * dim), key[k], query[k]
            for v in range(dim):
                cell = kept * row[v] + factor * change[v]
                row[v] = cell
                out[v] += cell * asked
    return outputs


@kernel(_Delta)
def delta_kernel(jobs: Any, task: int, record: Any) -> None:
    job = jobs[0]
    run, head = divmod(task, job.key_heads)
    words = at(job.runs, run * _RUN_WORDS)
    order, tokens, committed, replayed = at(job.order, words[0]), words[1], words[2], words[3]
    own_values, value_heads = job.group * job.value_dim, job.key_heads * job.group
    channels = 2 * job.key_dim + own_values
    own_decays = job.group * job.decays
    input_floats = channels + own_decays + job.group
    lasting = own_values * job.key_dim + (job.conv_width - 1) * channels
    first = (job.first_record + head) * job.record_floats
    given, work = at(record, job.record_floats), at(record, job.record_floats + input_floats)

    if words[4]:
        _transfer(job, run, first, record, lasting + replayed * input_floats, False)
    else:
        for i in range(lasting):
            record[i] = 0
    for i in range(replayed):
        _advance(job, head, record, at(record, lasting + i * input_floats), work)

    for i in range(tokens):
        token = order[i]
        inputs = at(job.inputs, token * job.key_heads * (channels + own_values))
        for own in range(channels):
            given[own] = inputs[_channel(job, head, own)]
        gates = at(job.gates, token * value_heads * (job.decays + 1))
        write_gates = at(gates, value_heads * job.decays + head * job.group)
        copy(at(given, channels), at(gates, head * own_decays), own_decays)
        copy(at(given, channels + own_decays), write_gates, job.group)
        outputs = _advance(job, head, record, given, work)

        if i + 1 == committed:
            _transfer(job, run, first, record, lasting, True)
        elif i >= committed:
            index = first + lasting + (i - committed) * input_floats
            _transfer(job, run, index, given, input_floats, True)
        if job.saves[token] >= 0:
            _transfer(job, job.saves[token], first, record, lasting, True)

        out = at(job.out, (token * job.key_heads + head) * own_values)
        for index in range(0, own_values, job.value_dim):
            rms_norm(at(out, index), at(outputs, index), job.gain, job.value_dim, job.eps)
        z = at(inputs, job.key_heads * channels + head * own_values)
        for v in range(own_values):
            out[v] *= _sigmoid(z[v]) if job.sigmoid_gate else z[v] * _sigmoid(z[v])


def delta_net(
    team: ThreadTeam,
    inputs: Tensor,
    gates: Tensor,
    weights: DeltaWeights,
    layer: int,
    state: StateWork,
) -> Tensor:
    shape, tokens = weights.shape, len(state.order)
    widths = shape.channels + shape.values, shape.decays + shape.value_heads
    if (inputs.shape, gates.shape) != tuple((tokens, width) for width in widths):
        raise ValueError(f"the inputs and gates must be {tokens} tokens of {widths}")
    out = torch.empty(tokens, shape.values, dtype=torch.float32)
    record_floats = shape.state_floats(state.drafts) // shape.key_heads
    chunks, pages, chunk_floats = state.arena.shape
    job = _Delta(
        out,
        inputs,
        gates,
        weights.conv,
        weights.log_rates,
        weights.rate_biases,
        weights.gain,
        weights.eps,
        weights.sigmoid_gate,
        weights.max_decay,
        shape.decays // shape.value_heads,
        shape.key_heads,
        shape.value_heads // shape.key_heads,
        shape.key_dim,
        shape.value_dim,
        shape.conv_width,
        state.arena,
        chunks,
        pages,
        chunk_floats,
        state.tables,
        state.tables.shape[1],
        layer * shape.key_heads,
        record_floats,
        state.runs,
        state.order,
        state.saves,
    )
    # Scratch holds the record, and then one token's input, convolved channels and outputs.
    spare = (shape.channels + sum(widths)) // shape.key_heads
    team.run(delta_kernel, job, len(state.runs) * shape.key_heads, record_floats + spare)
    return out
