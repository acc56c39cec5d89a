"""The token counts on which a GPU's routing and GEMMs must agree."""

from redline.kernels.cuda.runtime import Card

MAX_NOMINAL_TOKENS = 8192


def nominal_tokens(tokens: int) -> int:
    """The batch size whose tiles serve `tokens`: the next power of two, up to a limit."""
    return min(MAX_NOMINAL_TOKENS, 1 << (tokens - 1).bit_length())


def group_size(tokens: int, choices: int, experts: int, card: Card) -> int:
    """The most tokens of one expert that a GEMM multiplies at once.

    It is large enough that an expert's weights are usually read only once.
    """
    tokens = nominal_tokens(tokens)
    mean = tokens * choices / experts
    if tokens <= 8:
        return tokens if tokens > 2 else 1  # two tokens seldom share an expert
    for limit, size in (2, 8), (8, 16), (16, 32), (32, 64), (64, 96):
        if mean <= limit:
            return size
    return 144 if card.has_wgmma else 96


def largest_prompt_group(card: Card) -> int:
    """The most prompt tokens that fp8_gemm.cu multiplies at once.

    Shared memory then holds four stages on Hopper, and two on SM120.
    """
    return 128 if card.has_wgmma else 96


def generated_group_size(tokens: int, choices: int, experts: int, card: Card) -> int:
    """`group_size` where prompt tokens are in FP8. Their own groups are twice as large."""
    mean = nominal_tokens(tokens) * choices / experts
    return 16 if mean <= 16 else 32 if mean <= 32 else largest_prompt_group(card) // 2
