"""Computes the KL divergence between two servers' top logprobs, and its mean over a text."""

import math
from typing import Any

import numpy as np
from scipy.special import betaincinv, stdtrit

from redline.lab.io.tables import Section, Table, figure
from redline.lab.quality.scores import Passage, Reference, Top
from redline.spec.errors import SettingError

_BLOCKS = 20
_TAIL = 0.025  # on each side of an interval
_LEAST_REST = 1e-5  # a smaller share is lost in the rounding of fp32 logprobs


def divergence(a: Top, b: Top) -> float:
    """Estimates KL(a, b) in nats. It is exact if both list every token.

    The tokens that are not in both lists are pooled into one. The KL among them is estimated by
    assuming that their logprobs differ as much as the listed ones do. That fails if the lists share
    no token, as when a server is broken. So their part also has a lower bound, which follows from
    the fact that no unlisted token is likelier than a listed one.
    """
    both, last_a, last_b = a.keys() & b.keys(), min(a.values()), min(b.values())
    rests = [max(1 - sum(math.exp(top[t]) for t in both), _LEAST_REST) for top in (a, b)]
    noise = float(np.var([a[t] - b[t] for t in both] or 0))
    rest = _term(*map(math.log, rests)) + rests[0] * noise / 2
    least = sum(_term(a[t], min(a[t], last_b)) for t in a.keys() - both)
    least += sum(_term(min(b[t], last_a), b[t]) for t in b.keys() - both)
    return sum(_term(a[t], b[t]) for t in both) + max(rest, least)


def same_top(a: Top, b: Top) -> bool:
    """Equal logprobs are common in bf16, and servers list them in any order."""
    return max(sorted(a), key=a.__getitem__) == max(sorted(b), key=b.__getitem__)


def summarize(first: list[Passage], second: list[Passage]) -> dict[str, Any]:
    """Returns the figures with 95% intervals.

    Neighbouring tokens are alike, so the intervals come from the means of long blocks of tokens.
    """
    ours, theirs = ([token for one in side for token in one.tokens] for side in (first, second))
    if [token[0] for token in ours] != [token[0] for token in theirs]:
        raise SettingError("the sides give different tokens; they need one text and one tokenizer")
    rows = [
        (divergence(a, b), same_top(a, b), own_a, own_b, sum(map(math.exp, a.values())))
        for (_, own_a, a), (_, own_b, b) in zip(ours, theirs, strict=True)
    ]
    kl, same, own_a, own_b, covered = np.mean(rows, 0).tolist()
    blocks = [block.mean(0) for block in np.array_split(np.array(rows), min(_BLOCKS, len(rows)))]
    kl_error, same_error = np.std(blocks, 0, ddof=1)[:2] / math.sqrt(len(blocks))
    t = stdtrit(len(blocks) - 1, 1 - _TAIL)
    factor = math.exp(t * kl_error / kl) if kl else 1  # KL is skewed, so this is on a log scale
    # Clopper and Pearson's interval, for as many independent tokens as would give this error.
    count = min(len(rows), same * (1 - same) / same_error**2 if same_error else math.inf)
    agreed, differed = same * count, (1 - same) * count
    low = float(betaincinv(agreed, differed + 1, _TAIL)) if agreed else 0.0
    high = float(betaincinv(agreed + 1, differed, 1 - _TAIL)) if differed else 1.0
    return {
        "mean_kl": kl,
        "mean_kl_interval": [kl / factor, kl * factor],
        "same_top_token": same,
        "same_top_token_interval": [low, high],
        "perplexity_a": math.exp(min(-own_a, 700)),
        "perplexity_b": math.exp(min(-own_b, 700)),
        "top_mass": covered,
    }


def section(first: Reference, results: list[dict[str, Any]]) -> Section:
    kl, share = "{:.3g} ({:.3g} to {:.3g})", "{:.1%} ({:.1%} to {:.1%})"
    rows = [
        [
            kl.format(one["mean_kl"], *one["mean_kl_interval"]),
            share.format(one["same_top_token"], *one["same_top_token_interval"]),
            f"{figure(one['perplexity_b'])} (A: {figure(one['perplexity_a'])})",
            f"{one['side']}: {one['label']}",
        ]
        for one in results
    ]
    method = (
        "The KL, in nats, is estimated from the top logprobs, which hold "
        f"{results[0]['top_mass']:.0%} of A's probability. Intervals have 95% confidence."
    )
    table = Table(["Mean KL", "Same top token", "Perplexity", "Side"], rows)
    return Section(f"Against A ({first.label}), on {len(first):,} tokens", [table, method])


def _term(a: float, b: float) -> float:
    """One token's part of the KL, as p log(p / q) - p + q, which is never negative."""
    return max(math.exp(a) * (a - b - 1) + math.exp(b), 0.0)
