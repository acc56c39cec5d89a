import numpy as np
import pytest

from redline.scheduler.depth import DraftDepth
from redline.spec.sampling import Sampling
from tests.scheduler.driver import Driver, random_prompt
from tests.scheduler.simulation import plain_answer

PROMPT = random_prompt(20)
TOKENS = plain_answer(PROMPT, Sampling(max_new_tokens=30)).tokens


def answer_when_every_draft_is_right(**sampling):
    driver = Driver(drafts=8)
    driver.worker.script = lambda room: (room, room)
    request = driver.submit(PROMPT, **sampling)
    driver.check()
    assert max(step.lengths[0] for step in driver.worker.steps[1:]) > 3
    return driver.answers[request]


@pytest.mark.parametrize(("stop_at", "reason", "length"), [(5, "stop", 6), (9, "length", 8)])
def test_the_first_ending_among_accepted_drafts_wins(stop_at, reason, length):
    assert TOKENS.index(TOKENS[stop_at]) == stop_at
    answer = answer_when_every_draft_is_right(max_new_tokens=8, stop_ids=(TOKENS[stop_at],))
    assert (answer.reason, answer.tokens) == (reason, TOKENS[:length])


def run(depth, batch, chance, draft_cost, steps=600, seed=0):
    """Tokens a second over those of plain steps, with 3% of noise on each step's time."""
    rng = np.random.default_rng(seed)
    tokens = seconds = 0.0
    for _ in range(steps):
        drafts = depth.choose(batch)
        accepted = np.cumprod(rng.random((batch, drafts)) < chance, axis=1).sum(1)
        took = 1 + draft_cost * drafts
        depth.observe(np.full(batch, drafts), accepted, took * rng.normal(1, 0.03))
        tokens, seconds = tokens + 1 + accepted.mean(), seconds + took
    return tokens / seconds


def best(chance, draft_cost, most):
    return max(sum(chance**n for n in range(k + 1)) / (1 + draft_cost * k) for k in range(most + 1))


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize(("chance", "draft_cost"), [(0.9, 0.05), (0.7, 0.3), (0.6, 0.9), (0, 0.3)])
def test_the_depth_comes_close_to_the_best_fixed_one(batch, chance, draft_cost):
    depth = DraftDepth(8)
    run(depth, batch, chance, draft_cost, steps=100)
    assert run(depth, batch, chance, draft_cost, seed=1) > 0.93 * best(chance, draft_cost, 8)


@pytest.mark.parametrize("batch", [1, 64])
def test_drafts_that_are_never_accepted_cost_next_to_nothing(batch):
    depth = DraftDepth(8)
    run(depth, batch, 0.0, 0.3, steps=400)
    assert run(depth, batch, 0.0, 0.3, steps=2000) > 0.995


def test_the_depth_follows_the_batch_and_a_change_of_text():
    depth = DraftDepth(4)
    for batch, draft_cost in (1, 0.05), (64, 1.0):
        run(depth, batch, 0.8, draft_cost, steps=200)
    assert run(depth, 1, 0.8, 0.05) > 2.4 and run(depth, 64, 0.8, 1.0) > 0.97
    run(depth, 1, 0.0, 0.3, steps=200)
    assert run(depth, 1, 1.0, 0.3) > 0.85 * best(1.0, 0.3, 4)
