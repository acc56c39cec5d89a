"""Runs steps on a GPU: one copy in, the forward graph, the sampling graph, one copy out.

Speculation adds graphs that draft before those, and one that verifies after. A step with
a grammar pauses between the two graphs: the host builds its masks while the forward pass runs.
"""

import dataclasses
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.gpu import GpuKernels
from redline.kernels.sampling_rows import Samples
from redline.models.decoder import Decoder
from redline.spec.phases import Phases
from redline.spec.step import MAX_DRAFTING_ROWS, Ints, Step, StepResult
from redline.worker.base import Worker
from redline.worker.config import WorkerConfig
from redline.worker.gpu.graphs import Bucketed, Pass, buckets, capture
from redline.worker.gpu.input_buffer import (
    READ_WORDS,
    BatchKind,
    BatchLayout,
    decoded_last,
    view_reads,
    write_reads,
)
from redline.worker.gpu.speculation import GpuSpeculation, mark_drafts, read_drafts
from redline.worker.head import sample_tokens, to_result
from redline.worker.inputs import READ_TILE, StepInputs

_SMALLEST_BUCKETS = {BatchKind.ONE_EACH: 1, BatchKind.DRAFTS: 2, BatchKind.PROMPTS: 16}


class _InFlight(NamedTuple):
    began: torch.cuda.Event | None
    done: torch.cuda.Event | None
    samples: Samples
    scored: bool
    graphed: bool
    drafts: tuple[Ints, Tensor] | None  # the DECODE spans' lengths, and their verdicts
    ahead: tuple[Tensor, Ints, Ints] | None = None  # the arguments of `read_drafts`


class _Paused(NamedTuple):
    step: Step
    row_states: tuple[Tensor, torch.cuda.Event | None] | None  # on their way here, with the drafts
    finish: Callable[[tuple[Ints, Ints]], None]


