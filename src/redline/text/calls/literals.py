"""Turns the text of an unquoted argument into JSON, by the types that its schema allows."""

import json
from typing import Any

from redline.text.schemas.schema import Types, kind_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_FIRST_CHARACTERS = {
    "integer": "-0123456789",
    "fraction": "-0123456789",
    "array": "[",
    "object": "{",
}
LONGEST_WORD = len("false")


def as_json(text: str, types: Types, *, python_words: bool) -> str:
    """The JSON for an argument. A number keeps its digits, since it is never converted.

    Where a string is allowed, the text is another type only if it is exactly such a value.
    `python_words` says that the model's template writes `True` and `None` for JSON's words.
    """
    if ("string", text) in types.choices:
        return quoted(text)
    if "string" in types.kinds:
        literal = _PYTHON_WORDS.get(text, text) if python_words else text
        kind = json_kind(literal) if literal == literal.strip() else None
        is_other = kind is not None and kind != "string" and types.allows(kind, literal)
        return literal if is_other else quoted(text)
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    kind = json_kind(literal)
    if kind is None or ("string" in types.possible_kinds and not types.allows(kind, literal)):
        return quoted(text)
    return literal


def fits(text: str, types: Types) -> bool:
    """Whether the text can be read as a value that `types` allows."""
    if types.allows("string", text):
        return True
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    # Only the first character of a long value is read, since a union may ask a thousand times.
    kind = {"[": "array", "{": "object"}.get(literal[:1]) or json_kind(literal[:64])
    return kind is not None and types.allows(kind, literal)


def must_be_string(start: str, types: Types) -> bool:
    """Whether every text that begins with `start` is a string, so that it can be streamed."""
    if "string" not in types.kinds:
        return False
    others = types.possible_kinds - {"string"}
    if len(start) <= LONGEST_WORD:
        return not others
    return not any(start[0] in _FIRST_CHARACTERS.get(kind, "") for kind in others)


def json_kind(text: str) -> str | None:
    """The kind of JSON value that the text is, or None if it is not one.

    An object that gives one key two values is not one, since a client would drop the first.
    """
    try:
        value = json.loads(
            text,
            parse_int=lambda digits: 0 if len(digits) > 100 else int(digits),  # int() has a limit
            parse_constant=_refuse_constant,
            object_pairs_hook=_unique_keys,
        )
    except (ValueError, RecursionError):
        return None
    return kind_of(value)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs) and any(members[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return members


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
