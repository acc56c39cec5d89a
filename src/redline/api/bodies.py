"""JSON replies, and the one shape that every error has."""

from typing import Any

import msgspec
from aiohttp import web

MAX_BODY_BYTES = 32 * 2**20
MAX_SEQUENCES = 4096  # in one request: its prompts times their choices


def json_response(document: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(document), status=status, content_type="application/json"
    )


def error_document(status: int, message: str, field: str | None = None) -> dict[str, Any]:
    error = {
        "message": message.encode(errors="backslashreplace").decode(),
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": field,
        "code": status,
    }
    # OpenAI and /generate nest the error; SGLang's /v1 routes put it at the top.
    return {"error": error, "object": "error", **error}


def error_response(status: int, message: str, field: str | None = None) -> web.Response:
    return json_response(error_document(status, message, field), status)
