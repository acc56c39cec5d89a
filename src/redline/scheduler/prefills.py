"""Chooses whose prompt tokens a step computes, and admits requests to rows."""

import time
from collections.abc import Callable
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

import numpy as np

from redline.scheduler.cache.prefix_cache import Hit, PrefixCache
from redline.scheduler.chunks import ChunkBudget, ChunkTimer
from redline.scheduler.config import SchedulerConfig
from redline.scheduler.encoder_cache import EncoderCache
from redline.scheduler.pixels import PixelStore
from redline.scheduler.plan import Plan, PrefillChunk
from redline.scheduler.queue import WaitingQueue, age_of
from redline.scheduler.request import Request
from redline.scheduler.rows import Rows
from redline.spec.cost.memory import pages_for
from redline.spec.messages import Started
from redline.spec.step import PAGE_TOKENS, Admission, Snapshot

# The oldest request is admitted next once others have taken as many pages as it needs, or at least
# this many, or once so many requests have overtaken it.
_LEAST_OVERTAKING_PAGES, _MOST_OVERTAKERS = 8, 16
# Once it has a row, it goes first after this many steps in which others did.
_MOST_PASSED_STEPS = 3
# A call gives up a row if it has over a quarter of them, and over four times the other call's.
_CROWD_SHARE = 4
# A request waits for the disk this long, plus twice the time in which it could compute the pages.
_DISK_SECONDS = 2.0


class _Outcome(Enum):
    PLANNED = auto()  # it got a chunk, or another request got one that it will share
    FETCHING = auto()  # it has left the queue until its pages are on the device
    NO_ROOM = auto()  # it needs a row or pages that running requests hold
    NOT_NOW = auto()  # it needs a later step: one with budget, or after a copy


_SERVED = _Outcome.PLANNED, _Outcome.FETCHING


class _Needs(NamedTuple):
    """The new pages that a request needs to start."""

    own: int  # for its known tokens and its state
    growth: int  # reserved for the tokens that it generates next
    snapshot: int


