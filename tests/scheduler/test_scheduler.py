import sys

import numpy as np
import pytest

from redline.scheduler.config import SchedulerConfig
from redline.scheduler.scheduler import Scheduler
from redline.spec.errors import RequestError
from redline.spec.sampling import Sampling
from redline.spec.step import SpanKind, StepResult
from tests.scheduler.driver import Driver, random_prompt
from tests.scheduler.simulation import POISON, plain_answer


def cached_after(driver, prompt, **sampling):
    request = driver.submit(prompt, **{"max_new_tokens": 1, **sampling})
    driver.check()
    return driver.cached[request]


def test_a_prompt_of_one_chunk_takes_one_step_beside_decoding():
    driver = Driver(chunk=256)
    driver.submit(random_prompt(5), max_new_tokens=20)
    driver.move()
    driver.submit(random_prompt(256, seed=1), max_new_tokens=1)
    driver.check()
    step = driver.worker.steps[1]
    assert step.kinds.tolist() == [SpanKind.DECODE, SpanKind.PREFILL]
    assert step.lengths.tolist() == [1, 256]


def test_a_prompt_is_cut_at_page_boundaries():
    driver = Driver(chunk=128)
    driver.submit(random_prompt(10), max_new_tokens=1)
    driver.submit(random_prompt(250, seed=1), max_new_tokens=1)
    driver.check()
    assert [step.lengths.tolist() for step in driver.worker.steps] == [[10, 64], [128], [58]]


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_no_step_runs_past_max_new_tokens(count):
    driver = Driver()
    driver.submit(random_prompt(9), max_new_tokens=count, prompt_logprobs_from=1)
    driver.check()
    assert len(driver.answers[0].tokens) == count
    assert len(driver.worker.steps) == max(count, 1)


def test_a_stop_at_the_last_token_is_a_stop():
    prompt, driver = random_prompt(9), Driver()
    last = plain_answer(prompt, Sampling(max_new_tokens=4)).tokens[-1]
    driver.submit(prompt, max_new_tokens=4, stop_ids=(last, 10**6))
    driver.submit(prompt, max_new_tokens=6)
    driver.check()
    ends = [(answer.reason, len(answer.tokens)) for answer in driver.answers.values()]
    assert ends == [("stop", 4), ("length", 6)]


def test_a_request_may_fill_the_whole_cache_but_no_more():
    driver = Driver(pages=2)
    driver.submit(random_prompt(100), max_new_tokens=28)
    with pytest.raises(RequestError, match="context length of 128"):
        driver.submit(random_prompt(100), max_new_tokens=30)
    with pytest.raises(RequestError, match="empty"):
        driver.submit([])
    driver.check()


@pytest.mark.parametrize(("length", "hit"), [(63, 0), (64, 0), (65, 64), (128, 64), (129, 128)])
def test_a_hit_leaves_at_least_one_token_to_compute(length, hit):
    driver = Driver()
    assert [cached_after(driver, random_prompt(length)) for _ in range(3)] == [0, hit, hit]


@pytest.mark.parametrize(("first", "hit"), [(1, 0), (64, 0), (65, 64), (150, 128)])
def test_a_hit_stops_before_the_prompt_logprobs(first, hit):
    driver, prompt = Driver(), random_prompt(200)
    cached_after(driver, prompt)
    assert cached_after(driver, prompt, prompt_logprobs_from=first) == hit


@pytest.mark.parametrize(("reuse", "hit"), [("nothing", 0), ("prompts", 64), ("everything", 128)])
def test_what_the_next_turn_reuses(reuse, hit):
    driver, prompt = Driver(reuse=reuse), random_prompt(100)
    cached_after(driver, prompt, max_new_tokens=50)
    assert cached_after(driver, [*prompt, *driver.answers[0].tokens, 3]) == hit


@pytest.mark.parametrize(("generated", "hit"), [(28, 64), (29, 128)])
def test_a_page_is_not_kept_until_its_last_token_has_been_fed_back(generated, hit):
    driver, prompt = Driver(reuse="everything"), random_prompt(100)
    cached_after(driver, prompt, max_new_tokens=generated)
    assert cached_after(driver, [*prompt, *driver.answers[0].tokens, 3]) == hit


