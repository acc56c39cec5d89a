"""Steps a scheduler and a fake worker by hand, and audits the pages after every move."""

from collections import deque

import numpy as np

from redline.scheduler.scheduler import Scheduler, SchedulerConfig
from redline.spec.sampling import Sampling
from redline.spec.step import PAGE_TOKENS
from tests.scheduler.simulation import POISON, VOCAB, FakeWorker, Transcript, plain_answer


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
        )
        self.scheduler = Scheduler(config)
        self.same_arithmetic = reuse == "everything"
        self.worker = FakeWorker(
            **sizes, step_tokens=chunk + rows * (1 + drafts), same_arithmetic=self.same_arithmetic
        )
        self.depth, self.submitted, self.pages_in_flight = depth, [], deque()

    def submit(self, prompt, **sampling):
        request, parameters = len(self.submitted), Sampling(**sampling)
        self.scheduler.submit(request, np.array(prompt, np.int32), parameters)
        self.submitted.append((prompt, parameters))
        return request

    def abort(self, request):
        self.scheduler.abort(request)
        self.aborted.add(request)
        self.audit()

    def move(self):
        """Plans a step if there is room for one, or else commits one."""
        if len(self.worker.queue) < self.depth and (plan := self.scheduler.plan()):
            self.worker.submit(plan.step)
            self.pages_in_flight.append(self._pages_of(plan.step.rows.tolist()))
        elif self.worker.queue:
            self.apply(self.scheduler.commit(self.worker.collect()))
            self.pages_in_flight.popleft()
        else:
            assert self.scheduler.idle, "requests remain, but nothing can run"
        self.audit()

    def run(self):
        while not self.scheduler.idle:
            self.move()
        load = self.scheduler.load()
        assert (load.running, load.queued, load.used_tokens) == (0, 0, 0)
        assert self.scheduler.pending_tokens == 0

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
        pool = self.scheduler._pool
        held = self._pages_of(self.scheduler._rows.requests)
        for plan in self.scheduler._in_flight:
            held += [page for pages in plan.releases for page in pages.tolist()]
        assert pool.holders.tolist() == np.bincount(held, minlength=pool.size).tolist()
        assert sorted([*set(held), *pool._free, *pool._idle]) == list(range(pool.size))
        assert all(pool.holders[pages].all() for pages in self.pages_in_flight)
        assert {page: key for key, page in pool._page_of.items()} == pool._key_of
        assert set(pool._idle) <= set(pool._key_of) and set(pool._key_of).isdisjoint(pool._free)

    def _pages_of(self, rows):
        columns = self.scheduler._rows
        tables = (
            [*columns.table[row, : columns.page_count[row]], *columns.state[row]] for row in rows
        )
        return [int(page) for table in tables for page in table]
