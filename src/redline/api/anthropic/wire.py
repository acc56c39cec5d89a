"""Anthropic's errors and stream frames."""

import re
from typing import Any

from redline.api.wire_format import Encode, WireFormat
from redline.spec.errors import ContextLengthError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}
# A request is checked as a chat request, so an error may name a field that the client never sent.
# These patterns give the client's own name for it.
_FIELD_NAMES = {
    r"^stop$": "stop_sequences",
    r"^response_format": "output_config.format",
    r"^tool_choice\.function$": "tool_choice.name",
    r"\.function\.parameters$": ".input_schema",
    r"\.function\.name$": ".name",
}


def _error(status: int, message: str, field: str | None, code: str | None = None) -> dict[str, Any]:
    if field and code == ContextLengthError.code:  # clients look for Anthropic's words at the start
        message = message.removeprefix(f"{field}: ")
    elif field:  # the message starts with it
        message = message.removeprefix(field)
        for pattern, name in _FIELD_NAMES.items():
            field = re.sub(pattern, name, field)
        message = field + message
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    text = message.encode(errors="backslashreplace").decode()
    return {"type": "error", "error": {"type": kind, "message": text}}


def _frames(events: list[Any], encode: Encode) -> bytes:
    return b"".join([b"event: %b\ndata: %b\n\n" % (e["type"].encode(), encode(e)) for e in events])


ANTHROPIC = WireFormat(_error, _frames, b"")
