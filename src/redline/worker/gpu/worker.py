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

from redline.kernels.batch import LogitsIndices
from redline.kernels.gpu import GpuKernels
from redline.kernels.sampling_rows import Samples
from redline.models.decoder import Decoder
from redline.spec.buckets import buckets
from redline.spec.phases import Phases
from redline.spec.step import MAX_DRAFTING_ROWS, SAMPLE, Ints, Masks, SpanKind, Step, StepResult
from redline.worker.base import Worker
from redline.worker.config import WorkerConfig
from redline.worker.gpu.graphs import Bucketed, Pass, capture
from redline.worker.gpu.input_buffer import (
    READ_WORDS,
    BatchKind,
    BatchLayout,
    decoded_last,
    view_reads,
    write_reads,
)
from redline.worker.gpu.sampler import GpuSampler
from redline.worker.gpu.speculation import GpuSpeculation, mark_drafts, read_drafts
from redline.worker.head import to_result
from redline.worker.inputs import READ_TILE, StepInputs

_SMALLEST_BUCKETS = {BatchKind.DECODE: 1, BatchKind.DRAFTS: 2, BatchKind.PROMPTS: 16}


class _InFlight(NamedTuple):
    """A queued step. Its tensors are on the host, and are valid once `done` has happened."""

    began: torch.cuda.Event | None
    done: torch.cuda.Event | None
    samples: Samples
    scored: bool  # some request wants top logprobs or probes
    graphed: bool
    drafts: tuple[Ints, Tensor] | None  # the DECODE spans' lengths, and their verdicts
    next_drafts: tuple[Tensor, Ints, Ints] | None = None  # the arguments of `read_drafts`


class _Paused(NamedTuple):
    """A step whose forward pass is queued, and which waits for its grammar masks."""

    step: Step
    row_states: tuple[Tensor, torch.cuda.Event | None] | None  # an async copy with the drafts
    finish: Callable[[tuple[Ints, Masks]], None]


