"""The scheduler in a pipeline and in a split pair, against the plain simulation."""

import dataclasses
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest

from redline.scheduler.scheduler import Scheduler
from redline.spec.step import FEEDBACK, PAGE_TOKENS, UNDRAFTED
from tests.scheduler import test_random_traffic as traffic
from tests.scheduler.driver import Driver, random_prompt
from tests.scheduler.simulation import FakeWorker


class Stages(FakeWorker):
    """Checks that a first stage is told just what the last one knew, when the step was planned."""

    def submit(self, step):
        count, drafts = step.decoded, step.known_drafts()
        rows, lengths = step.rows[:count], step.lengths[:count]
        assert not any(np.isin(rows, earlier.rows).any() for earlier in self.queue)
        assert (step.starts[:count] == self.positions[rows]).all()
        assert (step.token_ids[np.cumsum(lengths) - lengths] == self.last_tokens[rows]).all()
        if step.accepted is not None:
            for row, accepted, given in zip(rows, step.accepted, drafts, strict=True):
                last_accepted, made = self.kept.get(row, (0, []))
                given = given[given != UNDRAFTED].tolist()
                assert (accepted, given) == (last_accepted, made[: len(given)])
        ids = np.where(np.arange(len(step.token_ids)) < lengths.sum(), FEEDBACK, step.token_ids)
        self.queue.append(dataclasses.replace(step, token_ids=ids.astype(np.int32)))
        self.steps.append(step)

    def script(self, room):
        return room, self.rng.choice([room, self.rng.randint(0, room)])

    def collect(self):
        step, result = self.queue[0], super().collect()
        for admission in step.admissions:
            self.kept.pop(admission.row, None)
        if step.next_draft_slots is None:
            return result
        drafts = np.full((step.decoded, 16), UNDRAFTED, np.int32)
        for span, (row, room) in enumerate(zip(step.rows, step.next_draft_slots, strict=False)):
            reach = step.starts[span] + step.lengths[span] + room - 1  # that a head would write
            assert room >= 0 and self.table[row, reach // PAGE_TOKENS] < self.layers.shape[1]
            made = [self.rng.randrange(99) for _ in range(self.rng.randint(0, max(room - 1, 0)))]
            drafts[span, : len(made)] = made
            self.kept[row] = self.positions[row] - step.starts[span] - 1, made
        return dataclasses.replace(result, next_drafts=drafts)


def pipelined(stages, **options):
    driver = Driver(**options | {"depth": stages + 1})
    driver.scheduler = Scheduler(dataclasses.replace(driver.scheduler._config, stages=stages))
    driver.worker.__class__, driver.worker.kept = Stages, {}
    return driver


@pytest.mark.parametrize(("stages", "state", "drafts"), [(2, 0, 0), (3, 2, 3), (4, 0, 16)])
def test_random_traffic_through_a_pipeline_gets_the_plain_answers(
    monkeypatch, stages, state, drafts
):
    monkeypatch.setattr(traffic, "Driver", partial(pipelined, stages))
    seen = sum((traffic.run_traffic(n, "prompts", 0, state, drafts) for n in range(3)), Counter())
    assert {"stop", "length", "aborted", "preempted", "hit"} <= set(seen)


@pytest.mark.parametrize(("stages", "requests"), [(2, 2), (2, 9), (4, 16), (3, 40)])
def test_every_stage_always_has_a_batch_and_the_batches_are_even(stages, requests):
    driver, busy = pipelined(stages, rows=40, pages=200, chunk=64), []
    for seed in range(requests):  # they arrive one by one, which would leave many small batches
        driver.submit(random_prompt(9, seed), max_new_tokens=120)
        driver.move()
    while len(driver.answers) < requests or len(driver.answers[requests - 1].tokens) < 9:
        driver.move()
    for _ in range(40):
        driver.move()
        busy.append([step.decoded for step in driver.worker.queue])
    assert {len(batches) for batches in busy} == {stages - 1, stages}  # while the host plans one
    full = [batches for batches in busy if len(batches) == stages]
    assert len(full) == 20 and all(sum(batches) == requests for batches in full)
    assert max(map(max, full)) == -(-requests // stages)


def test_a_long_prompts_chunks_fill_the_pipeline():
    driver = pipelined(4, chunk=64)
    driver.submit(random_prompt(1000), max_new_tokens=1)
    for _ in range(5):
        driver.move()
    assert [int(step.starts[0]) for step in driver.worker.queue] == [0, 64, 128, 192, 256]


@pytest.mark.parametrize(("state", "group"), [(0, 1), (2, 1), (1, 2)])
def test_bundles_moved_amid_traffic_change_no_answer_and_leak_nothing(state, group):
    rng, moved = random.Random(state), 0
    prefill, decode = (Driver(pages=24, context=512, state=state, group=group) for _ in "pd")
    for driver in prefill, decode:
        driver.audit = lambda: None  # it knows of no holder but requests

    def wait_for(driver, steps):
        while driver.scheduler.committed_steps < steps:
            driver.move()
        for _ in range(rng.randrange(3)):
            driver.move()

    lender, taker = prefill.scheduler.prefixes, decode.scheduler.prefixes
    for _ in range(60):
        prompt = random_prompt(400, rng.randrange(6))[: rng.randint(1, 400)]
        prefill.submit(prompt, max_new_tokens=1)
        wait_for(prefill, rng.randint(0, prefill.scheduler.planned_steps))
        if rng.random() < 0.7:  # otherwise its pages may be unwritten yet, or not there at all
            prefill.run()
        keys = lender.keys_of(np.array(prompt[:-1], np.int32), b"")
        loan = lender.lend(keys)
        wait_for(prefill, min(lender.written_after(loan), prefill.scheduler.planned_steps))
        keys = keys[: loan.tokens // PAGE_TOKENS]
        if keys and decode.scheduler.would_admit(1, len(loan.pages) + 2 + state):
            room = taker.reserve(keys)
            wait_for(decode, decode.scheduler.planned_steps)
            new = slice(len(room.pages) - room.missing, None)
            decode.worker.layers[:, room.pages[new]] = prefill.worker.layers[:, loan.pages[new]]
            taker.publish(keys, room), taker.release(room)
            moved += room.missing
        lender.release(loan)
        decode.submit(prompt, max_new_tokens=rng.randint(1, 30))
        for _ in range(rng.choice([3, 80])):
            decode.move()
    for driver in prefill, decode:
        driver.check()
        Driver.audit(driver)
    assert moved > 20 and sum(decode.cached.values()) > 2000
