"""N-gram embeddings of one whole sequence from position 0, in plain PyTorch: fp64 arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from redline.kernels.host_table import HostTable
from redline.kernels.ops.gated_residual.reference import norm


def embed(table: HostTable, ids: Sequence[int], eos: int) -> Tensor:
    """[tokens, heads * width]. The first heads hash two tokens, the next heads three, and so on.

    A token before the sequence's start, or before an earlier `eos`, counts as `eos`.
    """
    heads, order = len(table.head_rows), len(table.multipliers)
    size, rows, before = table.width * table.dtype.itemsize, [], [eos] * (order - 1)
    for token in ids:
        for head in range(heads):
            hashed = 0
            for back, each in enumerate([token, *before][: 2 + head * (order - 1) // heads]):
                hashed ^= each * table.multipliers[back]
            row = table.head_offsets[head] + hashed % table.head_rows[head]
            mapping, start = table.shards[row // table.shard_rows]
            start += row % table.shard_rows * size
            rows.append(torch.tensor(table.mappings[mapping][start : start + size]))
        before = [eos] * (order - 1) if token == eos else [token, *before[:-1]]
    return torch.stack(rows).view(table.dtype).float().view(len(ids), -1) * table.scale


def added(
    queries: Tensor, projected: Tensor, key_gain: Tensor, taps: Tensor, dilation: int, eps: float
) -> Tensor:
    """What is added to the streams, whose norms are `queries`. `projected` is [keys, value].

    Each stream gets the value, gated by how well the stream matches its key. It also gets the SiLU
    of a causal convolution over the norms of those gated values. `taps` include the norm's gain.
    """
    keys, value = projected.double().tensor_split([queries.shape[1]], 1)
    hidden = value.shape[1]
    n = queries.shape[1] // hidden
    match = (norm(keys, n, key_gain, eps) * queries.double()).unflatten(1, (n, -1)).sum(2)
    match = match / hidden**0.5
    gates = (match.sign() * match.abs().clamp(min=1e-6).sqrt()).sigmoid()
    gated = (gates[:, :, None] * value[:, None]).flatten(1)
    normed = norm(gated, n, torch.ones_like(key_gain), eps).double()
    padded = functional.pad(normed, (0, 0, (len(taps) - 1) * dilation, 0))
    mixed = torch.stack([tap * padded[i * dilation :][: len(gated)] for i, tap in enumerate(taps)])
    return (gated + functional.silu(mixed.sum(0))).float()
