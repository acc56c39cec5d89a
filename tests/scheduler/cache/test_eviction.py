"""What the cache keeps when it cannot keep everything. The fake worker checks every page's bits."""

import random

import pytest

from redline.scheduler.cache.pages import Worth
from tests.scheduler.driver import Driver, random_prompt

STATE = pytest.mark.parametrize("state", [0, 8], ids=["attention only", "hybrid"])


class Chats:
    """Conversations that take turns on one scheduler."""

    def __init__(self, pages=200, **options):
        self.driver = Driver(pages=pages, context=100 * 64, chunk=4096, depth=1, **options)
        self.driver.audit = lambda: None
        self.prompts, self.seeds = {}, iter(range(10**6))

    def ask(self, prompt):
        request = self.driver.submit(prompt, max_new_tokens=1)
        self.driver.run()
        return self.driver.cached[request]

    def turn(self, name, new, dropped=0):
        """Returns how many tokens were cached, and how many could have been."""
        earlier = self.prompts.get(name, [])
        earlier = earlier[: len(earlier) - dropped]
        self.prompts[name] = earlier + random_prompt(new, next(self.seeds))
        return self.ask(self.prompts[name]), max(len(earlier) - (not dropped), 0) // 64 * 64

    def hit_rate(self, order, new=8):
        cached, possible = map(sum, zip(*(self.turn(name, new) for name in order), strict=True))
        return cached / possible


@STATE
def test_a_busy_conversation_does_not_flush_an_idle_one(state):
    chats = Chats(state=state)
    chats.turn("idle", 3190)
    chats.turn("busy", 1500)
    assert chats.hit_rate(["busy"] * 40, new=70) > 0.99
    assert chats.turn("idle", 100) == (3136, 3136)


def test_a_turn_takes_the_pages_of_the_snapshot_that_it_replaces():
    chats = Chats(state=30, pages=200)  # room for both conversations, one state and two snapshots
    chats.turn("idle", 3190)
    chats.turn("busy", 1488)
    assert chats.hit_rate(["busy"] * 17, new=64) > 0.96  # each may lack its last page
    assert chats.turn("idle", 100) == (3136, 3136)


@pytest.mark.parametrize("host", [0, 40, 200])
def test_a_snapshot_outlasts_a_reply_during_which_the_cache_turns_over(host):
    chats, prompt = Chats(state=8, host=host), random_prompt(1500)
    driver = chats.driver
    driver.submit(prompt, max_new_tokens=1000)
    for seed in range(1, 31):
        other = driver.submit(random_prompt(1500, seed), max_new_tokens=1)
        while other not in driver.answers:
            driver.move()
    assert not driver.answers[0].reason
    driver.run()
    assert chats.ask(prompt + random_prompt(100, 99)) == 1472


