"""N-gram drafts in plain NumPy, which is also how a CPU makes them."""

import numpy as np

from redline.spec.step import COPY_MATCH, LONGEST_MATCH, SHORTEST_MATCH, Ints


def continuation(tokens: Ints, max_drafts: int, head_drafts: int = 0) -> Ints:
    """The tokens that followed the longest earlier repeat of the end of `tokens`.

    Of equally long repeats, the latest counts. A longer repeat gives more drafts. If the MTP head
    has made `head_drafts`, they stand and the result is empty, unless a long repeat gives more.
    """
    ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 0
    while length < min(LONGEST_MATCH, len(tokens)):
        longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    count = min(max_drafts, 2 * length - 3)
    if length < (COPY_MATCH if head_drafts else SHORTEST_MATCH) or count <= head_drafts:
        return tokens[:0]
    # If the continuation reaches the end of `tokens`, it repeats.
    return np.resize(tokens[ends[-1] + 1 :][:count], count)
