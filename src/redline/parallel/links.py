"""Checks and times the collectives of a rank's groups. All ranks call these together."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from redline.parallel.group import Group
from redline.parallel.ranks import Ranks
from redline.spec.errors import PeerError

# NCCL sends small and large messages by different protocols, and connects each at its first use.
_CHECKED_WORDS = 2**4, 2**18
_RATE_BYTES = 2**24
_TRIES = 3
# An all-to-all that is so many times slower than an all-gather gets a warning. That happens where a
# CPU forwards peer-to-peer traffic badly.
_SLOWDOWN = 3


class Rates(NamedTuple):
    """The GB/s that each rank sends in a large collective."""

    all_gather: float
    all_to_all: float

    @property
    def warning(self) -> str | None:
        if _SLOWDOWN * self.all_to_all > self.all_gather:
            return None
        return (
            f"A large all-to-all moves {self.all_to_all:.1f} GB/s, and an all-gather "
            f"{self.all_gather:.1f}, so prompts will be slow. Peer-to-peer traffic through a CPU "
            "does that: try without NCCL_P2P_LEVEL, or with NCCL_P2P_DISABLE=1."
        )


def first_exchange(ranks: Ranks, device: torch.device) -> None:
    """Runs each kind of collective on each group, and raises PeerError if a bit is wrong.

    NCCL thus connects, and takes its memory, before the model and the cache are loaded.
    """
    groups = {id(each): each for each in (ranks.tensor, ranks.attention, ranks.across)}
    is_right, pipeline = True, ranks.pipeline
    for words in _CHECKED_WORDS if device.type == "cuda" else _CHECKED_WORDS[:1]:
        for group in filter(lambda each: each.size > 1, groups.values()):
            sent = _pattern(group.size * group.size * words, device).view(group.size, -1, words)
            is_right &= torch.equal(group.all_gather(sent[group.rank, 0]), sent[:, 0])
            if group in (ranks.tensor, ranks.attention):  # elsewhere it would only waste memory
                is_right &= torch.equal(group.all_to_all(sent[group.rank]), sent[:, group.rank])
        message = _pattern(words, device)
        if pipeline.rank:
            is_right &= torch.equal(pipeline.receive(torch.zeros_like(message)), message)
        if pipeline.rank + 1 < pipeline.size:
            pipeline.send_to_next(message)
    if not is_right:
        raise PeerError("the first exchange with other ranks arrived damaged")


def large_rates(group: Group, device: torch.device) -> Rates:
    parts = torch.zeros(group.size, _RATE_BYTES // 4 // group.size, device=device)
    calls = (lambda: group.all_gather(parts[0])), (lambda: group.all_to_all(parts))
    sent = (group.size - 1) * parts[0].nbytes
    return Rates(*(sent / microseconds(call, group, device, 4) / 1e3 for call in calls))


def microseconds(
    run: Callable[[], object], group: Group, device: torch.device, calls: int = 32
) -> float:
    """One call's time on the slowest rank. Under NCCL, calls run in a CUDA graph as a step's do."""

    def timed() -> None:
        for _ in range(calls):
            run()

    run()
    replay: Callable[[], None] = timed
    if not group.is_gloo:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            timed()
        replay = graph.replay
    tries = []
    for _ in range(_TRIES):
        group.all_agree(True, device)
        start = time.perf_counter()
        replay()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        tries.append(1e6 * (time.perf_counter() - start) / calls)
    return float(group.all_gather(torch.tensor(tries, device=device)).amax(0).min())


def _pattern(words: int, device: torch.device) -> torch.Tensor:
    """Distinct words that use all 32 bits."""
    return (torch.arange(1, words + 1, device=device) * 0x9E3779B1).int()