class PrefillPlanner:
    """Owns the waiting queue and the requests that have more chunks to come, for the scheduler.

    A step's budget goes to them in the policy's order. So that none starves, only a limited number
    may overtake the oldest, which then gets at least every fourth step.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        rows: Rows,
        cache: PrefixCache,
        on_start: Callable[[Started], None],
        pixels: PixelStore | None = None,
    ) -> None:
        self._config, self._rows, self._cache, self._on_start = config, rows, cache, on_start
        self.queue = WaitingQueue(config.policy, self._expected_hit)
        self.timer = ChunkTimer(config)
        self.images = EncoderCache(
            config.encoder_blocks, config.chunk_tokens, pixels or PixelStore()
        )
        self.victim: Request | None = None  # a running request that should make room for another
        self._prefilling: list[Request] = []
        self._favoured: Request | None = None  # the request that the victim makes room for
        self._was_blocked = False  # the last plan left a request waiting for room
        self._oldest: Request | None = None
        self._passed_steps = 0  # consecutive steps in which the oldest got few tokens or none
        self._overtaken = 0.0  # others' admissions raise it, and at 1 the oldest is admitted next
        # These hold while one step is planned.
        self._lookahead = self._reserved = 0

    @property
    def pending_tokens(self) -> int:
        planned = self._rows.planned
        return (
            self.queue.tokens
            - self.queue.cached_tokens
            + sum(len(r.tokens) - int(planned[r.row]) for r in self._prefilling)
        )

    def is_long(self, plan: Plan) -> bool:
        """Whether a step is too long to run beside streams, and leaves a prompt unfinished."""
        return bool(self._prefilling) and plan.work > self.timer.allowed_work(streams=True)

    def left(self, request: Request) -> None:
        """The request has given up its row."""
        running = self.queue.running
        running[request.call] -= 1
        if not running[request.call]:
            del running[request.call]
        if request in self._prefilling:
            self._prefilling.remove(request)
        if request is self.victim:
            self.victim = None

    def plan(self, plan: Plan, lookahead: int, streams: bool) -> None:
        """Adds chunks to the plan. Admission leaves each row room for `lookahead` tokens."""
        if not (self._prefilling or self.queue.size):
            return
        cache, rows = self._cache, self._rows
        budget = ChunkBudget(
            self.timer, self._config.chunk_tokens, cache.grid, streams, len(plan.decoded)
        )
        self._lookahead = lookahead
        self.images.begin_step()
        self._reserved = rows.pages_wanted(lookahead) + cache.fetches.reserved
        oldest, is_admitting = self._find_oldest(), True
        if favoured := self._find_favoured():
            outcome = self._serve(plan, budget, favoured)
            is_admitting = outcome in _SERVED
            self.victim = self._victim_for(favoured) if outcome is _Outcome.NO_ROOM else None
        elif oldest:
            if oldest.row < 0 and self._overtaken >= 1:
                is_admitting = self._serve(plan, budget, oldest) in _SERVED
                if is_admitting:  # if it still waits, that is for a prefix that it shares
                    self._overtaken = 0.0
            elif oldest.row >= 0 and self._passed_steps >= _MOST_PASSED_STEPS:
                self._serve(plan, budget, oldest)
        self._was_blocked = not is_admitting

        ranked = sorted(
            ((self.queue.rank(r, int(rows.planned[r.row])), r) for r in self._prefilling),
            key=lambda each: each[0],
            reverse=True,
        )
        while not budget.is_spent:
            best = self.queue.best() if is_admitting else None
            if ranked and not (best and best[0] < ranked[-1][0]):
                self._serve(plan, budget, ranked.pop()[1])
            elif best:
                outcome = self._serve(plan, budget, best[1])
                is_admitting = outcome in _SERVED
                self._was_blocked |= outcome is _Outcome.NO_ROOM
            else:
                break
        plan.work = budget.work
        self._count_passing(plan, budget)

    def _expected_hit(self, request: Request) -> int:
        """The length of a waiting request's cached prefix."""
        hit = self._cache.hit_for(request)
        if hit.tokens and self.queue.size > 1:  # it may have to wait for the others
            self._cache.renew(request, hit)
        return hit.tokens

    def _find_oldest(self) -> Request | None:
        waiting = self.queue.oldest()
        oldest = min([*self._prefilling, *filter(None, [waiting])], key=age_of, default=None)
        if oldest is not self._oldest:
            self._oldest, self._passed_steps, self._overtaken = oldest, 0, 0.0
        return oldest

    def _count_overtaking(self, request: Request, pages: int) -> None:
        if (oldest := self._oldest) and request is not oldest:
            own = max(pages_for(len(oldest.tokens)), _LEAST_OVERTAKING_PAGES)
            self._overtaken += max(pages / own, 1 / _MOST_OVERTAKERS)

    def _count_passing(self, plan: Plan, budget: ChunkBudget) -> None:
        own = sum(c.end - c.start for c in plan.chunks if c.request is self._oldest)
        if own * (1 + _MOST_PASSED_STEPS) >= budget.tokens > 0:
            self._passed_steps = 0
        elif budget.tokens:
            self._passed_steps += 1

    def _find_favoured(self) -> Request | None:
        """A waiting request that may preempt a running one. It stays first until it starts."""
        best, favoured, calls = self.queue.best(), self._favoured, self.queue.running
        if not best:
            favoured = None
        elif not (favoured and favoured in self.queue and _is_urgent(favoured, best[1])):
            claimants = [best[1]] if self._was_blocked else []
            if claimants and len(calls) < len(self._rows.requests):
                [(largest, _)] = calls.most_common(1)
                others = (each for each in self.queue.firsts() if each.call != largest)
                claimants += (each for each in islice(others, 1) if _is_urgent(each, best[1]))
            favoured = next(filter(self._victim_for, claimants), None)
        self._favoured = favoured
        return favoured

    def _victim_for(self, request: Request) -> Request | None:
        """The newest running request of a much lower priority, or of a call that crowds it out."""
        running, calls = self._rows.requests.values(), self.queue.running
        threshold, priority = self._config.preemption_threshold, request.sampling.priority
        if threshold is not None and running:
            lowest = least_urgent(self._rows)
            if priority - lowest.sampling.priority > threshold:
                return lowest
        if self._config.policy == "fcfs" or len(calls) == len(running):
            return None
        [(call, count)] = calls.most_common(1)
        least = _CROWD_SHARE * calls[request.call] + (2 if self._rows.full else 3)
        if count < least or _CROWD_SHARE * count <= len(running):
            return None
        newest = next(each for each in reversed(running) if each.call == call)
        return newest if _is_urgent(request, newest) else None

    def _serve(self, plan: Plan, budget: ChunkBudget, request: Request) -> _Outcome:
        if request.row >= 0:
            return self._continue(plan, budget, request)
        cache, rows = self._cache, self._rows
        if rows.full:
            return _Outcome.NO_ROOM
        hit = cache.hit_for(request)
        if leader := self._leader_of(request, hit):
            cache.expect_fork(leader, request)
            return self._continue(plan, budget, leader)
        if hit.missing and cache.fetches.join(request, hit.missing):
            self.queue.remove(request)
            return _Outcome.FETCHING
        if hit.missing and len(rows.requests) + len(cache.fetches.active) >= self._config.rows:
            return _Outcome.NOT_NOW  # its pages would come before a row is free for it
        if (needs := self._pages_needed(request, hit)) is None:
            return _Outcome.NOT_NOW if cache.is_moving_pages else _Outcome.NO_ROOM
        if not cache.make_room(request, hit, self._reserved + sum(needs)):
            return _Outcome.NOT_NOW
        if hit.missing:
            return self._fetch(request, hit, sum(needs))
        end = self._chunk_end(budget, request, hit.tokens)
        if end == hit.tokens or cache.is_being_written(hit):
            return _Outcome.NOT_NOW
        self._reserved += needs.growth
        self._admit(plan, request, hit, bool(needs.snapshot))
        return self._continue(plan, budget, request)

    def _chunk_end(self, budget: ChunkBudget, request: Request, start: int) -> int:
        end = budget.end_of(start, request.prompt_length, len(request.tokens))
        return self.images.reach(request, start, end) if request.sampling.images else end

    def _pages_needed(self, request: Request, hit: Hit) -> _Needs | None:
        """None if the device has too few that are not held or reserved."""
        cache, known = self._cache, pages_for(len(request.tokens))
        reach = pages_for(min(len(request.tokens) + self._lookahead, request.limit))
        # Without a snapshot, the next turn would compute all of this one again. So a long prompt
        # waits until there is room for that too, unless it is alone.
        snapshot = cache.state_pages * bool(request.keys and known >= cache.state_pages)
        needs = _Needs(known - len(hit.pages) + cache.state_pages, reach - known, snapshot)
        room = cache.device.available - self._reserved - cache.device.count_idle(hit.pages)
        is_alone = not (self._rows.requests or cache.fetches.active or cache.is_moving_pages)
        if sum(needs) > room and is_alone:
            needs = needs._replace(snapshot=0)
        return needs if sum(needs) <= room else None

    def _leader_of(self, request: Request, hit: Hit) -> Request | None:
        """A running request whose next page is one that this one lacks and could reuse."""
        shareable = min(len(request.keys), request.reusable_tokens // PAGE_TOKENS)
        for other in self._prefilling:
            page = int(self._rows.planned[other.row]) // PAGE_TOKENS
            is_wanted = hit.tokens // PAGE_TOKENS <= page < shareable
            if is_wanted and other.keys[page : page + 1] == [request.keys[page]]:
                return other
        return None

    def _fetch(self, request: Request, hit: Hit, needed: int) -> _Outcome:
        start = max(hit.tokens - len(hit.missing) * PAGE_TOKENS, 0)
        if self._cache.state_pages:  # without its snapshot, the whole prefix may be computed again
            start = 0
        patience = _DISK_SECONDS + 2 * self.timer.seconds(start, hit.tokens)
        rest = max(needed - len(hit.missing), 0)
        self._cache.fetch(request, hit, rest, patience)
        self.queue.remove(request)
        self._reserved += rest
        self._count_overtaking(request, len(hit.missing))
        return _Outcome.FETCHING

    def _admit(self, plan: Plan, request: Request, hit: Hit, spare: bool) -> None:
        """Allocates pages for all its known tokens, so that only decoding can run out of them."""
        count = pages_for(len(request.tokens))
        table, state = self._cache.admit(request, hit, count, spare)
        self._rows.enter(request, table, state, hit.tokens)
        request.has_fetched = False
        self._prefilling.append(request)
        self.queue.running[request.call] += 1
        self._count_overtaking(request, count)
        entries = np.empty((count, 3), np.int32)
        entries[:, 0], entries[:, 1], entries[:, 2] = request.row, np.arange(count), table
        plan.new_pages.append(entries)
        restored = np.array(hit.snapshot, np.int32)
        plan.admissions.append(
            Admission(request.row, request.prompt_length, request.sampling, state, restored)
        )
        plan.cached_tokens += hit.tokens
        if not request.preemptions:
            waited = time.monotonic() - request.arrived
            self._on_start(Started(request.id, hit.tokens, waited, *request.use.from_tiers))

    def _continue(self, plan: Plan, budget: ChunkBudget, request: Request) -> _Outcome:
        """Plans as many of the request's known tokens as the budget allows, once in a step."""
        rows, row, cache = self._rows, request.row, self._cache
        start, length = int(rows.planned[row]), len(request.tokens)
        has_chunk = start > request.use.cached and rows.last_step[row] == plan.number
        if has_chunk or (end := self._chunk_end(budget, request, start)) == start:
            return _Outcome.NOT_NOW
        if request.sampling.images:
            self.images.add(plan, request, start, end)
        decodes = end == length and request.sampling.max_new_tokens > 0
        # A request for no tokens samples one all the same, if only that lets its pages be saved.
        samples = decodes or (end == length and bool(request.keys and cache.tiers.host.size))
        scored = range(max(start, request.unscored - 1), min(end, request.prompt_length - 1))
        plan.chunks.append(PrefillChunk(request, row, start, end, scored, samples))
        rows.planned[row], rows.last_step[row], rows.decoding[row] = end, plan.number, decodes
        budget.spend(start, end, end == length)
        if end == length:
            self._prefilling.remove(request)
        # These pages are written before anything that is planned from now on attends, even in
        # this same step. So requests that arrive together compute their common prefix once.
        first, stop = (at // cache.grid * cache.grid // PAGE_TOKENS for at in (start, end))
        if keys := request.keys[first:stop]:
            cache.publish(keys, rows.table[row, first : first + len(keys)], plan.number + 1)
        for tokens, pages in cache.take_snapshots(request, start, end, self._reserved):
            plan.snapshots.append(Snapshot(row, tokens, pages))
            plan.releases.append(pages)
        if request in self.queue:  # only now, so that the next of its call finds these pages
            self.queue.remove(request)
        elif end == length:
            self.queue.rank_again(request.call)
        return _Outcome.PLANNED


def least_urgent(rows: Rows) -> Request:
    """The newest of the running requests with the lowest priority."""
    return min(reversed(rows.requests.values()), key=lambda request: request.sampling.priority)


def _is_urgent(request: Request, other: Request) -> bool:
    """Whether the request's priority is at least the other's."""
    return request.sampling.priority >= other.sampling.priority
