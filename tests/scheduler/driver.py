"""Steps a scheduler and a fake worker by hand, and audits the pages after every move."""

import random
from collections import deque

import numpy as np

from redline.scheduler.cache.pages import Worth
from redline.scheduler.config import SchedulerConfig
from redline.scheduler.scheduler import Scheduler
from redline.spec.copies import CopyKind, TierContents
from redline.spec.sampling import Sampling
from redline.spec.step import PAGE_TOKENS
from tests.scheduler.simulation import (
    POISON,
    VOCAB,
    FakeCopier,
    FakeWorker,
    Transcript,
    plain_answer,
)


def random_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, POISON, length).tolist()


class Driver(Transcript):
    def __init__(
        self,
        *,
        rows=8,
        pages=64,
        context=None,
        chunk=128,
        reuse="prompts",
        depth=2,
        state=0,
        drafts=0,
        group=1,
        host=0,
        disk=0,
        files=None,
        **policies,
    ):
        super().__init__()
        context = context or (pages - state) * PAGE_TOKENS
        sizes = {"rows": rows, "pages": pages, "context": context}
        config = SchedulerConfig(
            **sizes,
            vocab=VOCAB,
            chunk_tokens=chunk,
            reuse=reuse,
            state_pages=state,
            page_group=group,
            drafts=drafts,
            tiers=TierContents(host, disk, list(files or ())),
            **{"copy_pages": 3} | policies,
        )
        self.scheduler = Scheduler(config)
        self.same_arithmetic = reuse == "everything"
        self.worker = FakeWorker(
            **sizes, step_tokens=chunk + rows * (1 + drafts), same_arithmetic=self.same_arithmetic
        )
        self.depth, self.submitted, self.pages_in_flight = depth, [], deque()
        self.copier, self.rng, self.now = FakeCopier(self.worker.layers, host), random.Random(0), 0
        self.copier.files |= files or {}
        self.scheduler._cache.fetches.clock = lambda: self.now

    def submit(self, prompt, call=None, **sampling):
        request, parameters = len(self.submitted), Sampling(**sampling)
        self.scheduler.submit(request, np.array(prompt, np.int32), parameters, call)
        self.submitted.append((prompt, parameters))
        return request

    def abort(self, request):
        self.scheduler.abort(request)
        self.aborted.add(request)
        self.audit()

    def move(self):
        """Plans a step if there is room for one, or else commits one. Copies end at random."""
        scheduler, copier = self.scheduler, self.copier
        while copier.endable() and self.rng.random() < 0.4:
            self.end_copy()
        if len(self.worker.queue) < self.depth and (plan := scheduler.plan()):
            self.worker.submit(plan.step)
            self.pages_in_flight.append(self._pages_of(plan.step.rows.tolist()))
        elif self.worker.queue:
            self.apply(scheduler.commit(self.worker.collect()))
            self.pages_in_flight.popleft()
        elif copier.endable():
            self.end_copy()
        else:
            assert scheduler.idle or scheduler.is_copying, "requests remain, but nothing can run"
            self.now += 1
            assert self.now < 10_000, "requests wait for copies that never start"
        for copy in scheduler.copies():
            copier.start(copy)
        self.audit()

    def end_copy(self):
        self.scheduler.copied(self.copier.end(self.rng.choice(self.copier.endable())))

    def run(self):
        while not self.scheduler.idle or self.copier.endable():
            self.move()
        load = self.scheduler.load()
        assert (load.running, load.queued, load.used_tokens) == (0, 0, 0)
        assert self.scheduler.pending_tokens == 0
        assert not any(pool.idle_at(Worth.RUNNING) for pool in self.scheduler._cache.tiers.pools)

    def check(self):
        """Runs to the end, then compares every request with its plain answer."""
        self.run()
        for request, (prompt, sampling) in enumerate(self.submitted):
            expected = plain_answer(prompt, sampling, self.same_arithmetic)
            if request not in self.aborted and expected.reason != "error":
                assert self.answers[request] == expected
            elif answer := self.answers.get(request):
                assert request in self.aborted or answer.reason == "error"
                for name in ("prompt_logprobs", "prompt_scores", "tokens", "logprobs", "scores"):
                    part = getattr(answer, name)
                    assert part == getattr(expected, name)[: len(part)]

    def computed_tokens(self):
        return sum(len(step.token_ids) for step in self.worker.steps)

    def audit(self):
        scheduler, tiers = self.scheduler, self.scheduler._cache.tiers
        copies = [copy for copy, _ in self.copier.running]
        copies += [copy for _, copy in tiers.copies._unsent]
        held = [plan_pages for plan in scheduler._in_flight for plan_pages in plan.releases]
        for request in scheduler._rows.requests.values():
            held += request.use.spare, request.use.unconfirmed
        held += [fetch.held for fetch in scheduler._cache.fetches.active]
        held += [self._pages_of(scheduler._rows.requests), *(c.device_pages for c in copies)]
        _audit_pool(tiers.device, held)
        assert all(tiers.device.holders[pages].all() for pages in self.pages_in_flight)
        if tiers.host.size:
            _audit_pool(tiers.host, [copy.host_pages for copy in copies])
            _audit_pool(tiers.disk, None)
            on_disk = (CopyKind.READ, CopyKind.WRITE)
            assert tiers.disk.holders.sum() == sum(len(c.keys) for c in copies if c.kind in on_disk)

    def _pages_of(self, rows):
        columns = self.scheduler._rows
        tables = (
            [*columns.table[row, : columns.page_count[row]], *columns.state[row]] for row in rows
        )
        return [int(page) for table in tables for page in table]


def _audit_pool(pool, held):
    """Each page is free, idle, or held once for each of the lists in `held` that has it."""
    if held is not None:
        pages = np.concatenate([[], *held]).astype(int)
        assert pool.holders.tolist() == np.bincount(pages, minlength=pool.size).tolist()
    idle = [page for queue in pool._idle for page in queue]
    free = [*pool._free, *range(pool._unused, pool.size)]
    assert sorted([*np.flatnonzero(pool.holders).tolist(), *free, *idle]) == list(range(pool.size))
    assert all((pool.worth[list(queue)] == worth).all() for worth, queue in enumerate(pool._idle))
    assert {page: key for key, page in pool.page_of.items()} == pool.key_of
    assert set(idle) <= set(pool.key_of) and set(pool.key_of).isdisjoint(free)
    assert pool.holders[list(pool.incoming.values())].all()
