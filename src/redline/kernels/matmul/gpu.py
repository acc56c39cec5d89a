"""Launches matmul.cu for dense layers and for experts."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from redline.kernels.batch import Branch
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.matmul.packing import Tiled
from redline.kernels.matmul.tiles import Output, Product, Tile, default_tile, nominal
from redline.kernels.routing.gpu import Groups

_STREAM, _KEEP, _PREFETCH = range(3)  # as in matmul.cu
# A small step's dense weights are fetched while the kernels before it run, if L2 can hold them.
_PREFETCH_TOKENS, _PREFETCH_BYTES = 128, 16 * 2**20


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
        # At most two products overlap, so two counters of items can take turns. A line each.
        counters = torch.zeros(2, 32, dtype=torch.int32, device=runtime.device)
        self._counters = itertools.cycle(counters.unbind())
        self.free_order = False  # only for measuring what exactness costs; see relay.cuh
        # While tuning: each launch, as a function that repeats it on the same inputs.
        self.trace: list[tuple[Product, Callable[[], Tensor]]] | None = None

    def dense(self, x: Tensor, weights: Tiled, count: Tensor, fp32: bool) -> Tensor:
        return self._launch(dense_product(weights, len(x), fp32), x, weights, count, None)

    def experts(self, x: Tensor, up: Tiled, down: Tiled, routing: Groups) -> Branch:
        # The first product leaves its rows sorted by expert; the second puts them back.
        for weights in up, down:
            x = self._launch(expert_product(weights, routing), x, weights, routing.count, routing)
        return Branch(x, routing.weights)

    def _launch(
        self, product: Product, x: Tensor, weights: Tiled, count: Tensor, routing: Groups | None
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
        reuse = _KEEP if rows > tile.tokens * max(1, product.experts) else _STREAM
        if routing is None and rows <= _PREFETCH_TOKENS and weights.nbytes <= _PREFETCH_BYTES:
            reuse = _PREFETCH
        self._runtime.launch(
            tile.build(product, self.free_order),
            min(groups * -(-product.rows // tile.rows), tile.blocks * card.processors),
            *(weights.pieces, weights.scales, x, y, count, *lists, next(self._counters)),
            *(weights.tiles, product.k, product.choices, reuse, tile.stages),
            shared=tile.shared_bytes(product.format),
        )
        return y if y.shape[1] == weights.outputs else y[:, : weights.outputs]
