"""Writes the grammar for a structural tag's `format`, as xgrammar defines it for SGLang and vLLM.

llguidance's lexer is greedy, so free text cannot be a lexeme of its own: it would never end. Each
stretch of it is therefore written together with the fixed text that follows it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from redline.text.lark import ANY_TEXT, Rules, either, literal
from redline.text.matcher import GrammarError

_MAX_REPEATS = 2**16
_VISIT_CHARACTERS = 64  # charged for each node written, which bounds the time spent here
_ENDLESS = "has free text that no fixed text follows, so it could never end"
_REPEATS = {"optional": (0, 1), "star": (0, -1), "plus": (1, -1)}


@dataclass(frozen=True)
class _Expression:
    source: str


@dataclass(frozen=True)
class _Series:
    items: Sequence["_Node"]


@dataclass(frozen=True)
class _Choice:
    items: Sequence["_Node"]


@dataclass(frozen=True)
class _Repeat:
    item: "_Node"
    least: int
    most: int  # -1 is no limit


@dataclass(frozen=True)
class _Free:
    """Free text, in which each trigger must be followed by its node."""

    excludes: Sequence[str]
    triggers: Sequence[tuple[str, "_Node"]] = ()
    once: bool = False  # it ends after the first trigger's node


_Node = str | _Expression | _Series | _Choice | _Repeat | _Free  # a string is fixed text


@dataclass(frozen=True)
class Leaves:
    """Each returns the expression for a part that has a language of its own."""

    json: Callable[[Mapping[str, Any]], str]
    regex: Callable[[str], str]
    ebnf: Callable[[str], str]


def write_format(rules: Rules, leaves: Leaves, given: Any) -> str:
    """Returns a Lark expression. Raises GrammarError."""
    try:
        return _write(rules, _read(given, leaves), "")
    except RecursionError:  # each stretch of free text in a series takes a level
        raise GrammarError("has too many parts in a row") from None


def _read(given: Any, leaves: Leaves) -> _Node:
    def each(values: list[Any]) -> list[_Node]:
        return [_read(value, leaves) for value in values]

    match given:
        case {"type": "const_string", "value": str(text)}:
            return text
        case {"type": "json_schema", "json_schema": dict() | True as schema}:
            _refuse_options(given, style="json")
            return _Expression(leaves.json({} if schema is True else schema))
        case {"type": "regex", "pattern": str(pattern)}:
            return _Expression(leaves.regex(pattern))
        case {"type": "grammar", "grammar": str(text)}:
            return _Expression(leaves.ebnf(text))
        case {"type": "any_text"}:
            _refuse_options(given, max_tokens=None, max_chars=None)
            return _Free(_texts(given, "excludes"))
        case {"type": "sequence", "elements": list(elements)}:
            return _Series(each(elements))
        case {"type": "or", "elements": list(elements)} if elements:
            return _Choice(each(elements))
        case {"type": "optional" | "star" | "plus" as kind, "content": content}:
            return _repeat(_read(content, leaves), *_REPEATS[kind])
        case {"type": "repeat", "content": content, "min": int(least), "max": int(most)}:
            return _repeat(_read(content, leaves), least, most)
        case {"begin": str(begin), "content": content} if given.get("type", "tag") == "tag":
            ends = [given["end"]] if isinstance(given.get("end"), str) else _texts(given, "end")
            return _Series([begin, _read(content, leaves), _Choice(ends or [""])])
        case {"type": "tags_with_separator", "tags": [_, *_] as tags, "separator": str(separator)}:
            tag = _Choice(each(tags))
            more = _repeat(_Series([separator, tag]), 0, 0 if given.get("stop_after_first") else -1)
            return _repeat(_Series([tag, more]), bool(given.get("at_least_one")), 1)
        case {"type": "triggered_tags", "tags": [_, *_] as tags}:
            return _triggered(given, each(tags))
        case {"type": "dispatch", "rules": list(pairs)} if all(map(_is_rule, pairs)):
            triggers = [(text, _read(content, leaves)) for text, content in pairs]
            return _Free(_texts(given, "excludes"), triggers, not given.get("loop", True))
    kind = str(given.get("type") if isinstance(given, dict) else given)[:40]
    raise GrammarError(f"has a part of type {kind!r} that is not supported, or lacks a field")


def _is_rule(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str) and bool(pair[0])


def _refuse_options(given: Mapping[str, Any], **defaults: Any) -> None:
    for name, default in defaults.items():
        if given.get(name) not in (None, default):
            raise GrammarError(f"has a `{name}` that is not supported")


def _texts(given: Mapping[str, Any], name: str) -> list[str]:
    texts = given.get(name) or []
    if not (isinstance(texts, list) and all(isinstance(text, str) and text for text in texts)):
        raise GrammarError(f"must have strings that are not empty in `{name}`")
    return texts


def _repeat(item: _Node, least: int, most: int) -> _Node:
    if not (0 <= least <= _MAX_REPEATS and (most == -1 or least <= most <= _MAX_REPEATS)):
        raise GrammarError(f"must repeat from `min` to `max` times, up to {_MAX_REPEATS}")
    if most in (0, 1):
        return _Choice([item] * most + [""] * (not least))
    return _Repeat(item, least, most)


def _triggered(given: Mapping[str, Any], tags: list[_Node]) -> _Node:
    triggers, once = _texts(given, "triggers"), bool(given.get("stop_after_first"))
    continuations = []
    for tag in tags:
        begin, *rest = tag.items if isinstance(tag, _Series) and tag.items else [""]
        begin = begin if isinstance(begin, str) else ""
        if not (trigger := next(filter(begin.startswith, triggers), None)):
            raise GrammarError("has a tag that does not begin with one of the triggers")
        continuations.append((trigger, _Series([begin.removeprefix(trigger), *rest])))
    free = _Free(_texts(given, "excludes"), continuations, once)
    if given.get("at_least_one"):  # the first tag then has no text before it
        return _Choice(tags) if once else _Series([_Choice(tags), free])
    return free


def _write(rules: Rules, node: _Node, end: str) -> str:
    """The node, followed by the fixed text `end`."""
    rules.charge(_VISIT_CHARACTERS)
    match node:
        case str():
            return literal(node + end) or '""'
        case _Expression(source):
            return f"{source} {literal(end)}"
        case _Choice(items):
            return rules.rule(either([_write(rules, item, end) for item in items]))
        case _Repeat(item, least, most):
            times = f"{{{least},{'' if most < 0 else most}}}"
            return f"{rules.rule(_closed(rules, item))}{times} {literal(end)}"
        case _Series(items):
            return rules.rule(_write_series(rules, _flat(items), end))
        case _Free(excludes, triggers, once):
            text = ANY_TEXT
            if excludes:
                text = f"({text} & ~({text} {either([*map(literal, excludes)])} {text}))"
            last = rules.shortest(f"{text} {literal(end)}") if end else f"{rules.lexeme(text)}?"
            forms = [
                f"{rules.shortest(f'{text} {literal(trigger)}')} "
                + (_write(rules, item, end) if once else _closed(rules, item))
                for trigger, item in triggers
            ]
            return either([*forms, last]) if once or not forms else f"{either(forms)}* {last}"


def _write_series(rules: Rules, items: list[_Node], end: str) -> str:
    """After an item that ends in free text, the rest is split by the fixed text that starts it."""
    for at, item in enumerate(items[:-1]):
        if _ends_freely(item):
            forms = [
                f"{_write(rules, item, text)} {_write(rules, _Series(rest), end)}"
                if text
                else _write(rules, item, end)
                for text, rest in _heads(rules, items[at + 1 :])
            ]
            return " ".join([*(_write(rules, each, "") for each in items[:at]), either(forms)])
    *others, last = items or [""]
    return " ".join([*(_write(rules, each, "") for each in others), _write(rules, last, end)])


def _heads(rules: Rules, items: Sequence[_Node]) -> list[tuple[str, list[_Node]]]:
    """Each way for the items to start with fixed text, with what follows it; or to be empty."""
    rules.charge(_VISIT_CHARACTERS + len(items))
    match _flat(items):
        case []:
            return [("", [])]
        case [str(text), *rest]:
            return [(text, rest)]
        case [_Choice(choices), *rest]:
            return [head for each in choices for head in _heads(rules, [each, *rest])]
        case [_Repeat(item, least, most), *rest]:
            fewer = _repeat(item, max(least - 1, 0), max(most - 1, -1))
            once = [(text, [*more, fewer, *rest]) for text, more in _heads(rules, [item]) if text]
            return once + ([] if least else _heads(rules, rest))
    raise GrammarError(_ENDLESS)


def _flat(items: Sequence[_Node]) -> list[_Node]:
    groups = (_flat(item.items) if isinstance(item, _Series) else [item] for item in items)
    return [item for group in groups for item in group if item != ""]


def _ends_freely(node: _Node) -> bool:
    match node:
        case _Series(items):
            for item in reversed(items):
                if (is_free := _ends_freely(item)) or not _may_be_empty(item):
                    return is_free
        case _Choice(items):
            return any(map(_ends_freely, items))
    return isinstance(node, _Free)


def _may_be_empty(node: _Node) -> bool:
    match node:
        case _Series(items):
            return all(map(_may_be_empty, items))
        case _Choice(items):
            return any(map(_may_be_empty, items))
        case _Repeat(least=least):
            return not least
    return node == ""


def _closed(rules: Rules, node: _Node) -> str:
    """A node that is repeated, and so has no one text after it."""
    if _ends_freely(node):
        raise GrammarError(_ENDLESS)
    return _write(rules, node, "")
