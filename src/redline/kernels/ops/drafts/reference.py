"""N-gram drafts in plain NumPy, which is also how a CPU makes them."""

import numpy as np

from redline.spec.step import LONGEST_MATCH, SHORTEST_MATCH, Ints


def continuation(tokens: Ints, max_drafts: int) -> Ints:
    """The tokens that followed the longest earlier repeat of the end of `tokens`.

    Of equally long repeats, the latest counts. A longer repeat gives more drafts.
    """
    ends, length = np.arange(len(tokens) - 1), 0
    while length < min(LONGEST_MATCH, len(tokens)):
        longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    if length < SHORTEST_MATCH:
        return tokens[:0]
    count = min(max_drafts, 2 * length - 3)
    # If the continuation reaches the end of `tokens`, it repeats.
    return np.resize(tokens[ends[-1] + 1 :][:count], count)
