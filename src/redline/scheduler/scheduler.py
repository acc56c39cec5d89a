"""Decides what each step computes, and turns its results into outputs for the front end."""

import time
from collections import deque
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redline.scheduler.cache.keys import prefix_keys
from redline.scheduler.cache.lending import CachedPrefixes
from redline.scheduler.cache.prefix_cache import PrefixCache
from redline.scheduler.config import SchedulerConfig
from redline.scheduler.depth import DraftDepth
from redline.scheduler.pipeline import Pipeline
from redline.scheduler.pixels import PixelStore
from redline.scheduler.plan import Plan, Retraction
from redline.scheduler.prefills import PrefillPlanner, least_urgent
from redline.scheduler.repeats import Repeats
from redline.scheduler.request import Request
from redline.scheduler.rows import Indices, Rows
from redline.spec.copies import CopyResults, PageCopy
from redline.spec.errors import RequestError
from redline.spec.messages import Finished, Load, PromptLogprobs, StepOutputs
from redline.spec.sampling import Sampling
from redline.spec.step import MAX_DRAFTING_ROWS, NOT_FINITE, PAGE_TOKENS, REJECTED, Ints, StepResult

# Admission leaves room for every running request to generate this many more tokens. The figure
# doubles when the cache fills all the same, and falls by one with each step.
_LEAST_LOOKAHEAD = PAGE_TOKENS
_MOST_LOOKAHEAD = 4096
# A request keeps a copy's draft slots for this many tokens after it has stopped repeating. An edit
# usually goes on with the copy after a few tokens, but an MTP head can draft in between.
_PATIENCE, _PATIENCE_WITH_HEAD = 12, 2
_NOT_FINITE_MESSAGE = "the model's logits held NaN or infinity"


class _Decoding(NamedTuple):
    """The rows that decode in the next step."""

    rows: Indices
    lengths: Ints
    growing: Indices  # the rows that need a new page
    drafts: Ints  # the most draft tokens to make for each row
    repeating: NDArray[np.bool_]
    head_passes: int


