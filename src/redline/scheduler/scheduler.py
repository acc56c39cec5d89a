"""Decides what each step computes, and turns its results into outputs for the front end."""

import time
from collections import OrderedDict, deque
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from redline.scheduler.cached_prefixes import CachedPrefixes
from redline.scheduler.depth import DraftDepth
from redline.scheduler.pages import PagePool, prefix_keys
from redline.scheduler.pipeline import Pipeline
from redline.scheduler.plan import Plan, PrefillChunk, Retraction
from redline.scheduler.request import Request
from redline.scheduler.rows import Indices, Rows
from redline.scheduler.snapshots import Snapshots
from redline.spec.cost.memory import pages_for
from redline.spec.errors import RequestError
from redline.spec.messages import Finished, Load, PromptLogprobs, Started, StepOutputs
from redline.spec.sampling import Sampling
from redline.spec.step import (
    MAX_DRAFTING_ROWS,
    NOT_FINITE,
    PAGE_TOKENS,
    REJECTED,
    Admission,
    Ints,
    Snapshot,
    StepResult,
)

# Admission leaves room for every running request to generate this many more tokens. The figure
# doubles when the cache fills all the same, and falls by one with each step.
_LEAST_LOOKAHEAD = PAGE_TOKENS
_MOST_LOOKAHEAD = 4096
# A burst begins when a step with a full prefill budget leaves `_BURST_REQUESTS` waiting, and lasts
# while such steps leave any. Meanwhile only `_BURST_ROWS` rows decode in each step, in turns.
# Decoding thousands of rows would delay the burst's last first tokens by an eighth.
_BURST_REQUESTS, _BURST_ROWS = 64, 128
_NOT_FINITE_MESSAGE = "the model's logits held NaN or infinity"


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """The sizes that a scheduler works within."""

    rows: int  # the most requests that run at once
    pages: int  # at least enough for one request of `context` tokens, and its state
    context: int
    vocab: int
    chunk_tokens: int  # prompt and replayed tokens in a step; decoding comes on top
    # What the prefix cache keeps. Generated tokens may be kept only where decode's arithmetic
    # gives the same bits as prefill's.
    reuse: Literal["nothing", "prompts", "everything"]
    state_pages: int = 0  # each request holds this many for its recurrent state
    page_group: int = 1  # this many pages are shared only together; above 1 needs state pages
    drafts: int = 0  # the most draft tokens that a request verifies in a step
    stages: int = 1  # pipeline stages


class _Decoding(NamedTuple):
    """The rows that decode in the next step."""

    rows: Indices
    lengths: Ints
    growing: Indices  # the rows that need a new page
    drafts: int  # the most draft tokens to make for one row


