"""The token counts for which a GPU worker captures graphs. A step is padded to the next one."""

# Tensor-parallel ranks exchange the padding too, so they get `fine` buckets: from 64 tokens on,
# each power of two is multiplied by these 32nds. No bucket is then more than an eighth padding.
_FINE_FROM, _STEPS = 64, (32, 36, 40, 45, 50, 56)


def buckets(largest: int, smallest: int = 1, *, fine: bool = False) -> list[int]:
    """Powers of two are enough for one rank: kernels skip padding, so a bucket only picks tiles."""
    powers = [1 << bits for bits in range(largest.bit_length())]
    steps = {size: _STEPS if fine and size >= _FINE_FROM else _STEPS[:1] for size in powers}
    sizes = [size * step // 32 for size in powers for step in steps[size]]
    return [size for size in sizes if smallest <= size < largest] + [largest]


def bucket_of(count: int, *, fine: bool = False) -> int:
    return next(size for size in buckets(2 * count, fine=fine) if size >= count)
