"""What the checks share: their sizes, and how an error and a changed bit are measured."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Error limits, relative to a row's norm. Each rounding to bf16 costs about 0.002, and to e4m3 about
# 0.03.
BF16_ERROR, E4M3_ERROR, FP32_ERROR = 0.01, 0.05, 1e-5


class SparseCase(NamedTuple):
    ratio: int  # tokens per entry; 1 is MLA, and 0 is a sliding window alone
    heads: int
    cache_dtype: str
    context: int
    picks: int
    tokens: int = 160  # how many of the context's last tokens are run
    window: int = 128
    pool: int = 1  # in MLA, the tokens that are picked together; above 1 there is no rope


class Sizes(NamedTuple):
    # The last batch size is compared with the reference, and the others with the last.
    batches: tuple[int, ...]
    hidden: int
    width: int
    experts: int
    choices: int
    heads: tuple[tuple[int, int, int], ...]  # query heads, KV heads, head size
    context: int
    vocab: int
    delta_heads: tuple[tuple[int, int], ...]  # key heads, value heads
    sparse: tuple[SparseCase, ...]
    kda_heads: tuple[int, ...] = (2,)


SHORT = Sizes(
    *((1, 7, 40, 300), 576, 256, 16, 4, ((8, 2, 128), (16, 1, 256)), 700, 5003, ((1, 4),)),
    (
        SparseCase(1, 8, "bf16", 700, 300),
        SparseCase(4, 16, "fp8_e4m3", 2000, 200),
        SparseCase(1, 16, "fp8_e4m3", 700, 70, pool=4),
    ),
)
_EVERY_KIND = [
    SparseCase(ratio, heads, dtype, context, picks, pool=pool)
    for ratio, rank_heads, picks, pool in (
        *((1, 8, 2048, 1), (1, 16, 512, 4)),
        *((4, 16, 512, 1), (128, 16, 0, 1), (0, 16, 0, 1)),
    )
    for heads, context in ((64, 160), (64, 1000), (64, 32_000), (rank_heads, 128_000))
    for dtype in ("bf16", "fp8_e4m3")
]
# On Hopper, the first tokens of these score all their rows, and the last ones gather their picks.
_LONG_PROMPTS = (
    SparseCase(1, 8, "bf16", 10_400, 2048, tokens=2200),
    SparseCase(1, 16, "fp8_e4m3", 6400, 512, tokens=1100, pool=4),
    SparseCase(4, 8, "bf16", 13_000, 512, tokens=2200),
)
# A step of a few generated tokens ends an entry of 128.
_ENTRY_ENDS = [SparseCase(128, 16, "bf16", 1100, 0, tokens=count) for count in (256, 258)]
FULL = Sizes(
    (1, 3, 13, 2, 8, 32, 64, 100, 256, 700, 2100),
    *(2048, 768, 128, 8, ((32, 4, 128), (9, 3, 64), (32, 2, 256)), 9000, 151_936),
    ((16, 64), (2, 4)),
    (*_EVERY_KIND, *_LONG_PROMPTS, *_ENTRY_ENDS),
    (64, 16),
)


class Result(NamedTuple):
    name: str
    error: float  # the worst row's error, relative to its norm
    limit: float
    same_bits: bool

    @property
    def passed(self) -> bool:
        return self.error <= self.limit and self.same_bits


def worst_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.double().flatten(1), expected.double().flatten(1)
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(1e-30)).max())


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def across_batches(
    name: str,
    run: Callable[..., Tensor],
    columns: Sequence[Tensor],
    expected: Tensor,
    sizes: Sizes,
    limit: float = BF16_ERROR,
) -> Result:
    """Compares `run` with `expected`, and its bits across batch sizes.

    `run` takes a count and the per-token tensors `columns`. A smaller batch is the last tokens,
    followed by padding.
    """

    def last(tokens: int, padding: int) -> Tensor:
        parts = [torch.cat([each[-tokens:], each[:padding]]) for each in columns]
        return run(torch.tensor([tokens], dtype=torch.int32, device=expected.device), *parts)[
            :tokens
        ]

    whole = last(len(expected), 0)
    same = [same_bits(last(size, size // 8), whole[-size:]) for size in sizes.batches[:-1]]
    return Result(name, worst_error(whole, expected), limit, all(same))
