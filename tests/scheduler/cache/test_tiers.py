"""Pages on their way between the device, the host and the disk."""

import numpy as np
import pytest

from redline.scheduler.cache.keys import prefix_keys, snapshot_keys
from tests.scheduler.driver import Driver, random_prompt
from tests.scheduler.simulation import POISON

PROMPT = random_prompt(64 * 10 + 20)
STATE = pytest.mark.parametrize("state", [0, 2], ids=["attention only", "hybrid"])


def ask(driver, prompt, **sampling):
    request = driver.submit(prompt, **{"max_new_tokens": 3} | sampling)
    driver.check()
    return driver.cached[request]


def push_out(driver, prompts=2):
    for _ in range(prompts):
        ask(driver, random_prompt(64 * 12, seed=len(driver.submitted) + 50))


def hits(driver):
    stats = driver.scheduler.load().cache
    return stats.device_hits, stats.host_hits, stats.disk_hits


def restarted(driver, **options):
    return Driver(pages=20, host=8, files=driver.copier.files, **{"disk": 100} | options)


def test_nothing_is_copied_while_the_device_has_room():
    driver = Driver(pages=60, host=100)
    push_out(driver, 3)
    assert not driver.copier.counts


@STATE
def test_an_evicted_prefix_comes_back_from_the_host(state):
    driver = Driver(pages=20, host=60, state=state)
    ask(driver, PROMPT)
    push_out(driver, 3)
    assert ask(driver, PROMPT) == 640 and hits(driver) == (0, 640, 0)
    assert driver.scheduler.load().cache.device_evicted == 0


def test_the_host_adds_to_the_devices_capacity_even_if_it_is_smaller():
    driver, prompts = Driver(pages=80, host=50), [random_prompt(641, seed) for seed in range(9)]
    assert [ask(driver, prompt) for prompt in prompts * 2] == [0] * 9 + [640] * 9


def test_once_the_host_is_full_few_pages_are_in_both_tiers():
    driver = Driver(pages=400, host=400)
    driver.audit = lambda: None
    prompts = [random_prompt(641, seed) for seed in range(76)]  # 760 pages
    for prompt in prompts:
        driver.submit(prompt, max_new_tokens=1)
        driver.run()
    assert ask(driver, prompts[0]) == 640


def test_a_page_that_the_host_still_has_is_not_copied_again():
    driver, prompts = Driver(pages=20, host=100), [random_prompt(641, seed) for seed in range(4)]
    for prompt in prompts * 3:
        ask(driver, prompt)
    assert driver.copier.counts["STORE"] == 40


@STATE
def test_choices_of_one_prompt_fetch_it_once(state):
    driver = Driver(pages=30, host=80, state=state)
    ask(driver, PROMPT)
    push_out(driver, 3)
    requests = [driver.submit(PROMPT, 99, max_new_tokens=3, seed=seed) for seed in range(3)]
    driver.check()
    assert [driver.cached[request] for request in requests] == [640] * 3
    assert driver.copier.counts["LOAD"] == 10 + state


@STATE
def test_a_prefix_outlives_a_restart_through_a_host_cache_smaller_than_itself(state):
    before = Driver(pages=20, host=8, disk=100, state=state)
    ask(before, PROMPT)
    after = restarted(before, state=state)
    assert ask(after, PROMPT) == 640 and hits(after) == (0, 0, 640)
    assert not after.copier.counts["WRITE"]


@STATE
def test_a_prompt_that_asks_for_no_token_is_saved_too(state):
    before = Driver(pages=20, host=8, disk=100, state=state)
    ask(before, PROMPT, max_new_tokens=0)
    ask(before, [POISON, *PROMPT], max_new_tokens=0)
    assert ask(restarted(before, state=state), PROMPT) == 640


def test_a_smaller_limit_deletes_files_at_the_start():
    before = Driver(pages=20, host=8, disk=100)
    ask(before, PROMPT)
    after = restarted(before, disk=4)
    after.move()
    after.run()
    assert len(after.copier.files) == 4


def test_a_lost_file_ends_the_hit_there_and_is_written_again():
    before = Driver(pages=20, host=8, disk=100)
    ask(before, PROMPT)
    after = restarted(before)
    del after.copier.files[list(after.copier.files)[6]]
    assert ask(after, PROMPT) == 6 * 64
    assert ask(restarted(after), PROMPT) == 640


