"""What differs between the APIs outside of a reply's own JSON: errors and stream frames."""

from collections.abc import Callable
from typing import Any, NamedTuple

Encode = Callable[[Any], bytes]


class WireFormat(NamedTuple):
    """Each API's package defines one, and `routes.py` says which paths use it.

    The guard and the event stream write through it, so neither knows any API.
    """

    # Makes an error's JSON from its status, its message, and the request field that it blames.
    error: Callable[[int, str, str | None], Any]
    frames: Callable[[list[Any], Encode], bytes]  # turns events into server-sent events
    end_of_stream: bytes
