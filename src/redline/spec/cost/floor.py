"""The least time that an operation can take on a card."""

from typing import NamedTuple

import msgspec

from redline.spec.shape import ModelShape
from redline.spec.sparse_sizes import attention_weights, connection_weights, row_formats, rows_seen
from redline.spec.weight_formats import FORMATS, WeightFormat

_SAMPLED_TOKENS = 64  # of a long span, to count what its tokens attend to


class Ceilings(NamedTuple):
    bytes_per_s: float
    bf16_flops: float
    fp8_flops: float


class Cost(NamedTuple):
    """What an operation must read and compute. FP8 weights are held to the FP8 rate."""

    bytes: float
    flops: float
    fp8: bool = False

    def seconds(self, ceilings: Ceilings) -> float:
        rate = ceilings.fp8_flops if self.fp8 else ceilings.bf16_flops
        return max(self.bytes / ceilings.bytes_per_s, self.flops / rate)


def product_cost(
    weight_format: WeightFormat, rows: int, k: int, tokens: int, matrices: float = 1
) -> Cost:
    """`tokens` in all, spread over this many distinct matrices."""
    size, spec = rows * k, FORMATS[weight_format]
    return Cost(matrices * size * spec.bytes_per_weight, 2 * tokens * size, spec.bits == 8)


def attention_cost(
    heads: int, kv_heads: int, head_dim: int, cached: int, pairs: float, value_bytes: int = 2
) -> Cost:
    """`cached` positions are read, and `pairs` of a query and a key are scored."""
    return Cost(2 * cached * kv_heads * head_dim * value_bytes, 4 * pairs * heads * head_dim)


def uniform_experts(experts: int, choices: int, tokens: int) -> float:
    """The distinct experts that uniform routing touches, on average."""
    return experts * (1 - (1 - choices / experts) ** tokens)


def _sparse_costs(
    shape: ModelShape, requests: int, tokens: int, context: int, fp8_cache: bool
) -> dict[str, Cost]:
    """Over all layers. At best, a request's tokens read only the rows that its last one does."""
    indexer, layers, total = shape.indexer, range(shape.layers), requests * tokens
    assert indexer is not None
    row, key = row_formats(shape, "fp8_e4m3" if fp8_cache else "bf16")

    def seen(length: int) -> list[int]:
        return [*map(sum, zip(*(rows_seen(shape, i, length) for i in layers), strict=True))]

    keys, rows = seen(context)
    lengths = range(context, context - tokens, -max(tokens // _SAMPLED_TOKENS, 1))
    scored, attended = (total * sum(n) / len(n) for n in zip(*map(seen, lengths), strict=True))
    inputs, output, plain = map(
        sum, zip(*(attention_weights(shape, i) for i in layers), strict=True)
    )
    value_dim = shape.latent.rank if shape.latent else row.width
    mixing = shape.layers * connection_weights(shape)
    attention = shape.held_as(shape.attention_format)
    return {
        "qkv": product_cost(attention, inputs, 1, total),
        "output": product_cost(attention, output, 1, total),
        "index weights and compressors": product_cost("bf16", plain, 1, total),
        "indexer": Cost(requests * keys * key.nbytes, 2 * scored * indexer.heads * indexer.dim),
        "attention": Cost(
            requests * rows * row.nbytes, 2 * attended * shape.heads * (row.width + value_dim)
        ),
        "hyper-connections": product_cost("fp32", mixing, 1, total),
    }


def step_costs(
    shape: ModelShape,
    requests: int,
    tokens: int,
    context: int,
    touched: float | None = None,
    *,
    fp8_cache: bool = False,
) -> dict[str, Cost]:
    """By operation, over all layers. Each request adds `tokens` and then has `context`.

    `touched` is the number of distinct experts in a layer, where it was counted.
    """
    total, queries = requests * tokens, shape.heads * shape.head_dim
    sparse = len(shape.expert_layers)
    if touched is None and sparse:
        touched = uniform_experts(shape.experts, shape.experts_per_token, total)
    slots, hidden = total * shape.experts_per_token, shape.hidden
    pairs = total * (context - (tokens - 1) / 2)
    attending = shape.layers - len(shape.delta_layers)
    qkv_rows = (1 + shape.gated_attention) * queries + 2 * shape.kv_heads * shape.head_dim
    heads = shape.heads, shape.kv_heads, shape.head_dim
    expert, width = shape.expert_format, shape.expert_width
    attention, mlp, head = map(shape.held_as, (shape.attention_format, shape.mlp_format, "bf16"))
    each = {
        "qkv": (attending, product_cost(attention, qkv_rows, hidden, total)),
        "attention": (attending, attention_cost(*heads, requests * context, pairs, 2 - fp8_cache)),
        "output": (attending, product_cost(attention, hidden, queries, total)),
        "mlp": (shape.layers - sparse, product_cost(mlp, 3 * shape.mlp_width, hidden, total)),
        "router": (sparse, product_cost("bf16", shape.experts, hidden, total)),
        "experts up": (sparse, product_cost(expert, 2 * width, hidden, slots, touched or 0)),
        "experts down": (sparse, product_cost(expert, hidden, width, slots, touched or 0)),
        "shared expert": (
            sparse if shape.shared_width else 0,
            product_cost(mlp, 3 * shape.shared_width, hidden, total),
        ),
        "head": (1, product_cost(head, shape.vocab, hidden, requests)),
    }
    if shape.indexer:
        costs = _sparse_costs(shape, requests, tokens, context, fp8_cache)
        each |= {name: (int(cost.bytes > 0), cost) for name, cost in costs.items()}
    if delta := shape.delta:
        rows, cells = delta.channels + 2 * delta.values, delta.values * delta.key_dim
        products = product_cost(attention, rows, hidden, total)
        each["delta products"] = len(delta.layers), products
        # The fp32 state is read and written once; a token takes three products with it.
        each["delta state"] = len(delta.layers), Cost(8 * requests * cells, 6 * total * cells)
    return {
        name: Cost(times * cost.bytes, times * cost.flops, cost.fp8)
        for name, (times, cost) in each.items()
        if times
    }


def draft_costs(
    shape: ModelShape, requests: int, context: int, touched: float | None = None
) -> dict[str, Cost]:
    """One pass of the MTP head, with its logits."""
    dense = shape.draft_dense_format
    formats = {"attention_format": dense, "mlp_format": dense, "expert_format": shape.draft_format}
    layer = msgspec.structs.replace(shape, layers=1, expert_layers=(0,), delta=None, **formats)
    join = product_cost("bf16", shape.hidden, 2 * shape.hidden, requests)
    return {"join": join, **step_costs(layer, requests, 1, context, touched)}
