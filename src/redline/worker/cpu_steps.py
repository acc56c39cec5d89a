"""Runs steps on the CPU."""

import time
from collections import deque

import torch

from redline.kernels.batch import Batch, Reads
from redline.kernels.interface import Kernels
from redline.kernels.sampling.rows import Samples
from redline.models.load import Model
from redline.spec.step import SpanKind, Step, StepResult
from redline.worker.head import draw_tokens, to_result
from redline.worker.inputs import StepInputs
from redline.worker.state import DeviceState


class CpuSteps:
    """A step runs when it is collected, so that queueing the next one never delays its tokens."""

    graph_bytes = 0
    graph_buckets: tuple[int, ...] = ()

    def __init__(self, model: Model, kernels: Kernels, state: DeviceState) -> None:
        self._model, self._kernels, self._state = model, kernels, state
        self._queue: deque[Step] = deque()

    def submit(self, step: Step) -> None:
        self._queue.append(step)

    def collect(self) -> StepResult:
        step, state = self._queue.popleft(), self._state
        start = time.perf_counter()
        state.update(step)
        inputs = StepInputs.of(step, state.pages)
        ids, rows, positions, slots = torch.from_numpy(inputs.tokens)
        decoding = SpanKind.PREFILL not in step.kinds
        batch = Batch(_count(len(ids)), ids, rows, positions, slots, state.tables, None, decoding)
        hidden = self._model.forward(batch, state.caches)

        samples = Samples.empty(inputs.reads.shape[1], self._kernels.device)
        for place, tile in inputs.read_tiles():
            reads = Reads(_count(tile.shape[1]), *torch.from_numpy(tile))
            out = Samples(*(tensor[place] for tensor in samples))
            draw_tokens(self._model, self._kernels, state, hidden, reads, out)
        scored = bool(state.scored[inputs.reads[1]].any())
        return to_result(samples, scored, False, time.perf_counter() - start)


def _count(count: int) -> torch.Tensor:
    return torch.tensor([count], dtype=torch.int32)