def test_a_request_that_waits_for_a_stuck_disk_holds_up_nobody_and_then_computes():
    before = Driver(pages=20, host=8, disk=100)
    ask(before, PROMPT)
    driver = restarted(before, rows=1)
    driver.copier.is_disk_stuck = True
    waiting = driver.submit(PROMPT, max_new_tokens=3)
    driver.move()
    other = driver.submit(random_prompt(100, 1), max_new_tokens=20)
    while other not in driver.answers or not driver.answers[other].reason:
        driver.move()
    assert waiting not in driver.answers and driver.now == 1
    driver.check()
    assert driver.cached[waiting] == 0
    push_out(driver)  # nor does the device wait for the writes that pile up


def test_a_full_disk_only_costs_hits():
    driver = Driver(pages=20, host=8, disk=100)
    driver.copier.is_disk_full = True
    ask(driver, PROMPT)
    assert not driver.copier.files
    driver.copier.is_disk_full = False
    assert ask(driver, PROMPT) == 640 and ask(restarted(driver), PROMPT) == 640


@STATE
def test_a_file_system_smaller_than_the_limit_keeps_the_newest_prompts_whole(state):
    driver = Driver(pages=20, host=8, disk=100, state=state)
    driver.copier.room_for_files = 30
    push_out(driver, 4)
    ask(driver, PROMPT)
    assert ask(restarted(driver, state=state), PROMPT) == 640


@pytest.mark.parametrize("policy", ["sjf", "lof"])
def test_short_prompts_do_not_evict_a_fetched_prefix_before_its_request_starts(policy):
    driver = Driver(pages=20, host=400, depth=1, policy=policy)
    ask(driver, PROMPT)
    push_out(driver)
    driver.audit = lambda: None
    long = driver.submit(PROMPT + random_prompt(400, 1), max_new_tokens=1)
    while long not in driver.answers:
        while driver.scheduler.load().queued < 5:
            driver.submit(random_prompt(200, len(driver.submitted) + 100), max_new_tokens=3)
        driver.move()
        assert len(driver.submitted) < 50, "it starves"
    assert driver.cached[long] == 640 and driver.copier.counts["LOAD"] == 10


def test_a_snapshot_is_not_restored_while_any_of_its_pages_is_being_written():
    driver = Driver(pages=60, host=60, state=2, chunk=1024)
    ask(driver, PROMPT)
    tiers = driver.scheduler._cache.tiers
    first, last = snapshot_keys(prefix_keys(np.array(PROMPT, np.int32))[-1], 2)
    # The snapshot has lost its last page, and its first is on its way to the host.
    tiers.withdraw([last])
    tiers._save(tiers.device.hold(tiers.device.pages_of([first])))
    for seed in range(2):
        driver.submit(PROMPT, 99, max_new_tokens=3, seed=seed)
    driver.check()


@STATE
@pytest.mark.parametrize("moves", range(6))
def test_an_abort_at_any_point_of_a_fetch_leaks_nothing(state, moves):
    before = Driver(pages=20, host=8, disk=100, state=state)
    ask(before, PROMPT)
    driver = restarted(before, state=state)
    request = driver.submit(PROMPT, max_new_tokens=3)
    for _ in range(2 * moves):
        driver.move()
    driver.abort(request)
    assert ask(driver, PROMPT) == 640


@STATE
@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_prompt_with_a_nan_reaches_no_other_tier(state, is_aborted):
    driver = Driver(pages=20, host=60, disk=100, state=state)
    request = driver.submit([POISON, *PROMPT], max_new_tokens=3)
    for _ in range(4):
        driver.move()
    if is_aborted:
        driver.abort(request)
    driver.check()
    assert not driver.copier.counts
    push_out(driver)  # the fake copier refuses a NaN


def test_a_nan_while_decoding_withdraws_the_prompt_from_every_tier():
    driver = Driver(pages=20, host=60, disk=100)
    request = driver.submit(PROMPT, max_new_tokens=200)
    while len(driver.copier.files) < 10:
        driver.move()
    driver.worker.layers[1, driver.worker.table[0, 0], 5] = -1
    driver.run()
    assert driver.answers[request].reason == "error" and not driver.copier.files
    assert not any(pool.page_of for pool in driver.scheduler._cache.tiers.pools)


def test_salts_stay_apart_in_every_tier():
    driver = Driver(pages=20, host=60, disk=100)
    ask(driver, PROMPT, cache_salt=b"one")
    push_out(driver)
    after = restarted(driver)
    for each in driver, after:
        assert [ask(each, PROMPT, cache_salt=salt) for salt in (b"two", b"", b"one")] == [0, 0, 640]
