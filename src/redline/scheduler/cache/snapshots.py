"""Chooses the positions at which a prompt's recurrent state is copied into the prefix cache.

A model with recurrent state can reuse cached pages only up to a snapshot. A snapshot is some keyed
pages of the same pool, and losing any one of them loses it.
"""

from redline.spec.step import PAGE_TOKENS

# A chat template ends a prompt with a few tokens, such as `<think>`, that the next turn may lack.
_TEMPLATE_TOKENS = 16
# A guess must save an eighth of the tokens whose pages take as much memory as it does.
_GUESS_COST_SHARE = 8


def turn_ends(prompt_length: int, grid: int) -> list[int]:
    """Where the next turn of a conversation may start from: one or two positions, in order."""
    ends = {(prompt_length - 1 - margin) // grid * grid for margin in (0, _TEMPLATE_TOKENS)}
    return sorted(end for end in ends if end > 0)


def guesses(start: int, end: int, grid: int, state_pages: int) -> list[int]:
    """Positions for other prompts to fork from, if the tokens from `start` to `end` are computed.

    They lie at growing distances from the end. A prompt that shares over half of this one reuses
    at least three quarters of what it shares, and more if it forks near the end. The most useful
    comes first.
    """

    def share(tokens: int, numerator: int, denominator: int) -> int:
        return -(-tokens * numerator // (denominator * grid)) * grid

    first = share(end, 3, 4)
    if start >= first:
        return []
    least_gain, chosen = state_pages * PAGE_TOKENS // _GUESS_COST_SHARE, [start]
    for tokens in first, share(end, 15, 16), share(first, 3, 4), share(end, 63, 64):
        gain = tokens - max((each for each in chosen if each <= tokens), default=tokens)
        if gain > least_gain and tokens < end:
            chosen.append(tokens)
    return chosen[1:]
