"""Launches matmul.cu for dense layers and for experts."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from redline.kernels.batch import Branch, SharedExpert
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.matmul.packing import Tiled
from redline.kernels.matmul.tiles import Output, Product, Tile, default_tile, nominal
from redline.kernels.routing.gpu import Groups

# A small step's dense weights start for L2 while the kernels before it run, up to what L2 holds.
_PREFETCH_TOKENS, _PREFETCH_BYTES = 128, 16 * 2**20
_COUNTERS = 8  # of items; more than the products that can overlap


def dense_product(weights: Tiled, tokens: int, fp32: bool = False) -> Product:
    output = Output.GATED if weights.gated else Output.FLOAT if fp32 else Output.PLAIN
    return Product(weights.format, output, weights.tiles * 16, weights.k, nominal(tokens))


def expert_product(weights: Tiled, routing: Groups) -> Product:
    tokens, choices = routing.ids.shape
    return dense_product(weights, tokens)._replace(
        experts=weights.experts, choices=choices, group=routing.size
    )


class Products:
    def __init__(self, runtime: Runtime, tuned: Mapping[Product, Tile]) -> None:
        self._runtime = runtime
        self.tiles = dict(tuned)  # grows by the default rule's choices
        counters = torch.zeros(_COUNTERS, 32, dtype=torch.int32, device=runtime.device)
        self.prefetch, self.order = _PREFETCH_BYTES, 1
        self._counters = itertools.cycle(counters.unbind())
        self.free_order = False  # only for measuring what exactness costs; see relay.cuh
        # While tuning: each launch, as a function that repeats it on the same inputs.
        self.trace: list[tuple[Product, Callable[[], Tensor]]] | None = None

    def dense(
        self, x: Tensor, weights: Tiled, count: Tensor, fp32: bool, *, aside: bool = False
    ) -> Tensor:
        return self._launch(dense_product(weights, len(x), fp32), x, weights, count, None, aside)

    def experts(self, x: Tensor, up: Tiled, down: Tiled, routing: Groups) -> Branch:
        # The first product leaves its rows sorted by expert; the second puts them back.
        return Branch(self._routed(self._routed(x, up, routing), down, routing), routing.weights)

    def shared_experts(
        self,
        x: Tensor,
        up: Tiled,
        down: Tiled,
        routing: Groups,
        shared: SharedExpert,
        count: Tensor,
    ) -> Branch:
        """The shared expert's products run beside the router and the experts' first product.

        Nothing that those use is freed before this returns, so the outputs cannot land on it.
        """
        shared_inner = self.dense(x, shared.up, count, False, aside=self.order > 0)
        inner = self._routed(x, up, routing)
        if self.order == 2:
            values = self._routed(inner, down, routing)
        shared_values = self.dense(shared_inner, shared.down, count, False, aside=self.order > 0)
        if self.order != 2:
            values = self._routed(inner, down, routing)
        return Branch(values, routing.weights, shared_values, shared.logits)

    def _routed(self, x: Tensor, weights: Tiled, routing: Groups) -> Tensor:
        return self._launch(expert_product(weights, routing), x, weights, routing.count, routing)

    def _launch(
        self,
        product: Product,
        x: Tensor,
        weights: Tiled,
        count: Tensor,
        routing: Groups | None,
        aside: bool = False,
    ) -> Tensor:
        assert x.is_contiguous() and x.dtype == torch.bfloat16 and x.shape[1] == product.k
        card = self._runtime.card
        if product not in self.tiles:
            self.tiles[product] = default_tile(product, card)
        tile = self.tiles[product]
        if self.trace is not None:
            self.trace.append((product, partial(self._launch, product, x, weights, count, routing)))
        rows = len(x) if routing is None else routing.ids.numel()
        y = x.new_empty(
            (rows, product.rows // (2 if weights.gated else 1)),
            dtype=torch.float32 if product.output == Output.FLOAT else x.dtype,
        )
        lists: tuple[Tensor | None, ...] = None, None, None
        if routing is None:
            groups = -(-rows // tile.tokens)
        elif routing.lists is None:
            groups, lists = rows, (None, None, routing.ids)
        else:
            groups, lists = len(routing.lists[0]), (*routing.lists, None)
        blocks = min(groups * -(-product.rows // tile.rows), tile.blocks * card.processors)
        keep, ahead = rows > tile.tokens * max(1, product.experts), 0
        if routing is None and rows <= _PREFETCH_TOKENS:
            ahead = self.prefetch // min(weights.tiles, blocks * tile.rows // 16) // 16 * 16
        self._runtime.launch(
            tile.build(product, self.free_order),
            blocks,
            *(weights.pieces, weights.scales, x, y, count, *lists, next(self._counters)),
            *(weights.tiles, product.k, product.choices, keep, ahead, aside, tile.stages),
            shared=tile.shared_bytes(product.format),
        )
        return y if y.shape[1] == weights.outputs else y[:, : weights.outputs]
