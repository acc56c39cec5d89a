"""Recurrent state and its snapshots. The fake worker checks each state that it is given."""

import pytest

from tests.scheduler.driver import Driver, random_prompt
from tests.scheduler.simulation import POISON

SHARED = random_prompt(400)


def cached_tokens(driver, prompt, **sampling):
    request = driver.submit(prompt, max_new_tokens=3, **sampling)
    driver.check()
    return driver.cached[request]


@pytest.mark.parametrize(
    ("length", "cached"), [(64, 0), (65, 64), (127, 64), (128, 64), (129, 128)]
)
def test_a_next_turn_starts_from_the_prompts_last_boundary(length, cached):
    driver = Driver(state=3, drafts=3, chunk=192)
    assert cached_tokens(driver, SHARED[:length]) == 0
    assert cached_tokens(driver, SHARED) == cached


@pytest.mark.parametrize(("length", "cached"), [(128, 0), (129, 128), (256, 128), (257, 256)])
def test_pages_that_go_in_pairs_are_reused_only_in_pairs(length, cached):
    driver = Driver(state=3, group=2, chunk=192)
    assert cached_tokens(driver, SHARED[:length]) == 0
    assert cached_tokens(driver, SHARED) == cached


def test_half_a_pair_is_never_offered():
    driver = Driver(state=3, group=2, chunk=64)
    request = driver.submit(random_prompt(900))
    while len(driver.worker.steps) < 3:
        driver.move()
    driver.abort(request)
    driver.check()
    assert len(driver.scheduler._pool.page_of) == 2


def test_a_fork_gets_a_snapshot_once_it_has_been_seen():
    driver = Driver(state=3)
    forks = [SHARED[:200] + random_prompt(900, seed) for seed in (1, 2, 3)]
    assert [cached_tokens(driver, prompt) for prompt in forks] == [0, 0, 192]


def test_copies_that_arrive_together_wait_a_step_for_the_snapshot():
    driver = Driver(state=3, chunk=1024)
    requests = [driver.submit(SHARED, max_new_tokens=3, seed=seed) for seed in range(3)]
    driver.check()
    assert [driver.cached[request] for request in requests] == [0, 384, 384]


def test_snapshots_give_way_to_running_requests():
    driver = Driver(rows=4, pages=4 * (3 + 2), state=3, chunk=512)
    for seed in range(4):
        cached_tokens(driver, random_prompt(70, seed))
    for seed in range(4, 8):
        driver.submit(random_prompt(70, seed), max_new_tokens=50)
    for _ in range(10):
        driver.move()
    assert driver.scheduler.load().running == 4
    driver.check()


def test_a_request_that_needs_every_page_still_takes_its_hit():
    driver = Driver(pages=3 + 3 + 2, state=3)
    cached_tokens(driver, SHARED[:70])
    assert cached_tokens(driver, SHARED[:317]) == 64


def test_aborting_queued_requests_that_share_a_prefix_leaks_no_state():
    driver = Driver(rows=1, pages=20, state=3)
    cached_tokens(driver, SHARED[:100])
    running = driver.submit(random_prompt(5, 1), max_new_tokens=200)
    for _ in range(30):
        queued = driver.submit(SHARED[:130], max_new_tokens=5)
        driver.move()
        driver.abort(queued)
    driver.abort(running)
    assert cached_tokens(driver, SHARED[:130]) == 64


def test_a_failed_requests_snapshots_are_withdrawn():
    driver = Driver(state=3)
    cached_tokens(driver, [*SHARED[:100], POISON])
    cached_tokens(driver, SHARED[:64], prompt_logprobs_from=1)  # caches the page, but no state
    assert cached_tokens(driver, SHARED[:100]) == 0