class GpuWorker(Worker):
    """Queues each step on the current CUDA stream. Only `drafts` and `collect` wait for the device.

    It compiles every kernel and captures every graph at start-up. There is a forward pass for each
    `BatchKind` and bucket of tokens, and all of them read their step from one input buffer.
    """

    def __init__(self, config: WorkerConfig, model: Decoder, phases: Phases) -> None:
        super().__init__(config, model, phases)
        kernels, state = model.kernels, self._state
        assert isinstance(kernels, GpuKernels)
        self._on_gpu = kernels.device.type == "cuda"  # tests run the kernels on an emulator
        self._in_flight: deque[_InFlight] = deque()
        self._paused: _Paused | None = None
        shape, device, card = model.shape, kernels.device, kernels.runtime.card
        self._samples_tokens = config.rank.is_last_stage
        self._speculation = (
            GpuSpeculation(config, model, kernels.runtime, state) if shape.drafts else None
        )
        sizes = {
            kind: _token_buckets(config, kind, most)
            for kind, most in _most_tokens(config, model, config.rows, True).items()
        }
        # A draft head, like the next stage of a pipeline, takes every token's hidden state.
        only_reads = self._samples_tokens and not shape.uses_draft_head
        self._layouts = {
            (kind, size): BatchLayout(size, kind, card, model, state, only_reads=only_reads)
            for kind in BatchKind
            for size in sizes[kind]
        }
        self._forwards = {
            kind: Bucketed(sizes[kind], partial(self._forward, kind)) for kind in BatchKind
        }
        self._verifying = {
            kind: Bucketed(sizes[kind] if shape.drafts else (), partial(self._verify, kind))
            for kind in BatchKind
        }
        reads = buckets(min(READ_TILE, config.step_tokens))
        sampler = GpuSampler(model, kernels.runtime, state)
        self._has_candidates = model.ranks.attention.size > 1
        self._sampling = Bucketed(reads, partial(self._sample, sampler))
        self._by_candidates = Bucketed(
            reads if self._has_candidates else (), partial(self._sample, sampler.by_candidates)
        )

        # Tensors that several graphs use must be allocated outside the graphs' memory pool.
        self._buffer = state.sampling.new_zeros(max(each.words for each in self._layouts.values()))
        self._hidden = torch.empty(
            (config.step_tokens, shape.hidden_width), dtype=model.hidden_dtype, device=device
        )
        self._samples = Samples.empty(READ_TILE, device)

        stats, has_gloo = model.ranks.tensor.stats, model.ranks.has_gloo
        with kernels.runtime.dry_run():
            for each in self._passes(_most_tokens(config, model, config.rows, True)):
                calls = stats.library_calls
                each.run()
                each.can_be_graph = not has_gloo or stats.library_calls == calls
        kernels.runtime.seal()
        phases.end("kernels")

        graphed = _most_tokens(config, model, config.graph_rows, config.prefill_graphs)
        passes = [each for each in self._passes(graphed) if each.can_be_graph]
        self.graph_bytes = capture(passes) if any(graphed.values()) else 0
        self.graph_buckets = tuple(p.size for p in self._forwards[BatchKind.DECODE] if p.graphed)
        phases.end("graphs")

    def submit(self, step: Step) -> None:
        state, speculation = self._state, self._speculation
        state.update(step)
        kind = self._kind_for(step)
        inputs, firsts = decoded_last(step, StepInputs.of(step, state.pages))
        forward = self._forwards[kind].covering(step.padding.tokens)
        layout = self._layouts[kind, forward.size]
        staging = self._staging(layout.words)
        write_reads(staging.numpy(), inputs.reads[:, :READ_TILE])
        used = layout.write(staging.numpy(), step, inputs, firsts)
        self._buffer[:used].copy_(staging[:used], non_blocking=True)
        began = self._record_event()
        if state.images and kind == BatchKind.PROMPTS:
            state.images.embed(step, int(step.lengths[step.kinds == SpanKind.PREFILL].sum()))
        draft_slots = speculation.draft(step) if speculation else None
        if not self._samples_tokens:
            forward.run()
            nothing = Samples.empty(0, torch.device("cpu"))
            self._in_flight.append(
                _InFlight(began, self._record_event(), nothing, False, False, None)
            )
            return
        if not len(step.masked_reads):
            forward.run()
            self._finish(step, inputs, kind, forward, began, draft_slots, None)
            return
        row_states = None
        if speculation and draft_slots is not None and draft_slots.max(initial=1) > 1:
            row_states = self._fetch(speculation.drafts.row_states), self._record_event()
        forward.run()
        finish = partial(self._finish, step, inputs, kind, forward, began, draft_slots)
        self._paused = _Paused(step, row_states, finish)

    def _kind_for(self, step: Step) -> BatchKind:
        kind, state = BatchKind.of(step), self._state
        if kind != BatchKind.DECODE or step.padding.tokens > MAX_DRAFTING_ROWS:
            return kind
        spans = state.memory, state.pages, step.rows, step.starts
        shares = any(each.finds_prefixes(*spans) for each in self._model.attention_kinds)
        return BatchKind.DRAFTS if shares else kind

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

    def sample(self, masks: Masks) -> None:
        assert self._paused is not None
        paused, self._paused = self._paused, None
        paused.finish((paused.step.masked_reads, masks))

    def _finish(
        self,
        step: Step,
        inputs: StepInputs,
        kind: BatchKind,
        forward: Pass,
        began: torch.cuda.Event | None,
        draft_slots: Ints | None,
        masks: tuple[Ints, Masks] | None,
    ) -> None:
        """Queues all that follows the forward pass."""
        state, speculation = self._state, self._speculation
        scored = bool(state.scored[inputs.reads[1]].any())
        samples = Samples.empty(inputs.reads.shape[1], torch.device("cpu"), pinned=self._on_gpu)
        for reads, tile in inputs.read_tiles():
            if reads.start:
                staging = self._staging(READ_WORDS)
                write_reads(staging.numpy(), tile)
                self._buffer[:READ_WORDS].copy_(staging, non_blocking=True)
            if masks:
                state.set_masks(reads, *masks)
            count = tile.shape[1]
            self._sampler_for(tile).covering(count).run()
            for host, device in zip(
                samples if scored else samples[:2], self._samples, strict=False
            ):
                host[reads].copy_(device[:count], non_blocking=True)

        drafts = next_drafts = None
        if speculation and draft_slots is not None:
            self._verifying[kind].covering(forward.size).run()
            if draft_slots.max(initial=1) > 1:
                drafts = draft_slots, self._fetch(speculation.drafts.verdicts[: len(draft_slots)])
            if step.next_draft_slots is not None:
                speculation.draft_for_next_step(step, step.next_draft_slots)
                states = self._fetch(speculation.drafts.row_states)
                next_drafts = states, step.rows[: len(draft_slots)], step.next_draft_slots
        queued = _InFlight(
            began, self._record_event(), samples, scored, forward.graphed, drafts, next_drafts
        )
        self._in_flight.append(queued)

    def _sampler_for(self, reads: Ints) -> Bucketed:
        _, rows, _, targets = reads
        if not self._has_candidates or self._state.needs_all_logits[rows].any():
            return self._sampling
        return self._by_candidates if (targets == SAMPLE).all() else self._sampling

    def is_collectable(self) -> bool:
        done = self._in_flight[0].done
        return done is None or done.query()

    def collect(self) -> StepResult:
        began, done, samples, scored, graphed, drafts, next_drafts = self._in_flight.popleft()
        seconds = 0.0
        if began is not None and done is not None:
            done.synchronize()
            seconds = began.elapsed_time(done) / 1e3
        if drafts:
            mark_drafts(samples.tokens.numpy(), *drafts)
        result = to_result(samples, scored, graphed, seconds)
        if next_drafts is None:
            return result
        return dataclasses.replace(
            result, next_drafts=read_drafts(next_drafts[0].numpy(), *next_drafts[1:])
        )

    def _passes(self, most_tokens: dict[BatchKind, int]) -> list[Pass]:
        """The passes that steps of up to these sizes can run."""
        if not self._samples_tokens:
            return [
                p for kind, most in most_tokens.items() for p in self._forwards[kind].up_to(most)
            ]
        passes = [*self._sampling, *self._by_candidates]
        passes += self._speculation.drafting if self._speculation else ()
        for kind, most in most_tokens.items():
            passes += self._forwards[kind].up_to(most) + self._verifying[kind].up_to(most)
        return passes

    def _record_event(self) -> torch.cuda.Event | None:
        if not self._on_gpu:
            return None
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def _forward(self, kind: BatchKind, size: int) -> None:
        batch = self._layouts[kind, size].view(self._buffer)
        if self._speculation:
            self._speculation.drafts.insert_drafts(batch)
        self._hidden[:size] = self._model.forward(batch, self._state.caches)

    def _sample(self, sampler: Callable[[Tensor, LogitsIndices, Samples], None], size: int) -> None:
        reads = view_reads(self._buffer, size)
        if self._speculation:
            self._speculation.drafts.remap_logits_indices(reads)
        sampler(self._hidden, reads, self._samples)
        if self._speculation:
            self._speculation.drafts.store_samples(reads, self._samples.tokens, self._hidden)

    def _verify(self, kind: BatchKind, size: int) -> None:
        assert self._speculation is not None
        layout = self._layouts[kind, size]
        self._speculation.verify(layout.view(self._buffer), layout.spans, self._hidden[:size])

    def _fetch(self, source: Tensor) -> Tensor:
        """Queues a copy to the host. It is valid once the work queued so far is done."""
        return self._staging(source.numel()).view(source.shape).copy_(source, non_blocking=True)

    def _staging(self, words: int) -> Tensor:
        # torch keeps a pinned block from being reused until the copies out of it have finished.
        return torch.empty(words, dtype=torch.int32, pin_memory=self._on_gpu)


def _most_tokens(
    config: WorkerConfig, model: Decoder, rows: int, prompts: bool
) -> dict[BatchKind, int]:
    drafts = config.shape.drafts
    chains = drafts or (rows > 1 and any(each.groups_prefixes for each in model.attention_kinds))
    return {
        BatchKind.DECODE: rows,
        BatchKind.DRAFTS: min(rows, MAX_DRAFTING_ROWS) * (1 + drafts) if chains else 0,
        BatchKind.PROMPTS: config.step_tokens if prompts else 0,
    }


def _token_buckets(config: WorkerConfig, kind: BatchKind, most: int) -> list[int]:
    sizes = buckets(config.step_tokens, _SMALLEST_BUCKETS[kind], fine=config.rank.layout.tp > 1)
    return sizes[: sum(size < most for size in sizes) + 1] if most else []
