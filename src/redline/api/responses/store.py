"""Keeps responses in memory, for `previous_response_id`, `item_reference` and GET."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from redline.api.limits.admission import Admission

MAX_STORED_BYTES = 2**28
# Measured sizes of Python's objects, rounded up.
_RESPONSE_BYTES, _VALUE_BYTES, _REFERENCE_BYTES = 2048, 384, 8


class StoredResponse(NamedTuple):
    """Each value is encoded JSON."""

    fields: dict[str, bytes]  # those of the response object, except `output`
    inputs: tuple[bytes, ...]  # all its input items, those of earlier responses too
    outputs: dict[str, bytes]  # its output items, by id

    def values(self) -> tuple[bytes, ...]:
        return (*self.fields.values(), *self.inputs, *self.outputs.values())


@dataclass(slots=True)
class _Value:
    data: bytes
    uses: int = 0
    item_id: str = ""  # set if it is an output item


@dataclass
class _Account:
    """What one API key has stored. Its responses share their equal values."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    values: dict[bytes, _Value] = field(default_factory=dict)
    items: dict[str, bytes] = field(default_factory=dict)
    nbytes: int = 0

    def add(self, response_id: str, response: StoredResponse) -> None:
        self.nbytes += _RESPONSE_BYTES
        self.responses[response_id] = StoredResponse(
            {name: self._hold(data) for name, data in response.fields.items()},
            tuple(map(self._hold, response.inputs)),
            {name: self._hold(data, name) for name, data in response.outputs.items()},
        )

    def remove(self, response_id: str) -> None:
        self.nbytes -= _RESPONSE_BYTES
        for data in self.responses.pop(response_id).values():
            value = self.values[data]
            value.uses -= 1
            self.nbytes -= _REFERENCE_BYTES
            if not value.uses:
                del self.values[data]
                self.items.pop(value.item_id, None)
                self.nbytes -= _VALUE_BYTES + len(data)

    def _hold(self, data: bytes, item_id: str = "") -> bytes:
        if not (value := self.values.get(data)):
            value = self.values[data] = _Value(data)
            self.nbytes += _VALUE_BYTES + len(data)
        if item_id:
            value.item_id, self.items[item_id] = item_id, value.data
        value.uses += 1
        self.nbytes += _REFERENCE_BYTES
        return value.data


class ResponseStore:
    """The server has one. Calls add to it on the event loop, and read it from threads.

    Nothing of one API key's is visible to another, or shared with it. A response lists its whole
    history, so it outlives those before it, but each item is held once. When the store is full, the
    key that holds the most loses its least recently used responses, so every key can keep an equal
    share. `Admission` counts the bytes with those of the requests.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._accounts: dict[str, _Account] = {}  # there are only as many as the server has keys
        self._lock = threading.Lock()

    def put(self, api_key: str, response_id: str, response: StoredResponse) -> None:
        with self._lock:
            self._accounts.setdefault(api_key, _Account()).add(response_id, response)
            while self._count() > MAX_STORED_BYTES:
                largest = max(self._accounts.values(), key=lambda account: account.nbytes)
                largest.remove(next(iter(largest.responses)))

    def get(self, api_key: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            account = self._accounts.get(api_key)
            if not account or response_id not in account.responses:
                return None
            account.responses.move_to_end(response_id)
            return account.responses[response_id]

    def item(self, api_key: str, item_id: str) -> bytes | None:
        """An output item lasts for as long as any stored response has it."""
        with self._lock:
            account = self._accounts.get(api_key)
            return account.items.get(item_id) if account else None

    def delete(self, api_key: str, response_id: str) -> bool:
        with self._lock:
            account = self._accounts.get(api_key)
            if not account or response_id not in account.responses:
                return False
            account.remove(response_id)
            self._count()
            return True

    def _count(self) -> int:
        total = self._admission.stored_bytes = sum(each.nbytes for each in self._accounts.values())
        return total
