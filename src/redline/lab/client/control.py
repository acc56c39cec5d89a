"""The requests that are not measured: status pages, the cache flush and the profiler."""

import math
import ssl
from time import monotonic
from typing import Any, NamedTuple, Self

import httpx

from redline.lab.client.reply import error_message
from redline.lab.client.target import Target
from redline.lab.errors import UnreachableError
from redline.lab.io.redaction import redact_text

__all__ = ["Control", "Response"]

_MAX_BYTES = 16 * 2**20
_CONNECT_SECONDS = 5
_FLUSH_SECONDS = 10
_LEAST_SECONDS = 5


class Response(NamedTuple):
    status: int
    body: bytes


class Control:
    """Like the measured requests, these pass no proxy and follow no redirect."""

    def __init__(self, target: Target, deadline: float = math.inf) -> None:
        """No call waits more than a few seconds past `deadline`, a time of `monotonic`."""
        self.base_url = target.base_url
        self._deadline = deadline
        self._secrets = target.secrets
        secure = self.base_url.startswith("https:")
        # Loading the certificates takes longer than all of a run's requests here.
        context = (
            ssl.create_default_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        headers = {**target.request_headers, "Accept-Encoding": "identity", "Connection": "close"}
        self._client = httpx.Client(headers=headers, verify=context, trust_env=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def call(self, method: str, route: str, json: Any = None, seconds: float = 30) -> Response:
        seconds = min(seconds, max(self._deadline - monotonic(), _LEAST_SECONDS))
        url, deadline = self.base_url + route, monotonic() + seconds
        timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        body = bytearray()
        try:
            with self._client.stream(method, url, json=json, timeout=timeout) as response:
                for data in response.iter_raw():
                    body += data
                    if len(body) > _MAX_BYTES or monotonic() > deadline:
                        limits = f"{_MAX_BYTES >> 20} MiB or {seconds:g} s"
                        raise UnreachableError(f"the answer of {url} did not end within {limits}")
                return Response(response.status_code, bytes(body))
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = redact_text(str(error), self._secrets) or type(error).__name__
            raise UnreachableError(f"{self.base_url} does not answer: {cause}") from None

    def attempt(self, method: str, route: str, json: Any = None, seconds: float = 30) -> Response:
        """For what a run can do without. The status is 0 if there was no answer."""
        try:
            return self.call(method, route, json, seconds)
        except UnreachableError as error:
            return Response(0, str(error).encode())

    def reason(self, response: Response) -> str:
        """What the body of a refusal says, without our secrets."""
        return redact_text(error_message(response.body), self._secrets)

    def flush_cache(self) -> int:
        """Empties the prefix cache. Returns the status, or 0 if there was no answer."""
        status = self.attempt("POST", f"/flush_cache?timeout={_FLUSH_SECONDS}").status
        if status == 404:  # vLLM's name for it
            status = self.attempt("POST", "/reset_prefix_cache").status
        return status
