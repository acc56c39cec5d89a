"""Maps a group's inboxes into every rank, in host memory or in the GPUs' own.

All ranks of the group call these together. Each returns the mailbox, or why there is none.
"""

import mmap
import os
import weakref
from contextlib import ExitStack

import torch
from cuda.bindings import driver

from redline.kernels.cuda.compiler import checked
from redline.kernels.mailbox import Mailbox, inbox_bytes
from redline.parallel.group import Group
from redline.spec.errors import EngineError


def in_host_memory(group: Group, hidden: int, device: torch.device) -> Mailbox | str:
    """The memory is a memfd, so it needs no /dev/shm and outlives no process."""
    size, address, memory, problem = inbox_bytes(group.size, hidden), 0, None, ""
    with ExitStack() as stack:
        stack.callback(os.close, own := os.memfd_create("redline-mailbox"))
        os.ftruncate(own, size)
        process, descriptor = group.numbers([os.getpid(), own], device)[0]
        try:
            with open(f"/proc/{process}/fd/{descriptor}", "r+b") as file:
                memory = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
            address = _pinned(memory) if device.type == "cuda" else memory.data_ptr()
        except (OSError, EngineError) as error:
            problem = str(error)
        if not group.all_agree(not problem, device):
            return f"it cannot be mapped: {problem or 'another rank failed to'}"
    return Mailbox(group.rank, group.size, hidden, [address], device, memory)


def in_peer_memory(group: Group, hidden: int, device: torch.device) -> Mailbox | str:
    if os.environ.get("NCCL_P2P_DISABLE", "0") != "0":
        return "NCCL_P2P_DISABLE is set"
    if group.is_gloo:
        return "the ranks have no GPUs of their own"
    others = {number for [number] in group.numbers([device.index], device)} - {device.index}
    if not group.all_agree(
        all(torch.cuda.can_device_access_peer(device, n) for n in others), device
    ):
        return "the GPUs have no peer-to-peer access"
    own = shared = None
    problem = ""
    try:
        import torch.distributed._symmetric_memory as symmetric  # not in every build of torch

        own = symmetric.empty(inbox_bytes(group.size, hidden), dtype=torch.uint8, device=device)
        shared = symmetric.rendezvous(own.zero_(), group.handle)
    except (RuntimeError, ImportError) as error:
        problem = str(error).strip().partition("\n")[0]
    # This also orders every rank's zeroing before the first store of any.
    if not group.all_agree(not problem, device) or shared is None:
        return f"it cannot be mapped: {problem or 'another rank failed to'}"
    return Mailbox(group.rank, group.size, hidden, shared.buffer_ptrs, device, (own, shared))


def _pinned(memory: torch.Tensor) -> int:
    """Pins the memory for as long as the tensor lives, and returns its address on the device."""
    start, storage = memory.data_ptr(), memory.untyped_storage()
    checked(driver.cuMemHostRegister(start, memory.nbytes, driver.CU_MEMHOSTREGISTER_DEVICEMAP))
    weakref.finalize(memory, lambda _: driver.cuMemHostUnregister(start), storage)
    return int(checked(driver.cuMemHostGetDevicePointer(start, 0)))
