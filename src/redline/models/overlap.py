"""Runs a large step through the layers as two halves; `parallel/two_batch_overlap.py` says why."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.kernels.interface import Kernels
from redline.layers.attention.base import AttentionLayer
from redline.layers.forward_pass import ForwardPass
from redline.models.layer import DecoderLayer
from redline.parallel.all_reduce import AllReduce
from redline.parallel.ranks import Ranks
from redline.parallel.two_batch_overlap import ExchangeStream, halves_of


class _Half:
    """Some of the step's tokens, with their last block's all-reduce."""

    def __init__(
        self, residual: Tensor, batch: Batch, all_reduce: AllReduce, stream: ExchangeStream
    ) -> None:
        self.residual, self.step = residual, ForwardPass(batch)
        self._all_reduce, self._stream = all_reduce, stream
        self._wait: Callable[[], BlockOutput] | None = None

    def start_sum(self, part: BlockOutput) -> None:
        self.step.output = None
        self._wait = self._stream.start(self._all_reduce.exchange, self._all_reduce.own_sum(part))

    def summed(self) -> tuple[Tensor, ForwardPass]:
        """The residual and the pass, for the kernels that follow the all-reduce."""
        if self._wait:
            self.step.output, self._wait = self._wait(), None
        return self.residual, self.step


class TwoBatchOverlap:
    """The halves take turns in each block, so a half's all-reduce runs beside the other's block.

    Attention that needs the whole batch runs once, and has no all-reduce beside it.
    """

    def __init__(
        self,
        layers: Sequence[DecoderLayer],
        kinds: Sequence[AttentionLayer],
        kernels: Kernels,
        ranks: Ranks,
    ) -> None:
        self._layers, self._kinds, self._kernels, self._ranks = layers, kinds, kernels, ranks
        self._stream = ExchangeStream(kernels.device)
        self._uses_whole = any(layer.needs_whole_batch for layer in layers)

    def __call__(
        self,
        residual: Tensor,
        batch: Batch,
        caches: Sequence[Any],
        finish: Callable[[Tensor, ForwardPass], Tensor],
    ) -> Tensor:
        """Updates the residual in place. Returns what `finish` gives for the halves, joined."""
        whole, halves = ForwardPass(batch), list[_Half]()
        for tokens, own in halves_of(batch):
            all_reduce = AllReduce(self._ranks, self._kernels, own)
            halves.append(_Half(residual[tokens], own, all_reduce, self._stream))
        for attention in self._kinds:
            for step in [half.step for half in halves] + [whole] * self._uses_whole:
                attention.begin(step)
        for layer, cache in zip(self._layers, caches, strict=False):
            if layer.needs_whole_batch:
                _attend_together(layer, cache, halves, whole)
            else:
                for half in halves:
                    x, own_cache = layer.attention_input(cache, *half.summed())
                    half.start_sum(layer.attention(x, own_cache, half.step))
            for half in halves:
                half.start_sum(layer.mlp(layer.before_mlp(*half.summed()), half.step.batch))
        hidden = [finish(*half.summed()) for half in halves]
        return residual if hidden[0] is halves[0].residual else torch.cat(hidden)


def _attend_together(
    layer: DecoderLayer, cache: Any, halves: list[_Half], whole: ForwardPass
) -> None:
    inputs, caches = zip(*(layer.attention_input(cache, *h.summed()) for h in halves), strict=True)
    output = layer.attention(torch.cat(inputs), caches[0], whole)
    parts = output.values.split([len(x) * output.slices for x in inputs])
    for half, values in zip(halves, parts, strict=True):
        half.start_sum(output._replace(values=values))
