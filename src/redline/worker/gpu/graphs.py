"""The parts of a step that run as CUDA graphs."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch


class Pass:
    """`run` launches the kernels for up to `size` tokens or rows, as a graph after its capture."""

    def __init__(self, size: int, launch: Callable[[], None]) -> None:
        self.size, self.run, self.graphed = size, launch, False
        self.can_be_graph = True  # False if it exchanges through gloo, which waits on the host


class Bucketed:
    """A pass for each bucket. `launch` is given the bucket's size."""

    def __init__(self, sizes: Iterable[int], launch: Callable[[int], None]) -> None:
        self._sizes = list(sizes)
        self._passes = [Pass(size, partial(launch, size)) for size in self._sizes]

    def __iter__(self) -> Iterator[Pass]:
        return iter(self._passes)

    def covering(self, count: int) -> Pass:
        return self._passes[bisect.bisect_left(self._sizes, count)]

    def up_to(self, count: int) -> list[Pass]:
        """The passes that are needed for every count from one to `count`."""
        return self._passes[: bisect.bisect_left(self._sizes, count) + 1] if count else []


def capture(passes: Sequence[Pass]) -> int:
    """Turns the passes into graphs that share one pool, and returns the memory that they took."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    pool = torch.cuda.graph_pool_handle()
    with torch.cuda.stream(torch.cuda.Stream()):
        for each in sorted(passes, key=lambda each: -each.size):  # small ones reuse the memory
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            each.run()
            graph.capture_end()
            each.run, each.graphed = graph.replay, True
    for each in passes:  # a first replay uploads the graph; with every count zero, it does no work
        each.run()
    torch.cuda.synchronize()
    return max(0, free - torch.cuda.mem_get_info()[0])
