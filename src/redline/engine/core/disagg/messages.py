"""What the two cores of a pair send on the bootstrap port, after `ipc/handshake.py`.

The prefill server sends a `Greeting`. Each request then goes: `Claim`, `Offer`, the decode server
reads the pages through NIXL, `Release`, `Released`. The decode server uses the pages only after
`Released`. The prefill server may end a claim at any time with `Expired`, and a closed connection
ends all of its claims. The messages are typed MessagePack, and nothing is pickled.
"""

import msgspec

from redline.checkpoint.fingerprint import Fingerprint
from redline.engine.ipc.handshake import Handshake
from redline.engine.launch import Launch
from redline.spec.settings.table import Settings
from redline.spec.step import Ints

KEEP_ALIVE_SECONDS = 1.0


class Greeting(msgspec.Struct, tag=True):
    fingerprint: Fingerprint
    addresses: list[list[bytes]]  # the NIXL address of each worker, by DP rank


class Claim(msgspec.Struct, tag=True):
    """Asks for a prompt's pages. It is answered once the request with this room has ended."""

    number: int  # the decode server's number for the request
    room: int  # the router's `bootstrap_room`, which both halves of a request have
    keys: list[bytes]  # the hash of each page of the prompt


class Offer(msgspec.Struct, tag=True):
    """The longest cached prefix of a claim. Its pages are held until the claim ends."""

    number: int
    dp_rank: int
    tokens: int
    pages: Ints


class Release(msgspec.Struct, tag=True):
    """Ends a claim, after the read or instead of it."""

    number: int


class Released(msgspec.Struct, tag=True):
    """Confirms that the pages were held until `Release` came, and so all through the read."""

    number: int


class Expired(msgspec.Struct, tag=True):
    """The prefill server has ended a claim, and may have reused its pages."""

    number: int


class KeepAlive(msgspec.Struct, tag=True):
    """Sent every second by a decode server that has claims. The prefill server echoes it."""


ToPrefill = Claim | Release | KeepAlive
ToDecode = Greeting | Offer | Released | Expired | KeepAlive


def bootstrap_handshake(settings: Settings) -> Handshake:
    return Handshake("bootstrap", settings.api_key)


def pair_fingerprint(launch: Launch) -> Fingerprint:
    """What both halves must have in common. The name guards against what sampling can miss."""
    return launch.fingerprint | {"--served-model-name": launch.settings.served_model_name}
