"""Runs steps on a GPU: one copy in, the forward graph, the sampling graph, one copy out."""

import bisect
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from redline.kernels.attention import work
from redline.kernels.gpu import GpuKernels
from redline.kernels.sampling.rows import Samples
from redline.models.load import Model
from redline.spec.step import SpanKind, Step, StepResult
from redline.worker.config import WorkerConfig
from redline.worker.head import draw_tokens, to_result
from redline.worker.inputs import READ_TILE, StepInputs
from redline.worker.layout import READ_WORDS, BatchLayout, view_reads, write_reads
from redline.worker.state import DeviceState

_SMALLEST_PREFILL_BUCKET = 16


class _InFlight(NamedTuple):
    began: torch.cuda.Event | None
    done: torch.cuda.Event | None
    samples: Samples
    scored: bool
    graphed: bool


def buckets(largest: int, smallest: int = 1) -> list[int]:
    """Coarse ones do: kernels skip the padding, so a bucket only chooses tiles and buffers."""
    sizes = [1 << bits for bits in range(largest.bit_length())]
    return [size for size in sizes if smallest <= size < largest] + [largest]


class GpuSteps:
    """Compiles every kernel and captures every graph up front. Nothing here waits but `collect`."""

    def __init__(
        self, config: WorkerConfig, model: Model, kernels: GpuKernels, state: DeviceState
    ) -> None:
        self._model, self._kernels, self._state = model, kernels, state
        self._on_gpu = kernels.device.type == "cuda"  # tests run the kernels on an emulator
        self._in_flight: deque[_InFlight] = deque()
        shape, device = config.shape, kernels.device
        group = shape.heads // shape.kv_heads
        width = work.decode_width(kernels.runtime.card.processors, shape.kv_heads)
        layout = partial(BatchLayout, rows=config.rows, group=group, width=width)
        self._layouts = {
            prefill: [layout(size, prefill) for size in buckets(config.step_tokens, smallest)]
            for prefill, smallest in ((False, 1), (True, _SMALLEST_PREFILL_BUCKET))
        }
        self._read_buckets = buckets(min(READ_TILE, config.step_tokens))

        # What the graphs share lives outside their pool.
        self._buffer = state.sampling.new_zeros(self._layouts[True][-1].words)
        self._hidden = torch.empty(
            (config.step_tokens, shape.hidden), dtype=torch.bfloat16, device=device
        )
        self._samples = Samples.empty(READ_TILE, device)

        layouts = self._layouts[False] + self._layouts[True]
        self._passes: dict[BatchLayout | int, Callable[[], None]] = {
            **{each: partial(self._forward, each) for each in layouts},
            **{size: partial(self._draw, size) for size in self._read_buckets},
        }
        with kernels.runtime.rehearsal():
            for run in self._passes.values():
                run()
        kernels.runtime.seal()

        graphed = [each for each in layouts if self._wants_graph(each, config)]
        self._graphed = set(graphed)
        self.graph_buckets = tuple(each.tokens for each in graphed if not each.prefill)
        graphed.sort(key=lambda each: -each.tokens)  # smaller graphs reuse the larger ones' memory
        self.graph_bytes = self._capture([*graphed, *self._read_buckets[::-1]]) if graphed else 0

    def submit(self, step: Step) -> None:
        self._state.update(step)
        inputs = StepInputs.of(step, self._state.pages)
        layout = self._layout(len(step.token_ids), bool((step.kinds != SpanKind.DECODE).any()))
        staging = self._staging(layout.words)
        write_reads(staging.numpy(), inputs.reads[:, :READ_TILE])
        used = layout.write(staging.numpy(), step, inputs)
        self._buffer[:used].copy_(staging[:used], non_blocking=True)
        began = self._mark()
        self._passes[layout]()

        scored = bool(self._state.scored[inputs.reads[1]].any())
        samples = Samples.empty(inputs.reads.shape[1], torch.device("cpu"), pinned=self._on_gpu)
        for place, tile in inputs.read_tiles():
            if place.start:
                staging = self._staging(READ_WORDS)
                write_reads(staging.numpy(), tile)
                self._buffer[:READ_WORDS].copy_(staging, non_blocking=True)
            count = tile.shape[1]
            self._passes[self._read_buckets[bisect.bisect_left(self._read_buckets, count)]]()
            for host, device in zip(
                samples if scored else samples[:2], self._samples, strict=False
            ):
                host[place].copy_(device[:count], non_blocking=True)
        graphed = layout in self._graphed
        self._in_flight.append(_InFlight(began, self._mark(), samples, scored, graphed))

    def collect(self) -> StepResult:
        began, done, samples, scored, graphed = self._in_flight.popleft()
        seconds = 0.0
        if began is not None and done is not None:
            done.synchronize()
            seconds = began.elapsed_time(done) / 1e3
        return to_result(samples, scored, graphed, seconds)

    def _mark(self) -> torch.cuda.Event | None:
        if not self._on_gpu:
            return None
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def _forward(self, layout: BatchLayout) -> None:
        batch = layout.view(self._buffer, self._state.tables)
        self._hidden[: layout.tokens] = self._model.forward(batch, self._state.caches)

    def _draw(self, size: int) -> None:
        reads = view_reads(self._buffer, size)
        draw_tokens(self._model, self._kernels, self._state, self._hidden, reads, self._samples)

    def _layout(self, tokens: int, prefill: bool) -> BatchLayout:
        return next(layout for layout in self._layouts[prefill] if layout.tokens >= tokens)

    def _wants_graph(self, layout: BatchLayout, config: WorkerConfig) -> bool:
        if layout.prefill:
            return config.prefill_graphs
        limit = min(config.graph_tokens, config.step_tokens)
        return limit > 0 and layout.tokens <= self._layout(limit, False).tokens

    def _staging(self, words: int) -> Tensor:
        # torch keeps a pinned block from being reused until the copies out of it have finished.
        return torch.empty(words, dtype=torch.int32, pin_memory=self._on_gpu)

    def _capture(self, keys: list[BatchLayout | int]) -> int:
        """Replace these passes by graphs that share one pool, and return the memory they took."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.Stream()):
            for key in keys:
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._passes[key]()
                graph.capture_end()
                self._passes[key] = graph.replay
        for key in keys:  # a first replay uploads the graph; with every count zero, it does no work
            self._passes[key]()
        torch.cuda.synchronize()
        return max(0, free - torch.cuda.mem_get_info()[0])
