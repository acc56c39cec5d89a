"""The server to measure, as the user's flags describe it."""

import base64
import os
import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote, urlsplit

from redline.lab.io.redaction import redact_text
from redline.spec.errors import SettingError

Api = Literal["generate", "completions", "chat"]

BACKENDS: dict[str, Api] = {
    "sglang": "generate",
    "sglang-native": "generate",
    "sglang-oai": "completions",
    "sglang-oai-chat": "chat",
    "vllm": "completions",
    "vllm-chat": "chat",
    "lmdeploy": "completions",
    "lmdeploy-chat": "chat",
    "openai": "completions",
    "openai-chat": "chat",
}
_ROUTE = re.compile(r"(/v1(/chat/completions|/completions|/models)?|/generate)?/*$")
_ADDRESS = re.compile(
    r"[A-Za-z]+://\S*|(\S+@)?([\w.-]+|\[[\w:]+\]):\d+(/\S*)?|localhost|\d+(\.\d+){3}"
)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]*")


def is_address(text: str) -> bool:
    """Whether an argument that could also be a file or a command looks like a server's address."""
    return bool(_ADDRESS.fullmatch(text.strip()))


@dataclass(frozen=True)
class Target:
    """A server's address, with the user's choice of back end, model and headers.

    A field that is None is filled in by asking the server. `url` and `headers` may hold secrets, so
    only `base_url` may be shown or stored.
    """

    url: str = field(repr=False)  # may include user:password@
    backend: str | None = None
    model: str | None = None
    served_model_name: str | None = None  # sent in requests, if it is not `model`
    tokenizer: str | None = None
    gpu: str | None = None  # the card whose bandwidth and FLOPs give the floor
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.backend is not None and self.backend not in BACKENDS:
            raise SettingError(
                f"--backend {self.backend} does not speak OpenAI's or SGLang's API; "
                f"use one of {', '.join(BACKENDS)}"
            )
        try:
            parts = urlsplit(self._full_url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not re.fullmatch(r"[!-~]+", self.url) or parts.query or parts.fragment:
            shown = redact_text(self._full_url.partition("?")[0])
            raise SettingError(
                f"{shown!r} is not a server's address; write it like http://127.0.0.1:30000, "
                "without a query"
            )
        for name, value in self.request_headers.items():
            if not _HEADER_NAME.fullmatch(name):
                raise SettingError("--header takes NAME=VALUE, with no space or colon in the name")
            if not _HEADER_VALUE.fullmatch(value):
                raise SettingError(f"the value of the header {name} must be printable ASCII")

    @property
    def base_url(self) -> str:
        """The URL without a login or a route, which is safe to show and to store."""
        parts = urlsplit(self._full_url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{_ROUTE.sub('', parts.path)}"

    @property
    def request_headers(self) -> dict[str, str]:
        """The user's headers, plus Authorization unless they set it.

        That comes from the URL's login, or else from the variables that bench_serving reads.
        """
        headers = {name.title(): value.strip() for name, value in self.headers.items()}
        parts = urlsplit(self._full_url)
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            headers.setdefault(
                "Authorization", f"Basic {base64.b64encode(login.encode()).decode()}"
            )
        if key := os.environ.get("OPENAI_API_KEY", "").strip():
            headers.setdefault("Authorization", f"Bearer {key}")
        if key := os.environ.get("API_KEY", "").strip():
            headers.setdefault("Authorization", key)
        return headers

    @property
    def secrets(self) -> list[str]:
        """The header values and password to hide, since a server may echo them in an error."""
        values = [*self.request_headers.values(), unquote(urlsplit(self._full_url).password or "")]
        return [*values, *(value.rpartition(" ")[2] for value in values)]

    @property
    def _full_url(self) -> str:
        return self.url if "://" in self.url else f"http://{self.url}"
