"""What differs between the APIs outside of a reply's own JSON: errors and stream frames."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

Encode = Callable[[Any], bytes]


class DescribeError(Protocol):
    def __call__(
        self, status: int, message: str, field: str | None, code: str | None = None
    ) -> Any:
        """Makes an error's JSON. `field` and `code` are those of a `RequestError`."""


class WireFormat(NamedTuple):
    """Each API's package defines one, and `routes.py` says which paths use it.

    The guard and the event stream write through it, so neither knows any API.
    """

    error: DescribeError
    frames: Callable[[list[Any], Encode], bytes]  # turns events into server-sent events
    end_of_stream: bytes


def renamed(message: str, field: str, names: Mapping[str, str]) -> tuple[str, str]:
    """Gives an error's message and field the client's own name for that field.

    Other APIs' requests are checked as chat requests, so an error may name a field that the client
    never sent. `names` maps patterns to their replacements.
    """
    problem = message.removeprefix(field)
    for pattern, name in names.items():
        field = re.sub(pattern, name, field)
    return field + problem, field


def named_frames(events: list[Any], encode: Encode) -> bytes:
    """Frames whose `event` line repeats the event's type."""
    return b"".join([b"event: %b\ndata: %b\n\n" % (e["type"].encode(), encode(e)) for e in events])