@STATE
@pytest.mark.parametrize("host", [0, 300])
def test_a_waiting_request_keeps_its_prefix_longer_than_an_idle_conversation(state, host):
    chats = Chats(state=state, host=host, rows=1, policy="fcfs")
    for name in range((200 + host) // (24 + state) - 2):
        chats.turn(name, 1500)
    for seed in range(100, 103):  # these evict the oldest
        chats.driver.submit(random_prompt(1500, seed), max_new_tokens=1)
    assert chats.turn(0, 70) == (1472, 1472)


@STATE
def test_a_rotation_that_just_fits_always_hits(state):
    chats = Chats(state=state, pages=5 * (32 + 2 * state) + 2 * state)
    for name in range(5):
        chats.turn(name, 1700)
    assert chats.hit_rate([*range(5)] * 4, new=70) == 1


@STATE
@pytest.mark.parametrize(
    ("tiers", "count"),
    [({}, 12), ({}, 24), ({"host": 200}, 24), ({"host": 100, "disk": 400}, 24)],
    ids=str,
)
def test_a_rotation_larger_than_every_tier_hits_in_proportion(state, tiers, count):
    chats = Chats(state=state, **tiers)
    for name in range(count):
        chats.turn(name, 1500)
    # The turn that runs takes room too.
    fitting = tiers.get("disk", 200 + tiers.get("host", 0)) / (24 + state) - 1
    assert chats.hit_rate([*range(count)] * 4, new=2) > 0.7 * fitting / count


@STATE
def test_new_conversations_replace_those_that_a_rotation_had_kept(state):
    chats = Chats(state=state)
    for name in [*range(12)] * 3:
        chats.turn(name, 2 if name in chats.prompts else 1500)
    survivors = [*range(8, 12)]  # those that were missing
    chats.hit_rate(survivors * 3, new=2)
    assert chats.hit_rate(survivors * 2, new=2) == 1


@STATE
def test_a_rotation_hits_again_after_a_burst_has_evicted_it(state):
    chats, names = Chats(state=state), [*range(16)]
    for name in names * 2:
        chats.turn(name, 2 if name in chats.prompts else 1500)
    for name in names[:6]:
        chats.driver.submit(chats.prompts[name], max_new_tokens=9)
    chats.driver.run()
    chats.hit_rate(names[6:] + names, new=1)
    assert chats.hit_rate(names, new=1) > 0.6 * 200 / (24 + state) / 16


@STATE
def test_one_long_wait_does_not_mark_a_conversation_as_lost(state):
    chats = Chats(state=state)
    for new in 1500, 70:
        chats.turn("back", new)
    for name in range(12):
        chats.turn(name, 1500)
    assert chats.turn("back", 70)[0] == 0
    for name in range(12, 14):
        chats.turn(name, 1500)
    assert chats.hit_rate(["back"]) == 1


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("seed", range(8))
def test_a_second_question_reuses_three_quarters_of_its_document(seed, group):
    rng, chats = random.Random(seed), Chats(state=8, group=group)
    document = random_prompt(rng.randint(1500, 3500), seed)
    first = rng.choice([10, 100, 300, len(document) // 2])
    chats.ask(document + random_prompt(first, 100))
    assert chats.ask(document + random_prompt(50, 101)) >= 0.75 * len(document)
    assert chats.ask(document + random_prompt(50, 102)) > len(document) - 64 * group


@pytest.mark.parametrize(("state", "host"), [(8, 0), (8, 1000), (30, 400)])
def test_a_second_question_hits_in_a_full_cache_too(state, host):
    driver = Driver(pages=200, state=state, chunk=256, host=host)
    driver.audit = lambda: None
    for seed in range(5):
        for question in range(2):
            prompt = random_prompt(2800, seed) + random_prompt(200, 100 + question)
            request = driver.submit(prompt, max_new_tokens=10)
            driver.run()
        assert driver.cached[request] >= 0.75 * 2800


def test_snapshots_inside_finished_prompts_are_evicted_before_a_conversation():
    chats = Chats(state=8)
    for name in range(4):  # they fit only without most of those snapshots
        chats.turn(name, 1900)
    assert chats.hit_rate(range(4)) == 1


@pytest.mark.parametrize("group", [1, 2])
def test_an_aborted_prompt_resumes_where_it_stopped(group):
    driver, prompt = Driver(state=8, group=group, pages=100, chunk=192), random_prompt(3000)
    request = driver.submit(prompt, max_new_tokens=3)
    while driver.computed_tokens() < 0.4 * len(prompt):
        driver.move()
    driver.abort(request)
    stopped, again = driver.computed_tokens(), driver.submit(prompt, max_new_tokens=3)
    driver.check()
    assert driver.cached[again] == stopped


@pytest.mark.parametrize("length", range(1020, 1036, 3))
def test_a_turn_hits_although_the_template_drops_the_last_prompts_end(length):
    chats = Chats(state=8)
    chats.turn("chat", 500)
    chats.turn("chat", length - 500)
    cached, possible = chats.turn("chat", 200, dropped=5)
    assert cached >= possible - 64


def full_cache(host):
    """Other prompts fill it between two turns, so that a replaced snapshot is lost at once."""
    chats = Chats(state=8, pages=200, host=host)
    turn = chats.turn

    def turn_after_another_prompt(*arguments, **options):
        chats.ask(random_prompt(700, next(chats.seeds)))
        return turn(*arguments, **options)

    for seed in range(1000, 1030):
        chats.ask(random_prompt(1500, seed))
    chats.turn = turn_after_another_prompt
    return chats


@pytest.mark.parametrize("host", [0, 100])
@pytest.mark.parametrize("seed", range(4))
def test_once_one_has_been_seen_an_edit_of_the_last_turn_starts_from_the_turn_before(seed, host):
    rng, chats, missed = random.Random(seed), full_cache(host), []
    chats.turn("chat", 1500)
    for _ in range(4):
        for _ in range(rng.randint(2, 4)):
            chats.turn("chat", 200)
        cached, possible = chats.turn("chat", 200, dropped=rng.randint(90, 190))
        missed.append(possible - cached)
    assert missed[0] > 400 and max(missed[1:]) <= 192


@pytest.mark.parametrize("host", [0, 100])
def test_a_users_message_starts_from_the_last_one_although_the_reasoning_since_is_dropped(host):
    chats, missed = full_cache(host), []
    chats.turn("chat", 1500)
    for tool_calls in 5, 7, 2, 1, 4, 12:
        for _ in range(tool_calls):
            chats.turn("chat", 150)
        dropped = 150 * tool_calls + 2
        cached, possible = chats.turn("chat", 40 * tool_calls + 100, dropped=dropped)
        missed.append(possible - cached)
    assert missed[0] > 64 >= max(missed[1:])


def test_no_snapshot_is_kept_for_edits_long_after_the_last():
    chats = Chats(state=8, pages=400)
    device = chats.driver.scheduler._cache.device
    for new, dropped in (500, 0), (200, 0), (200, 0), (200, 150), (200, 0), (200, 0):
        chats.turn("edited", new, dropped)
    kept = []
    for name in "soon", "late":
        chats.turn(name, 290)
        before = device.idle_at(Worth.LIVE)
        chats.hit_rate([name] * 4, new=64)
        kept.append(device.idle_at(Worth.LIVE) - before - 4)
        for _ in range(256):
            chats.ask([1, 2, 3])
    assert kept == [8, 0]


@pytest.mark.parametrize("host", [0, 100])
def test_a_system_prompts_snapshot_lasts_while_one_conversation_on_it_goes_on(host):
    chats, system = full_cache(host), random_prompt(1000, 999)
    for name in range(4):
        chats.prompts[name] = system
        chats.turn(name, 300)
    chats.hit_rate([3] * 30, new=30)
    assert chats.ask(system + random_prompt(300, 998)) == 960


def test_a_system_prompts_snapshot_outlives_the_turns_that_start_from_it():
    chats, system = Chats(state=8, pages=120), random_prompt(1000, 999)
    hits = []
    for name in range(8):
        chats.prompts[name] = system
        hits.append(chats.turn(name, 5)[0])
        chats.hit_rate([name] * 6, new=70)
    assert hits[3:] == [960] * 5


def test_recomputed_and_evicted_tokens_are_counted():
    chats = Chats(pages=100)
    for name in "ab":
        chats.turn(name, 64 * 60 + 20)
    assert chats.turn("a", 1)[0] == 39 * 64
    stats = chats.driver.scheduler.load().cache
    assert (stats.device_hits, stats.recomputed) == (39 * 64, 21 * 64)
    assert stats.device_evicted == (21 + 21) * 64
