"""Reads what a server reports about itself: its models, settings, version and limits."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from redline.lab.client.control import Control, Response
from redline.lab.client.target import Target
from redline.lab.errors import UnreachableError
from redline.lab.io.json_lines import positive_int
from redline.lab.io.redaction import redact
from redline.spec.errors import SettingError

# These keys of /server_info describe the server's state, and are not settings.
_STATE = frozenset(
    {"internal_states", "settings", "status", "version", "graph_buckets", "exact", "decode"}
    | {"startup_seconds"}
)


class ServerFacts(NamedTuple):
    """What `ask_server` found out. Any of it may be missing, since servers differ."""

    info: dict[str, Any] | None  # /server_info without secrets, or None if there is none
    settings: dict[str, Any]
    version: str | None = None
    models: tuple[str, ...] = ()
    model_path: str | None = None
    context: int | None = None  # the most tokens in a request
    slots: int | None = None  # llama.cpp's limit on running requests

    def number(self, name: str) -> int | None:
        """Returns a setting's value if that is a positive integer."""
        return positive_int(self.settings.get(name))

    def model_names(self, target: Target) -> list[str]:
        """The names and paths under which the served model's files may be on this machine."""
        only = self.models if len(self.models) == 1 else ()
        return [name for name in (self.model_path, target.model, *only) if name]

    @property
    def replicas(self) -> int:
        return self.number("dp_size") or 1

    @property
    def capacity(self) -> int | None:
        """The most requests that run at once."""
        each = self.capacity_per_rank
        return each * self.replicas if each else self.number("max_running_requests") or self.slots

    @property
    def capacity_per_rank(self) -> int | None:
        return positive_int(_state(self.info).get("effective_max_running_requests_per_dp"))

    @property
    def printed(self) -> dict[str, Any]:
        """The settings as listed at the top of /server_info, before the scheduler limits them."""
        return {name: value for name, value in _worker(self.info).items() if name not in _STATE}

    @property
    def exact(self) -> bool:
        """Whether the server declares that an answer's bits do not depend on the batch."""
        declared = _worker(self.info).get("exact")
        if declared is None:
            declared = self.settings.get("enable_deterministic_inference")
        return declared is True

    @property
    def gpu_name(self) -> str | None:
        """The card that Redline says it found. Other servers do not name theirs."""
        try:
            verb, _, name = _worker(self.info)["settings"]["device"]["reason"].partition(" ")
        except (KeyError, TypeError, AttributeError):
            return None
        return name if verb == "found" else None

    @property
    def graph_buckets(self) -> Any:
        """The CUDA graph batch sizes that Redline lists, or None for any other server."""
        return _worker(self.info).get("graph_buckets")

    @property
    def graphs_disabled(self) -> bool:
        return any(self.settings.get(f"disable_{kind}cuda_graph") for kind in ("", "decode_"))

    @property
    def max_graph_batch(self) -> int | None:
        return self.number("cuda_graph_max_bs_decode") or self.number("cuda_graph_max_bs")

    @property
    def accept_length(self) -> float | None:
        """The mean number of tokens that a step of speculative decoding yields."""
        value = _state(self.info).get("avg_spec_accept_length")
        return float(value) if isinstance(value, int | float) and 0 < value < 1e6 else None


def ask_server(control: Control) -> ServerFacts:
    """Reads the status routes. Raises if the server refuses us or is not ready."""
    target, listing = control.target, control.call("GET", "/v1/models")
    if listing.status in (401, 403):  # 403 is also how a keyless server refuses an unknown Host
        raise SettingError(
            f"{control.base_url} answers {listing.status}; set OPENAI_API_KEY if it needs a key "
            f"(a benchmark also takes --header). It says: {control.reason(listing)}"
        )
    if 300 <= listing.status < 400:
        raise SettingError(f"{control.base_url} redirects; give the final address, perhaps https")
    if listing.status in (502, 503, 504):
        raise UnreachableError(f"{control.base_url} is not ready: it answers {listing.status}")
    data = _document(listing).get("data")
    cards = [
        card
        for card in (data if isinstance(data, list) else [])
        if isinstance(card, dict) and isinstance(card.get("id"), str)
    ]
    name = target.served_model_name or target.model
    card = next((card for card in cards if card["id"] == name), cards[0] if cards else {})

    info = read_server_info(control)
    settings = effective_settings(info)
    # vLLM has no /server_info, but has /version.
    version = (_worker(info) if info else _get(control, "/version")).get("version")
    path = settings.get("model_path") or card.get("root")
    lengths = [card.get("max_model_len"), settings.get("context_length")]
    props = _get(control, "/props") if card.get("owned_by") == "llamacpp" else {}
    return ServerFacts(
        info,
        settings,
        version if isinstance(version, str) else None,
        tuple(card["id"] for card in cards),
        path if isinstance(path, str) else None,
        min(filter(None, map(positive_int, lengths)), default=None),
        positive_int(props.get("total_slots")),
    )


def read_server_info(control: Control) -> dict[str, Any] | None:
    return _get(control, "/server_info") or _get(control, "/get_server_info") or None


def read_architecture(control: Control) -> str | None:
    """Returns the served model's `model_type`, which does not depend on its folder's name."""
    kind = (_get(control, "/model_info") or _get(control, "/get_model_info")).get("model_type")
    return kind if isinstance(kind, str) else None


def effective_settings(info: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the settings in effect.

    SGLang lists the requested values at the top of /server_info. The real limit on running requests
    appears only in `internal_states`.
    """
    printed = ServerFacts(info, {}).printed
    facts = ServerFacts(info, printed)
    return printed | ({"max_running_requests": facts.capacity} if facts.capacity_per_rank else {})


def _worker(info: dict[str, Any] | None) -> dict[str, Any]:
    """Unwraps a prefill/decode router's document to that of its first decode server."""
    return _first((info or {}).get("decode")) or info or {}


def _state(info: dict[str, Any] | None) -> dict[str, Any]:
    return _first(_worker(info).get("internal_states"))


def _first(items: Any) -> dict[str, Any]:
    return items[0] if isinstance(items, list) and items and isinstance(items[0], dict) else {}


def _get(control: Control, route: str) -> dict[str, Any]:
    return _document(control.attempt("GET", route), control.target.secrets)


def _document(response: Response, secrets: Sequence[str] = ()) -> dict[str, Any]:
    try:
        document = json.loads(response.body) if response.status == 200 else None
    except (ValueError, RecursionError):
        return {}
    return redact(document, secrets) if isinstance(document, dict) else {}
