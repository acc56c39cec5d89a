"""OpenAI's errors and stream frames, which SGLang's own routes use too."""

from typing import Any

from redline.api.wire_format import Encode, WireFormat


def _error(status: int, message: str, field: str | None, code: str | None = None) -> dict[str, Any]:
    error = {
        "message": message.encode(errors="backslashreplace").decode(),
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": field,
        "code": status,
    }
    # OpenAI and /generate nest the error; SGLang's /v1 routes put it at the top, with the status.
    return {"error": error | {"code": code or status}, "object": "error", **error}


def _frames(events: list[Any], encode: Encode) -> bytes:
    if len(events) == 1:  # nearly always, and this runs for every token
        return b"data: %b\n\n" % encode(events[0])
    return b"".join([b"data: %b\n\n" % encode(event) for event in events])


OPENAI = WireFormat(_error, _frames, b"data: [DONE]\n\n")
