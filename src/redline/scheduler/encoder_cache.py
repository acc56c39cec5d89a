"""Decides which images a step encodes, and where the workers keep the vision tower's outputs.

An image's outputs are kept in blocks, which are counted from its end. They must outlast a step,
because a prompt is cut into chunks anywhere. The last block has a pool of its own, and so stays for
longer: a prefix hit ends at a page boundary, which may lie within a conversation's newest image.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from redline.scheduler.pixels import PixelStore
from redline.scheduler.plan import Plan
from redline.scheduler.request import Request
from redline.spec.images import ImageSpan, image_key
from redline.spec.step import PAGE_TOKENS, ImageInput, Ints
from redline.spec.vision import BLOCK_TOKENS, TAIL_BLOCKS

_Block = tuple[bytes, int]  # an image's key, and the block's number from the image's end


class _Pool:
    """Slots for blocks, of which the least recently used is taken next."""

    def __init__(self, slots: range) -> None:
        self.size, self._free = len(slots), list(slots)
        self.slot_of: OrderedDict[_Block, int] = OrderedDict()

    def use(self, block: _Block) -> int:
        if block not in self.slot_of:
            self.slot_of[block] = self._free.pop() if self._free else self.slot_of.popitem(False)[1]
        self.slot_of.move_to_end(block)
        return self.slot_of[block]

    def clear(self) -> None:
        self._free += self.slot_of.values()
        self.slot_of.clear()


class _Part(NamedTuple):
    """The positions of a chunk that one image covers."""

    number: int  # of the image in its prompt
    image: ImageSpan
    key: bytes
    start: int
    end: int

    @property
    def blocks(self) -> range:
        last = self.image.end - 1
        return range((last - self.end + 1) // BLOCK_TOKENS, (last - self.start) // BLOCK_TOKENS + 1)


class EncoderCache:
    """`PrefillPlanner` asks it how far a chunk may `reach`, and then has it `add` that chunk.

    Steps run in order, so a later one may overwrite any block. Within a step, every image is
    encoded before any block is read. So a step uses no more blocks than a pool has, and since each
    use makes a block the newest, none of them is evicted.
    """

    def __init__(self, body_blocks: int, chunk_tokens: int, pixels: PixelStore) -> None:
        self._tails = _Pool(range(TAIL_BLOCKS))
        self._bodies = _Pool(range(TAIL_BLOCKS, TAIL_BLOCKS + body_blocks))
        self._chunk_tokens, self._pixels = chunk_tokens, pixels
        self.begin_step()

    def begin_step(self) -> None:
        self._used: set[_Block] = set()
        self._encoded_tokens = 0

    def clear(self) -> None:
        self._tails.clear()
        self._bodies.clear()

    def reach(self, request: Request, start: int, end: int) -> int:
        """Cuts a chunk before the page of its first image that this step cannot have."""
        used, encoded, stop = set(self._used), self._encoded_tokens, end
        parts = list(_parts(request, start, end))
        for part in parts:
            is_cached = self._is_cached(part)
            # An image that is encoded is stored up to its end, for the chunks to come.
            blocks = part.blocks if is_cached else range(part.blocks.stop)
            used.update((part.key, block) for block in blocks)
            encoded += 0 if is_cached else part.image.tokens
            tails = sum(not block for _, block in used)
            fits = tails <= self._tails.size and len(used) - tails <= self._bodies.size
            # The step's first page gets its images whatever they cost, or it could wait forever.
            is_first = not self._used and part.start < start + PAGE_TOKENS
            is_cheap = encoded <= self._chunk_tokens or encoded == part.image.tokens
            if not (fits and (is_cached or is_first or is_cheap)):
                stop = min(stop, part.start)
                break
            if not (is_cached or self._pixels.has(part.key, request.id, part.number)):
                stop = min(stop, part.start)  # the loop goes on, to ask for the others too
        if stop == end:
            return end
        stop = max(stop // PAGE_TOKENS * PAGE_TOKENS, start)
        if stop == start and not self._used:
            self._pixels.protect([each.key for each in parts if each.start < start + PAGE_TOKENS])
        return stop

    def add(self, plan: Plan, request: Request, start: int, end: int) -> None:
        """`end` is what `reach` gave."""
        if not (parts := list(_parts(request, start, end))):
            return
        cached = [self._is_cached(part) for part in parts]
        rows = np.full(min(end, request.prompt_length) - start, -1, np.int32)
        encoded: set[bytes] = set()
        # The cached blocks are used first, so that no new block evicts one of them.
        for is_cached, part in sorted(
            zip(cached, parts, strict=True), key=lambda each: not each[0]
        ):
            if not is_cached and part.key not in encoded:
                # Whole blocks are stored, for every copy of the image that the chunk has.
                blocks = max(each.blocks.stop for each in parts if each.key == part.key)
                first = max(part.image.end - blocks * BLOCK_TOKENS, part.image.start)
                targets = self._rows(part._replace(start=first), part.image.end)
                pixels = self._pixels.take(part.key)
                plan.images.append(ImageInput(pixels, part.image.rows, targets))
                self._encoded_tokens += part.image.tokens
                encoded.add(part.key)
            rows[part.start - start : part.end - start] = self._rows(part, part.end)
        plan.feature_rows[request.row] = rows

    def _pool_of(self, block: int) -> _Pool:
        return self._bodies if block else self._tails

    def _is_cached(self, part: _Part) -> bool:
        return all((part.key, block) in self._pool_of(block).slot_of for block in part.blocks)

    def _rows(self, part: _Part, end: int) -> Ints:
        """The rows of the workers' features for the positions from the part's start to `end`."""
        blocks = part._replace(end=end).blocks
        self._used.update((part.key, block) for block in blocks)
        slots = np.array([self._pool_of(b).use((part.key, b)) for b in blocks], np.int32)
        from_end = part.image.end - 1 - np.arange(part.start, end, dtype=np.int32)
        numbers, offsets = np.divmod(from_end, BLOCK_TOKENS)
        return slots[numbers - blocks.start] * BLOCK_TOKENS + offsets


def _parts(request: Request, start: int, end: int) -> Iterator[_Part]:
    for number, image in enumerate(request.sampling.images):
        if max(image.start, start) < min(image.end, end):
            key = image_key(request.sampling.cache_salt, image)
            yield _Part(number, image, key, max(image.start, start), min(image.end, end))
