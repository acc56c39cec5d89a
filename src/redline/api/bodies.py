"""JSON in and out, and the one shape that every error has."""

import json
from typing import Any

import msgspec
from aiohttp import web

from redline.spec.errors import RequestError

MAX_BODY_BYTES = 32 * 2**20
MAX_SEQUENCES = 4096  # in one request: its prompts times their choices
MAX_PROMPT_TOKENS = 2**25  # in one request, with each prompt counted once for every choice


def parse_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        pass
    # This reader also takes a BOM, UTF-16, NaN and lone surrogates. The first two are harmless,
    # and the others are refused later, under their field's name.
    try:
        return json.loads(data)
    except RecursionError:
        raise RequestError("body", "is nested too deeply") from None
    except ValueError as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None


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
