"""A minimal HTTP client that opens one connection for each request, as bench_serving does.

An HTTP library spends more CPU on reading a chunk than a server spends on making it, and that delay
would be measured as the server's. So this is a bare asyncio protocol around httptools.
"""

import asyncio
import socket
import ssl
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import httptools
import msgspec

from redline import __version__
from redline.lab.client.reply import Reply, error_message
from redline.lab.client.request_format import ROUTES, RequestFormat
from redline.lab.errors import UnreachableError

_CONNECT_SECONDS = 10
_MAX_ERROR_BYTES = 64 * 1024


class Exchange(asyncio.Protocol):
    """One HTTP request and its response, on a connection of their own.

    `Endpoint` creates and connects it. It feeds the body to `reply` as the bytes arrive, and
    resolves `finished` exactly once, whether the request succeeded or failed. httptools calls the
    `on_` methods.
    """

    def __init__(self, request: bytes, reply: Reply | None = None) -> None:
        self.reply = reply or Reply()
        self.status = 0
        self.last_read = monotonic()  # when bytes last arrived
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._request = request
        self._parser: Any = httptools.HttpResponseParser(self)
        self._transport: Any = None
        self._framed = False  # without a length or chunks, the body ends with the connection
        self._refusal = b""

    def abandon(self, message: str) -> None:
        """Fails the request with this message, unless it is already done, and closes the socket."""
        self.reply.fail(message)
        self._end()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if self.reply.done:
            transport.abort()
        else:
            transport.write(self._request)
        self._request = b""

    def data_received(self, data: bytes) -> None:
        self.last_read = monotonic()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.reply.fail(f"the reply is not HTTP: {error}")
        if self.reply.done:
            self._end()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.status > 200 or (self.status and not self._framed and not exc):
            self.on_message_complete()
        self.abandon("the stream was cut short" if self.status else "closed without a reply")
        self._parser = self._transport = None

    def on_header(self, name: bytes, value: bytes) -> None:
        self._framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        if self.status == 200:
            self.reply.feed(data, self.last_read)
        elif len(self._refusal) < _MAX_ERROR_BYTES:
            self._refusal += data

    def on_message_complete(self) -> None:
        if self.status == 200:
            self.reply.close(self.last_read)
        elif self.status > 200:
            self.reply.fail(f"HTTP {self.status}: {error_message(self._refusal)}".rstrip(": "))

    def _end(self) -> None:
        if not self.finished.done():
            self.finished.set_result(None)
        if self._transport is not None:
            self._transport.abort()


class Endpoint:
    """The address and headers that all requests of a run share.

    The host name is resolved once, here, so that no measured request waits for DNS.
    """

    def __init__(self, request_format: RequestFormat) -> None:
        url = urlsplit(request_format.base_url)
        secure = url.scheme == "https"
        self._port = url.port or (443 if secure else 80)
        try:
            with socket.create_connection((url.hostname, self._port), _CONNECT_SECONDS) as probe:
                self._address = probe.getpeername()[0]
        except OSError as error:
            raise UnreachableError(
                f"{request_format.base_url} does not answer: {error.strerror or error}"
            ) from None
        self._tls: dict[str, Any] = {}
        if secure:
            self._tls = {"ssl": ssl.create_default_context(), "server_hostname": url.hostname}
        headers = {
            "Host": url.netloc,
            "User-Agent": f"redline/{__version__}",
            "Content-Type": "application/json",
            **request_format.headers,
            "Accept-Encoding": "identity",
            "Connection": "close",
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._head = f"POST {url.path}{ROUTES[request_format.api]} HTTP/1.1\r\n{lines}".encode()

    def prepare(
        self, body: dict[str, Any], routing_key: str | None, reply: Reply | None = None
    ) -> Exchange:
        data = msgspec.json.encode(body)
        key = f"X-SMG-Routing-Key: {routing_key}\r\n".encode() if routing_key else b""
        request = b"%b%bContent-Length: %d\r\n\r\n%b" % (self._head, key, len(data), data)
        return Exchange(request, reply)

    async def complete(self, exchange: Exchange) -> None:
        """Sends the request, and returns when its reply has ended or failed."""
        connecting = asyncio.ensure_future(self._connect(exchange))
        try:
            await exchange.finished
        finally:
            connecting.cancel()
            exchange.abandon("cancelled")

    async def _connect(self, exchange: Exchange) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.create_connection(lambda: exchange, self._address, self._port, **self._tls)
        except OSError as error:
            exchange.abandon(f"cannot connect: {error.strerror or error}")
