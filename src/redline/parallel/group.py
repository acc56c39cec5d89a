"""Some ranks, and the ways in which they move tensors. Nothing here adds, so no bit can change."""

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

_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in 2.13


@dataclass
class Tally:
    """What a rank has started. A graph's are counted once, as it is captured."""

    calls: Counter[Kind] = field(default_factory=Counter)
    sent_bytes: int = 0
    waiting: bool = False  # it is in a call now


class Group:
    """On a GPU the calls only queue work, unless the back end is gloo, which goes by the host."""

    def __init__(self, handle: Any = None, tally: Tally | None = None) -> None:
        """Without a `handle` it is one rank, on which none of the methods may be called."""
        self.handle, self.tally = handle, tally or Tally()
        self.rank: int = handle.rank() if handle else 0
        self.size: int = handle.size() if handle else 1
        self._by_host = handle is not None and dist.get_backend(handle) == "gloo"
        self._sending: deque[Any] = deque()

    def all_gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]. Like `all_to_all`'s, it may last only until the group's next call."""
        if not x.numel():
            return x.new_empty(self.size, *x.shape)
        with self._counted("all_gather", (self.size - 1) * x.nbytes):
            words = self._gather(_words(x))
        return words.view(x.dtype).view(self.size, *x.shape)

    def all_to_all(self, x: Tensor) -> Tensor:
        """Rank r gets every rank's x[r]."""
        if not x.numel():
            return x
        with self._counted("all_to_all", (self.size - 1) * x[0].nbytes):
            words = self._swap(_words(x))
        return words.view(x.dtype).view(x.shape)

    def send_on(self, x: Tensor) -> None:
        """To the next rank. The caller must leave `x` as it is."""
        if not x.numel():
            return
        with self._counted("send", x.nbytes):
            if not self._by_host:
                dist.send(x, group=self.handle, group_dst=self.rank + 1)
                return
            # A pipeline has only so many steps in it, so the older ones have been taken.
            while len(self._sending) > self.size:
                self._sending.popleft().wait()
            self._sending.append(dist.isend(x.cpu(), group=self.handle, group_dst=self.rank + 1))

    def receive(self, x: Tensor) -> Tensor:
        """Into `x`, from the rank before."""
        if not x.numel():
            return x
        with self._guarded():
            target = torch.empty_like(x, device="cpu") if self._by_host and x.is_cuda else x
            dist.recv(target, group=self.handle, group_src=self.rank - 1)
        return x.copy_(target)

    def _gather(self, words: Tensor) -> Tensor:
        return self._call(_ALL_GATHER, words, self.size)

    def _swap(self, words: Tensor) -> Tensor:
        return self._call(dist.all_to_all_single, words, 1)

    def _call(self, collective: Callable[..., Any], words: Tensor, growth: int) -> Tensor:
        source = words.cpu() if self._by_host else words
        out = source.new_empty(growth * len(words))
        collective(out, source, group=self.handle)
        return out.to(words.device)

    def _counted(self, kind: Kind, sent_bytes: int) -> Any:
        self.tally.calls[kind] += 1
        self.tally.sent_bytes += sent_bytes
        return self._guarded()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        self.tally.waiting = True
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise PeerError(f"an exchange with other ranks failed: {cause}") from None
        finally:
            self.tally.waiting = False


class MappedGroup(Group):
    """Ranks that write straight into each other's buffers. What does not fit goes the usual way."""

    def __init__(self, usual: Group, buffers: Sequence[Tensor], meet: Callable[[], None]) -> None:
        """`buffers` are int32, by rank. What follows `meet` waits for every rank to reach it."""
        super().__init__(usual.handle, usual.tally)
        self._buffers, self._meet = buffers, meet

    def _gather(self, words: Tensor) -> Tensor:
        fits = self.size * len(words) <= len(self._buffers[0])
        return self._deliver([words] * self.size) if fits else super()._gather(words)

    def _swap(self, words: Tensor) -> Tensor:
        fits = len(words) <= len(self._buffers[0])
        return self._deliver(list(words.chunk(self.size))) if fits else super()._swap(words)

    def _deliver(self, parts: list[Tensor]) -> Tensor:
        length = len(parts[0])
        slots = [buffer[self.rank * length :][:length] for buffer in self._buffers]
        self._meet()  # every rank has read the last delivery
        torch._foreach_copy_(slots, parts)  # one launch
        self._meet()
        return self._buffers[self.rank][: self.size * length]


class LoneGroup(Group):
    """Stands in for a group whose other ranks are absent, to time or rehearse one rank's work."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__()
        self.rank, self.size = rank, size

    def _gather(self, words: Tensor) -> Tensor:
        return words.repeat(self.size)

    def _swap(self, words: Tensor) -> Tensor:
        return words


def _words(x: Tensor) -> Tensor:
    return x.contiguous().view(-1).view(torch.int32)
