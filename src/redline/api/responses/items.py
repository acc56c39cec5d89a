"""Gathers a request's input items: its own, and those that it names in the store."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from redline.api.bodies import MAX_BODY_BYTES
from redline.api.responses.store import ResponseStore
from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.json_text import parse_json
from redline.spec.errors import RequestError

MAX_INPUT_ITEMS = 2**16
_PREVIOUS = "previous_response_id"
_GONE = "is not stored: it was never stored under this API key, or has been deleted or evicted"


class PreviousResponseError(RequestError):
    """On this code, clients send their whole history instead."""

    code = "previous_response_not_found"


class Item(NamedTuple):
    field: str
    value: Any
    stored: bytes | None  # its JSON, if it came from the store

    def encoded(self) -> bytes:
        return self.stored or msgspec.json.encode(self.value)


def stored_bytes(body: Any, api_key: str, store: ResponseStore) -> int:
    """How much the store adds to a request, which decides on which thread it is read."""
    return _size(_gather(Fields(body), api_key, store))


def input_items(given: Fields, api_key: str, store: ResponseStore) -> list[Item]:
    items = _gather(given, api_key, store)
    if not _size(items):
        return items
    # Parsed as one document, the stored items have the same limits as a body.
    values = iter(parse_json(b"[%b]" % b",".join(i.stored for i in items if i.stored), "input"))
    return [item._replace(value=next(values)) if item.stored else item for item in items]


def _size(items: list[Item]) -> int:
    return sum(len(item.stored) for item in items if item.stored)


def _gather(given: Fields, api_key: str, store: ResponseStore) -> list[Item]:
    items = []
    if previous := given.string(_PREVIOUS):
        if not (found := store.get(api_key, previous)):
            raise PreviousResponseError(_PREVIOUS, f"{previous[:80]!r} {_GONE}")
        items = [Item(_PREVIOUS, None, data) for data in (*found.inputs, *found.outputs.values())]
    items += _own(given, api_key, store)
    if len(items) > MAX_INPUT_ITEMS or _size(items) > MAX_BODY_BYTES:
        limits = f"{MAX_INPUT_ITEMS} items, and take {MAX_BODY_BYTES} bytes from the store"
        raise RequestError("input", f"may have {limits}")
    return items


def _own(given: Fields, api_key: str, store: ResponseStore) -> Iterator[Item]:
    listed = given.get("input")
    if isinstance(listed, str | dict):
        listed = [listed]
    elif not isinstance(listed, list | None):
        raise fields.mismatch("input", "a string or a list", listed)
    for at, entry in enumerate(fields.sequence("input", listed or [], MAX_INPUT_ITEMS)):
        field = f"input[{at}]"
        if not isinstance(entry, dict):
            yield Item(field, {"role": "user", "content": entry}, None)
        elif not _is_reference(entry):
            yield Item(field, entry, None)
        elif data := store.item(api_key, item_id := Fields(entry, field).string("id")):
            yield Item(field, None, data)
        elif not item_id.startswith("rs_"):  # a conversation can do without earlier reasoning
            raise RequestError(f"{field}.id", f"{item_id[:80]!r} {_GONE}")


def _is_reference(item: dict[str, Any]) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (not kind and item.keys() - {"type"} == {"id"})
