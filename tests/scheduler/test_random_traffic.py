"""Seeded random traffic: every request gets its plain answer, and no page is ever lost."""

import random
from collections import Counter

import pytest

from redline.spec.step import PAGE_TOKENS, SpanKind
from tests.scheduler.driver import Driver, random_prompt
from tests.scheduler.simulation import POISON


def random_request(rng, driver, context):
    if len(driver.copier.host) and rng.random() < 0.6:  # a few long prompts evict each other
        prompt = random_prompt(context - 10, seed=10 + rng.randrange(3))
        return prompt[: rng.choice([200, context])], {"max_new_tokens": rng.choice([1, 10])}
    if rng.random() < 0.4:  # small at admission and large at its end, so that the cache fills
        prompt = random_prompt(rng.choice([1, 30, 64, 70]), seed=rng.randrange(4))
        return prompt, {"max_new_tokens": rng.randint(130, 180), "seed": rng.randrange(3)}
    edges = [1, 63, 64, 65, 128, 129, 192, context - 1, context]
    prompt = random_prompt(context, seed=rng.randrange(2))
    if driver.answers and rng.random() < 0.25:  # the next turn of a conversation
        earlier = rng.choice(list(driver.answers))
        prompt = [*driver.submitted[earlier][0], *driver.answers[earlier].tokens, 1][:context]
    else:
        prompt = prompt[: rng.choice([rng.choice(edges), rng.randint(1, context // 2)])]
    if rng.random() < 0.4:
        prompt[rng.randrange(len(prompt))] = rng.choice([POISON, *range(5)])
    room = context - len(prompt)
    sampling = {
        "max_new_tokens": min(rng.choice([0, 1, 2, rng.randint(3, 80), room, room]), room),
        "seed": rng.randrange(3),
        "stop_ids": tuple(rng.sample(range(POISON), rng.choice([0, 0, 1, 20]))),
    }
    if rng.random() < 0.25:
        sampling["prompt_logprobs_from"] = rng.randint(1, len(prompt))
    if rng.random() < 0.25:
        sampling |= {"top_logprobs": rng.randrange(3), "probe_ids": (7, 9)[: rng.randrange(3)]}
    return prompt, sampling


def run_traffic(seed, reuse, depth, state=0, drafts=0, **options):
    """Returns how often each hard case came up."""
    rng = random.Random(seed)
    context = rng.choice([256, 300, 400])
    driver = Driver(
        rows=rng.choice([3, 5, 8]),
        pages=-(-context // PAGE_TOKENS) + rng.choice([0, 2, 4]) + state * rng.choice([1, 3, 5]),
        context=context,
        chunk=rng.choice([64, 128, 512]),
        reuse=reuse,
        depth=depth,
        state=state,
        drafts=drafts,
        **options,
    )
    seen = Counter()
    for _ in range(20):
        action = rng.random()
        if action < 0.6:
            prompt, sampling = random_request(rng, driver, context)
            call = len(driver.submitted)
            if "preemption_threshold" in options:
                sampling["priority"] = rng.randrange(3)
            for _ in range(rng.choice([1, 1, 1, 3])):
                driver.submit(prompt, call, **sampling)
        elif action < 0.85 and driver.submitted:
            running = [request.id for request in driver.scheduler._rows.requests.values()]
            driver.abort(rng.choice([*running, rng.randrange(len(driver.submitted))]))
        elif action < 0.9:
            load = driver.scheduler.load()
            assert driver.scheduler.flush() == (load.running + load.queued == 0)
        elif action < 0.95:
            driver.run()
            assert driver.scheduler.flush()
        if driver.copier.files and driver.rng.random() < 0.2:
            del driver.copier.files[driver.rng.choice(list(driver.copier.files))]
        if "disk" in options:
            driver.copier.is_disk_full = driver.rng.random() < 0.1
            driver.copier.is_disk_stuck = driver.rng.random() < 0.1
        for _ in range(rng.choice([0, 1, 2, 3, 10, 150])):
            driver.move()
    driver.copier.is_disk_stuck = False
    driver.check()
    stats = driver.scheduler.load().cache
    seen += {"host hit": stats.host_hits, "disk hit": stats.disk_hits}
    assert stats.device_hits + stats.host_hits + stats.disk_hits == sum(driver.cached.values())
    assert driver.copier.most_files <= options.get("disk", 0)
    seen.update(answer.reason or "aborted" for answer in driver.answers.values())
    seen["hit"] = sum(map(bool, driver.cached.values()))
    seen["preempted"] = driver.scheduler.load().preemptions
    seen["replayed"] = sum(SpanKind.REPLAY in step.kinds for step in driver.worker.steps)
    return seen


@pytest.mark.parametrize(
    ("reuse", "depth", "state", "drafts"),
    [
        ("prompts", 2, 0, 0),
        ("everything", 1, 0, 0),
        ("nothing", 2, 0, 0),
        ("everything", 2, 0, 8),
        ("prompts", 2, 2, 3),
    ],
)
def test_random_traffic_gets_the_plain_answers(reuse, depth, state, drafts):
    seeds = range(4, 9)
    seen = sum((run_traffic(seed, reuse, depth, state, drafts) for seed in seeds), Counter())
    cases = {"stop", "length", "error", "aborted", "preempted", "replayed", "hit"}
    assert set(seen) == cases - ({"hit"} if reuse == "nothing" else set())


@pytest.mark.parametrize(("state", "drafts", "reuse"), [(0, 0, "everything"), (2, 3, "prompts")])
def test_random_traffic_through_every_tier_gets_the_plain_answers(state, drafts, reuse):
    runs = (
        run_traffic(seed, reuse, 2, state, drafts, host=6 + 3 * state, disk=30)
        for seed in range(4, 8)
    )
    assert {"host hit", "disk hit", "aborted"} <= set(sum(runs, Counter()))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300, 400))
def test_random_traffic_under_any_tiers_and_policy(seed):
    rng = random.Random(seed)
    options = {
        "host": rng.choice([1, 2, 5, 12, 40]),
        "policy": rng.choice(["sjf", "sjf", "fcfs", "lpm", "lof", "random"]),
        "step_seconds": rng.choice([0, 0.5]),
    }
    options |= rng.choice([{}, {"disk": 3}, {"disk": 40}])
    options |= rng.choice([{}, {"preemption_threshold": 0}])
    state, group = rng.choice([(0, 1), (1, 1), (3, 1), (2, 2)])
    reuse = "prompts" if state else rng.choice(["prompts", "everything"])
    assert run_traffic(seed, reuse, 2, state, rng.choice([0, 3]), group=group, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 250))
def test_much_more_random_traffic(seed):
    reuse, depth = ("prompts", "everything", "nothing")[seed % 3], 1 + (seed % 5 > 0)
    assert run_traffic(seed, reuse, depth, (0, 1, 0, 3)[seed % 4], (0, 1, 3, 16, 0, 5, 0)[seed % 7])


@pytest.mark.parametrize("tiers", [{}, {"host": 40}, {"host": 24, "disk": 80}], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_agents_that_go_back_to_earlier_turns_get_their_plain_answers(seed, tiers):
    rng = random.Random(seed)
    driver = Driver(rows=3, pages=48, context=1100, state=2, group=1 + seed % 2, **tiers)
    conversations = driver.scheduler._cache._conversations
    agents, fallbacks = [[random_prompt(100, seed)] for seed in range(3)], set()
    for number in range(140):
        prompts = rng.choice(agents)
        added = random_prompt(rng.randint(70, 130), 100 + number)
        if len(prompts[-1]) > 900:
            prompts[:] = [added]
        elif len(prompts) > 2 and rng.random() < 0.4:
            prompts[:] = [rng.choice([prompts[0], prompts[-2]]) + added]
        else:
            prompts.append(prompts[-1] + added)
        request = driver.submit(prompts[-1], max_new_tokens=rng.choice([1, 5, 30]))
        for _ in range(rng.choice([0, 3, 20])):
            driver.move()
        if rng.random() < 0.1:
            driver.abort(request)
        fallbacks |= {len(set(turn.fallbacks)) for turn in conversations._turns.values()}
        assert len(conversations._earlier) <= 2 * len(conversations._turns)
    driver.check()
    assert fallbacks == {0, 1, 2}
