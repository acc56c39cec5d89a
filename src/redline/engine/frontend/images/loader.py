"""Fetches, checks and decodes the images of requests, on threads that no stream waits for."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from redline.engine.frontend.images.decoding import count_tokens, decode
from redline.engine.frontend.images.sources import BadImage, ImageFile, Source, Url
from redline.spec.vision import VisionSpec

T = TypeVar("T")

_THREADS = 2  # the largest image takes up to 1.3 GiB while it is decoded
_FETCHING_REQUESTS = 8
_KNOWN_IMAGES = 65536
# A request keeps this much of the pixels that checking its images gave, and sends them along.
_FRESH_BYTES = 64 << 20
_NO_URLS = "it is a URL, and the server was started without --allowed-media-domains"


@dataclass(eq=False, slots=True)
class Picture:
    """One image of a request. It keeps its file, in case the core asks for the pixels."""

    loader: "ImageLoader"
    file: ImageFile
    tokens: int
    grid: tuple[int, int] | None = None  # set once the whole file is known to be sound
    fresh_pixels: bytes = b""

    async def pixels(self) -> bytes:
        """Raises BadImage only if memory runs out, since the file has been decoded before."""
        spec = self.loader.spec
        decoded = await self.loader.on_thread(lambda: decode(self.file.read(), spec))
        if decoded[:2] != self.grid:
            raise BadImage("it was decoded to another size than before")
        return decoded.pixels


# What one request has learned of its images, by URL or digest. It lasts while the request is read.
RequestImages = dict[Url | bytes, Picture | BadImage]


class ImagesPending(Exception):
    """The request cannot be read yet. Its reader awaits `load()`, and then reads it again."""

    def __init__(self, load: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self.load = load


class ImageLoader:
    """The input processor has one if the model sees. Request threads and the event loop share it.

    It remembers the size of each file that a caller has sent, or what is wrong with it. So the
    images of a conversation's earlier turns are hashed, and not decoded.
    """

    def __init__(self, spec: VisionSpec, domains: Sequence[str], max_tokens: int) -> None:
        self.spec, self._domains, self._max_tokens = spec, domains, max_tokens
        # Runs a coroutine on the event loop to its end. If set, `ImagesPending` is never raised.
        self.wait: Callable[[Coroutine[Any, Any, None]], None] | None = None
        self._threads = ThreadPoolExecutor(_THREADS, "redline-image")
        self._fetching = asyncio.Semaphore(_FETCHING_REQUESTS)
        self._known: OrderedDict[bytes, tuple[int, int] | str] = OrderedDict()
        self._lock = threading.Lock()

    def read(
        self, prompts: Sequence[Sequence[Source]], scope: bytes | None, found: RequestImages
    ) -> list[list[Picture | BadImage]]:
        """Takes the images of each prompt. Those of one that is too long are left unchecked.

        `scope` stands for the caller. With None, nothing is remembered.
        """
        for source in (each for sources in prompts for each in sources):
            if isinstance(source, ImageFile) and source.digest not in found:
                self._recall(source, scope, found)
        if not all(self._is_loaded(sources, found) for sources in prompts):
            load = partial(self._load, prompts, scope, found)
            if not self.wait:
                raise ImagesPending(load)
            self.wait(load())
        return [[_result(source, found) for source in sources] for sources in prompts]

    def forget(self) -> None:
        with self._lock:
            self._known.clear()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _is_loaded(self, sources: Sequence[Source], found: RequestImages) -> bool:
        keys = (_key(source) for source in sources if not isinstance(source, BadImage))
        return all(key in found for key in keys) and not self._unchecked(sources, found)

    def _unchecked(self, sources: Sequence[Source], found: RequestImages) -> list[Picture]:
        pictures = [p for each in sources if isinstance(p := _result(each, found), Picture)]
        if sum(picture.tokens for picture in pictures) > self._max_tokens:
            return []
        return [picture for picture in dict.fromkeys(pictures) if not picture.grid]

    async def _load(
        self, prompts: Sequence[Sequence[Source]], scope: bytes | None, found: RequestImages
    ) -> None:
        sources = [each for sources in prompts for each in sources]
        urls = [*{each: None for each in sources if isinstance(each, Url) and each not in found}]
        async with self._fetching if urls else nullcontext():
            fetched = dict(zip(urls, await self._fetch(urls), strict=True))
            for file in (*sources, *fetched.values()):
                if isinstance(file, ImageFile) and file.digest not in found:
                    self._recall(file, scope, found)
                    if file.digest not in found:
                        found[file.digest] = await self.on_thread(partial(self._measure, file))
            for url, file in fetched.items():
                found[url] = file if isinstance(file, BadImage) else found[file.digest]
            pictures = {p: None for each in prompts for p in self._unchecked(each, found)}
            # A request queues only as many as there are threads, so that others get their turns.
            pending = iter(pictures)

            async def check_each() -> None:
                for picture in pending:
                    await self._check(picture, scope, found)

            await asyncio.gather(*(check_each() for _ in range(_THREADS)))

    async def _fetch(self, urls: list[Url]) -> Sequence[ImageFile | BadImage]:
        if not (urls and self._domains):
            return [BadImage(_NO_URLS)] * len(urls)
        from redline.engine.frontend.images.fetching import Fetch  # aiohttp is slow to import

        return await Fetch(self._domains).all([url.text for url in urls])

    def _measure(self, file: ImageFile) -> Picture | BadImage:
        try:
            return Picture(self, file, count_tokens(file.read(), self.spec))
        except BadImage as error:
            return BadImage(str(error))

    async def _check(self, picture: Picture, scope: bytes | None, found: RequestImages) -> None:
        outcome: tuple[int, int] | str
        try:
            decoded = await self.on_thread(lambda: decode(picture.file.read(), self.spec))
        except BadImage as error:
            outcome = str(error)
            found.update({key: BadImage(outcome) for key, each in found.items() if each is picture})
        else:
            outcome = picture.grid = decoded.rows, decoded.columns
            held = sum(len(p.fresh_pixels) for p in {*found.values()} if isinstance(p, Picture))
            if held + len(decoded.pixels) <= _FRESH_BYTES:
                picture.fresh_pixels = decoded.pixels
        if scope is not None:
            with self._lock:
                self._known[scope + picture.file.digest] = outcome
                if len(self._known) > _KNOWN_IMAGES:
                    self._known.popitem(last=False)

    def _recall(self, file: ImageFile, scope: bytes | None, found: RequestImages) -> None:
        with self._lock:
            if scope is None or (key := scope + file.digest) not in self._known:
                return
            self._known.move_to_end(key)
            outcome = self._known[key]
        if isinstance(outcome, str):
            found[file.digest] = BadImage(outcome)
        else:
            found[file.digest] = Picture(self, file, outcome[0] * outcome[1], outcome)


def _key(source: ImageFile | Url) -> Url | bytes:
    return source if isinstance(source, Url) else source.digest


def _result(source: Source, found: RequestImages) -> Picture | BadImage:
    return source if isinstance(source, BadImage) else found[_key(source)]
