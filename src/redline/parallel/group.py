"""Process groups and their collectives. They only move tensors, so they can change no bit."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from redline.spec.cost.collectives import Kind
from redline.spec.errors import PeerError

_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.13's name

_NCCL_CAUSE = re.compile(r"^Last error:\s+(?!Exception raised)(.+)", re.MULTILINE)
_NCCL_KIND = re.compile(r"^(nccl\w+Error: .+)", re.MULTILINE)
# The remedy for an error that matches. The first match counts.
_REMEDIES = {
    r"/dev/shm|shared memory": "enlarge /dev/shm, as Docker's --shm-size 1g or --ipc host does",
    r"out of memory": "free the GPU, or lower --mem-fraction-static",
    r"peer access|\bP2P\b|\bIPC\b": "set NCCL_P2P_DISABLE=1",
    r"cuMem|Cuda failure|CUDA failure": "before driver 580, try NCCL_CUMEM_HOST_ENABLE=0",
    r"socket.*(?:interface|connect)": "check the firewall and NCCL_SOCKET_IFNAME",
    r"NCCL": "NCCL_DEBUG=INFO shows more",
}


@dataclass
class CollectiveStats:
    """Counts a rank's collectives. Those in a CUDA graph are counted once, at its capture."""

    calls: Counter[Kind] = field(default_factory=Counter)
    sent_bytes: int = 0
    waiting: bool = False  # the rank is in a collective now
    library_calls: int = 0  # what went through torch.distributed, receives included
    awaited: Callable[[], list[int]] = list  # returns the ranks that its GPU is known to wait for

    def count(self, kind: Kind, sent_bytes: int) -> None:
        self.calls[kind] += 1
        self.sent_bytes += sent_bytes

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Marks the rank as waiting for others, and turns a back end's error into PeerError."""
        self.waiting = True
        self.library_calls += 1
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise PeerError(f"an exchange with other ranks failed: {_cause(error)}") from None
        finally:
            self.waiting = False


class Group:
    """A process group. Its methods raise PeerError if another rank has gone.

    On a GPU a call only queues work, unless the back end is gloo, which copies through the host.
    """

    def __init__(self, handle: Any = None, stats: CollectiveStats | None = None) -> None:
        """`handle` is torch's group. Without one, this is a single rank that runs no collective."""
        self.handle, self.stats = handle, stats or CollectiveStats()
        self.rank: int = handle.rank() if handle else 0
        self.size: int = handle.size() if handle else 1
        self.is_gloo = handle is not None and dist.get_backend(handle) == "gloo"
        self._sending: deque[Any] = deque()
        # If set, this does the all-gathers that fit a mailbox, and returns None for the others.
        self.gather_small: Callable[[Tensor], Tensor | None] | None = None

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns [ranks, *x.shape], which may be overwritten by the group's next call."""
        if not x.numel():
            return x.new_empty(self.size, *x.shape)
        self.stats.count("all_gather", (self.size - 1) * x.nbytes)
        if self.gather_small and (gathered := self.gather_small(x)) is not None:
            return gathered
        with self.stats.guarded():
            words = self._all_gather(_words(x))
        return words.view(x.dtype).view(self.size, *x.shape)

    def all_to_all(self, x: Tensor) -> Tensor:
        """Rank r gets every rank's x[r]. The group's next call may overwrite the result."""
        if not x.numel():
            return x
        with self._counted("all_to_all", (self.size - 1) * x[0].nbytes):
            words = self._all_to_all(_words(x))
        return words.view(x.dtype).view(x.shape)

    def numbers(self, own: Sequence[int], device: torch.device) -> list[list[int]]:
        """Returns every rank's numbers. It waits for the device, so it is only for start-up."""
        return self.all_gather(torch.tensor(own, dtype=torch.int32, device=device)).tolist()

    def all_agree(self, holds: bool, device: torch.device) -> bool:
        return all(each for [each] in self.numbers([holds], device))

    def send_to_next(self, x: Tensor) -> None:
        """Sends `x` to the next rank. The caller must not change `x` afterwards."""
        if not x.numel():
            return
        with self._counted("send", x.nbytes):
            if not self.is_gloo:
                dist.send(x, group=self.handle, group_dst=self.rank + 1)
                return
            # A pipeline holds a limited number of steps, so the older sends have been received.
            while len(self._sending) > self.size:
                self._sending.popleft().wait()
            self._sending.append(dist.isend(x.cpu(), group=self.handle, group_dst=self.rank + 1))

    def receive(self, x: Tensor) -> Tensor:
        """Receives a tensor from the previous rank into `x`."""
        if not x.numel():
            return x
        with self.stats.guarded():
            target = torch.empty_like(x, device="cpu") if self.is_gloo and x.is_cuda else x
            dist.recv(target, group=self.handle, group_src=self.rank - 1)
        return x.copy_(target)

    def _all_gather(self, words: Tensor) -> Tensor:
        return self._call(_ALL_GATHER, words, self.size)

    def _all_to_all(self, words: Tensor) -> Tensor:
        return self._call(dist.all_to_all_single, words, 1)

    def _call(self, collective: Callable[..., Any], words: Tensor, growth: int) -> Tensor:
        source = words.cpu() if self.is_gloo else words
        out = source.new_empty(growth * len(words))
        collective(out, source, group=self.handle)
        return out.to(words.device)

    def _counted(self, kind: Kind, sent_bytes: int) -> Any:
        self.stats.count(kind, sent_bytes)
        return self.stats.guarded()


class LoneGroup(Group):
    """Stands in for a group whose other ranks are absent, to time or rehearse one rank's work."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__()
        self.rank, self.size = rank, size

    def _all_gather(self, words: Tensor) -> Tensor:
        return words.repeat(self.size)

    def _all_to_all(self, words: Tensor) -> Tensor:
        return words


def _cause(error: RuntimeError) -> str:
    """NCCL's first line is the same for most errors, and the cause comes last."""
    text = str(error).strip()
    found = _NCCL_CAUSE.search(text) or _NCCL_KIND.search(text)
    cause = (found[1] if found else text.partition("\n")[0]).strip()
    remedies = [remedy for mark, remedy in _REMEDIES.items() if re.search(mark, text)]
    return "; ".join([cause, *remedies[:1]]) if "NCCL" in text else cause


def _words(x: Tensor) -> Tensor:
    """Views a tensor as int32, which every back end can carry."""
    return x.contiguous().view(-1).view(torch.int32)
