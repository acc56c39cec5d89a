"""The floor of a step: the least time that its bytes and its FLOPs can take on a card."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from redline.spec.attention.base import StepLoad
from redline.spec.cost.cards import Ceilings
from redline.spec.layers.weights import LinearSpec, TensorSpec, Weights, leaves
from redline.spec.shape import LayerSpec, ModelShape
from redline.spec.weight_formats import FORMATS, WeightFormat

# A GEMM is counted under its matrix's role. These two roles get clearer names.
_OPERATIONS = {"attention": "projections", "plain": "small projections", "draft_head": "head"}


class Cost(NamedTuple):
    """What an operation must read and compute. With `fp8`, the card's FP8 rate applies."""

    bytes: float
    flops: float
    fp8: bool = False

    def seconds(self, ceilings: Ceilings) -> float:
        rate = ceilings.fp8_flops if self.fp8 else ceilings.bf16_flops
        return max(self.bytes / ceilings.bytes_per_s, self.flops / rate)

    def plus(self, other: "Cost") -> "Cost":
        """Beside bf16 FLOPs, FP8 ones count half, since FP8 is at most twice as fast."""
        fp8 = self.fp8 and other.fp8
        flops = sum(each.flops / (1 + (each.fp8 and not fp8)) for each in (self, other))
        return Cost(self.bytes + other.bytes, flops, fp8)


def gemm_cost(
    weight_format: WeightFormat, rows: int, k: int, tokens: float, matrices: float = 1
) -> Cost:
    """The cost of GEMMs that take `tokens` in all, spread over this many distinct matrices."""
    size, spec = rows * k, FORMATS[weight_format]
    return Cost(matrices * size * spec.bytes_per_weight, 2 * tokens * size, spec.bits == 8)


def uniform_experts(experts: int, choices: int, tokens: int) -> float:
    """The distinct experts that uniform routing touches, on average."""
    return experts * (1 - (1 - choices / experts) ** tokens)


def step_costs(
    shape: ModelShape,
    requests: int,
    tokens: int,
    context: int,
    touched: float | None = None,
    *,
    fp8_cache: bool = False,
) -> dict[str, Cost]:
    """A step's costs by operation, over all layers. Each request adds `tokens` to reach `context`.

    `touched` is the number of distinct experts in a layer; by default, uniform routing gives it.
    """
    load = StepLoad(requests, tokens, context, "fp8_e4m3" if fp8_cache else "bf16")
    layers = Counter(shape.layers)
    parts = [(count, shape.layer_weights(layer)) for layer, count in layers.items()]
    return _costs(shape, load, touched, layers, parts, in_draft=False)


def attention_parity(shape: ModelShape) -> float:
    """The context length at which a prompt's token takes twice the FLOPs that its first does."""
    tokens, context = 1024, 1 << 17
    short, long = (
        sum(cost.flops for cost in step_costs(shape, 1, tokens, each).values())
        for each in (tokens, tokens + context)
    )
    return context * short / max(long - short, 1)


def draft_costs(
    shape: ModelShape, requests: int, context: int, touched: float | None = None
) -> dict[str, Cost]:
    """The costs of one pass of the MTP head, with its logits."""
    assert shape.loaded_draft is not None
    _, tokens = shape.loaded_draft.passes(1)
    load, layers = StepLoad(requests, tokens, context), Counter(shape.loaded_draft.layers)
    return _costs(shape, load, touched, layers, [(1, shape.draft_weights())], in_draft=True)


def _costs(
    shape: ModelShape,
    load: StepLoad,
    touched: float | None,
    layers: Mapping[LayerSpec, int],
    parts: list[tuple[int, Weights]],
    in_draft: bool,
) -> dict[str, Cost]:
    """`layers` and `parts` say how often each distinct layer and tree of weights occurs."""
    costs: dict[str, Cost] = {}
    tokens = load.requests * load.tokens

    def add(name: str, count: int, cost: Cost) -> None:
        if cost.bytes:
            cost = Cost(count * cost.bytes, count * cost.flops, cost.fp8)
            costs[name] = costs[name].plus(cost) if name in costs else cost

    for layer, count in layers.items():
        for name, cost in layer.attention.costs(load).items():
            add(name, count, Cost(*cost))
    counted = [(count, leaf) for count, weights in parts for leaf in leaves(weights)]
    head = shape.outer_weights()["draft_head" if in_draft and shape.has_draft_output else "head"]
    for count, leaf in [*counted, (1, head)]:
        if isinstance(leaf, TensorSpec) and leaf.role == "projection":
            add("hyper-connections", count, gemm_cost("fp32", leaf.size, 1, tokens))
        for spec in leaf.matrices if isinstance(leaf, LinearSpec) else ():
            format = shape.held_as(shape.declared_format(spec, in_draft), spec.role, spec.rounded)
            rows: float = load.requests if leaf is head else tokens
            share = 1.0  # the part of its matrices that a step reads
            if spec.role == "experts" and (moe := shape.moe):
                share = (touched or uniform_experts(moe.experts, moe.top_k, tokens)) / moe.experts
                rows *= moe.top_k / moe.experts
            name = _OPERATIONS.get(spec.role, spec.role)
            add(name, count, gemm_cost(format, spec.size, 1, rows, share))
    return costs
