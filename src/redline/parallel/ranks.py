"""The process groups that a rank belongs to, and how it joins them."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from redline.kernels.mailbox import Mailbox
from redline.parallel.group import CollectiveStats, Group, LoneGroup
from redline.spec.parallel import ParallelConfig, RankInfo, ranks_of

# torch must never time out first: the core's watchdog ends a hung group, and can name the rank.
_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """One rank's process groups. The default is a single rank, whose groups hold only itself."""

    info: RankInfo = field(default_factory=RankInfo)
    tensor: Group = field(default_factory=Group)  # all ranks of this pipeline stage
    attention: Group = field(default_factory=Group)  # those of them in this DP rank
    across: Group = field(default_factory=Group)  # one from each DP rank, with the same heads
    pipeline: Group = field(default_factory=Group)  # one from each stage, with the same TP rank
    mailbox: Mailbox | None = None  # carries the small all-reduces of `attention`
    link_bytes_per_s: float = 0.0  # what NCCL was measured to send in `tensor`; 0 without NCCL
    overlap_tokens: int = 0  # a step of so many tokens runs as two halves; 0 is never

    @property
    def has_gloo(self) -> bool:
        return self.tensor.is_gloo or self.pipeline.is_gloo


def first_alone(layout: ParallelConfig) -> Ranks:
    """Rank 0 of a layout without a pipeline, run without its peers to time it.

    Its results are meaningless.
    """
    sizes = layout.tp, layout.attention_ranks, layout.attention_groups
    tensor, attention, across = (LoneGroup(0, size) for size in sizes)
    return Ranks(RankInfo(layout), tensor, attention, across)


def open_store(host: str, port: int, listener: int | None = None) -> dist.Store:
    """Opens torch's store, where ranks find each other. Rank 0 serves it on `listener`."""
    return dist.TCPStore(
        host,
        port,
        is_master=listener is not None,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def join(info: RankInfo, store: dist.Store, backend: str, stats: CollectiveStats) -> Ranks:
    """Creates the groups. Call it once in a process. Each replica is a separate torch world."""
    world = [each for each in ranks_of(info.layout) if each.replica == info.replica]
    if len(world) == 1:
        return Ranks(info)
    dist.init_process_group(
        backend,
        store=dist.PrefixStore(f"replica {info.replica}", store),
        rank=world.index(info),
        world_size=len(world),
        timeout=_TIMEOUT,
    )
    made: dict[tuple[int, ...], Group] = {}

    def sharing(key: Any) -> Group:
        """The group of ranks whose `key` equals ours. All ranks must create all groups."""
        members = [
            tuple(rank for rank, other in enumerate(world) if key(other) == key(each))
            for each in world
        ]
        for ranks in members:
            if ranks not in made:
                handle = dist.new_group(list(ranks), _TIMEOUT) if len(ranks) > 1 else None
                made[ranks] = Group(handle if world.index(info) in ranks else None, stats)
        return made[members[world.index(info)]]

    return Ranks(
        info,
        tensor=sharing(lambda each: each.stage),
        attention=sharing(lambda each: (each.stage, each.dp_rank)),
        across=sharing(lambda each: (each.stage, each.attention)),
        pipeline=sharing(lambda each: each.tensor),
    )
