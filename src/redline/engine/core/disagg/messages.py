"""What the two cores say on the bootstrap port. It is typed MessagePack, and nothing is pickled.

The prefill server greets. Then, for each request: Claim, Offer, the pages are read, Release, and
Released. A claim lasts no longer than its connection, so a server that dies leaves nothing held.
"""

import hashlib

import msgspec

from redline import __version__
from redline.engine.launch import Launch
from redline.spec.parallel import layout_of
from redline.spec.step import Ints

MESSAGE_BYTES = 64 << 20


class Greeting(msgspec.Struct, tag=True):
    terms: dict[str, str]
    addresses: list[list[bytes]]  # by cache and rank


class Claim(msgspec.Struct, tag=True):
    """Answered once the request with this room has ended."""

    number: int
    room: int
    keys: list[bytes]


class Offer(msgspec.Struct, tag=True):
    number: int
    cache: int
    tokens: int
    pages: Ints


class Release(msgspec.Struct, tag=True):
    number: int


class Released(msgspec.Struct, tag=True):
    """Shows that the pages were held all through the read."""

    number: int


ToPrefill = Claim | Release
ToDecode = Greeting | Offer | Released


def terms_of(launch: Launch) -> dict[str, str]:
    """What the two must have in common for a page to mean the same to both."""
    settings, layout = launch.settings, layout_of(launch.settings)
    plain = msgspec.structs.replace(
        launch.shape, drafts=0, uses_draft_head=False, dense_format="stored"
    )
    random = f"random from seed {settings.random_seed or 0}" * (settings.load_format == "dummy")
    return {
        "Redline's version": __version__,
        "the model's config": hashlib.sha256(msgspec.msgpack.encode(plain)).hexdigest()[:12],
        "the weights": random or "a checkpoint's",
        "--served-model-name": settings.served_model_name,
        "--dense-format": settings.dense_format,
        "--kv-cache-dtype": settings.kv_cache_dtype,
        "--device": settings.device,
        "--speculative-algorithm": str(settings.speculative_algorithm),
        "--speculative-num-steps": str(settings.speculative_num_steps),
        "--pp-size": str(layout.pp),
        "the ranks that share a cache": str(layout.attention_ranks),
    }
