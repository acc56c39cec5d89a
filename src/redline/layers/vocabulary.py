"""The embedding and the output head. Each is divided among the ranks of an attention group."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.interface import Kernels
from redline.kernels.sampling_rows import VocabShare
from redline.layers.linear import Linear
from redline.parallel.ranks import Ranks
from redline.spec.layers.weights import Role
from redline.spec.parallel import Part
from redline.spec.shape import ModelShape

_LOGITS_ALIGNMENT = 4  # `Kernels.sample` needs rows that start at multiples of this many values


class Embedding:
    """A rank holds some columns of every token's row, so the ranks' parts are joined, not added."""

    def __init__(self, shape: ModelShape, table: Tensor, kernels: Kernels, ranks: Ranks) -> None:
        self._table, self._kernels, self._ranks = table, kernels, ranks
        self._multiplier, self._width = shape.embedding_multiplier, shape.residual_width

    def __call__(self, batch: Batch) -> Tensor:
        own, group = (
            self._kernels.embed(self._table, self._multiplier, batch),
            self._ranks.attention,
        )
        return own if group.size == 1 else torch.cat(list(group.all_gather(own)), dim=1)

    def receive(self, batch: Batch) -> Tensor:
        """On a later pipeline stage: records the token ids, and returns the previous residual."""
        unused = self._kernels.embed(self._table, self._multiplier, batch)
        return self._ranks.pipeline.receive(unused.new_empty(len(unused), self._width))


class Head:
    """A rank computes a part of the vocabulary's logits."""

    def __init__(
        self, shape: ModelShape, linear: Linear, kernels: Kernels, ranks: Ranks, role: Role = "head"
    ) -> None:
        self._linear, self._group, self._pads = linear, ranks.attention, kernels.pads
        parts, format = shape.rank.attention.parts, shape.held_as("bf16", role)
        self._shares = [Part(rank, parts).covering(shape.vocab, format) for rank in range(parts)]
        own = self._shares[self._group.rank]
        self.share = VocabShare(shape.vocab, len(own), parts, self._group.rank, own.start)

    def __call__(self, hidden: Tensor, count: Tensor, joined: bool = True) -> Tensor:
        own = self._linear(hidden, count, fp32=True)
        if self._group.size == 1 or not joined:
            return own
        return self.join(self._group.all_gather(own))

    def join(self, of_ranks: Tensor) -> Tensor:
        """Turns [ranks, rows, a share's logits] into [rows, vocab]."""
        parts, done = [], 0
        for logits, share in zip(of_ranks, self._shares, strict=True):
            parts.append(logits[:, done - share.start :])
            done = share.stop
        padding = of_ranks[0, :, : -done % _LOGITS_ALIGNMENT * self._pads]
        return torch.cat([*parts, padding], dim=1)[:, :done]
