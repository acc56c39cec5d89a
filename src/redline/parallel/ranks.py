"""A rank's groups, and how it joins them."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from redline.parallel.group import Group, LoneGroup, Tally
from redline.spec.parallel import ParallelConfig, RankInfo, places_of

# The core's watchdog ends a group that hangs, and can say which rank did it.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """By default, the only rank."""

    place: RankInfo = field(default_factory=RankInfo)
    tensor: Group = field(default_factory=Group)  # all of this stage
    attention: Group = field(default_factory=Group)  # those of them that share a cache
    across: Group = field(default_factory=Group)  # one from each cache, with the same heads
    pipeline: Group = field(default_factory=Group)  # one from each stage


def first_alone(layout: ParallelConfig) -> Ranks:
    """The first rank of a layout without stages. What it computes is of no use but for its time."""
    sizes = layout.tp, layout.attention_ranks, layout.attention_groups
    return Ranks(RankInfo(layout), *(LoneGroup(0, size) for size in sizes))


def open_store(host: str, port: int, listener: int | None = None) -> dist.Store:
    """Where ranks find each other. Given a listener, it binds nothing itself."""
    return dist.TCPStore(
        host,
        port,
        is_master=listener is not None,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def join(place: RankInfo, store: dist.Store, backend: str, tally: Tally) -> Ranks:
    """Once in a process. Each replica is a world of its own."""
    world = [each for each in places_of(place.layout) if each.replica == place.replica]
    if len(world) == 1:
        return Ranks(place)
    dist.init_process_group(
        backend,
        store=dist.PrefixStore(f"replica {place.replica}", store),
        rank=world.index(place),
        world_size=len(world),
        timeout=_PATIENCE,
    )
    made: dict[tuple[int, ...], Group] = {}

    def sharing(key: Any) -> Group:
        """Every rank has to make every group, in one order."""
        members = [
            tuple(rank for rank, other in enumerate(world) if key(other) == key(each))
            for each in world
        ]
        for ranks in members:
            if ranks not in made:
                handle = dist.new_group(list(ranks), _PATIENCE) if len(ranks) > 1 else None
                made[ranks] = Group(handle if world.index(place) in ranks else None, tally)
        return made[members[world.index(place)]]

    return Ranks(
        place,
        tensor=sharing(lambda each: each.stage),
        attention=sharing(lambda each: (each.stage, each.cache)),
        across=sharing(lambda each: (each.stage, each.attention)),
        pipeline=sharing(lambda each: each.tensor),
    )
