"""A prompt's images, as the core and the workers know them."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray


class ImageSpan(msgspec.Struct, frozen=True, array_like=True):
    """The tokens of one image in a prompt. They cover it row by row."""

    start: int
    rows: int
    columns: int
    digest: bytes  # of the image's file

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


def image_key(cache_salt: bytes, image: ImageSpan) -> bytes:
    """Names an image's pixels and its encoding. Like pages, these are shared only within a salt."""
    return cache_salt + image.digest


def rope_entries(images: Sequence[ImageSpan], slots: int) -> NDArray[np.int32]:
    """[slots, 4]: one request's part of `ImageTables.entries`."""
    entries, shift = np.zeros((slots, 4), np.int32), 0
    for number, image in enumerate(images, 1):
        shift += image.tokens - max(image.rows, image.columns)
        entries[len(images) - number] = image.start, image.end, image.columns, shift
    return entries
