"""Requests that arrive together."""

from collections import Counter

import pytest

from redline.scheduler import scheduler
from redline.spec.step import SpanKind
from tests.scheduler.driver import Driver, random_prompt
from tests.scheduler.test_random_traffic import run_traffic


def decoded_rows(step):
    return step.rows[step.kinds == SpanKind.DECODE].tolist()


def streaming(monkeypatch, waiting, length):
    """Six rows decode, two at a time in a burst. Returns the steps after more prompts arrive."""
    monkeypatch.setattr(scheduler, "_BURST_REQUESTS", 3)
    monkeypatch.setattr(scheduler, "_BURST_ROWS", 2)
    driver = Driver(rows=32, pages=128, chunk=64, reuse="nothing")
    for seed in range(6):
        driver.submit(random_prompt(4, seed), max_new_tokens=40)
    driver.move()
    for seed in range(waiting):
        driver.submit(random_prompt(length, seed), max_new_tokens=1)
    driver.check()
    return driver.worker.steps[1:]


def test_decoding_rows_take_turns_until_the_burst_is_over(monkeypatch):
    steps = [decoded_rows(step) for step in streaming(monkeypatch, waiting=7, length=64)]
    everyone = list(range(6))
    assert steps[:9] == [everyone, *[[0, 1], [2, 3], [4, 5]] * 2, everyone, everyone]


def test_a_few_long_prompts_are_no_burst(monkeypatch):
    steps = streaming(monkeypatch, waiting=3, length=500)
    assert {len(decoded_rows(step)) for step in steps} == {6}


def test_a_queue_that_waits_for_rows_is_no_burst(monkeypatch):
    monkeypatch.setattr(scheduler, "_BURST_REQUESTS", 1)
    monkeypatch.setattr(scheduler, "_BURST_ROWS", 1)
    driver = Driver(rows=4, chunk=128)
    for seed in range(12):
        driver.submit(random_prompt(4, seed), max_new_tokens=5)
    driver.check()
    assert {len(decoded_rows(step)) for step in driver.worker.steps} == {0, 4}


@pytest.mark.parametrize(("state", "drafts"), [(0, 0), (2, 3)])
def test_random_traffic_gets_the_plain_answers_in_turns(monkeypatch, state, drafts):
    monkeypatch.setattr(scheduler, "_BURST_REQUESTS", 0)
    monkeypatch.setattr(scheduler, "_BURST_ROWS", 1)
    seen = sum((run_traffic(seed, "prompts", 2, state, drafts) for seed in range(4)), Counter())
    assert seen["preempted"] and seen["length"]


@pytest.mark.parametrize(
    ("decoding", "starting", "queued_tokens", "plans_late"),
    [(0, 1, 0, True), (1, 2, 127, True), (2, 2, 0, False), (1, 0, 0, False), (0, 1, 128, False)],
)
def test_planning_waits_only_behind_a_step_that_mostly_starts_requests(
    decoding, starting, queued_tokens, plans_late
):
    driver = Driver(chunk=128)
    assert not driver.scheduler.should_plan_late
    for count in decoding, starting:
        for seed in range(count):
            driver.submit(random_prompt(4, seed), max_new_tokens=9)
        driver.move()
    if queued_tokens:
        driver.submit(random_prompt(queued_tokens), max_new_tokens=1)
    assert driver.scheduler.should_plan_late == plans_late