class Scheduler:
    """Owns one DP rank's running rows, its `PrefillPlanner` and its `PrefixCache`.

    `Replica` calls `plan` to get a step, and `commit` with its result. Several steps may be in
    flight, and they must run and be committed in the order in which they were planned. A page is
    freed only once every step that uses it has been committed. Beside the steps, the core passes
    `copies` to the workers, and their results to `copied`.
    """

    def __init__(self, config: SchedulerConfig, pixels: PixelStore | None = None) -> None:
        self._config = config
        self._cache = PrefixCache(config, lambda request: self._queue.put_back(request))
        self._pool, self.prefixes = self._cache.device, CachedPrefixes(self._cache)
        state = config.state_pages
        self._rows = Rows(config.rows, config.pages, config.context, config.vocab, state)
        self._prefills = PrefillPlanner(
            config,
            self._rows,
            self._cache,
            lambda started: self._outputs.started.append(started),
            pixels,
        )
        self._queue = self._prefills.queue
        self._depth = self._repeats = None
        if config.drafts:
            patience = _PATIENCE_WITH_HEAD if config.has_draft_head else _PATIENCE
            self._depth = DraftDepth(config.drafts)
            self._repeats = Repeats(config.rows, config.context, patience)
        self._pipeline = None
        if config.stages > 1:
            self._pipeline = Pipeline(self._rows, config.stages, config.drafts)
        self._requests: dict[int, Request] = {}
        self._in_flight: deque[Plan] = deque()
        self._planned_steps = 0
        self._lookahead = _LEAST_LOOKAHEAD
        self._preemptions = 0
        self._graphed_steps = 0
        self._outputs = StepOutputs()

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def idle(self) -> bool:
        return not self._requests and not self._in_flight

    @property
    def planned_steps(self) -> int:
        return self._planned_steps

    @property
    def committed_steps(self) -> int:
        return self._planned_steps - len(self._in_flight)

    @property
    def pending_tokens(self) -> int:
        """The prompt and replay tokens that no step has taken yet, less the expected hits."""
        return self._prefills.pending_tokens

    @property
    def has_streams(self) -> bool:
        """Whether some request is waiting for its next token."""
        rows = self._rows
        return bool((rows.decoding & (rows.planned < rows.limit)).any())

    @property
    def is_copying(self) -> bool:
        """Whether pages are on their way between tiers, or have yet to be written to the disk."""
        tiers = self._cache.tiers
        return bool(tiers.copies or tiers.owes_disk or self._cache.fetches.active)

    @property
    def should_plan_late(self) -> bool:
        """Whether to wait for the step in flight before planning the next one.

        Behind a long step, that lets a new request into the very next one. And when a step admits
        more requests than it decodes, more are probably arriving. Waiting lets their prompts share
        one forward pass, unless a full chunk is already queued.
        """
        if not self._in_flight:
            return False
        plan, prefills = self._in_flight[-1], self._prefills
        if not plan.decoded_tokens and prefills.is_long(plan):
            return True
        is_starting = len(plan.admissions) > len(plan.decoded)
        return is_starting and prefills.pending_tokens < self._config.chunk_tokens

    def load(self) -> Load:
        return Load(
            running=len(self._rows.requests),
            queued=len(self._requests) - len(self._rows.requests),
            used_tokens=self._cache.held_pages * PAGE_TOKENS,
            preemptions=self._preemptions,
            steps=self.committed_steps,
            graphed_steps=self._graphed_steps,
            queued_tokens=self._queue.tokens,
            cache=self._cache.stats(),
        )

    def would_admit(self, requests: int, pages: int) -> bool:
        """Whether so many more requests, which take so many pages in all, would start at once."""
        spare = self._pool.available - self._rows.pages_wanted(self._lookahead)
        rows = self._config.rows - len(self._rows.requests)
        return not self._queue.size and requests <= rows and pages <= spare

    def submit(self, id: int, prompt: Ints, sampling: Sampling, call: int | None = None) -> None:
        """Raises RequestError for a request that could never finish."""
        length = len(prompt)
        unscored = min(sampling.prompt_logprobs_from or length, length)
        call = id if call is None else call
        request = Request(id, call, prompt, length, sampling, [], unscored, time.monotonic())
        if not length:
            raise RequestError("prompt", "is empty")
        if request.limit > self._config.context:
            raise RequestError(
                "max_new_tokens",
                f"{sampling.max_new_tokens} after a prompt of {length} tokens "
                f"exceeds the context length of {self._config.context}",
            )
        if self._config.reuse != "nothing":
            request.keys = self.prefixes.keys_of(prompt, sampling.cache_salt, sampling.images)
        self._requests[id] = request
        self._queue.add(request)

    def abort(self, id: int) -> None:
        request = self._requests.pop(id, None)
        if request is None:
            return
        if request.row >= 0:
            self._cache_output(request)
            self._free_row(request)
        elif request in self._queue:
            self._queue.remove(request)
        else:
            self._cache.fetches.leave(request)

    def pause(self, id: int) -> None:
        """Leaves a request out of the next steps, until `resume`. It keeps its row and pages."""
        row = self._requests[id].row
        self._rows.decoding[row], self._rows.paced[row] = False, True

    def resume(self, id: int, *, drafting: bool) -> None:
        row = self._requests[id].row
        if row >= 0 and self._rows.paced[row]:  # otherwise it was preempted during its pause
            self._rows.decoding[row], self._rows.paced[row] = True, not drafting

    def suspend(self, id: int) -> Request:
        """Preempts a running request at once, and drops what the steps in flight make for it.

        The scheduler forgets it until `requeue` is given the result.
        """
        request = self._requests[id]
        tokens, preemptions = self._rows.tokens_of(request), request.preemptions + 1
        self.abort(id)
        self._preemptions += 1
        return replace(request, tokens=tokens, preemptions=preemptions)

    def requeue(self, request: Request) -> None:
        """Puts a preempted request back in the queue, with the age that it had."""
        self._requests[request.id] = request
        self._queue.put_back(request)

    def flush(self) -> bool:
        """Empties every tier of the prefix cache, unless requests remain."""
        if not self._requests:
            self._cache.clear()
            self._prefills.images.clear()
        return not self._requests

    def copies(self) -> list[PageCopy]:
        """The copies between tiers that should start now."""
        self._cache.fetches.advance()
        self._cache.tiers.advance()
        return self._cache.tiers.copies.take(self.committed_steps)

    def copied(self, results: CopyResults) -> None:
        self._cache.tiers.copies.end(results)

    def plan(self, *, other_streams: bool = False) -> Plan | None:
        """The next step, or None if there is none before the next commit, copy or request.

        `other_streams` says that streams of another DP rank will wait for this step.
        """
        rows, cache = self._rows, self._cache
        if victim := self._prefills.victim:
            # Once the steps in flight are in, a preempted request loses no token, and its pages can
            # be used at once.
            if self._in_flight:
                return None
            self._preempt(victim)
        decoding, retraction = self._decoding_rows(drafting=True), None
        if len(decoding.growing) > self._pool.available:  # drafts are never worth a preemption
            decoding = self._decoding_rows()
        if len(decoding.growing) > self._pool.available:
            if self._in_flight or cache.is_moving_pages:  # either may free pages
                return None
            cache.fetches.cancel_all()
            retraction = self._retract()
            decoding = self._decoding_rows()

        decoded, lengths, growing, drafts, repeating, passes = decoding
        if len(growing) and not cache.tiers.make_room(len(growing)):
            return None  # one page evicted unsaved could cost a whole conversation

        plan = Plan(self._planned_steps, decoded, rows.planned[decoded], lengths, repeating, passes)
        plan.retraction = retraction
        if len(growing):
            plan.new_pages.append(rows.append_pages(growing, self._pool.take(len(growing))))
        rows.planned[decoded] += lengths
        rows.last_step[decoded] = plan.number
        streams = other_streams or bool(len(decoded)) or bool(self._pipeline and self.has_streams)
        self._prefills.plan(plan, self._lookahead, streams)
        if not len(decoded) and not plan.chunks:
            return self.plan(other_streams=other_streams) if self._prefills.victim else None
        plan.seal(rows.epoch)
        if self._repeats:
            for admission in plan.admissions:
                self._repeats.enter(admission.row, rows.requests[admission.row].tokens)
        if self._pipeline:
            for admission in plan.admissions:
                self._pipeline.enter(admission.row)
            self._pipeline.add_decode_tokens(plan, drafts)
        if rows.masked_count:
            plan.mark_masked(rows.masked, rows.ids)
        self._in_flight.append(plan)
        cache.step = self._planned_steps = plan.number + 1
        self._lookahead = max(self._lookahead - 1, _LEAST_LOOKAHEAD)
        return plan

    def commit(self, result: StepResult) -> StepOutputs:
        """Applies the result of the oldest step in flight. The caller fills in the load."""
        plan = self._in_flight.popleft()
        self._graphed_steps += result.graphed
        for pages in plan.releases:
            self._pool.release(pages)
        if plan.chunks:
            if not plan.images:  # the tower's time says nothing about a token's
                self._prefills.timer.observe(plan.work, result.busy_seconds)
            self._commit_prefills(plan, result)
        live = self._rows.epoch[plan.sampled] == plan.epochs
        if self._depth and len(plan.decoded):
            self._settle_drafts(self._depth, plan, result, live)
            live &= result.tokens[: len(live)] > REJECTED
        reads = np.flatnonzero(live)
        rows = plan.sampled[reads]
        self._accept(rows, self._rows.known[rows] - 1 + plan.depths[reads], reads, result)
        outputs, self._outputs = self._outputs, StepOutputs()
        return outputs

    def _decoding_rows(self, *, drafting: bool = False) -> _Decoding:
        rows, pipeline = self._rows, self._pipeline
        decoded = np.flatnonzero(rows.decoding & (rows.planned < rows.limit))
        if pipeline:
            decoded = pipeline.next_batch(decoded, self._in_flight)
        drafting &= 0 < len(decoded) <= MAX_DRAFTING_ROWS
        drafts, repeating, passes = (
            np.zeros(len(decoded), np.int32),
            np.zeros(len(decoded), bool),
            0,
        )
        if drafting and self._depth and self._repeats:
            repeating = self._repeats.of(decoded, rows.known[decoded])
            new, copied, passes = self._depth.choose(repeating)
            drafts[:] = np.where(repeating, copied, new)
        planned = rows.planned[decoded]
        limits = rows.limit[decoded]
        made = pipeline.drafted(decoded) if pipeline and drafting else drafts
        lengths = np.minimum(limits - planned, 1 + made)
        if rows.masked_count:
            lengths[rows.paced[decoded]] = 1
        reach = planned + lengths
        if (
            pipeline and drafts.any()
        ):  # its last stage drafts for the next step at the end of this one
            reach = np.minimum(reach + 1 + drafts, limits)
        growing = decoded[reach > rows.page_count[decoded] * PAGE_TOKENS]
        return _Decoding(decoded, lengths, growing, drafts, repeating, passes)

    def _preempt(self, request: Request) -> None:
        request.tokens = self._rows.tokens_of(request)
        request.preemptions += 1
        self._preemptions += 1
        self._cache_output(request)
        self._free_row(request)
        self.requeue(request)

    def _retract(self) -> Retraction | None:
        """Preempts the least urgent requests until the rest can grow. One always fits alone."""
        available, preemptions = self._pool.available, self._preemptions
        while len(self._decoding_rows().growing) > self._pool.available:
            self._preempt(least_urgent(self._rows))
        if self._preemptions == preemptions:
            return None
        before, self._lookahead = self._lookahead, min(2 * self._lookahead, _MOST_LOOKAHEAD)
        possible = max(self._rows.pages_wanted(self._config.context), 1)
        return Retraction(
            self._preemptions - preemptions,
            (self._pool.available - available) * PAGE_TOKENS,
            self._rows.pages_wanted(before) / possible,
            self._rows.pages_wanted(self._lookahead) / possible,
        )

    def _cache_output(self, request: Request) -> None:
        """Adds the full pages of committed output tokens to the prefix cache, where allowed."""
        if self._config.reuse != "everything" or self._config.state_pages:
            return
        rows, row = self._rows, request.row
        stop = int(min(rows.planned[row], rows.known[row] - 1)) // PAGE_TOKENS
        first = len(request.keys)
        if stop > first:
            tokens = rows.tokens_of(request)[: stop * PAGE_TOKENS]
            sampling = request.sampling
            request.keys = prefix_keys(tokens, sampling.cache_salt, request.keys, sampling.images)
            pages = rows.table[row, first:stop]
            self._cache.publish(request.keys[first:], pages)
            self._cache.tiers.finite[pages] = True

    def _free_row(self, request: Request) -> None:
        steps_ahead = int(self._rows.last_step[request.row]) - self.committed_steps
        request.computed = int(self._rows.planned[request.row])
        pages = self._cache.leave(request, *self._rows.leave(request), request.computed)
        if steps_ahead < 0:
            self._pool.release(pages)
        else:
            self._in_flight[steps_ahead].releases.append(pages)
        self._prefills.left(request)

    def _finish(self, request: Request, reason: Literal["stop", "length"]) -> None:
        self.abort(request.id)
        self._outputs.finished.append(Finished(request.id, reason, request.preemptions))

    def _fail(self, request: Request) -> None:
        """Ends a request on NaN. Any position may be the cause, so its prefix leaves the cache."""
        if request.row >= 0:
            del self._requests[request.id]
            self._free_row(request)
            failure = Finished(request.id, "error", request.preemptions, _NOT_FINITE_MESSAGE)
            self._outputs.finished.append(failure)
        self._cache.withdraw(request)

    def _commit_prefills(self, plan: Plan, result: StepResult) -> None:
        # A request without a row has ended, or was suspended and goes on as another object.
        sample, first = plan.decoded_tokens, len(plan.sampled)
        for chunk in plan.chunks:
            request, count = chunk.request, len(chunk.scored)
            reads = slice(first, first + count)
            is_finite = not (chunk.samples and result.tokens[sample] == NOT_FINITE)
            if (not is_finite and request.sampling.max_new_tokens) or (
                count and NOT_FINITE in result.tokens[reads]
            ):
                self._fail(request)
            sample, first = sample + chunk.samples, first + count
            if request.row < 0:
                continue
            if chunk.samples and is_finite:
                table = self._rows.table[request.row, : len(request.keys)]
                self._cache.confirm(request, table, self.committed_steps)
            if count:
                request.unscored += count
                logprobs, scores = result.logprobs[reads].tobytes(), _scores(request, result, reads)
                self._outputs.prompt_logprobs.append(PromptLogprobs(request.id, logprobs, scores))
            if not request.sampling.max_new_tokens and chunk.end == request.prompt_length:
                self._finish(request, "length")

    def _settle_drafts(
        self, depth: DraftDepth, plan: Plan, result: StepResult, live: np.ndarray
    ) -> None:
        """Gives back the positions that were reserved for drafts and not taken."""
        lengths, tokens = plan.decoded_lengths, result.tokens[: plan.decoded_tokens]
        firsts = np.cumsum(lengths) - lengths
        drafted = np.add.reduceat(tokens >= REJECTED, firsts, dtype=np.int32) - 1
        accepted = np.add.reduceat(tokens > REJECTED, firsts, dtype=np.int32) - 1
        seconds = None if plan.chunks else result.busy_seconds
        depth.observe(plan.repeating, lengths - 1, accepted, seconds)
        running = live[firsts]
        rows = plan.decoded[running]
        self._rows.planned[rows] -= (lengths - 1 - accepted)[running]
        if self._pipeline:
            self._pipeline.keep(rows, running, accepted, result)
        columns = self._rows.ids[rows], drafted[running], accepted[running]
        self._outputs.verified = np.stack(columns, axis=1, dtype=np.int64).tobytes()

    def _accept(self, rows: Indices, positions: Ints, reads: Indices, result: StepResult) -> None:
        """Reports sampled tokens and ends the requests that they end.

        The arrays have an entry per token, with each row's together and in order. Python sees
        only the entries that may end a request or that carry scores.
        """
        columns, outputs = self._rows, self._outputs
        tokens = result.tokens[reads]
        failed, exhausted = tokens == NOT_FINITE, positions + 1 == columns.limit[rows]
        endings: dict[Request, Literal["stop", "length", "error"]] = {}
        kept = ~failed
        for entry in np.flatnonzero(failed | exhausted | columns.may_stop(tokens)).tolist():
            request = columns.requests[rows[entry]]
            stops = int(tokens[entry]) in request.sampling.stop_ids
            if request not in endings and (failed[entry] or stops or exhausted[entry]):
                endings[request] = "error" if failed[entry] else "stop" if stops else "length"
                later = slice(entry + 1, entry + 1 + self._config.drafts)
                kept[later] &= rows[later] != request.row
        if endings:
            rows, positions, reads, tokens = rows[kept], positions[kept], reads[kept], tokens[kept]

        columns.record(rows, positions, tokens)
        if self._repeats:
            self._repeats.record(rows, positions + 1, tokens)
        outputs.requests = columns.ids[rows].tobytes()
        outputs.tokens = tokens.tobytes()
        outputs.logprobs = result.logprobs[reads].tobytes()
        for entry in np.flatnonzero(columns.wants_scores[rows]).tolist():
            outputs.scores[entry] = _scores(columns.requests[rows[entry]], result, reads[entry])
        for request, reason in endings.items():
            if reason == "error":
                self._fail(request)
            else:
                self._finish(request, reason)


def _scores(request: Request, result: StepResult, reads: int | slice) -> bytes:
    """Packs a row of `StepOutputs.scores` for each read."""
    top, probes = request.sampling.top_logprobs, len(request.sampling.probe_ids)
    columns = (result.top_ids, top), (result.top_logprobs, top), (result.probe_logprobs, probes)
    parts = [
        values[reads, :count].view(np.int32)
        for values, count in columns
        if count and values is not None
    ]
    return np.concatenate(parts, axis=-1).tobytes() if parts else b""
