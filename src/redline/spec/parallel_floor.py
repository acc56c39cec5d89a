"""The floor of a decoding step under a parallel layout, with the time spent on links."""

import math
from typing import Literal, NamedTuple

from redline.spec.cards import Link
from redline.spec.floor import Ceilings, Cost, draft_costs, step_costs, uniform_experts
from redline.spec.parallel import Layout, tensor_share
from redline.spec.shape import ModelShape

Bound = Literal["bytes", "arithmetic", "links"]

# Under data-parallel attention these see every group's tokens, and the rest only their own.
_POOLED = {"mlp", "router", "experts up", "experts down", "shared expert", "head"}
_WIRE_BYTES = 2


class StepFloor(NamedTuple):
    seconds: dict[Bound, float]  # each operation counts under the ceiling that it meets first
    experts_touched: float  # in a layer
    tokens_per_expert: float  # of those touched


def step_floor(
    shape: ModelShape,
    layout: Layout,
    ceilings: Ceilings,
    link: Link,
    *,
    concurrency: int,
    context: int,
    fp8_cache: bool,
) -> StepFloor:
    """The time between a request's steps, with uniform routing and `shape.drafts` drafts.

    A pipeline keeps one batch in each stage, and a request passes through them all.
    """
    share, tokens = tensor_share(shape, layout), 1 + shape.drafts
    pooled = -(-concurrency // (layout.replicas * layout.pp))
    own = -(-pooled // layout.attention_groups)

    def touched(count: int) -> float:
        return shape.experts and uniform_experts(shape.experts, shape.experts_per_token, count)

    def costs(requests: int) -> list[tuple[str, Cost]]:
        busiest = _busiest(shape.experts, touched(requests * tokens), layout.ep)
        step = step_costs(share, requests, tokens, context, busiest, fp8_cache=fp8_cache)
        if not shape.uses_draft_head:
            return [*step.items()]
        busiest = _busiest(shape.experts, touched(requests), layout.ep)
        return [
            *step.items(),
            *[*draft_costs(share, requests, context, busiest).items()] * shape.drafts,
        ]

    seconds: dict[Bound, float] = {"bytes": 0, "arithmetic": 0}
    for (name, local), (_, shared) in zip(costs(own), costs(pooled), strict=True):
        cost = shared if name in _POOLED else local
        time = cost.seconds(ceilings)
        seconds["bytes" if time <= cost.bytes / ceilings.bytes_per_s else "arithmetic"] += time
    seconds["links"] = shape.layers * _layer_links(
        shape, layout, link, own * tokens, pooled * tokens
    )
    seconds["links"] += (layout.pp - 1) * _send(link, pooled * tokens * shape.residual_width)
    if shape.uses_draft_head:
        seconds["links"] += shape.drafts * _layer_links(shape, layout, link, own, pooled)
    experts = touched(pooled * tokens)
    return StepFloor(
        seconds, experts, experts and pooled * tokens * shape.experts_per_token / experts
    )


def _busiest(experts: int, touched: float, groups: int) -> float:
    """The experts that the busiest group of ranks reads, on average, times the groups."""
    if groups == 1 or touched >= experts:
        return touched
    each, chance = experts // groups, touched / experts
    at_most = expected = 0.0
    for count in range(each):  # a group's count is binomial
        ways = math.lgamma(each + 1) - math.lgamma(count + 1) - math.lgamma(each - count + 1)
        at_most += math.exp(ways + count * math.log(chance) + (each - count) * math.log1p(-chance))
        expected += 1 - min(at_most, 1) ** groups
    return groups * expected


def _layer_links(shape: ModelShape, layout: Layout, link: Link, own: int, pooled: int) -> float:
    """One sum after attention, and one after the experts."""
    attention = _sum(link, layout.attention_ranks, own * shape.hidden)
    if not layout.dp_attention:
        return attention + _sum(link, layout.tp, pooled * shape.hidden)
    # Tokens go out to the ranks that hold their experts, and the results come back.
    reached = 1 - (1 - 1 / layout.ep) ** shape.experts_per_token if layout.ep > 1 else 1
    return attention + 2 * _send(link, (1 - 1 / layout.tp) * reached * pooled * shape.hidden)


def _sum(link: Link, ranks: int, values: int) -> float:
    """The faster of an all-gather, and an all-to-all followed by an all-gather."""
    if ranks == 1:
        return 0
    return min(_send(link, (ranks - 1) * values), 2 * _send(link, (1 - 1 / ranks) * values))


def _send(link: Link, values: float) -> float:
    return link.latency_s + _WIRE_BYTES * values / link.bytes_per_s
