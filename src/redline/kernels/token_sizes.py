"""The counts of tokens that routing and the products have to agree on."""

from redline.kernels.cuda.runtime import Card

MAX_NOMINAL_TOKENS = 8192


def nominal_tokens(tokens: int) -> int:
    """The batch size whose tiles serve this one."""
    return min(MAX_NOMINAL_TOKENS, 1 << (tokens - 1).bit_length())


def group_size(tokens: int, choices: int, experts: int, card: Card) -> int:
    """Large enough that an expert's weights are usually read once."""
    tokens = nominal_tokens(tokens)
    mean = tokens * choices / experts
    if tokens <= 8:
        return tokens if tokens > 2 else 1  # two tokens seldom share an expert
    for limit, size in (2, 8), (8, 16), (16, 32), (32, 64), (64, 96):
        if mean <= limit:
            return size
    return 144 if card.has_wgmma else 96
