"""The scheduler under any order of events, against a model that has no pages and no steps.

After every move the driver accounts for each page, and the fake worker checks each row's recurrent
state. The model here says who may be running, and what each request may have been told so far.
"""

from collections import Counter

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from redline.spec.step import PAGE_TOKENS
from tests.scheduler.driver import Driver, random_prompt
from tests.scheduler.simulation import POISON, plain_answer

CONTEXT = 4 * PAGE_TOKENS


class AuditedDriver(Driver):
    def audit(self):
        super().audit()
        rows, pool = self.scheduler._rows, self.scheduler._pool
        running = list(rows.requests)
        assert sorted([*running, *rows._vacant]) == list(range(len(rows.ids)))
        # A state slot has one owner, and can never be found by a prefix's key.
        state = rows.state[running].ravel()
        assert (pool.holders[state] == 1).all() and pool.key_of.keys().isdisjoint(state.tolist())
        # Each request that has not ended runs, waits in the queue, or waits for one fetch.
        queued = [r for call in self.scheduler._queue._calls.values() for r in call.values()]
        fetching = [r for fetch in self.scheduler._cache.fetches.active for r in fetch.requests]
        present = sorted(each.id for each in (*rows.requests.values(), *queued, *fetching))
        ended = {at for at, answer in self.answers.items() if answer.reason} | self.aborted
        assert present == [at for at in range(len(self.submitted)) if at not in ended]
        load = self.scheduler.load()
        assert (load.running, load.queued) == (len(running), len(present) - len(running))
        assert load.queued_tokens == sum(len(request.tokens) for request in queued)
        stops = Counter(token for r in rows.requests.values() for token in r.sampling.stop_ids)
        assert rows._stop_counts.sum() == stops.total()


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self, seen):
        super().__init__()
        self.seen, self.driver, self.expected = seen, None, []

    @initialize(
        rows=st.sampled_from([4, 2, 8]),
        spare=st.sampled_from([2, 0, 5]),
        chunk=st.sampled_from([64, 128, 512]),
        reuse=st.sampled_from(["prompts", "everything", "nothing"]),
        depth=st.sampled_from([2, 1]),
        storage=st.sampled_from([(1, 1), (0, 1), (2, 1), (1, 2)]),
        drafts=st.sampled_from([8, 0, 3]),
        tiers=st.sampled_from([(4, 30), (0, 0), (24, 0), (1, 3)]),
    )
    def start(self, spare, storage, tiers, **config):
        state, group = storage
        config["host"], config["disk"] = tiers
        pages = CONTEXT // PAGE_TOKENS + spare + 3 * state
        self.driver = AuditedDriver(
            pages=pages, context=CONTEXT, state=state, group=group, **config
        )

    def submit(self, prompt, **sampling):
        self.driver.submit(prompt, **sampling)
        self.expected.append(plain_answer(*self.driver.submitted[-1], self.driver.same_arithmetic))
        self.driver.audit()

    @rule(
        stem=st.integers(0, 1),
        length=st.sampled_from([129, 1, 63, 64, 65, 128, 192, CONTEXT]),
        change=st.none() | st.tuples(st.integers(0, CONTEXT), st.sampled_from([0, POISON])),
        new=st.sampled_from([20, 0, 1, 2, 70]),
        stops=st.sampled_from([(), tuple(range(20))]),
        scored=st.sampled_from([None, None, 1, 64]),
        copies=st.integers(1, 2),
    )
    def arrive(self, stem, length, change, new, stops, scored, copies):
        prompt = random_prompt(CONTEXT, seed=stem)[:length]
        if change:
            prompt[change[0] % length] = change[1]
        for _ in range(copies):
            self.submit(
                prompt,
                max_new_tokens=min(new, CONTEXT - length),
                stop_ids=stops,
                prompt_logprobs_from=scored and min(scored, length),
            )

    @rule(count=st.integers(2, 3), seed=st.integers(0, 3))
    def arrive_small_and_grow(self, count, seed):
        for number in range(count):
            self.submit(random_prompt(60, seed=seed), max_new_tokens=140, seed=number)

    @precondition(lambda self: not self.driver.scheduler.idle)
    @rule(moves=st.sampled_from([1, 2, 3, 10, 40, 200]))
    def step(self, moves):
        for _ in range(moves):
            if not self.driver.scheduler.idle:
                self.driver.move()

    @precondition(lambda self: self.expected)
    @rule(age=st.integers(0, 5))
    def abort_any(self, age):
        """Whether it waits, runs or has ended."""
        self.driver.abort(max(len(self.expected) - 1 - age, 0))

    @precondition(lambda self: self.driver.scheduler.load().running)
    @rule(place=st.integers(0, 7))
    def abort_running(self, place):
        running = list(self.driver.scheduler._rows.requests.values())
        self.seen["aborted in flight"] += bool(self.driver.worker.queue)
        self.driver.abort(running[place % len(running)].id)

    @rule(stem=st.integers(0, 1), moves=st.integers(1, 3), aborts=st.booleans())
    def return_after_others(self, stem, moves, aborts):
        """Sends a prompt, and again once others have filled the device."""
        prompt = random_prompt(CONTEXT, seed=stem)[:-10]
        others = (random_prompt(CONTEXT - 1, seed=100 + len(self.expected) + n) for n in range(3))
        for each in prompt, *others:
            self.submit(each, max_new_tokens=1)
            self.driver.run()
        self.submit(prompt, max_new_tokens=2)
        self.step(moves)
        if aborts and (fetches := self.driver.scheduler._cache.fetches.active):
            self.seen["aborted in a fetch"] += 1
            self.driver.abort(fetches[0].requests[0].id)

    @rule(is_full=st.booleans(), is_stuck=st.booleans(), loses_a_file=st.booleans())
    def trouble_the_disk(self, is_full, is_stuck, loses_a_file):
        copier = self.driver.copier
        copier.is_disk_full, copier.is_disk_stuck = is_full, is_stuck
        if loses_a_file and copier.files:
            copier.files.popitem()

    @rule(settle=st.booleans())
    def flush(self, settle):
        if settle:
            self.driver.run()
        load = self.driver.scheduler.load()
        flushed = self.driver.scheduler.flush()
        assert flushed == (load.running + load.queued == 0)
        assert not (flushed and any(p.page_of for p in self.driver.scheduler._cache.tiers.pools))
        self.seen["flushed" if flushed else "flush refused"] += 1
        self.driver.audit()

    @invariant()
    def each_has_been_told_the_start_of_its_plain_answer(self):
        for request, answer in self.driver.answers.items():
            whole = self.expected[request]
            assert answer.tokens == whole.tokens[: len(answer.tokens)]
            assert answer.logprobs == whole.logprobs[: len(answer.logprobs)]
            assert answer.reason in (None, whole.reason)

    def teardown(self):
        if driver := self.driver:
            driver.copier.is_disk_stuck = False
            driver.check()
            stats = driver.scheduler.load().cache
            self.seen += {"host hit": stats.host_hits, "disk hit": stats.disk_hits}
            assert driver.scheduler.flush()
            driver.move()
            driver.run()
            assert all(pool.free == pool.size for pool in driver.scheduler._cache.tiers.pools)
            assert not driver.copier.files
            self.seen.update(answer.reason or "aborted" for answer in driver.answers.values())
            self.seen["hit"] += sum(map(bool, driver.cached.values()))
            self.seen["preempted"] += driver.scheduler.load().preemptions
            steps = driver.worker.steps
            self.seen["restored"] += sum(len(a.restored) for s in steps for a in s.admissions)


def explore(number, examples, events):
    """Returns the hard cases that came up."""
    seen = Counter()
    run_state_machine_as_test(
        seed(number)(lambda: SchedulerMachine(seen)),
        settings=settings(
            max_examples=examples,
            stateful_step_count=events,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    return set(+seen)


def test_every_page_and_state_slot_is_accounted_for_after_every_move():
    assert explore(0, 5, 8)


@pytest.mark.slow
def test_many_more_orders_of_events():
    ends = {"stop", "length", "error", "aborted", "aborted in flight"}
    assert explore(1, 150, 20) == ends | {
        *("hit", "restored", "preempted", "flushed", "flush refused"),
        *("host hit", "disk hit", "aborted in a fetch"),
    }
