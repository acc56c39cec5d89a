"""The decoded images that the core holds until a step takes them."""

from collections import OrderedDict

from redline.spec.messages import WantPixels

_MOST_BYTES = 256 << 20


class PixelStore:
    """The core has one, which its schedulers share. Keys are those of `spec.images.image_key`.

    The front end sends a new image's pixels ahead of its request. An image that it has seen before
    is probably in the prefix cache, so it decodes that one again only if a scheduler asks.
    """

    def __init__(self) -> None:
        self._pixels: OrderedDict[bytes, bytes] = OrderedDict()  # least recently wanted first
        self._bytes = 0
        self._awaited: set[bytes] = set()
        self._unsent: list[WantPixels] = []
        self._needed: frozenset[bytes] = frozenset()

    @property
    def is_waiting(self) -> bool:
        return bool(self._awaited)

    def put(self, key: bytes, pixels: bytes) -> None:
        """Empty pixels say that the request which was asked has ended."""
        self._awaited.discard(key)
        if not pixels or key in self._pixels:
            return
        self._pixels[key] = pixels
        self._bytes += len(pixels)
        for old in [each for each in self._pixels if each != key and each not in self._needed]:
            if self._bytes > _MOST_BYTES:
                self.take(old)

    def has(self, key: bytes, request: int, number: int) -> bool:
        """If not, the front end is asked for them, as image `number` of this request."""
        if key in self._pixels:
            self._pixels.move_to_end(key)
            return True
        if key not in self._awaited:
            self._awaited.add(key)
            self._unsent.append(WantPixels(key, request, number))
        return False

    def protect(self, keys: list[bytes]) -> None:
        """One page needs all these at once, so none is dropped to make room for another."""
        self._needed = frozenset(keys)

    def take(self, key: bytes) -> bytes:
        pixels = self._pixels.pop(key)
        self._bytes -= len(pixels)
        return pixels

    def questions(self) -> list[WantPixels]:
        """Those that the core has yet to send."""
        unsent, self._unsent = self._unsent, []
        return unsent
