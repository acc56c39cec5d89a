"""Draws a coding agent's turns from the distribution of real ones.

The tables are fitted to the 48,658 Claude Code turns that kv-cache-tester publishes. docs/bench.md
compares the result with them.
"""

import itertools
import math
import random
from collections.abc import Iterator

import numpy as np

from redline.lab.client.request_format import Block, Turn
from redline.spec.errors import SettingError

_SHARED_TOKENS = 15_000  # the system prompt and the tools, which every conversation starts with
_SUMMARY_TOKENS = 9_000  # what a conversation holds beyond those, just after it is compacted
_LEAST_CONTEXT = 28_000


class _Quantiles:
    """A distribution, given as its values at some percentiles. Its logarithm is interpolated."""

    def __init__(self, values: dict[float, float]) -> None:
        self._ranks, self._logs = np.array(list(values)), np.log(list(values.values()))

    def draw(self, rng: random.Random, least: float = 1e-9, most: float = math.inf) -> float:
        """Draws from the part of the distribution that lies between `least` and `most`."""
        low, high = np.interp([math.log(least), math.log(most)], self._logs, self._ranks)
        value = math.exp(np.interp(rng.uniform(low, high), self._ranks, self._logs))
        return min(max(value, least), most)


_CONTEXT = _Quantiles(
    {0: 20_000, 10: 43_000, 25: 68_000, 50: 105_000, 75: 139_000, 90: 236_000, 100: 400_000}
)
_COMPACTED_AT = _Quantiles({0: 120_000, 80: 155_000, 94: 280_000, 100: 480_000})
# A turn adds a tool's result or the user's words, after the previous reply.
_ADDED = _Quantiles(
    {0: 10, 25: 60, 50: 260, 75: 1_150, 90: 3_800, 95: 8_000, 98: 55_000, 100: 220_000}
)
_OUTPUT = _Quantiles(
    {0: 50, 10: 105, 25: 137, 50: 216, 75: 429, 90: 900, 97: 2_170, 99: 3_660, 100: 7_000}
)
_WAIT_SECONDS = _Quantiles({0: 2, 10: 4, 25: 5, 50: 9, 75: 19, 90: 71, 97: 300, 100: 900})


def draw_turns(seed: int, agent: int, scale: float, context: float) -> Iterator[Turn]:
    """Yields one agent's turns without end. None needs more than `context` tokens with its reply.

    The run starts in the middle of the agent's work, so its first turn holds a whole context. When
    that has grown too long, it is compacted: the agent starts again from the shared prefix and a
    summary. Lengths are drawn at their real size, and then multiplied by `scale`.
    """
    most = context / scale
    if most < _LEAST_CONTEXT:
        raise SettingError(
            f"agents need a context of {math.ceil(_LEAST_CONTEXT * scale):,} tokens, and only "
            f"{context:,.0f} may be used; shorten them with --agentic-length-scale "
            f"{context / 150_000:.2g}"
        )

    def scaled(tokens: float) -> int:
        return max(math.floor(tokens * scale), 1)

    rng = random.Random(f"agent {seed} {agent}")
    shared = Block("shared", scaled(_SHARED_TOKENS))
    held = limit = 0.0
    for number in itertools.count():
        output, wait = _OUTPUT.draw(rng), _WAIT_SECONDS.draw(rng)
        room = most - output - _SHARED_TOKENS
        if number:
            added = _ADDED.draw(rng, most=room)
        else:
            added, wait = _CONTEXT.draw(rng, most=most - output) - _SHARED_TOKENS, 0
        if number and held + added + output <= limit:
            block = Block(f"{agent}/{number}", scaled(added))
            yield Turn("", block.tokens, scaled(output), wait=wait, blocks=[block])
        else:
            added, held = min(max(added, _SUMMARY_TOKENS), room), _SHARED_TOKENS
            limit = _COMPACTED_AT.draw(rng, least=held + added + output)
            limit = min(limit, most)
            block = Block(f"{agent}/{number}", scaled(added))
            tokens = shared.tokens + block.tokens
            yield Turn("", tokens, scaled(output), wait=wait, blocks=[shared, block], kept=0)
        held += added + output