class GpuWorker(Worker):
    """Compiles every kernel and captures every graph up front. Only `drafts` and `collect` wait."""

    def __init__(self, config: WorkerConfig, model: Decoder, phases: Phases) -> None:
        super().__init__(config, model, phases)
        kernels, state = model.kernels, self._state
        assert isinstance(kernels, GpuKernels)
        self._on_gpu = kernels.device.type == "cuda"  # tests run the kernels on an emulator
        self._in_flight: deque[_InFlight] = deque()
        self._paused: _Paused | None = None
        shape, device, card = model.shape, kernels.device, kernels.runtime.card
        self._draws_tokens = config.place.is_last_stage
        self._speculation = (
            GpuSpeculation(config, model, kernels.runtime, state) if shape.drafts else None
        )
        sizes = {
            holds: _token_buckets(config, holds, most)
            for holds, most in _most_tokens(config, config.rows, True).items()
        }
        self._layouts = {
            (holds, size): BatchLayout(size, holds, card.sm_count, model, state)
            for holds in BatchKind
            for size in sizes[holds]
        }
        self._forwards = {h: Bucketed(sizes[h], partial(self._forward, h)) for h in BatchKind}
        self._verifying = {
            h: Bucketed(sizes[h] if shape.drafts else (), partial(self._verify, h))
            for h in BatchKind
        }
        self._draws = Bucketed(buckets(min(READ_TILE, config.step_tokens)), self._draw)

        # What the graphs share lives outside their pool.
        self._buffer = state.sampling.new_zeros(max(each.words for each in self._layouts.values()))
        self._hidden = torch.empty(
            (config.step_tokens, shape.residual_width), dtype=model.hidden_dtype, device=device
        )
        self._samples = Samples.empty(READ_TILE, device)

        with kernels.runtime.dry_run():
            for each in self._passes(_most_tokens(config, config.rows, True)):
                each.run()
        kernels.runtime.seal()
        phases.end("kernels")

        graphed = _most_tokens(config, config.graph_rows, config.prefill_graphs)
        self.graph_bytes = capture(self._passes(graphed)) if any(graphed.values()) else 0
        self.graph_buckets = tuple(p.size for p in self._forwards[BatchKind.ONE_EACH] if p.graphed)
        phases.end("graphs")

    def submit(self, step: Step) -> None:
        state, speculation, holds = self._state, self._speculation, BatchKind.of(step)
        state.update(step)
        inputs, firsts = decoded_last(step, StepInputs.of(step, state.pages))
        forward = self._forwards[holds].holding(step.pace.tokens)
        layout = self._layouts[holds, forward.size]
        staging = self._staging(layout.words)
        write_reads(staging.numpy(), inputs.reads[:, :READ_TILE])
        used = layout.write(staging.numpy(), step, inputs, firsts)
        self._buffer[:used].copy_(staging[:used], non_blocking=True)
        began = self._mark()
        draft_slots = speculation.draft(step) if speculation else None
        if not self._draws_tokens:
            forward.run()
            nothing = Samples.empty(0, torch.device("cpu"))
            self._in_flight.append(_InFlight(began, self._mark(), nothing, False, False, None))
            return
        if not len(step.masked_reads):
            forward.run()
            self._finish(step, inputs, holds, forward, began, draft_slots, None)
            return
        row_states = None
        if speculation and draft_slots is not None and draft_slots.max(initial=1) > 1:
            row_states = self._fetch(speculation.drafts.row_states), self._mark()
        forward.run()
        finish = partial(self._finish, step, inputs, holds, forward, began, draft_slots)
        self._paused = _Paused(step, row_states, finish)

    def drafts(self) -> Ints:
        assert self._paused is not None
        step, row_states, _ = self._paused
        count = step.decoded
        if row_states is None:
            return np.empty((count, 0), np.int32)
        copy, arrived = row_states
        if arrived is not None:
            arrived.synchronize()
        return read_drafts(copy.numpy(), step.rows[:count], step.lengths[:count])

    def draw(self, masks: Ints) -> None:
        assert self._paused is not None
        paused, self._paused = self._paused, None
        paused.finish((paused.step.masked_reads, masks))

    def _finish(
        self,
        step: Step,
        inputs: StepInputs,
        holds: BatchKind,
        forward: Pass,
        began: torch.cuda.Event | None,
        draft_slots: Ints | None,
        masks: tuple[Ints, Ints] | None,
    ) -> None:
        """Queues all that follows the forward pass."""
        state, speculation = self._state, self._speculation
        scored = bool(state.scored[inputs.reads[1]].any())
        samples = Samples.empty(inputs.reads.shape[1], torch.device("cpu"), pinned=self._on_gpu)
        for place, tile in inputs.read_tiles():
            if place.start:
                staging = self._staging(READ_WORDS)
                write_reads(staging.numpy(), tile)
                self._buffer[:READ_WORDS].copy_(staging, non_blocking=True)
            if masks:
                state.set_masks(place, *masks)
            count = tile.shape[1]
            self._draws.holding(count).run()
            for host, device in zip(
                samples if scored else samples[:2], self._samples, strict=False
            ):
                host[place].copy_(device[:count], non_blocking=True)

        drafts = ahead = None
        if speculation and draft_slots is not None:
            self._verifying[holds].holding(forward.size).run()
            if draft_slots.max(initial=1) > 1:
                drafts = draft_slots, self._fetch(speculation.drafts.verdicts[: len(draft_slots)])
            if step.next_draft_slots is not None:
                speculation.draft_ahead(step, step.next_draft_slots)
                states = self._fetch(speculation.drafts.row_states)
                ahead = states, step.rows[: len(draft_slots)], step.next_draft_slots
        queued = _InFlight(began, self._mark(), samples, scored, forward.graphed, drafts, ahead)
        self._in_flight.append(queued)

    def is_collectable(self) -> bool:
        done = self._in_flight[0].done
        return done is None or done.query()

    def collect(self) -> StepResult:
        began, done, samples, scored, graphed, drafts, ahead = self._in_flight.popleft()
        seconds = 0.0
        if began is not None and done is not None:
            done.synchronize()
            seconds = began.elapsed_time(done) / 1e3
        if drafts:
            mark_drafts(samples.tokens.numpy(), *drafts)
        result = to_result(samples, scored, graphed, seconds)
        if ahead is None:
            return result
        return dataclasses.replace(result, next_drafts=read_drafts(ahead[0].numpy(), *ahead[1:]))

    def _passes(self, most_tokens: dict[BatchKind, int]) -> list[Pass]:
        """Those that steps of up to these sizes run."""
        if not self._draws_tokens:
            return [
                p for holds, most in most_tokens.items() for p in self._forwards[holds].up_to(most)
            ]
        passes = [*self._draws, *(self._speculation.drafting if self._speculation else ())]
        for holds, most in most_tokens.items():
            passes += self._forwards[holds].up_to(most) + self._verifying[holds].up_to(most)
        return passes

    def _mark(self) -> torch.cuda.Event | None:
        if not self._on_gpu:
            return None
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def _forward(self, holds: BatchKind, size: int) -> None:
        batch = self._layouts[holds, size].view(self._buffer)
        if self._speculation:
            self._speculation.drafts.insert_drafts(batch)
        self._hidden[:size] = self._model.forward(batch, self._state.caches)

    def _draw(self, size: int) -> None:
        reads = view_reads(self._buffer, size)
        if self._speculation:
            self._speculation.drafts.remap_logits_indices(reads)
        sample_tokens(self._model, self._state, self._hidden, reads, self._samples)
        if self._speculation:
            self._speculation.drafts.store_samples(reads, self._samples.tokens, self._hidden)

    def _verify(self, holds: BatchKind, size: int) -> None:
        assert self._speculation is not None
        layout = self._layouts[holds, size]
        self._speculation.verify(layout.view(self._buffer), layout.spans, self._hidden[:size])

    def _fetch(self, source: Tensor) -> Tensor:
        """A copy on the host, once the work that is queued now is done."""
        return self._staging(source.numel()).view(source.shape).copy_(source, non_blocking=True)

    def _staging(self, words: int) -> Tensor:
        # torch keeps a pinned block from being reused until the copies out of it have finished.
        return torch.empty(words, dtype=torch.int32, pin_memory=self._on_gpu)


def _most_tokens(config: WorkerConfig, rows: int, prompts: bool) -> dict[BatchKind, int]:
    drafts = config.shape.drafts
    return {
        BatchKind.ONE_EACH: rows,
        BatchKind.DRAFTS: min(rows, MAX_DRAFTING_ROWS) * (1 + drafts) if drafts else 0,
        BatchKind.PROMPTS: config.step_tokens if prompts else 0,
    }


def _token_buckets(config: WorkerConfig, holds: BatchKind, most: int) -> list[int]:
    sizes = buckets(config.step_tokens, _SMALLEST_BUCKETS[holds])
    return sizes[: sum(size < most for size in sizes) + 1] if most else []
