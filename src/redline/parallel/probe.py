"""Measures at start-up whether symmetric memory is faster than NCCL on these GPUs."""

from functools import partial

import torch
from torch import Tensor

from redline.parallel.group import Group, MappedGroup
from redline.parallel.ranks import Ranks

_BUFFER_BYTES = 16 * 2**20  # a decode step's all-reduce fits; a long prompt's goes by NCCL
_TRIAL_BYTES = 2**16
_TRIAL_CALLS = 32
_BARRIER_MS = 600_000  # after this, the barrier's kernel gives up, which ends the process


def choose_transport(ranks: Ranks, device: torch.device, *, forced: bool) -> tuple[Ranks, str, str]:
    """Returns the groups to use, the back end's name, and the reason for the choice.

    `ranks` must be NCCL groups on one machine. All ranks of a stage reach the same choice. With
    `forced`, symmetric memory is used if it works, even where it is slower.
    """
    nccl = ranks.tensor
    numbers = nccl.all_gather(_number(device.index, device)).flatten().tolist()
    others = [number for number in numbers if number != device.index]
    if not _all(nccl, all(torch.cuda.can_device_access_peer(device, n) for n in others), device):
        return ranks, "nccl", "the GPUs have no peer-to-peer access"
    groups = {id(each): each for each in (nccl, ranks.attention, ranks.across) if each.size > 1}
    mapped, cause = {}, "another rank could not map it"
    try:
        mapped = {key: _map(group, device) for key, group in groups.items()}
    except (RuntimeError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
    if not _all(nccl, bool(mapped), device):
        return ranks, "nccl", f"symmetric memory is not available: {cause}"

    direct = mapped[id(nccl)]
    message = torch.arange(_TRIAL_BYTES // 4, dtype=torch.int32, device=device) * (1 + nccl.rank)
    if not _all(nccl, torch.equal(direct.all_gather(message), nccl.all_gather(message)), device):
        return ranks, "nccl", "peer-to-peer writes arrived damaged; check the IOMMU and ACS"
    own = torch.tensor([_microseconds(group, message) for group in (direct, nccl)], device=device)
    ours, theirs = nccl.all_gather(own).amax(0).tolist()
    reason = f"gathering 64 KiB takes {ours:.1f} us in symmetric memory and {theirs:.1f} by NCCL"
    if theirs < ours and not forced:
        return ranks, "nccl", reason
    attention, across = (mapped.get(id(each), each) for each in (ranks.attention, ranks.across))
    return Ranks(ranks.info, direct, attention, across, ranks.pipeline), "symmetric", reason


def _map(group: Group, device: torch.device) -> MappedGroup:
    import torch.distributed._symmetric_memory as symmetric  # not in every build of torch

    own = symmetric.empty(_BUFFER_BYTES // 4, dtype=torch.int32, device=device)
    shared = symmetric.rendezvous(own, group.handle)
    buffers = [shared.get_buffer(rank, own.shape, own.dtype) for rank in range(group.size)]
    buffers[group.rank] = own  # this reference keeps the allocation alive
    return MappedGroup(group, buffers, partial(shared.barrier, 0, _BARRIER_MS))


def _microseconds(group: Group, message: Tensor) -> float:
    """The time of one all-gather inside a CUDA graph, where a step would run it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(_TRIAL_CALLS):
            group.all_gather(message)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # a warm-up, which also synchronizes the ranks
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / _TRIAL_CALLS


def _all(group: Group, holds: bool, device: torch.device) -> bool:
    return bool(group.all_gather(_number(holds, device)).all())


def _number(value: int, device: torch.device) -> Tensor:
    return torch.tensor([value], dtype=torch.int32, device=device)
