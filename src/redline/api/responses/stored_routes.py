"""The routes under /v1/responses/ID, which read and delete what the store holds."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from redline.api.bodies import json_response
from redline.api.responses.call import LOGPROBS
from redline.api.responses.store import ResponseStore, StoredResponse
from redline.engine.frontend import fields
from redline.engine.frontend.openai.call import Json
from redline.spec.errors import RequestError

_MAX_PAGE, _DEFAULT_PAGE = 100, 20


class StoredRoutes:
    """The handlers. Another key's response gets the same 404 as one that never was."""

    def __init__(
        self,
        store: ResponseStore,
        key_in: Callable[[web.Request], str],
        send: Callable[[web.Request, bytes], Awaitable[web.StreamResponse]],
    ) -> None:
        self._store, self._key_in, self._send = store, key_in, send

    async def retrieve(self, request: web.Request) -> web.StreamResponse:
        found, query = self._find(request), request.query
        if query.get("stream", "false").lower() != "false":
            raise RequestError("stream", "a stored response cannot be streamed again")
        if LOGPROBS in (*query.getall("include[]", ()), *query.getall("include", ())):
            raise RequestError("include", "logprobs are not stored")
        response: Json = {name: msgspec.Raw(data) for name, data in found.fields.items()}
        response["output"] = [*map(msgspec.Raw, found.outputs.values())]
        return await self._send(request, msgspec.json.encode(response))

    async def delete(self, request: web.Request) -> web.Response:
        response_id = request.match_info["id"]
        if not self._store.delete(self._key_in(request), response_id):
            raise _not_found()
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def input_items(self, request: web.Request) -> web.StreamResponse:
        found, query = self._find(request), request.query
        limit = query.get("limit", str(_DEFAULT_PAGE))
        is_number = limit.isdecimal() and len(limit) < 10
        most = fields.integer("limit", int(limit) if is_number else limit, 1, _MAX_PAGE)
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise fields.mismatch("order", "asc or desc", order)
        page = await asyncio.to_thread(_page, found, query.get("after"), most, order == "asc")
        return await self._send(request, page)

    def _find(self, request: web.Request) -> StoredResponse:
        if not (found := self._store.get(self._key_in(request), request.match_info["id"])):
            raise _not_found()
        return found


def _not_found() -> web.HTTPNotFound:
    return web.HTTPNotFound(reason="no such response is stored")


class _Identified(msgspec.Struct):
    id: Any = None


def _page(response: StoredResponse, after: str | None, most: int, ascending: bool) -> bytes:
    items: dict[str, bytes] = {}  # an item whose id is missing or taken gets one by its position
    for at, data in enumerate(response.inputs):
        own = msgspec.json.decode(data, type=_Identified).id
        items[own if isinstance(own, str) and own and own not in items else f"item_{at}"] = data
    ids = [*items] if ascending else [*reversed(items)]
    if after and after not in items:
        raise RequestError("after", "is not the id of one of the items")
    rest = ids[ids.index(after) + 1 :] if after else ids
    shown = rest[:most]
    return msgspec.json.encode(
        {
            "object": "list",
            "data": [_in_full(msgspec.json.decode(items[each])) | {"id": each} for each in shown],
            "first_id": shown[0] if shown else "",
            "last_id": shown[-1] if shown else "",
            "has_more": len(rest) > most,
        }
    )


def _in_full(item: Json) -> Json:
    """Adds what a request may leave out of an item, and a listing may not."""
    item = item | {
        "type": item.get("type") or "message",
        "status": item.get("status") or "completed",
    }
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        said = {"type": "output_text", "annotations": []}
        part = said if item.get("role") == "assistant" else {"type": "input_text"}
        item["content"] = [part | {"text": text}]
    return item
