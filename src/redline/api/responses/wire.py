"""The errors and stream frames of the Responses API: OpenAI's errors, and events with names."""

from typing import Any

from redline.api.openai.wire import OPENAI
from redline.api.wire_format import WireFormat, named_frames, renamed

_FIELD_NAMES = {
    r"^messages": "input",
    r"^response_format": "text.format",
    r"^tool_choice\.(function|allowed_tools)": "tool_choice",
    r"\.function\.": ".",
}


def _error(status: int, message: str, field: str | None, code: str | None = None) -> Any:
    if field:
        message, field = renamed(message, field, _FIELD_NAMES)
    return OPENAI.error(status, message, field, code)


RESPONSES = WireFormat(_error, named_frames, b"")
