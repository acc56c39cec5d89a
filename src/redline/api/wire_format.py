"""What differs between the APIs outside of a reply's own JSON: errors and stream frames."""

from collections.abc import Callable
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
