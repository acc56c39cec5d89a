"""The limit on a request's body, and small JSON replies."""

from typing import Any

import msgspec
from aiohttp import web

MAX_BODY_BYTES = 32 * 2**20


def json_response(document: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(document), status=status, content_type="application/json"
    )