@pytest.mark.parametrize("chunk", [64, 1024])
def test_copies_that_arrive_together_compute_their_prefix_once(chunk):
    driver = Driver(chunk=chunk)
    for seed in range(4):
        driver.submit(random_prompt(260), max_new_tokens=1, seed=seed)
    driver.check()
    assert driver.computed_tokens() == 260 + 3 * 4


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    driver = Driver(pages=6)
    first, second, third = (random_prompt(129, seed) for seed in range(3))
    hits = [cached_after(driver, prompt) for prompt in (first, second, first, third)]
    assert hits == [0, 0, 128, 0]
    assert cached_after(driver, first) == 128
    assert cached_after(driver, second) == 64


def test_a_flush_waits_for_requests_but_not_for_their_last_step():
    driver, prompt = Driver(), random_prompt(100)
    request = driver.submit(prompt)
    driver.move()
    assert not driver.scheduler.flush()
    driver.abort(request)
    assert driver.worker.queue and driver.scheduler.flush()
    assert cached_after(driver, prompt) == 0


@pytest.mark.parametrize("moves", range(10))
def test_an_abort_at_any_stage_frees_the_only_row(moves):
    driver = Driver(rows=1, chunk=64)
    request = driver.submit(random_prompt(150), max_new_tokens=1000)
    driver.submit(random_prompt(170), max_new_tokens=3)
    for _ in range(moves):
        driver.move()
    driver.abort(request)
    driver.check()
    assert len(driver.worker.steps) <= moves + 5


def test_non_finite_logits_fail_one_request_and_cache_none_of_it():
    driver, prompt = Driver(), random_prompt(200)
    driver.submit(random_prompt(20, seed=1))
    failing = driver.submit([*prompt, POISON])
    driver.check()
    assert [answer.reason for answer in driver.answers.values()] == ["length", "error"]
    assert not driver.answers[failing].tokens
    assert cached_after(driver, prompt) == 0


def test_a_damaged_page_fails_a_request_only_once():
    driver, prompt = Driver(reuse="everything"), random_prompt(100)
    driver.submit(prompt)
    for _ in range(100):
        driver.move()
    driver.worker.layers[1, driver.worker.table[0, 0], 5] = -1
    driver.run()
    again = driver.submit(prompt)
    driver.run()
    assert driver.answers[0].reason == "error"
    assert driver.answers[again] == plain_answer(prompt, Sampling(), same_arithmetic=True)


@pytest.mark.parametrize("reuse", ["nothing", "prompts", "everything"])
def test_a_full_cache_preempts_the_newest_and_wastes_little(reuse):
    driver = Driver(rows=12, pages=24, reuse=reuse)
    for seed in range(12):
        driver.submit(random_prompt(70, seed), max_new_tokens=300, prompt_logprobs_from=1)
    driver.check()
    assert list(driver.preemptions) == list(range(12))  # they finish in order of arrival
    assert driver.preemptions[0] == 0 and 1 <= max(driver.preemptions.values()) <= 2
    assert driver.computed_tokens() < 1.3 * 12 * 369


def lines_run_by_a_decode_step(count):
    sizes = {"rows": count, "pages": 2 * count, "context": 128, "chunk_tokens": 8192}
    scheduler = Scheduler(SchedulerConfig(**sizes, vocab=10, reuse="prompts"))
    for request in range(count):
        scheduler.submit(request, np.ones(2, np.int32), Sampling(max_new_tokens=50, stop_ids=(9,)))
    result = StepResult(np.ones(count, np.int32), np.zeros(count, np.float32))
    scheduler.plan()
    scheduler.commit(result)
    events, previous = [], sys.gettrace()

    def trace(frame, event, argument):
        if "scheduler" in frame.f_code.co_filename:
            events.append(event)
            return trace

    sys.settrace(trace)
    try:
        scheduler.plan()
        progress = scheduler.commit(result)
    finally:
        sys.settrace(previous)
    assert len(progress.tokens) == 4 * count
    return len(events)


def test_a_decode_step_runs_no_python_per_request():
    assert lines_run_by_a_decode_step(2048) == lines_run_by_a_decode_step(2)
