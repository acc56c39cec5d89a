"""Requests that arrive together."""

import pytest

from tests.scheduler.driver import Driver, random_prompt


def test_every_stream_gets_a_token_in_every_step_of_a_burst():
    driver = Driver(rows=400, pages=800, chunk=64, reuse="nothing")
    for seed in range(200):
        driver.submit(random_prompt(1, seed), max_new_tokens=30)
    while len(driver.answers) < 200:
        driver.move()
    first = len(driver.worker.steps)
    for seed in range(100):
        driver.submit(random_prompt(64, seed), max_new_tokens=1)
    for _ in range(20):
        driver.move()
    assert {step.decoded for step in driver.worker.steps[first:]} == {200}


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
