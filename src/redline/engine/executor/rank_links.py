"""A rank's side of start-up before the model: its device, its groups and its all-reduce."""

import dataclasses
import logging
import os
import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from redline.engine.executor.messages import (
    BackendResult,
    Connect,
    Entered,
    LinkResults,
    LocalRankConfig,
    Stage,
)
from redline.parallel.group import CollectiveStats
from redline.parallel.links import first_exchange, large_rates, microseconds
from redline.parallel.ranks import Ranks, join, open_store
from redline.spec.cost.collectives import overlap_tokens
from redline.spec.parallel import RankInfo
from redline.spec.shape import ModelShape

# The modules that need CUDA are imported late, since a machine without GPUs may lack it.
if TYPE_CHECKING:
    from redline.kernels.cuda.runtime import Runtime

_log = logging.getLogger(__name__)


def connect_rank(
    local: LocalRankConfig,
    info: RankInfo,
    connect: Connect,
    tell: Callable[[Entered], None],
    stats: CollectiveStats,
    listener: int | None,
) -> Ranks:
    """Any stage may hang. So each is announced, and the core keeps its deadline."""
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        if local.local_ranks == info.layout.gpus or name not in os.environ:
            os.environ[name] = local.interface
    if not connect.peer_access:
        os.environ["NCCL_P2P_DISABLE"] = "1"
    tell(Entered(Stage.DEVICE))
    _open_device(device := torch.device(local.device), local.local_ranks)
    if not info.layout.is_linked:
        return Ranks(info)
    tell(Entered(Stage.JOIN))
    with stats.guarded():
        store = open_store(connect.store_host, connect.store_port, listener)
        ranks = join(info, store, connect.library, stats)
    tell(Entered(Stage.EXCHANGE))
    first_exchange(ranks, device)
    if connect.library != "nccl" or ranks.tensor.size == 1:
        return ranks
    rates = large_rates(ranks.tensor, device)
    # The warning compares an all-to-all with a ring, which for two ranks is the same exchange.
    if rates.warning and ranks.tensor.size > 2 and not ranks.tensor.rank:
        _log.warning("%s", rates.warning)
    return dataclasses.replace(ranks, link_bytes_per_s=1e9 * statistics.harmonic_mean(rates))


def with_overlap(ranks: Ranks, shape: ModelShape) -> Ranks:
    """Turns on two-batch overlap for the steps in which it pays on the measured link."""
    if not ranks.link_bytes_per_s:
        return ranks
    tokens = overlap_tokens(shape, ranks.info.layout, ranks.link_bytes_per_s)
    if tokens and not ranks.info.rank:
        _log.info(
            "The links carry %.0f GB/s, so steps of %d tokens or more overlap their all-reduces.",
            *(ranks.link_bytes_per_s / 1e9, tokens),
        )
    return dataclasses.replace(ranks, overlap_tokens=tokens)


def with_best_backend(
    ranks: Ranks, device: torch.device, hidden: int, asked: str | None
) -> tuple[Ranks, str, str]:
    """Returns the groups with their mailbox if that is best, the back end, and the reason."""
    from redline.parallel.probe import choose_backend

    group = ranks.attention
    if group.size == 1:
        return ranks, "gloo" if ranks.tensor.is_gloo else "nccl", "each DP rank is a single GPU"
    backend, reason, mailbox = choose_backend(group, _open_runtime(device), hidden, asked)
    if mailbox:
        first = ranks.info.rank - group.rank
        group.stats.awaited = lambda: [first + rank for rank in mailbox.awaited]
    return dataclasses.replace(ranks, mailbox=mailbox), backend, reason


def measure_links(ranks: Ranks, device: torch.device, hidden: int) -> LinkResults:
    group, word = ranks.tensor, torch.zeros(4, device=device)
    latency = microseconds(lambda: group.all_gather(word), group, device)
    rates = large_rates(group, device)
    backends, best = [BackendResult("gloo", {})], "gloo"
    if _has_gpu_kernels(device):
        from redline.parallel.probe import choose, run_trials

        trials = run_trials(group, _open_runtime(device), hidden)
        backends = [
            BackendResult(t.backend, t.microseconds, t.problem, t.is_broken) for t in trials
        ]
        best = choose(trials).backend
    return LinkResults(latency, *rates, None if group.is_gloo else rates.warning, backends, best)


def _open_device(device: torch.device, local_ranks: int) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        from redline.kernels.jit.threads import default_threads

        torch.set_num_threads(max(default_threads() // local_ranks, 1))


def _has_gpu_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def _open_runtime(device: torch.device) -> "Runtime":
    from redline.kernels.cuda.runtime import Runtime

    return Runtime.open(device)
