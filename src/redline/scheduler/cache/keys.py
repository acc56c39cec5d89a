"""The keys under which every tier keeps pages and snapshots."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import msgspec

from redline.spec.images import ImageSpan
from redline.spec.step import PAGE_TOKENS, Ints


def prefix_keys(
    tokens: Ints, salt: bytes = b"", known: Sequence[bytes] = (), images: Sequence[ImageSpan] = ()
) -> list[bytes]:
    """A hash for each whole page, which covers `salt` and every token up to that page's end.

    It also covers the content, place and size of each image that starts there or earlier. `known`
    holds the first hashes, where they have been computed before.
    """
    keys, starting = list(known), defaultdict[int, bytes](bytes)
    for image in images:
        starting[image.start // PAGE_TOKENS] += msgspec.msgpack.encode(image)
    for index in range(len(keys), len(tokens) // PAGE_TOKENS):
        page = tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS].tobytes()
        if index in starting:
            page += starting[index]
        keys.append(hashlib.blake2b((keys[-1] if keys else salt) + page, digest_size=20).digest())
    return keys


def grouped_keys(keys: Sequence[bytes], size: int) -> list[bytes]:
    """Keys for pages that are shared only in groups of `size`. Each covers its whole group."""
    if size == 1:
        return list(keys)
    return [key + bytes([place]) for key in keys[size - 1 :: size] for place in range(size)]


def key_at(keys: Sequence[bytes], tokens: int) -> bytes:
    """The key of the page that ends after `tokens`. It names that whole prefix."""
    return keys[tokens // PAGE_TOKENS - 1]


def snapshot_keys(prefix: bytes, pages: int) -> list[bytes]:
    """The keys of the pages that hold the recurrent state at the end of this prefix."""
    return [prefix + suffix for suffix in _suffixes(pages)]


@cache
def _suffixes(pages: int) -> list[bytes]:
    return [index.to_bytes(4, "little") for index in range(pages)]
