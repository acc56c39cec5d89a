"""Finds out at start-up whether GPUs are quicker writing to each other's memory than with NCCL."""

from functools import partial

import torch
from torch import Tensor

from redline.parallel.group import Group, MappedGroup
from redline.parallel.ranks import Ranks

_BUFFER_BYTES = 16 * 2**20  # decoding's sums fit, and a long prompt's go by NCCL
_TRIAL_BYTES = 2**16
_TRIAL_CALLS = 32
_MEETING_MS = 600_000  # then the kernel gives up, which ends the process


def choose_transport(ranks: Ranks, device: torch.device, *, insist: bool) -> tuple[Ranks, str, str]:
    """For NCCL ranks on one machine. Returns the groups to use, the back end's name, and why.

    All the ranks of a stage decide alike. With `insist`, a slower result does not count.
    """
    usual = ranks.tensor
    numbers = usual.all_gather(_number(device.index, device)).flatten().tolist()
    others = [number for number in numbers if number != device.index]
    if not _all(usual, all(torch.cuda.can_device_access_peer(device, n) for n in others), device):
        return ranks, "nccl", "the GPUs have no peer-to-peer access"
    groups = {id(each): each for each in (usual, ranks.attention, ranks.across) if each.size > 1}
    mapped, cause = {}, "another rank could not map it"
    try:
        mapped = {key: _map(group, device) for key, group in groups.items()}
    except (RuntimeError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
    if not _all(usual, bool(mapped), device):
        return ranks, "nccl", f"symmetric memory is not available: {cause}"

    direct = mapped[id(usual)]
    message = torch.arange(_TRIAL_BYTES // 4, dtype=torch.int32, device=device) * (1 + usual.rank)
    if not _all(usual, torch.equal(direct.all_gather(message), usual.all_gather(message)), device):
        return ranks, "nccl", "peer-to-peer writes arrived damaged; check the IOMMU and ACS"
    own = torch.tensor([_microseconds(group, message) for group in (direct, usual)], device=device)
    ours, theirs = usual.all_gather(own).amax(0).tolist()
    reason = f"gathering 64 KiB takes {ours:.1f} us in symmetric memory and {theirs:.1f} by NCCL"
    if theirs < ours and not insist:
        return ranks, "nccl", reason
    attention, across = (mapped.get(id(each), each) for each in (ranks.attention, ranks.across))
    return Ranks(ranks.place, direct, attention, across, ranks.pipeline), "symmetric", reason


def _map(group: Group, device: torch.device) -> MappedGroup:
    import torch.distributed._symmetric_memory as symmetric  # not in every build of torch

    own = symmetric.empty(_BUFFER_BYTES // 4, dtype=torch.int32, device=device)
    shared = symmetric.rendezvous(own, group.handle)
    buffers = [shared.get_buffer(rank, own.shape, own.dtype) for rank in range(group.size)]
    buffers[group.rank] = own  # which keeps it alive
    return MappedGroup(group, buffers, partial(shared.barrier, 0, _MEETING_MS))


def _microseconds(group: Group, message: Tensor) -> float:
    """In a graph, as a step would run it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(_TRIAL_CALLS):
            group.all_gather(message)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # also lines the ranks up
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / _TRIAL_CALLS


def _all(group: Group, holds: bool, device: torch.device) -> bool:
    return bool(group.all_gather(_number(holds, device)).all())


def _number(value: int, device: torch.device) -> Tensor:
    return torch.tensor([value], dtype=torch.int32, device=device)
