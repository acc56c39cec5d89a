import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr
from scipy.stats import binomtest

from redline.lab.quality.divergence import divergence, same_top, summarize
from redline.lab.quality.scores import Passage

ZIPF = -1.5 * np.log(np.arange(1, 2001))


def top(logprobs, count):
    return {int(i): float(logprobs[i]) for i in np.argsort(-logprobs)[:count]}


def whole(a, b):
    return rel_entr(np.exp(a), np.exp(b)).sum()


def noisy(rng, spread):
    return log_softmax(ZIPF), log_softmax(ZIPF + rng.normal(0, spread, len(ZIPF)))


@pytest.mark.parametrize("spread", [0, 0.01, 1, 10])
def test_with_every_token_listed_it_is_the_kl(spread):
    a, b = noisy(np.random.default_rng(0), spread)
    assert divergence(top(a, 2000), top(b, 2000)) == pytest.approx(whole(a, b), rel=0.01)


@pytest.mark.parametrize("counts", [(64, 64), (20, 20), (64, 20), (20, 64)])
@pytest.mark.parametrize("spread", [0.02, 0.3])
def test_the_top_logprobs_come_close_to_the_whole_vocabulary(counts, spread):
    rng = np.random.default_rng(1)
    pairs = [noisy(rng, spread) for _ in range(100)]
    found = sum(divergence(*map(top, pair, counts)) for pair in pairs)
    assert found == pytest.approx(sum(whole(*pair) for pair in pairs), rel=0.1)


def test_lists_that_share_no_token_are_far_apart():
    a = log_softmax(ZIPF)
    assert 2 < divergence(top(a, 20), top(a[::-1], 20)) < whole(a, a[::-1])


def test_a_tie_is_the_same_top_token_in_any_order():
    assert same_top({1: -1.0, 2: -1.0}, {2: -1.0, 1: -1.0})
    assert not same_top({1: -1.0, 2: -1.1}, {2: -1.0, 1: -1.1})


def sides(shifts):
    """Two tokens. A has 60% on the first, and B's logit of the second is higher by each shift."""

    def side(shifts):
        rows = log_softmax(np.log([0.6, 0.4]) + np.outer(shifts, [0, 1]), axis=1)
        return [Passage("", [(0, row[0], dict(enumerate(row))) for row in rows.tolist()])]

    return side(0 * shifts), side(shifts)


def test_equal_sides_give_zero_but_no_certainty_about_the_top_token():
    found = summarize(*sides(np.zeros(100)))
    assert (found["mean_kl"], found["mean_kl_interval"], found["same_top_token"]) == (0, [0, 0], 1)
    assert found["same_top_token_interval"] == pytest.approx(binomtest(100, 100).proportion_ci())
    assert found["perplexity_a"] == pytest.approx(1 / 0.6)


def test_the_intervals_hold_although_neighbouring_tokens_are_alike():
    rng = np.random.default_rng(2)
    results = [summarize(*sides(rng.normal(0, 0.4, 40).repeat(5))) for _ in range(80)]
    for name in "mean_kl", "same_top_token":
        truth = np.mean([one[name] for one in results])
        bounds = np.array([one[f"{name}_interval"] for one in results])
        assert np.mean((bounds[:, 0] <= truth) & (truth <= bounds[:, 1])) >= 0.9
