"""The limits on a request's body, and small JSON replies."""

from typing import Any

import msgspec
from aiohttp import web

MAX_BODY_BYTES = 32 * 2**20
MAX_SEQUENCES = 4096  # in one request: its prompts times their choices


def json_response(document: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(document), status=status, content_type="application/json"
    )
