"""Process groups and their collectives. They only move tensors, so they can change no bit."""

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


@dataclass
class CollectiveStats:
    """Counts a rank's collectives. Those in a CUDA graph are counted once, at its capture."""

    calls: Counter[Kind] = field(default_factory=Counter)
    sent_bytes: int = 0
    waiting: bool = False  # the rank is in a collective now


class Group:
    """A process group. Its methods raise PeerError if another rank has gone.

    On a GPU a call only queues work, unless the back end is gloo, which copies through the host.
    """

    def __init__(self, handle: Any = None, stats: CollectiveStats | None = None) -> None:
        """`handle` is torch's group. Without one, this is a single rank that runs no collective."""
        self.handle, self.stats = handle, stats or CollectiveStats()
        self.rank: int = handle.rank() if handle else 0
        self.size: int = handle.size() if handle else 1
        self._via_host = handle is not None and dist.get_backend(handle) == "gloo"
        self._sending: deque[Any] = deque()

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns [ranks, *x.shape], which may be overwritten by the group's next call."""
        if not x.numel():
            return x.new_empty(self.size, *x.shape)
        with self._counted("all_gather", (self.size - 1) * x.nbytes):
            words = self._all_gather(_words(x))
        return words.view(x.dtype).view(self.size, *x.shape)

    def all_to_all(self, x: Tensor) -> Tensor:
        """Rank r gets every rank's x[r]. The group's next call may overwrite the result."""
        if not x.numel():
            return x
        with self._counted("all_to_all", (self.size - 1) * x[0].nbytes):
            words = self._all_to_all(_words(x))
        return words.view(x.dtype).view(x.shape)

    def send_on(self, x: Tensor) -> None:
        """Sends `x` to the next rank. The caller must not change `x` afterwards."""
        if not x.numel():
            return
        with self._counted("send", x.nbytes):
            if not self._via_host:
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
        with self._guarded():
            target = torch.empty_like(x, device="cpu") if self._via_host and x.is_cuda else x
            dist.recv(target, group=self.handle, group_src=self.rank - 1)
        return x.copy_(target)

    def _all_gather(self, words: Tensor) -> Tensor:
        return self._call(_ALL_GATHER, words, self.size)

    def _all_to_all(self, words: Tensor) -> Tensor:
        return self._call(dist.all_to_all_single, words, 1)

    def _call(self, collective: Callable[..., Any], words: Tensor, growth: int) -> Tensor:
        source = words.cpu() if self._via_host else words
        out = source.new_empty(growth * len(words))
        collective(out, source, group=self.handle)
        return out.to(words.device)

    def _counted(self, kind: Kind, sent_bytes: int) -> Any:
        self.stats.calls[kind] += 1
        self.stats.sent_bytes += sent_bytes
        return self._guarded()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        self.stats.waiting = True
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise PeerError(f"an exchange with other ranks failed: {cause}") from None
        finally:
            self.stats.waiting = False


class MappedGroup(Group):
    """A group whose ranks write straight into each other's symmetric memory.

    A message that is larger than the buffers goes through the fallback group's back end.
    """

    def __init__(
        self, fallback: Group, buffers: Sequence[Tensor], barrier: Callable[[], None]
    ) -> None:
        """`buffers` are int32, one for each rank. Work after `barrier` waits for all ranks."""
        super().__init__(fallback.handle, fallback.stats)
        self._buffers, self._barrier = buffers, barrier

    def _all_gather(self, words: Tensor) -> Tensor:
        fits = self.size * len(words) <= len(self._buffers[0])
        return self._deliver([words] * self.size) if fits else super()._all_gather(words)

    def _all_to_all(self, words: Tensor) -> Tensor:
        fits = len(words) <= len(self._buffers[0])
        return self._deliver(list(words.chunk(self.size))) if fits else super()._all_to_all(words)

    def _deliver(self, parts: list[Tensor]) -> Tensor:
        length = len(parts[0])
        slots = [buffer[self.rank * length :][:length] for buffer in self._buffers]
        self._barrier()  # every rank has read the last delivery
        torch._foreach_copy_(slots, parts)  # one launch
        self._barrier()
        return self._buffers[self.rank][: self.size * length]


class LoneGroup(Group):
    """Stands in for a group whose other ranks are absent, to time or rehearse one rank's work."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__()
        self.rank, self.size = rank, size

    def _all_gather(self, words: Tensor) -> Tensor:
        return words.repeat(self.size)

    def _all_to_all(self, words: Tensor) -> Tensor:
        return words


def _words(x: Tensor) -> Tensor:
    """Views a tensor as int32, which every back end can carry."""
    return x.contiguous().view(-1).view(torch.int32)
