"""The collectives of a step. The server picks its all-reduce here, and the plan counts them."""

import math
from typing import Literal, NamedTuple

from redline.spec.buckets import bucket_of
from redline.spec.cost.floor import step_costs
from redline.spec.parallel import ParallelConfig, Part
from redline.spec.sampling import RESULT_WORDS
from redline.spec.shape import ModelShape
from redline.spec.sharding import stage_shares, tensor_share

Kind = Literal["all_gather", "all_to_all", "send"]

_LATENCY_BYTES = 640_000  # what PCIe 5 carries in the time that a collective takes to start
_LEAST_OVERLAP_TOKENS = 1024  # smaller halves leave SMs idle
_MEMORY_BYTES_PER_S = 1.5e12  # what an RTX PRO 6000 reads; a faster card could overlap sooner


class Exchange(NamedTuple):
    kind: Kind
    sent_bytes: int  # by each rank that takes part


def sums_in_one_round(ranks: int, nbytes: int) -> bool:
    """Whether an all-reduce should be one all-gather, after which every rank adds all the parts.

    Otherwise each rank adds one slice, and the slices are gathered. That gives the same bits and
    sends less, but it takes two collectives.
    """
    return (ranks - 1) * (ranks - 2) * nbytes <= ranks * _LATENCY_BYTES


def divides_reads(ranks: int, reads: int, nbytes: int) -> bool:
    """Whether the ranks should divide the sampling of a step's tokens among themselves.

    Each rank has `nbytes` of logits, for its shard of the vocabulary. If they divide the work, an
    all-to-all replaces the all-gather of those, but the results take a second collective.
    """
    return reads % ranks == 0 and (ranks - 1) ** 2 * nbytes > 2 * ranks * _LATENCY_BYTES


def overlap_tokens(shape: ModelShape, layout: ParallelConfig, link_bytes_per_s: float) -> int:
    """The fewest tokens for which a step is quicker as two halves, or 0 for a layout without them.

    Halves read the weights twice. They hide both of a layer's all-reduces, or one if attention
    needs the whole batch.
    """
    ranks = layout.attention_ranks
    if ranks == 1 or layout.attention_groups > 1:
        return 0
    every_expert = shape.moe.experts if shape.moe else None
    costs = step_costs(tensor_share(shape, layout), 1, 1, 1, every_expert)
    reading = sum(cost.bytes for name, cost in costs.items() if name != "head")
    hidden_sums = sum(2 - layer.attention.needs_whole_batch for layer in shape.layers)
    sent = hidden_sums * sum(
        each.sent_bytes for each in _sliced_sum(ranks, ranks, 2 * shape.hidden)
    )
    tokens = reading / _MEMORY_BYTES_PER_S / (sent / link_bytes_per_s)
    return max(_LEAST_OVERLAP_TOKENS, math.ceil(tokens))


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
    Sampling is counted as for requests that need all their logits, such as those with top-p.
    """

    def padded(count: int, fine: bool = False) -> int:
        return bucket_of(count, fine=fine) if on_gpu else count

    reads, value_bytes = requests * (1 + drafts), 2 if on_gpu else 4
    tokens = padded(reads, fine=layout.tp > 1)
    exchanges = forward_exchanges(shape, layout, tokens, value_bytes)
    exchanges += _logits(shape, layout, padded(reads), on_gpu)
    if draft := shape.loaded_draft:
        passes, each = draft.passes(drafts)
        rows = each * padded(requests)
        head = _embedding(shape, layout, rows)
        head += _layers(shape, layout, rows, value_bytes, len(draft.layers), False)
        head += _logits(shape, layout, rows, on_gpu and not draft.dspark, shape.has_draft_output)
        exchanges += passes * head
        if not draft.dspark:
            exchanges += _embedding(shape, layout, tokens)  # to fill the MTP head's cache
    return exchanges


def forward_exchanges(
    shape: ModelShape, layout: ParallelConfig, tokens: int, value_bytes: int = 2
) -> list[Exchange]:
    """The collectives of one forward pass. As two halves, it sends the same bytes in more calls."""
    exchanges = _embedding(shape, layout, tokens)
    for stage, share in enumerate(stage_shares(shape, layout)):
        exchanges += [Exchange("send", 4 * tokens * shape.residual_width)] * bool(stage)
        exchanges += _layers(
            shape, layout, tokens, value_bytes, len(share.layers), share.routes_by_token_id
        )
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
    shape: ModelShape, layout: ParallelConfig, reads: int, may_divide: bool, rounded: bool = False
) -> list[Exchange]:
    ranks = layout.attention_ranks
    own = Part(0, ranks).covering(shape.vocab, "fp8" if rounded else shape.held_as("bf16"))
    nbytes = 4 * reads * len(own)
    if not (may_divide and divides_reads(ranks, reads, nbytes)):
        return _gather(ranks, nbytes)
    results = _gather(ranks, 4 * RESULT_WORDS * reads // ranks)
    return [Exchange("all_to_all", (ranks - 1) * nbytes // ranks), *results]


def _sum(ranks: int, nbytes: int) -> list[Exchange]:
    if sums_in_one_round(ranks, nbytes):
        return _gather(ranks, nbytes)
    return _sliced_sum(ranks, ranks, nbytes)


def _sliced_sum(senders: int, owners: int, nbytes: int) -> list[Exchange]:
    piece = nbytes // owners
    return [Exchange("all_to_all", (senders - 1) * piece), *_gather(owners, piece)]


def _gather(ranks: int, nbytes: int) -> list[Exchange]:
    return [Exchange("all_gather", (ranks - 1) * nbytes)] * (ranks > 1)
