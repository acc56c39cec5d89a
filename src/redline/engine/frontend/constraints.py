"""Reads a request's structured-output fields, in SGLang's, OpenAI's or vLLM's spelling."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.logs import warn_once
from redline.spec.errors import RequestError
from redline.text.grammar import Grammar, Slack
from redline.text.lark import Spacing
from redline.text.matcher import GrammarError
from redline.text.reply_parser import Thinking

MAX_GRAMMAR_CHARACTERS = 2**20
MAX_SCHEMA_DEPTH = 100  # llguidance reads JSON to a depth of 128
_MAX_ALTERNATIVES = 4096


class Constraint(NamedTuple):
    field: str
    expression: str  # a Lark expression, whose rules are in the caller's `Grammar`


class WrittenGrammar(NamedTuple):
    field: str
    source: str
    # Writes it again with less of the schemas that are not strict. It may raise RequestError.
    looser: "Callable[[], WrittenGrammar] | None"


def write_grammar(
    constrain: Callable[[Grammar], Constraint | None],
    spacing: Spacing,
    thinking: Thinking = "off",
    slack: Slack = Slack.NONE,
) -> WrittenGrammar | None:
    """Returns None if `constrain` asks for no grammar. That is called again for each looser one."""
    grammar = Grammar(spacing, slack)

    def looser() -> WrittenGrammar:
        written = write_grammar(constrain, spacing, thinking, Slack(slack + 1))
        assert written
        return written

    try:
        if (constraint := constrain(grammar)) is None:
            return None
        with _blaming(constraint.field):
            source = grammar.finish(constraint.expression, thinking)
    except RequestError:
        if grammar.can_loosen:
            with suppress(RequestError):
                return looser()
        raise
    for keyword in sorted(grammar.skipped):
        warn_once(
            f"A schema has a `{keyword}` that no grammar can check, so replies may break it. With "
            "`strict`, such a request is refused."
        )
    return WrittenGrammar(constraint.field, source, looser if grammar.can_loosen else None)


def constraint_fields(given: Fields) -> Fields:
    """The part of a request that `read_constraint` reads, which is kept for a looser grammar."""
    return given.only(_READERS)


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
    with _blaming(field):
        return read(field, value, grammar)


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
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
    if given.get("format") is not None:
        with _blaming(given.path("format")):
            return grammar.structural_tag(given.get("format"))

    # The older form is one kind of format.
    def listed(name: str) -> list[Any]:
        return fields.sequence(given.path(name), given.get(name), _MAX_ALTERNATIVES)

    triggers = [fields.string(given.path("triggers"), each) for each in listed("triggers")]
    triggers, tags = [*filter(None, triggers)], []
    for at, entry in enumerate(listed("structures")):
        tag = Fields(entry, f"{given.path('structures')}[{at}]")
        if not (begin := tag.string("begin")).startswith(tuple(triggers)):
            raise RequestError(tag.path("begin"), "must start with one of the triggers")
        schema = read_schema(tag.path("schema"), tag.get("schema"))
        content = {"type": "json_schema", "json_schema": schema}
        tags.append({"begin": begin, "content": content, "end": tag.string("end")})
    if not tags:
        raise RequestError(given.path("structures"), "is empty")
    return grammar.structural_tag({"type": "triggered_tags", "triggers": triggers, "tags": tags})


def _response_format(field: str, value: Any, grammar: Grammar) -> str:
    given = Fields(value, field)
    match given.string("type", "text"):
        case "text":
            return ""
        case "json_object":
            return grammar.json({"type": "object"})
        case "json_schema":
            holder = given if given.get("json_schema") is None else given.object("json_schema")
            schema = read_schema(holder.path("schema"), holder.get("schema"))
            return grammar.json(schema, strict=holder.flag("strict"))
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
