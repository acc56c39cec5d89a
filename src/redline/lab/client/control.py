"""Sends the requests that are not measured: status pages, cache flushes and profiler calls."""

import math
import ssl
from time import monotonic
from typing import Any, NamedTuple, Self

import httpx

from redline.lab.client.reply import error_message
from redline.lab.client.target import Target
from redline.lab.errors import UnreachableError
from redline.lab.io.redaction import redact_text

_MAX_BYTES = 16 * 2**20
_CONNECT_SECONDS = 5
_FLUSH_SECONDS = 10
_LEAST_SECONDS = 5


class Response(NamedTuple):
    status: int
    body: bytes


class Control:
    """A blocking HTTP client for one server's status and admin routes.

    Like the measured requests, it uses no proxy and follows no redirect. Every response is limited
    in size and in time, so a broken server cannot hang a command.
    """

    def __init__(self, target: Target, deadline: float = math.inf) -> None:
        """`deadline` is a time of `monotonic`. No call waits more than a few seconds past it."""
        self.target, self.base_url = target, target.base_url
        self.deadline = deadline
        secure = self.base_url.startswith("https:")
        # Plain HTTP skips loading the CA certificates, which takes longer than all these calls.
        context = (
            ssl.create_default_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        headers = {**target.request_headers, "Accept-Encoding": "identity", "Connection": "close"}
        self._client = httpx.Client(headers=headers, verify=context, trust_env=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def call(
        self, method: str, route: str, json: Any = None, seconds: float = 30, most: int = _MAX_BYTES
    ) -> Response:
        """Sends one request. Raises UnreachableError unless a whole response arrives in time."""
        seconds = min(seconds, max(self.deadline - monotonic(), _LEAST_SECONDS))
        url, deadline = self.base_url + route, monotonic() + seconds
        timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        body = bytearray()
        try:
            with self._client.stream(method, url, json=json, timeout=timeout) as response:
                for data in response.iter_raw():
                    body += data
                    if len(body) > most or monotonic() > deadline:
                        limits = f"{most >> 20} MiB or {seconds:g} s"
                        raise UnreachableError(f"the answer of {url} did not end within {limits}")
                return Response(response.status_code, bytes(body))
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = redact_text(str(error), self.target.secrets) or type(error).__name__
            raise UnreachableError(f"{self.base_url} does not answer: {cause}") from None

    def attempt(self, method: str, route: str, json: Any = None, seconds: float = 30) -> Response:
        """Like `call`, for a request that a run can do without: no response gives status 0."""
        try:
            return self.call(method, route, json, seconds)
        except UnreachableError as error:
            return Response(0, str(error).encode())

    def reason(self, response: Response) -> str:
        """Returns the error message in a refusal's body, with our secrets hidden."""
        return redact_text(error_message(response.body), self.target.secrets)

    def flush_cache(self) -> int:
        """Empties the prefix cache. Returns the status, or 0 if there was no answer."""
        status = self.attempt("POST", f"/flush_cache?timeout={_FLUSH_SECONDS}").status
        if status == 404:  # vLLM has another route for this
            status = self.attempt("POST", "/reset_prefix_cache").status
        return status
