"""Whose prompt goes first, and who makes room for whom."""

import pytest

from tests.scheduler.driver import Driver, random_prompt


def steps_until_a_token(driver, request, meanwhile=lambda: None, most=2000):
    first = len(driver.worker.steps)
    while not (request in driver.answers and driver.answers[request].tokens):
        if len(driver.worker.queue) < driver.depth:
            meanwhile()
        driver.move()
        assert len(driver.worker.steps) - first < most, "it starves"
    return len(driver.worker.steps) - first


def test_a_short_prompt_overtakes_a_long_one_that_has_begun():
    driver = Driver(pages=100, depth=1)
    driver.submit(random_prompt(4000), max_new_tokens=1)
    for _ in range(6):
        driver.move()
    assert steps_until_a_token(driver, driver.submit(random_prompt(100, 1), max_new_tokens=1)) == 1
    driver.check()


def test_a_cached_prefix_does_not_count_as_work():
    driver, context = Driver(pages=100, depth=1), random_prompt(2000)
    driver.submit(context, max_new_tokens=1)
    driver.run()
    driver.submit(random_prompt(1000, 1), max_new_tokens=1)
    turn = driver.submit(context + random_prompt(50, 2), max_new_tokens=1)
    assert steps_until_a_token(driver, turn) == 1


@pytest.mark.parametrize("policy", ["sjf", "lpm", "lof", "random"])
@pytest.mark.parametrize(("pages", "rows"), [(200, 8), (24, 8), (200, 2)])
def test_a_long_prompt_is_served_under_an_endless_stream_of_short_ones(policy, pages, rows):
    driver = Driver(pages=pages, rows=rows, depth=1, policy=policy)
    driver.audit = lambda: None

    def arrive():
        while driver.scheduler.load().queued < 4:
            driver.submit(random_prompt(120, len(driver.submitted)), max_new_tokens=6)

    for _ in range(10):
        arrive()
        driver.move()
    long = driver.submit(random_prompt(1280, 9999), max_new_tokens=1)
    steps_until_a_token(driver, long, arrive, most=120)  # alone, it takes ten


@pytest.mark.parametrize(
    ("policy", "order"), [("fcfs", [1, 2, 3]), ("sjf", [2, 3, 1]), ("lpm", [3, 1, 2])]
)
def test_each_policy_has_its_order(policy, order):
    driver = Driver(rows=1, chunk=512, policy=policy)
    driver.submit(random_prompt(200), max_new_tokens=1)
    driver.run()
    for prompt in random_prompt(300, 1), random_prompt(20, 2), random_prompt(280):
        driver.submit(prompt, max_new_tokens=2)
    driver.check()
    assert list(driver.answers)[1:] == order


def test_lof_starts_with_the_longest_reply():
    driver = Driver(rows=1, policy="lof")
    for count in 2, 9, 5:
        driver.submit(random_prompt(9, count), max_new_tokens=count)
    driver.check()
    assert list(driver.answers) == [1, 2, 0]


@pytest.mark.parametrize(("rows", "pages"), [(8, 200), (64, 24)], ids=["rows", "pages"])
@pytest.mark.parametrize("length", [10, 300])
def test_one_calls_many_sequences_do_not_shut_another_out(rows, pages, length):
    driver = Driver(rows=rows, pages=pages, chunk=512)
    for seed in range(30):
        driver.submit(random_prompt(5), 0, max_new_tokens=120, seed=seed)
    for _ in range(10):
        driver.move()
    other = driver.submit(random_prompt(length, 1), max_new_tokens=5)
    assert steps_until_a_token(driver, other) < 12
    driver.audit = lambda: None
    driver.check()
    assert driver.scheduler.load().preemptions < 12


def test_single_requests_preempt_nobody():
    driver = Driver(rows=4)
    for seed in range(12):
        driver.submit(random_prompt(5 + 9 * seed, seed), max_new_tokens=20)
    driver.check()
    assert not driver.scheduler.load().preemptions


def test_a_higher_priority_goes_first_whatever_its_length():
    driver = Driver(rows=1, preemption_threshold=10)
    for priority, length in (0, 10), (2, 500), (1, 100), (-3, 1):
        driver.submit(random_prompt(length, length), max_new_tokens=2, priority=priority)
    driver.check()
    assert list(driver.answers) == [1, 2, 0, 3]


@pytest.mark.parametrize("policy", ["sjf", "fcfs"])
@pytest.mark.parametrize(("priority", "preempted"), [(10, []), (11, [0])])
def test_only_a_priority_beyond_the_threshold_preempts(policy, priority, preempted):
    driver = Driver(rows=2, preemption_threshold=10, policy=policy)
    for own in 0, 1:
        driver.submit(random_prompt(9, own), max_new_tokens=60, priority=own)
    for _ in range(10):
        driver.move()
    urgent = driver.submit(random_prompt(9, 5), max_new_tokens=2, priority=priority)
    assert (steps_until_a_token(driver, urgent) < 8) == bool(preempted)
    driver.check()
    assert [request for request, count in driver.preemptions.items() if count] == preempted


@pytest.mark.parametrize("state", [0, 3])
def test_a_shorter_prompt_waits_for_the_prefix_that_a_longer_one_is_computing(state):
    driver, shared = Driver(pages=100, state=state), random_prompt(1024)
    driver.submit(shared + random_prompt(2000, 1), max_new_tokens=1)
    driver.move()
    second = driver.submit(shared + random_prompt(10, 2), max_new_tokens=1)
    assert steps_until_a_token(driver, second) <= 9
    driver.check()
    assert driver.computed_tokens() == 1024 + 2000 + 10


def test_a_turn_does_not_wait_for_a_prompt_that_is_scoring_their_cached_prefix():
    driver, context, new = Driver(pages=100), random_prompt(2048), random_prompt(100, 1)
    driver.submit(context, max_new_tokens=1)
    driver.run()
    driver.submit(context + new, max_new_tokens=1, prompt_logprobs_from=1)
    driver.move()
    assert steps_until_a_token(driver, driver.submit(context + new, max_new_tokens=1)) <= 3
    driver.check()
