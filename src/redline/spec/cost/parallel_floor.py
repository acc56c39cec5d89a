"""The floor of a decoding step under a parallel layout, with the time spent on links."""

import math
from typing import Literal, NamedTuple

from redline.spec.cost.cards import Ceilings, Link
from redline.spec.cost.collectives import Exchange, step_exchanges
from redline.spec.cost.floor import Cost, draft_costs, step_costs, uniform_experts
from redline.spec.parallel import ParallelConfig
from redline.spec.shape import ModelShape
from redline.spec.sharding import tensor_share

Bound = Literal["bytes", "arithmetic", "links"]

# With DP attention, these operations see the tokens of all DP ranks, and the others only their own.
_POOLED = {"mlp", "router", "experts"}


class StepFloor(NamedTuple):
    seconds: dict[Bound, float]  # an operation counts under the limit that slows it most
    experts_touched: float  # in a layer
    tokens_per_expert: float  # the mean over the experts touched
    exchanges: list[Exchange]


def step_floor(
    shape: ModelShape,
    layout: ParallelConfig,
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
    count, top_k = (shape.moe.experts, shape.moe.top_k) if shape.moe else (0, 0)

    def touched(tokens: int) -> float:
        return uniform_experts(count, top_k, tokens) if count else 0

    def costs(requests: int) -> list[tuple[str, Cost]]:
        busiest = _busiest(count, touched(requests * tokens), layout.ep)
        step = step_costs(share, requests, tokens, context, busiest, fp8_cache=fp8_cache)
        if not shape.loaded_draft:
            return [*step.items()]
        passes, each = shape.loaded_draft.passes(shape.drafts)
        busiest = _busiest(count, touched(requests * each), layout.ep)
        return [
            *step.items(),
            *[*draft_costs(share, requests, context, busiest).items()] * passes,
        ]

    seconds: dict[Bound, float] = {"bytes": 0, "arithmetic": 0}
    for (name, local), (_, shared) in zip(costs(own), costs(pooled), strict=True):
        cost = shared if name in _POOLED else local
        time = cost.seconds(ceilings)
        seconds["bytes" if time <= cost.bytes / ceilings.bytes_per_s else "arithmetic"] += time
    exchanges = step_exchanges(shape, layout, own, drafts=shape.drafts)
    link = link.among(layout.tp)
    seconds["links"] = sum(
        link.latency_s + each.sent_bytes / link.bytes_per_s for each in exchanges
    )
    experts = touched(pooled * tokens)
    tokens_per_expert = pooled * tokens * top_k / experts if experts else 0
    return StepFloor(seconds, experts, tokens_per_expert, exchanges)


def _busiest(experts: int, touched: float, groups: int) -> float:
    """The mean number of experts that the busiest expert-parallel group reads, times `groups`."""
    if groups == 1 or touched >= experts:
        return touched
    each, chance = experts // groups, touched / experts
    at_most = expected = 0.0
    for count in range(each):  # a group's count is binomial
        ways = math.lgamma(each + 1) - math.lgamma(count + 1) - math.lgamma(each - count + 1)
        at_most += math.exp(ways + count * math.log(chance) + (each - count) * math.log1p(-chance))
        expected += 1 - min(at_most, 1) ** groups
    return groups * expected
