"""Keeps the cached prefixes of different callers apart.

A cache hit shows in `cached_tokens` and in the time to the first token. So a caller who shared a
prefix cache with another could confirm guesses at that one's prompt.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.request_state import RequestState
from redline.spec.errors import RequestError

SALT_FIELDS = ("cache_salt", "extra_key")
MAX_SALT_CHARACTERS = 4096


def apply_cache_salt(given: Fields, sequences: Sequence[RequestState], api_key: str = "") -> None:
    """Gives each sequence its caller's key, and a salt made of that key and the salt fields."""
    if not api_key and all(given.get(name) is None for name in SALT_FIELDS):
        return
    # The choices of one prompt stand together, and share its array.
    prompts = {id(sequence.prompt): None for sequence in sequences}
    columns = (_for_each_prompt(name, given.get(name), len(prompts)) for name in SALT_FIELDS)
    salts = dict(zip(prompts, zip(*columns, strict=True), strict=True))
    for sequence in sequences:
        sequence.api_key = api_key
        if any(parts := (api_key, *salts[id(sequence.prompt)])):
            # A page's hash has another length, so no salt can stand in for a prefix.
            salt = hashlib.sha256(msgspec.msgpack.encode(parts)).digest()
            sequence.sampling = replace(sequence.sampling, cache_salt=salt)


def caller_scope(given: Fields, api_key: str = "") -> bytes:
    """A hash of the key and of all the request's salts, under which its prompts' ids are cached."""
    parts: list[object] = [api_key]
    for name in SALT_FIELDS:
        value: Any = given.get(name)
        parts.append(_for_each_prompt(name, value, len(value) if fields.is_list(value) else 1))
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


def _for_each_prompt(name: str, value: object, prompts: int) -> list[str]:
    if not fields.is_list(value):
        return [_salt(name, value)] * prompts
    listed = fields.sequence(name, value, prompts)
    if len(listed) != prompts:
        raise RequestError(name, f"has {len(listed)} entries for {prompts} prompts")
    return [_salt(f"{name}[{at}]", each) for at, each in enumerate(listed)]


def _salt(field: str, value: object) -> str:
    text = "" if value is None else fields.string(field, value)
    if len(text) > MAX_SALT_CHARACTERS:
        raise RequestError(field, f"may have {MAX_SALT_CHARACTERS} characters")
    return text