class Scheduler:
    """Owns one DP rank's queue, running rows and KV cache pages, and serves in order of arrival.

    `Replica` calls `plan` to get a step, and `commit` with its result. Several steps may be in
    flight, and they must run and be committed in the order in which they were planned. A page is
    freed only once every step that uses it has been committed.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._pool = PagePool(config.pages)
        state = config.state_pages
        self._rows = Rows(config.rows, config.pages, config.context, config.vocab, state)
        self._snapshots = Snapshots(self._pool, state)
        self.prefixes = CachedPrefixes(self._pool, self._snapshots, config.page_group)
        self._depth = DraftDepth(config.drafts) if config.drafts else None
        self._pipeline = None
        if config.stages > 1:
            self._pipeline = Pipeline(self._rows, config.stages, config.drafts)
        self._requests: dict[int, Request] = {}
        self._queue: OrderedDict[int, Request] = OrderedDict()
        self._queued_tokens = 0
        self._prefilling: Request | None = None  # holds a row, and has more chunks to come
        self._in_burst = False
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
        """The prompt and replay tokens that no step has taken yet, not counting prefix hits."""
        request = self._prefilling
        unplanned = len(request.tokens) - int(self._rows.planned[request.row]) if request else 0
        return self._queued_tokens + unplanned

    @property
    def should_plan_late(self) -> bool:
        """Whether to wait for the step in flight before planning the next one.

        When a step admits more requests than it decodes, more are probably arriving. Waiting lets
        their prompts share one forward pass. There is no wait if a full chunk is already queued.
        """
        if not self._in_flight or self.pending_tokens >= self._config.chunk_tokens:
            return False
        return len(self._in_flight[-1].admissions) > len(self._in_flight[-1].decoded)

    def load(self) -> Load:
        return Load(
            running=len(self._rows.requests),
            queued=len(self._queue),
            used_tokens=(self._pool.size - self._pool.available) * PAGE_TOKENS,
            preemptions=self._preemptions,
            steps=self.committed_steps,
            graphed_steps=self._graphed_steps,
            queued_tokens=self._queued_tokens,
        )

    def would_admit(self, requests: int, pages: int) -> bool:
        """Whether so many more requests, which take so many pages in all, would start at once."""
        spare = self._pool.available - self._rows.pages_wanted(self._lookahead)
        rows = self._config.rows - len(self._rows.requests)
        return not self._queue and requests <= rows and pages <= spare

    def submit(self, id: int, prompt: Ints, sampling: Sampling) -> None:
        """Raises RequestError for a request that could never finish."""
        length = len(prompt)
        unscored = min(sampling.prompt_logprobs_from or length, length)
        request = Request(id, prompt, length, sampling, [], unscored, time.monotonic())
        if not length:
            raise RequestError("prompt", "is empty")
        if request.limit > self._config.context:
            raise RequestError(
                "max_new_tokens",
                f"{sampling.max_new_tokens} after a prompt of {length} tokens "
                f"exceeds the context length of {self._config.context}",
            )
        if self._config.reuse != "nothing":
            request.keys = self.prefixes.keys_of(prompt, sampling.cache_salt)
        self._requests[id] = request
        self._enqueue(request)

    def abort(self, id: int) -> None:
        request = self._requests.pop(id, None)
        if request is None:
            return
        if request.row < 0:
            self._dequeue(request)
        else:
            self._cache_output(request)
            self._free_row(request)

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
        """Puts a preempted request at the head of the queue."""
        self._requests[request.id] = request
        self._enqueue(request)
        self._queue.move_to_end(request.id, last=False)

    def flush(self) -> bool:
        """Empties the prefix cache, unless requests remain."""
        if not self._requests:
            self._pool.withdraw_all()
        return not self._requests

    def plan(self) -> Plan | None:
        """The next step, or None if there is nothing to do before the next commit or request."""
        rows = self._rows
        decoded, lengths, growing, drafts = self._decoding_rows(drafting=True)
        retraction = None
        if len(growing) > self._pool.available:  # drafts are never worth a preemption
            decoded, lengths, growing, drafts = self._decoding_rows()
        if len(growing) > self._pool.available:
            # The steps in flight may free pages. Once they are in, a preempted request loses no
            # token and its pages can be used at once.
            if self._in_flight:
                return None
            retraction = self._preempt()
            decoded, lengths, growing, drafts = self._decoding_rows()

        plan = Plan(self._planned_steps, decoded, rows.planned[decoded], lengths)
        plan.retraction = retraction
        if len(growing):
            plan.new_pages.append(rows.append_pages(growing, self._pool.take(len(growing))))
        rows.planned[decoded] += lengths
        rows.last_step[decoded] = plan.number
        full = self._plan_prefills(plan) < PAGE_TOKENS
        self._in_burst = full and len(self._queue) >= (1 if self._in_burst else _BURST_REQUESTS)
        if not len(decoded) and not plan.chunks:
            return None
        plan.seal(rows.epoch)
        if self._pipeline:
            self._pipeline.add_decode_tokens(plan, drafts)
        if rows.masked_count:
            plan.mark_masked(rows.masked, rows.ids)
        self._in_flight.append(plan)
        self._pool.step = self._planned_steps = plan.number + 1
        self._lookahead = max(self._lookahead - 1, _LEAST_LOOKAHEAD)
        return plan

    def commit(self, result: StepResult) -> StepOutputs:
        """Applies the result of the oldest step in flight. The caller fills in the load."""
        plan = self._in_flight.popleft()
        self._graphed_steps += result.graphed
        for pages in plan.releases:
            self._pool.release(pages)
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

    def _enqueue(self, request: Request) -> None:
        self._queue[request.id] = request
        self._queued_tokens += len(request.tokens)

    def _dequeue(self, request: Request) -> None:
        del self._queue[request.id]
        self._queued_tokens -= len(request.tokens)

    def _decoding_rows(self, *, drafting: bool = False) -> _Decoding:
        rows, pipeline = self._rows, self._pipeline
        decoded = np.flatnonzero(rows.decoding & (rows.planned < rows.limit))
        if pipeline:
            decoded = pipeline.next_batch(decoded, self._in_flight)
        drafting &= 0 < len(decoded) <= MAX_DRAFTING_ROWS
        if self._in_burst:
            decoded = rows.longest_waiting(decoded, _BURST_ROWS)
        drafts = self._depth.choose(len(decoded)) if drafting and self._depth else 0
        planned = rows.planned[decoded]
        limits = rows.limit[decoded]
        made = pipeline.drafted(decoded) if pipeline and drafting else drafts
        lengths = np.minimum(limits - planned, 1 + made)
        if rows.masked_count:
            lengths[rows.paced[decoded]] = 1
        reach = planned + lengths
        if pipeline and drafts:  # its last stage drafts for the next step at the end of this one
            reach = np.minimum(reach + 1 + drafts, limits)
        growing = decoded[reach > rows.page_count[decoded] * PAGE_TOKENS]
        return _Decoding(decoded, lengths, growing, drafts)

    def _preempt(self) -> Retraction:
        """Preempts the newest requests until the rest can grow. The oldest always fits alone."""
        available, preemptions = self._pool.available, self._preemptions
        while len(self._decoding_rows().growing) > self._pool.available:
            request = next(reversed(self._rows.requests.values()))
            request.tokens = self._rows.tokens_of(request)
            request.preemptions += 1
            self._preemptions += 1
            self._cache_output(request)
            self._free_row(request)
            self.requeue(request)
        before, self._lookahead = self._lookahead, min(2 * self._lookahead, _MOST_LOOKAHEAD)
        possible = max(self._rows.pages_wanted(self._config.context), 1)
        return Retraction(
            self._preemptions - preemptions,
            (self._pool.available - available) * PAGE_TOKENS,
            self._rows.pages_wanted(before) / possible,
            self._rows.pages_wanted(self._lookahead) / possible,
        )

    def _plan_prefills(self, plan: Plan) -> int:
        """Plans chunks until a request does not fit whole. Returns the unused token budget."""
        if not self._prefilling and (not self._queue or self._rows.full):
            return self._config.chunk_tokens
        budget, reserved = self._config.chunk_tokens, self._rows.pages_wanted(self._lookahead)
        if self._prefilling:
            budget -= self._plan_chunk(plan, self._prefilling, budget, reserved)
        while budget and self._queue and not self._prefilling and not self._rows.full:
            request = next(iter(self._queue.values()))
            hit = self._pool.match(islice(request.keys, request.reusable_tokens // PAGE_TOKENS))
            cached = matched = len(hit) * PAGE_TOKENS
            restored: list[int] = []
            if self._snapshots.size:
                cached, restored = self._snapshots.deepest(request.keys, matched)
                del hit[cached // PAGE_TOKENS :]
                if any(np.isin(each.pages, restored).any() for each in plan.snapshots):
                    break  # this step writes that snapshot, so only the next can restore it
                # Snapshots are due where the prompt leaves a cached prefix, and near its end.
                grid = self._config.page_group * PAGE_TOKENS
                due = {tokens // grid * grid for tokens in (matched, request.prompt_length - 1)}
                request.snapshots_due = tuple(due) if request.keys else ()
            reach = pages_for(min(len(request.tokens) + self._lookahead, request.limit))
            needed = reach - len(hit) + self._pool.count_idle(hit) + self._snapshots.size
            if (
                reserved + needed > self._pool.available
                or _chunk_end(request, cached, budget) == cached
            ):
                break
            reserved += reach - pages_for(len(request.tokens))
            self._admit(plan, request, hit, np.array(restored, np.int32))
            budget -= self._plan_chunk(plan, request, budget, reserved)
        return budget

    def _admit(self, plan: Plan, request: Request, hit: list[int], restored: Ints) -> None:
        """Allocates pages for all its known tokens, so that only decoding can run out of them."""
        self._dequeue(request)
        self._pool.share(hit)
        count, cached = pages_for(len(request.tokens)), len(hit) * PAGE_TOKENS
        if len(restored):
            self._pool.share(restored.tolist())
            self._pool.release(restored)  # this makes the snapshot the most recently used
            request.snapshots_seen += (cached,)
        entries = np.empty((count, 3), np.int32)
        entries[:, 2] = [*hit, *self._pool.take(count - len(hit)).tolist()]
        state = self._pool.take(self._snapshots.size)
        self._rows.enter(request, entries[:, 2], state, cached)
        if self._pipeline:
            self._pipeline.enter(request.row)
        entries[:, 0], entries[:, 1] = request.row, np.arange(count)
        plan.new_pages.append(entries)
        plan.admissions.append(
            Admission(request.row, request.prompt_length, request.sampling, state, restored)
        )
        plan.cached_tokens += cached
        if not request.preemptions:
            waited = time.monotonic() - request.arrived
            self._outputs.started.append(Started(request.id, cached, waited))

    def _plan_chunk(self, plan: Plan, request: Request, budget: int, reserved: int) -> int:
        """Plans as many of the request's known tokens as the budget allows; returns how many."""
        rows, row = self._rows, request.row
        start = int(rows.planned[row])
        end = _chunk_end(request, start, budget)
        whole = end == len(request.tokens)
        samples = whole and request.sampling.max_new_tokens > 0
        scored = range(max(start, request.unscored - 1), min(end, request.prompt_length - 1))
        plan.chunks.append(PrefillChunk(request, row, start, end, scored, samples))
        rows.planned[row], rows.last_step[row], rows.decoding[row] = end, plan.number, samples
        self._prefilling = None if whole else request
        # These pages are written before anything that is planned from now on attends, even in
        # this same step. So requests that arrive together compute their common prefix once.
        self._publish(request, start // PAGE_TOKENS, end // PAGE_TOKENS)
        for tokens in request.snapshots_due:
            affordable = reserved + self._snapshots.size <= self._pool.available
            if (
                start < tokens <= end
                and affordable
                and not self._snapshots.find(request.keys, tokens)
            ):
                pages = self._snapshots.take(request, tokens)
                plan.snapshots.append(Snapshot(row, tokens, pages))
                plan.releases.append(pages)
        return end - start

    def _publish(self, request: Request, first: int, stop: int) -> None:
        group = self._config.page_group
        first, stop = first - first % group, stop - stop % group
        if keys := request.keys[first:stop]:
            self._pool.publish(keys, self._rows.table[request.row, first : first + len(keys)])

    def _cache_output(self, request: Request) -> None:
        """Adds the full pages of committed output tokens to the prefix cache, where allowed."""
        if self._config.reuse != "everything" or self._snapshots.size:
            return
        rows, row = self._rows, request.row
        stop = int(min(rows.planned[row], rows.known[row] - 1)) // PAGE_TOKENS
        first = len(request.keys)
        if stop > first:
            tokens = rows.tokens_of(request)[: stop * PAGE_TOKENS]
            request.keys = prefix_keys(tokens, request.sampling.cache_salt, request.keys)
            self._publish(request, first, stop)

    def _free_row(self, request: Request) -> None:
        steps_ahead = int(self._rows.last_step[request.row]) - self.committed_steps
        pages = self._rows.leave(request)
        if steps_ahead < 0:
            self._pool.release(pages)
        else:
            self._in_flight[steps_ahead].releases.append(pages)
        if self._prefilling is request:
            self._prefilling = None

    def _finish(self, request: Request, reason: Literal["stop", "length"]) -> None:
        self.abort(request.id)
        self._outputs.finished.append(Finished(request.id, reason, request.preemptions))

    def _fail(self, request: Request) -> None:
        """Ends a request on NaN. Any position may be the cause, so its prefix leaves the cache."""
        self._pool.withdraw(request.keys)
        self._snapshots.withdraw(request)
        if request.row >= 0:
            del self._requests[request.id]
            self._free_row(request)
            failure = Finished(request.id, "error", request.preemptions, _NOT_FINITE_MESSAGE)
            self._outputs.finished.append(failure)

    def _commit_prefills(self, plan: Plan, result: StepResult) -> None:
        # A request without a row has ended, or was suspended and goes on as another object.
        sample, first = plan.decoded_tokens, len(plan.sampled)
        for chunk in plan.chunks:
            request, count = chunk.request, len(chunk.scored)
            reads = slice(first, first + count)
            if (chunk.samples and result.tokens[sample] == NOT_FINITE) or (
                count and NOT_FINITE in result.tokens[reads]
            ):
                self._fail(request)
            sample, first = sample + chunk.samples, first + count
            if request.row < 0:
                continue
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
        depth.observe(drafted, accepted, None if plan.chunks else result.busy_seconds)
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


def _chunk_end(request: Request, start: int, budget: int) -> int:
    """The position at which a chunk ends. Inside the prompt, that is a page boundary."""
    end = min(start + budget, len(request.tokens))
    return end if end >= request.prompt_length else end // PAGE_TOKENS * PAGE_TOKENS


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
