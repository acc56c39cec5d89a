"""The collectives of a step. The server picks its all-reduce here, and the plan counts them."""

from typing import Literal, NamedTuple

from redline.spec.buckets import bucket_of
from redline.spec.parallel import ParallelConfig, Part
from redline.spec.shape import ModelShape
from redline.spec.sharding import stage_shares

Kind = Literal["all_gather", "all_to_all", "send"]

_LATENCY_BYTES = 640_000  # what PCIe 5 carries in the time that a collective takes to start


class Exchange(NamedTuple):
    kind: Kind
    sent_bytes: int  # by each rank that takes part


def sums_in_one_round(ranks: int, nbytes: int) -> bool:
    """Whether an all-reduce should be one all-gather, after which every rank adds all the parts.

    Otherwise each rank adds one slice, and the slices are gathered. That gives the same bits and
    sends less, but it takes two collectives.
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
    """The collectives of one decode step in all stages, with this many requests in each DP rank.

    A GPU pads the tokens to its graph's size. A CPU sends a little less if it rejects drafts.
    """

    def padded(count: int, fine: bool = False) -> int:
        return bucket_of(count, fine=fine) if on_gpu else count

    reads, value_bytes = requests * (1 + drafts), 2 if on_gpu else 4
    tokens = padded(reads, fine=layout.tp > 1)
    exchanges = _embedding(shape, layout, tokens)
    for stage, share in enumerate(stage_shares(shape, layout)):
        exchanges += [Exchange("send", 4 * tokens * shape.residual_width)] * bool(stage)
        exchanges += _layers(
            shape, layout, tokens, value_bytes, len(share.layers), share.routes_by_token_id
        )
    exchanges += _logits(shape, layout, padded(reads))
    if draft := shape.loaded_draft:
        passes, each = draft.passes(drafts)
        rows = each * padded(requests)
        head = _embedding(shape, layout, rows)
        head += _layers(shape, layout, rows, value_bytes, len(draft.layers), False)
        exchanges += passes * (head + _logits(shape, layout, rows, shape.has_draft_output))
        if not draft.dspark:
            exchanges += _embedding(shape, layout, tokens)  # to fill the MTP head's cache
    return exchanges


def _layers(
    shape: ModelShape,
    layout: ParallelConfig,
    tokens: int,
    value_bytes: int,
    layers: int,
    hashed: bool,
) -> list[Exchange]:
    ranks, groups = layout.attention_ranks, layout.attention_groups
    nbytes = value_bytes * tokens * shape.hidden
    attention = _sum(ranks, nbytes)
    if groups == 1:
        return 2 * layers * attention
    counts = _gather(groups, 4) + _gather(groups, 4 * tokens) * hashed  # and any token ids
    pooled = _gather(groups, nbytes) + _sliced_sum(layout.tp, ranks, nbytes)
    return counts + layers * (attention + pooled)


def _embedding(shape: ModelShape, layout: ParallelConfig, tokens: int) -> list[Exchange]:
    ranks = layout.attention_ranks
    return _gather(ranks, 4 * tokens * shape.hidden // ranks)


def _logits(
    shape: ModelShape, layout: ParallelConfig, reads: int, rounded: bool = False
) -> list[Exchange]:
    ranks = layout.attention_ranks
    own = Part(0, ranks).covering(shape.vocab, "fp8" if rounded else shape.held_as("bf16"))
    return _gather(ranks, 4 * reads * len(own))


def _sum(ranks: int, nbytes: int) -> list[Exchange]:
    if sums_in_one_round(ranks, nbytes):
        return _gather(ranks, nbytes)
    return _sliced_sum(ranks, ranks, nbytes)


def _sliced_sum(senders: int, owners: int, nbytes: int) -> list[Exchange]:
    piece = nbytes // owners
    return [Exchange("all_to_all", (senders - 1) * piece), *_gather(owners, piece)]


def _gather(ranks: int, nbytes: int) -> list[Exchange]:
    return [Exchange("all_gather", (ranks - 1) * nbytes)] * (ranks > 1)
