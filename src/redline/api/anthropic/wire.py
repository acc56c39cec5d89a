"""Anthropic's errors and stream frames."""

from typing import Any

from redline.api.wire_format import WireFormat, named_frames, renamed
from redline.spec.errors import ContextLengthError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    503: "overloaded_error",
}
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
    elif field:
        message, _ = renamed(message, field, _FIELD_NAMES)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    text = message.encode(errors="backslashreplace").decode()
    return {"type": "error", "error": {"type": kind, "message": text}}


ANTHROPIC = WireFormat(_error, named_frames, b"")
