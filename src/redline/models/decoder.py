"""The pre-norm transformer that the families share. A `ModelShape` says what each layer holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.interface import Kernels
from redline.layers.attention.base import CacheMemory
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.layers.residual import connection
from redline.layers.vocabulary import Embedding, Head
from redline.models.layer import DecoderLayer
from redline.models.overlap import TwoBatchOverlap
from redline.models.vision_tower import VisionTower
from redline.parallel.all_reduce import AllReduce
from redline.parallel.ranks import Ranks
from redline.spec.shape import ModelShape

Caches = Sequence[Any]  # a cache view for each layer, and last for the MTP head's


class Decoder:
    """One rank's share of a model, with its weights and kernels. The worker calls it at each step.

    It only launches kernels and never waits for the device, so a CUDA graph can capture it. It
    holds no cache: the caller passes the views from `cache_views`.
    """

    hidden_dtype = torch.bfloat16  # the type that `forward` returns on a GPU
    tower: VisionTower | None = (
        None  # `load_model` gives it to the first stage of a model that sees
    )

    def __init__(
        self, shape: ModelShape, weights: Loaded, weight_bytes: int, kernels: Kernels, ranks: Ranks
    ) -> None:
        self.shape, self.weight_bytes = shape, weight_bytes
        self.kernels, self.ranks = kernels, ranks
        self._embedding = Embedding(shape, weights["embedding"], kernels, ranks)
        if shape.rank.is_last_stage:
            self.head = self.draft_head = Head(shape, weights["head"], kernels, ranks)
        if shape.has_draft_output:
            self.draft_head = Head(shape, weights["draft_head"], kernels, ranks, "draft_head")
        draft = weights["draft"]
        loaded = [*weights["layers"].values(), *draft.get("layers", {}).values()]
        shapes = [shape if i < len(shape.layers) else shape.draft_shape for i in range(len(loaded))]
        layers = [
            DecoderLayer(*each, kernels)
            for each in zip(shapes, shape.loaded_layers, loaded, strict=True)
        ]
        self._layers, self._draft_layers = layers[: len(shape.layers)], layers[len(shape.layers) :]
        self.attention = [layer.attention for layer in layers]
        self._layers[-1].attention.is_last = True
        # One layer of each kind, for the hooks that run once for all the layers of that kind.
        self.attention_kinds = list({type(each): each for each in self.attention}.values())
        self._overlap = None
        if ranks.overlap_tokens:
            self._overlap = TwoBatchOverlap(self._layers, self.attention_kinds, kernels, ranks)
        self._routes_by_token_id = shape.routes_by_token_id
        if "end" in weights:
            self._end = connection(shape, weights["end"], kernels)
        if draft:
            self._draft_end = connection(shape.draft_shape, draft["end"], kernels)
            self._draft_gains, self._joins = [*draft["norms"].values()], [*draft["joins"].values()]
            kernels.prepare("add_norm")

    def cache_views(self, memory: CacheMemory) -> Caches:
        placed_layers = zip(self._layers + self._draft_layers, memory.layout.layers, strict=True)
        return [layer.cache_view(memory, placed) for layer, placed in placed_layers]

    def forward(self, batch: Batch, caches: Caches) -> Tensor:
        """The hidden states, [tokens, hidden width], which `logits` and the MTP head take."""
        rank = self.shape.rank
        residual = self._embedding.receive(batch) if rank.stage else self._embed(batch)
        if self._overlap and not batch.decoding and len(residual) >= self.ranks.overlap_tokens:
            hidden = self._overlap(residual, batch, caches, partial(self._finish, drafting=False))
        else:
            hidden = self._run(residual, batch, caches, drafting=False)
        if not rank.is_last_stage:
            self.ranks.pipeline.send_to_next(residual)
        return hidden

    def draft(self, hidden: Tensor, batch: Batch, caches: Caches) -> Tensor:
        """The MTP head's hidden states, whose logits guess the token after next.

        `batch` has the positions of `hidden`, and the ids of the tokens that followed them.
        """
        return self._run(self._draft_input(hidden, batch), batch, caches[-1:], drafting=True)

    def fill_draft_cache(self, hidden: Tensor, batch: Batch, caches: Caches) -> None:
        """Does only the caching of `draft`, for positions from which nothing is drafted."""
        (layer,), residual = self._draft_layers, self._draft_input(hidden, batch)
        x = layer.before_attention(residual, ForwardPass(batch))
        layer.attention.store(x, caches[-1], batch)

    def logits(
        self, hidden: Tensor, count: Tensor, *, drafted: bool = False, joined: bool = True
    ) -> Tensor:
        """fp32 [rows, vocab], maybe not contiguous, and not yet divided by `logits_divisor`.

        `drafted` says that `hidden` came from `draft`. Unless they are `joined`, the logits are
        only this rank's share.
        """
        head = self.draft_head if drafted else self.head
        return head(self._head_input(hidden, count, drafted), count, joined)

    def _run(self, residual: Tensor, batch: Batch, caches: Caches, drafting: bool) -> Tensor:
        step = ForwardPass(batch)
        for attention in self.attention[-1:] if drafting else self.attention_kinds:
            attention.begin(step)
        with_ids = self._routes_by_token_id and not drafting
        all_reduce = AllReduce(self.ranks, self.kernels, batch, with_ids=with_ids)
        layers = self._draft_layers if drafting else self._layers
        for layer, cache in zip(layers, caches, strict=False):
            layer.forward(residual, cache, step, all_reduce)
        return self._finish(residual, step, drafting)

    # A family with another residual path overrides these four.

    def _head_input(self, hidden: Tensor, count: Tensor, drafted: bool) -> Tensor:
        return hidden

    def _embed(self, batch: Batch) -> Tensor:
        return self._embedding(batch)

    def _finish(self, residual: Tensor, step: ForwardPass, drafting: bool) -> Tensor:
        return (self._draft_end if drafting else self._end)(residual, step)

    def _draft_input(self, hidden: Tensor, batch: Batch) -> Tensor:
        inputs, eps = (self._embedding(batch), hidden.float()), self.shape.norm.eps
        normed = [
            self.kernels.add_norm(x, None, 1.0, gain, eps, batch.count)
            for x, gain in zip(inputs, self._draft_gains, strict=True)
        ]
        return self._joins[0](torch.cat(normed, dim=1), batch.count, fp32=True)
