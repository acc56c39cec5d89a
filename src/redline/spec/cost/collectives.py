"""What ranks exchange in a step. The server chooses by these rules, and the plan counts by them."""

from typing import Literal, NamedTuple

from redline.spec.parallel import ParallelConfig, Part
from redline.spec.shape import ModelShape
from redline.spec.sharding import stage_shares

Kind = Literal["all_gather", "all_to_all", "send"]

_LATENCY_BYTES = 640_000  # what PCIe 5 carries in the time that a collective takes to start


class Exchange(NamedTuple):
    kind: Kind
    sent_bytes: int  # by each rank that takes part


def sums_in_one_round(ranks: int, nbytes: int) -> bool:
    """Whether to gather the parts whole. The other way gives the same bits.

    That way each rank sums a slice and the sums are gathered, which sends less and waits twice.
    """
    return (ranks - 1) * (ranks - 2) * nbytes <= ranks * _LATENCY_BYTES


def step_exchanges(
    shape: ModelShape,
    layout: ParallelConfig,
    requests: int,
    *,
    drafts: int = 0,
    on_gpu: bool = True,
) -> list[Exchange]:
    """Of one decoding step through all the stages, with this many requests in each cache.

    A GPU pads the tokens to its graph's size. A CPU sends a little less if it rejects drafts.
    """

    def padded(count: int) -> int:
        return 1 << (count - 1).bit_length() if on_gpu else count

    wire, tokens = 2 if on_gpu else 4, padded(requests * (1 + drafts))
    exchanges = _embedding(shape, layout, tokens)
    for stage, share in enumerate(stage_shares(shape, layout)):
        exchanges += [Exchange("send", 4 * tokens * shape.residual_width)] * bool(stage)
        exchanges += _layers(
            shape, layout, tokens, wire, len(share.layers), share.routes_by_token_id
        )
    exchanges += _logits(shape, layout, tokens)
    if shape.uses_draft_head:
        rows = padded(requests)
        head = _embedding(shape, layout, rows) + _layers(shape, layout, rows, wire, 1, False)
        exchanges += drafts * (head + _logits(shape, layout, rows))
        exchanges += _embedding(shape, layout, tokens)  # for the head's cache
    return exchanges


def _layers(
    shape: ModelShape, layout: ParallelConfig, tokens: int, wire: int, layers: int, hashed: bool
) -> list[Exchange]:
    ranks, groups = layout.attention_ranks, layout.attention_groups
    nbytes = wire * tokens * shape.hidden
    attention = _sum(ranks, nbytes)
    if groups == 1:
        return 2 * layers * attention
    described = _gather(groups, 4) + _gather(groups, 4 * tokens) * hashed  # the count, and the ids
    pooled = _gather(groups, nbytes) + _sliced_sum(layout.tp, ranks, nbytes)
    return described + layers * (attention + pooled)


def _embedding(shape: ModelShape, layout: ParallelConfig, tokens: int) -> list[Exchange]:
    ranks = layout.attention_ranks
    return _gather(ranks, 4 * tokens * shape.hidden // ranks)


def _logits(shape: ModelShape, layout: ParallelConfig, reads: int) -> list[Exchange]:
    ranks = layout.attention_ranks
    own = Part(0, ranks).covering(shape.vocab, shape.held_as("bf16"))
    return _gather(ranks, 4 * reads * len(own))


def _sum(ranks: int, nbytes: int) -> list[Exchange]:
    if sums_in_one_round(ranks, nbytes):
        return _gather(ranks, nbytes)
    return _sliced_sum(ranks, ranks, nbytes)


def _sliced_sum(givers: int, owners: int, nbytes: int) -> list[Exchange]:
    piece = nbytes // owners
    return [Exchange("all_to_all", (givers - 1) * piece), *_gather(owners, piece)]


def _gather(ranks: int, nbytes: int) -> list[Exchange]:
    return [Exchange("all_gather", (ranks - 1) * nbytes)] * (ranks > 1)
