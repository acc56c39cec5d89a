"""Times work on a GPU in a CUDA graph, which is how it runs when serving."""

import statistics
from collections.abc import Callable
from itertools import pairwise

import torch


class GraphTimer:
    """Captures and times graphs. They share one memory pool, so only the newest may be replayed."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def capture(self, run: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool)
            try:
                run()
            finally:
                graph.capture_end()
        self._graph = graph
        return graph

    def microseconds(self, run: Callable[[], object], replays: int = 5) -> float:
        """The median time of `replays` replays, after one to warm up."""
        graph = self.capture(run)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in pairwise(events)) * 1e3
