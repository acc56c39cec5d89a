import numpy as np
import pytest

from redline.scheduler.depth import DraftDepth
from redline.scheduler.repeats import Repeats
from redline.spec.sampling import Sampling
from redline.spec.step import COPY_MATCH, MAX_DRAFTS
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
        drafts = depth.choose(new := np.zeros(batch, bool)).new
        accepted = np.cumprod(rng.random((batch, drafts)) < chance, axis=1).sum(1)
        took = 1 + draft_cost * drafts
        depth.observe(new, np.full(batch, drafts), accepted, took * rng.normal(1, 0.03))
        tokens, seconds = tokens + 1 + accepted.mean(), seconds + took
    return tokens / seconds


def best(chance, draft_cost, most):
    return max(sum(chance**n for n in range(k + 1)) / (1 + draft_cost * k) for k in range(most + 1))


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize(("chance", "draft_cost"), [(0.9, 0.05), (0.7, 0.3), (0.6, 0.9), (0, 0.3)])
def test_the_depth_comes_close_to_the_best_fixed_one(batch, chance, draft_cost):
    depth = DraftDepth(8)
    run(depth, batch, chance, draft_cost, steps=100)
    assert run(depth, batch, chance, draft_cost, seed=1) > 0.96 * best(chance, draft_cost, 8)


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


@pytest.mark.parametrize("batch", [4, 20])
@pytest.mark.parametrize(("chance", "drafts"), [(0.9, 3), (0.0, 0)])
def test_steps_beside_a_long_prompt_draft_as_the_steps_before_it(batch, chance, drafts):
    rng, new = np.random.default_rng(0), np.zeros(batch, bool)
    for before in range(150, 220):  # so that one prompt comes just as a plain step is due
        depth, chosen = DraftDepth(3), []
        run(depth, 4, chance, 0.1, steps=before)
        for _ in range(20):
            chosen.append(slots := depth.choose(new).new)
            accepted = np.cumprod(rng.random((batch, slots)) < chance, axis=1).sum(1)
            depth.observe(new, np.full(batch, slots), accepted, None)
        assert np.median(chosen) == drafts


def run_mixed(depth, repeating, chances, head_cost, steps):
    """Returns the median depths, and the tokens a second over those of plain steps."""
    rng, repeating = np.random.default_rng(0), np.array(repeating)
    tokens = seconds = 0.0
    chosen = []
    for _ in range(steps):
        chosen.append(depths := depth.choose(repeating))
        slots = np.where(repeating, depths.repeating, depths.new)
        right = rng.random((len(slots), 8)) < np.take(chances, repeating.astype(int))[:, None]
        accepted = np.minimum(np.cumprod(right, axis=1).sum(1), slots)
        took = 1 + 0.13 * slots.mean() + head_cost * depths.head_passes
        depth.observe(repeating, slots, accepted, took * rng.normal(1, 0.02))
        tokens, seconds = tokens + 1 + accepted.mean(), seconds + took
    return tuple(np.median(chosen, axis=0)), tokens / seconds


def test_a_request_that_copies_gets_deep_drafts_beside_others_that_get_none():
    (new, copied, _), gain = run_mixed(DraftDepth(8), [True] + [False] * 7, (0.0, 0.97), 0.0, 600)
    assert (new, copied) == (0, 8) and gain > 1.5


def test_the_head_drafts_new_text_and_is_skipped_while_every_request_copies():
    depth = DraftDepth(8)
    for _ in range(3):
        (new, _, passes), gain = run_mixed(depth, [False], (0.75, 0.97), 0.19, 200)
        assert 1 <= new == passes <= 4 and gain > 1.25
        depths, gain = run_mixed(depth, [True], (0.75, 0.97), 0.19, 40)
        assert depths == (0, 8, 0) and gain > 3.3


def test_the_head_takes_over_where_copies_keep_failing():
    depth = DraftDepth(8)
    run_mixed(depth, [False], (0.85, 0.1), 0.19, 200)
    (_, _, passes), _ = run_mixed(depth, [True], (0.85, 0.1), 0.19, 100)
    assert passes >= 1


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("patience", [1, 12])
def test_a_row_repeats_when_a_plain_search_of_its_own_text_says_so(seed, patience):
    rng, repeats = np.random.default_rng(seed), Repeats(3, 10**6, patience)
    shared, rows, flags = rng.integers(150_000, size=40).tolist(), np.arange(3), []
    for _ in range(3):  # later requests in a row inherit nothing
        texts, known = [], rng.choice([1, COPY_MATCH, 30], 3).astype(np.int32)
        for row in rows:
            texts.append(text := list(shared))
            while len(text) < 300:
                start = rng.integers(len(text))
                text += text[start : start + rng.integers(20)]
                text += rng.integers(150_000, size=rng.integers(20)).tolist()
            repeats.enter(row, np.array(text[: known[row]], np.int32))
        last_repeat = np.full(3, -patience)
        while known.max() < 280:
            new = []
            for row, text in enumerate(texts):
                earlier = {tuple(text[end - COPY_MATCH : end]) for end in range(known[row] + 1)}
                for at in range(known[row], known[row] + rng.integers(1, MAX_DRAFTS + 2)):
                    new.append((row, at, text[at]))
                    if at >= COPY_MATCH and tuple(text[at + 1 - COPY_MATCH : at + 1]) in earlier:
                        last_repeat[row] = at
                    known[row] += 1
            repeats.record(*np.array(new, np.int32).T)
            expected = (known - last_repeat <= patience).tolist()
            assert repeats.of(rows, known).tolist() == expected
            flags += expected
    assert 0.05 < np.mean(flags) < 0.95
