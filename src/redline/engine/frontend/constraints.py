"""Reads a request's structured-output fields, in SGLang's, OpenAI's or vLLM's spelling."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.spec.errors import RequestError
from redline.text.grammar import Grammar
from redline.text.matcher import GrammarError

MAX_GRAMMAR_CHARACTERS = 2**20
MAX_SCHEMA_DEPTH = 100  # llguidance reads JSON to a depth of 128
_MAX_ALTERNATIVES = 4096


class Constraint(NamedTuple):
    field: str
    expression: str  # a Lark expression, whose rules are in the caller's `Grammar`


def read_constraint(given: Fields, grammar: Grammar) -> Constraint | None:
    found = [
        Constraint(given.path(name), expression)
        for name, read in _READERS.items()
        if given.get(name) not in (None, "")
        if (expression := _read(read, given.path(name), given.get(name), grammar))
    ]
    if len(found) > 1:
        raise RequestError(found[1].field, f"cannot be given together with {found[0].field}")
    return found[0] if found else None


def read_schema(field: str, value: Any) -> dict[str, Any]:
    """A JSON schema, given as an object or as its text."""
    try:
        text = _source(
            field, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        )
        schema = json.loads(text.removeprefix("\ufeff"))
        json.dumps(schema, allow_nan=False, ensure_ascii=False).encode()
    except RequestError:
        raise
    except RecursionError:
        raise _too_deep(field) from None
    except (TypeError, ValueError) as error:
        raise RequestError(field, f"is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise fields.mismatch(field, "a JSON schema, which is an object", schema)
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for group in members for each in group if isinstance(each, dict | list)]
        if not level:
            return schema
    raise _too_deep(field)


def _too_deep(field: str) -> RequestError:
    return RequestError(field, f"is nested more than {MAX_SCHEMA_DEPTH} deep")


_Reader = Callable[[str, Any, Grammar], str]


def _read(read: _Reader, field: str, value: Any, grammar: Grammar) -> str:
    try:
        return read(field, value, grammar)
    except GrammarError as error:
        raise RequestError(field, str(error)) from None


def _source(field: str, value: Any) -> str:
    text = fields.string(field, value)
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(field, f"may have {MAX_GRAMMAR_CHARACTERS} characters")
    return text


def _json_schema(field: str, value: Any, grammar: Grammar) -> str:
    return grammar.json(read_schema(field, value))


def _regex(field: str, value: Any, grammar: Grammar) -> str:
    return grammar.regex(_source(field, value))


def _ebnf(field: str, value: Any, grammar: Grammar) -> str:
    return grammar.ebnf(_source(field, value).removeprefix("\ufeff").replace("\r\n", "\n"))


def _choice(field: str, value: Any, grammar: Grammar) -> str:
    texts = [_source(field, each) for each in fields.sequence(field, value, _MAX_ALTERNATIVES)]
    return grammar.one_of(texts) if texts else ""


def _structural_tag(field: str, value: Any, grammar: Grammar) -> str:
    given = Fields(read_schema(field, value), field)

    def listed(name: str) -> list[Any]:
        return fields.sequence(given.path(name), given.get(name), _MAX_ALTERNATIVES)

    triggers = [fields.string(given.path("triggers"), each) for each in listed("triggers")]
    tags: dict[str, list[tuple[str, str, str]]] = {}
    for at, entry in enumerate(listed("structures")):
        tag = Fields(entry, f"{given.path('structures')}[{at}]")
        begin = tag.string("begin")
        trigger = next((each for each in triggers if each and begin.startswith(each)), None)
        if trigger is None:
            raise RequestError(tag.path("begin"), "must start with one of the triggers")
        body = _json_schema(tag.path("schema"), tag.get("schema"), grammar)
        tags.setdefault(trigger, []).append((begin.removeprefix(trigger), body, tag.string("end")))
    if not tags:
        raise RequestError(given.path("structures"), "is empty")
    return grammar.tagged_text(tags)


def _response_format(field: str, value: Any, grammar: Grammar) -> str:
    given = Fields(value, field)
    match given.string("type", "text"):
        case "text":
            return ""
        case "json_object":
            return grammar.json({"type": "object"})
        case "json_schema":
            holder = given if given.get("json_schema") is None else given.object("json_schema")
            return _json_schema(holder.path("schema"), holder.get("schema"), grammar)
        case "structural_tag":
            return _structural_tag(field, value, grammar)
        case other:
            wanted = "text, json_object, json_schema or structural_tag"
            raise fields.mismatch(given.path("type"), wanted, other)


def _structured_outputs(field: str, value: Any, grammar: Grammar) -> str:
    """Reads vLLM's `structured_outputs`, an object that holds one of the other constraints."""
    given = Fields(value, field)
    readers: dict[str, _Reader] = {
        "json": _json_schema,
        "regex": _regex,
        "choice": _choice,
        "grammar": _ebnf,
        "structural_tag": _structural_tag,
        "json_object": lambda field, value, grammar: grammar.json({"type": "object"}),
    }
    names = [name for name in readers if fields.is_set(given.get(name))]
    if len(names) > 1:
        raise RequestError(given.path(names[1]), f"cannot be given together with {names[0]}")
    return readers[names[0]](given.path(names[0]), given.get(names[0]), grammar) if names else ""


_READERS: Mapping[str, _Reader] = {
    "response_format": _response_format,
    "json_schema": _json_schema,
    "regex": _regex,
    "ebnf": _ebnf,
    "structural_tag": _structural_tag,
    "structured_outputs": _structured_outputs,
    "guided_json": _json_schema,
    "guided_regex": _regex,
    "guided_grammar": _ebnf,
    "guided_choice": _choice,
}
