"""From tokens to the residual, and from it to logits. Each is divided among a cache's ranks."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.interface import Kernels
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.spec.parallel import Part
from redline.spec.shape import ModelShape
from redline.spec.weights import TensorSpec

_NARROWEST_TABLE = 8
_LOGITS_ALIGNMENT = 4  # of a row, as `Kernels.sample` needs it


class Embedding:
    """A rank has some of every token's values, so joining them adds nothing."""

    def __init__(self, loader: Loader, name: str, shape: ModelShape) -> None:
        ranks = self._ranks = loader.ranks
        stage = ranks.place.stage
        self._multiplier, self._width = shape.embedding_multiplier, shape.residual_width
        own = ranks.place.attention.of(shape.hidden)
        if stage and not (shape.uses_draft_head and ranks.place.is_last_stage):
            own = range(_NARROWEST_TABLE)  # it only has to note the tokens
        table = TensorSpec(f"{name}.weight", (shape.vocab, shape.hidden), "embedding")
        self._table = loader.tensor(table.sharded(own, axis=1))

    def __call__(self, kernels: Kernels, batch: Batch) -> Tensor:
        own, group = kernels.embed(self._table, self._multiplier, batch), self._ranks.attention
        return own if group.size == 1 else torch.cat(list(group.all_gather(own)), dim=1)

    def resume(self, kernels: Kernels, batch: Batch) -> Tensor:
        """On a later stage: the residual as the stage before left it."""
        noted = kernels.embed(self._table, self._multiplier, batch)
        return self._ranks.pipeline.receive(noted.new_empty(len(noted), self._width))


class Head:
    """A rank computes some tokens' logits. Every rank gets them all, and draws the same token."""

    def __init__(self, loader: Loader, name: str, shape: ModelShape) -> None:
        self._group = loader.ranks.attention
        part, format = loader.ranks.place.attention, shape.held_as("bf16")
        self._shares = [
            Part(rank, part.parts).covering(shape.vocab, format) for rank in range(part.parts)
        ]
        own = self._shares[part.number]
        self._product = Linear(loader, {name: shape.vocab}, shape.hidden, "head", own)

    def __call__(self, kernels: Kernels, hidden: Tensor, count: Tensor) -> Tensor:
        own = self._product(kernels, hidden, count, fp32=True)
        if self._group.size == 1:
            return own
        parts, done = [], 0
        for logits, share in zip(self._group.all_gather(own), self._shares, strict=True):
            parts.append(logits[:, done - share.start :])
            done = share.stop
        padding = own[:, : -done % _LOGITS_ALIGNMENT * kernels.pads]
        return torch.cat([*parts, padding], dim=1)[:, :done]
