"""Runs steps on the CPU."""

import dataclasses
import time
from collections import deque

import numpy as np
import torch

from redline.kernels.batch import Batch, LogitsIndices
from redline.kernels.sampling_rows import Samples
from redline.models.decoder import Decoder
from redline.spec.phases import Phases
from redline.spec.step import Ints, Masks, SpanKind, Step, StepResult
from redline.worker.base import Worker
from redline.worker.config import WorkerConfig
from redline.worker.cpu.speculation import Speculation, reads_kept
from redline.worker.head import sample_tokens, to_result
from redline.worker.inputs import StepInputs


class CpuWorker(Worker):
    """Runs a step only when it is collected, so that queueing the next never delays its tokens."""

    def __init__(self, config: WorkerConfig, model: Decoder, phases: Phases) -> None:
        super().__init__(config, model, phases)
        shape, state = model.shape, self._state
        self._queue: deque[Step] = deque()
        # The oldest step with its drafts filled in, and the time when it began.
        self._drafted: tuple[Step, float] | None = None
        self._masks: tuple[Ints, Masks] | None = None  # its masked reads, and their masks
        self._speculation = None
        self._accepted = np.zeros(len(state.pages), np.int32)
        if shape.drafts:
            self._speculation = Speculation(model, state, config.context)
            self._accepted = self._speculation.accepted

    def submit(self, step: Step) -> None:
        self._queue.append(step)

    def drafts(self) -> Ints:
        step, _ = self._begin()
        return step.known_drafts()

    def sample(self, masks: Masks) -> None:
        planned, (step, _) = self._queue[0], self._begin()
        kept, reads = reads_kept(planned, step), planned.masked_reads
        renumbered = np.cumsum(kept, dtype=np.int32) - 1
        self._masks = renumbered[reads[kept[reads]]], masks.of(kept[reads])

    def is_collectable(self) -> bool:
        return True

    def collect(self) -> StepResult:
        (step, start), masks = self._begin(), self._masks
        planned, state, speculation = self._queue.popleft(), self._state, self._speculation
        self._drafted = self._masks = None
        inputs = StepInputs.of(step, state.pages)
        if state.images:
            state.images.embed(step, len(step.token_ids))
        hidden = self._model.forward(self._batch(step, inputs), state.caches)
        if not self._model.shape.rank.is_last_stage:
            return StepResult.empty(time.perf_counter() - start)

        samples = Samples.empty(inputs.reads.shape[1], hidden.device)
        for part, tile in inputs.read_tiles():
            reads = LogitsIndices(_count(tile.shape[1]), *torch.from_numpy(tile))
            out = Samples(*(tensor[part] for tensor in samples))
            if masks:
                state.set_masks(part, *masks)
            sample_tokens(self._model, state, hidden, reads, out)
        result = to_result(samples, bool(state.scored[inputs.reads[1]].any()), False, 0.0)
        if speculation:
            result = speculation.verify(planned, step, inputs, hidden, result)
        return dataclasses.replace(result, busy_seconds=time.perf_counter() - start)

    def _begin(self) -> tuple[Step, float]:
        if self._drafted is None:
            step, start = self._queue[0], time.perf_counter()
            self._state.update(step)
            self._drafted = self._speculation.draft(step) if self._speculation else step, start
        return self._drafted

    def _batch(self, step: Step, inputs: StepInputs) -> Batch:
        ids, rows, positions, slots = torch.from_numpy(inputs.tokens)
        decoding, state = SpanKind.PREFILL not in step.kinds, self._state
        count = _count(len(ids))
        if self._model.shape.fp8_prompts and not decoding:  # the prompts come last
            generated = int(step.lengths[step.kinds != SpanKind.PREFILL].sum())
            count = torch.tensor([len(ids), generated, len(ids)], dtype=torch.int32)
        batch = Batch(count, ids, rows, positions, slots, state.tables, None, decoding)
        for attention in self._model.attention_kinds:
            batch = attention.cpu_batch(batch, step, state.memory, self._accepted)
        return batch


def _count(count: int) -> torch.Tensor:
    return torch.tensor([count], dtype=torch.int32)
