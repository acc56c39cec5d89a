"""Stand-ins for several ranks on one card: a stream for each rank, or copies through the host."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from redline.kernels.cuda.runtime import Runtime
from redline.kernels.mailbox import Mailbox, inbox_bytes
from redline.parallel.group import LoneGroup


class StreamRanks:
    """Each rank replays a graph on its own stream. All their blocks must fit on the SMs at once.

    They share one inbox in host memory, and so the card's one PCIe link. With `on_device` each has
    an inbox in the card's memory instead, as with peer access but with no link at all.
    """

    def __init__(self, runtime: Runtime, ranks: int, hidden: int, on_device: bool = False) -> None:
        size, device = inbox_bytes(ranks, hidden), runtime.device
        if on_device:
            inboxes = torch.zeros(ranks, size, dtype=torch.uint8, device=device)
        else:
            inboxes = torch.zeros(1, size, dtype=torch.uint8, pin_memory=True)
        addresses = [each.data_ptr() for each in inboxes]
        self.boxes = [Mailbox(n, ranks, hidden, addresses, device, inboxes) for n in range(ranks)]
        self._runtime, self._streams = runtime, [torch.cuda.Stream() for _ in self.boxes]
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, launch: Callable[[Mailbox], Tensor]) -> list[Tensor]:
        """Returns each rank's result, which every replay overwrites."""
        with self._runtime.dry_run():
            launch(self.boxes[0])
        self._graphs, results = [torch.cuda.CUDAGraph() for _ in self.boxes], []
        for box, stream, graph in zip(self.boxes, self._streams, self._graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.capture_begin()
                results.append(launch(box))
                graph.capture_end()
        return results

    def replay(self, times: int = 1) -> float:
        """Returns the microseconds of one replay, on the rank that was started last."""
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        for turn in range(1 + times):  # the first brings the ranks into step
            for stream, graph in zip(self._streams, self._graphs, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
            if turn == 0:
                began.record(self._streams[-1])
        ended.record(self._streams[-1])
        torch.cuda.synchronize()
        if self.boxes[0].has_given_up:
            raise TimeoutError("the ranks' kernels did not all run at once")
        return 1e3 * began.elapsed_time(ended) / max(times, 1)

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        timer = threading.Timer(seconds, lambda: [box.give_up() for box in self.boxes])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()  # or its thread might free these graphs during another capture


class HostCopyGroup(LoneGroup):
    """What rank 0 would send goes to pinned memory, and comes back as what it would receive."""

    def __init__(self, size: int, most_bytes: int) -> None:
        super().__init__(0, size)
        self.has_link = True  # without it, only the copies within the card remain
        self._host = torch.empty(most_bytes // 4, dtype=torch.int32, pin_memory=True)

    def _all_gather(self, words: Tensor) -> Tensor:
        return self._round_trip(words.repeat(self.size))

    def _all_to_all(self, words: Tensor) -> Tensor:
        return self._round_trip(words.clone())

    def _round_trip(self, words: Tensor) -> Tensor:
        if not self.has_link:
            return words
        of_peers = words[len(words) // self.size :]
        host = self._host[: len(of_peers)].copy_(of_peers, non_blocking=True)
        of_peers.copy_(host, non_blocking=True)
        return words
