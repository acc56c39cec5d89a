"""Fetches images, and only from the hosts of `--allowed-media-domains`."""

import asyncio
from collections.abc import Sequence

import aiohttp
from yarl import URL

from redline import __version__
from redline.engine.frontend.images.sources import (
    MAX_FILE_BYTES,
    BadImage,
    ImageFile,
    too_many_bytes,
)

FETCH_SECONDS = 20.0  # for all of a request's URLs together, like the bytes
MAX_FETCHED_BYTES = 64 << 20
MAX_REDIRECTS = 5
_CONNECTIONS = 8
_REDIRECTS = 301, 302, 303, 307, 308
_HEADERS = {"User-Agent": f"redline/{__version__}", "Accept-Encoding": "identity"}


class Fetch:
    """The downloads of one request. They send no cookies, and take no proxy from the environment.

    The URL object that is checked is the one that is fetched, so no two parsers can disagree.
    """

    def __init__(self, domains: Sequence[str]) -> None:
        self._allowed = [URL(f"//{domain}") for domain in domains]
        self._bytes_left = MAX_FETCHED_BYTES

    async def all(self, urls: Sequence[str]) -> list[ImageFile | BadImage]:
        deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
            auto_decompress=False,
        ) as session:
            return await asyncio.gather(*(self._one(session, url, deadline) for url in urls))

    async def _one(
        self, session: aiohttp.ClientSession, url: str, deadline: float
    ) -> ImageFile | BadImage:
        try:
            async with asyncio.timeout_at(deadline):
                data = await self._follow(session, URL(url))
            return await asyncio.to_thread(ImageFile.of, data)
        except BadImage as error:
            return BadImage(str(error))
        except TimeoutError:
            return BadImage(f"its download took over {FETCH_SECONDS:g} s")
        except ValueError:
            return BadImage("its URL is malformed")
        except (aiohttp.ClientError, OSError) as error:
            return BadImage(f"its download failed ({type(error).__name__})")

    async def _follow(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        for hops in range(MAX_REDIRECTS + 1):
            if not self._allows(url):
                leads = "redirects to" if hops else "is on"
                raise BadImage(f"its URL {leads} a host that --allowed-media-domains does not list")
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._body(response)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise BadImage(f"its host answered with the status {response.status}")
                url = url.join(URL(response.headers["Location"]))
        raise BadImage(f"its URL redirects more than {MAX_REDIRECTS} times")

    def _allows(self, url: URL) -> bool:
        return url.scheme in ("http", "https") and any(
            _host(url) == _host(entry) and entry.explicit_port in (None, url.port)
            for entry in self._allowed
        )

    async def _body(self, response: aiohttp.ClientResponse) -> bytes:
        if (response.content_length or 0) > MAX_FILE_BYTES:
            raise too_many_bytes()
        data = bytearray()
        async for chunk in response.content.iter_any():
            data += chunk
            self._bytes_left -= len(chunk)
            if len(data) > MAX_FILE_BYTES:
                raise too_many_bytes()
            if self._bytes_left < 0:
                raise BadImage(f"a request may fetch {MAX_FETCHED_BYTES >> 20} MiB in all")
        return bytes(data)


def _host(url: URL) -> str:
    return (url.raw_host or "").lower().removesuffix(".")
