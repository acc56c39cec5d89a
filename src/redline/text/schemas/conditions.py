"""Rewrites `not`, `if` and dependencies as unions, which a grammar can enforce.

Each function returns a schema that allows exactly the same values, or None if it finds none.
"""

from typing import Any

from redline.text.schemas.patterns import none_of
from redline.text.schemas.schema import ASSERTIONS, TYPES, Node, choices_of, listed

_MAX_UNIONS = 4  # from one keyword; each of them can double the size of the grammar
_MAX_EXCLUDED_CHARACTERS = 256


def negation(node: Any) -> Any:
    """The values that the node does not allow. It has to be made of a few simple keywords."""
    if isinstance(node, bool):
        return not node
    if not isinstance(node, dict):
        return None
    ways = [_violations(node, word) for word in node if word in ASSERTIONS]
    if any(each is None for each in ways):
        return None
    found = [way for each in ways for way in each or ()]
    return {"anyOf": found} if found else False


def conditional(node: Node) -> Node | None:
    """For `if`, with its `then` and `else`."""
    if (otherwise := negation(node["if"])) is None:
        return None
    branches = (node["if"], node.get("then", True)), (otherwise, node.get("else", True))
    return {"anyOf": [{"allOf": [*branch]} for branch in branches]}


def dependencies(entries: Any) -> Node | None:
    """For a map from each key to the other keys, or the schema, that it brings with it."""
    if not isinstance(entries, dict) or len(entries) > _MAX_UNIONS:
        return None
    unions = []
    for key, needs in entries.items():
        present = [{"required": [key]}, {"required": needs} if isinstance(needs, list) else needs]
        unions.append({"anyOf": [{"properties": {key: False}}, {"allOf": present}]})
    return {"allOf": unions or [True]}


def exactly_one(members: list[Any]) -> Node | None:
    """For a `oneOf` whose members only require keys, the usual way to say "this or that"."""
    if not 1 < len(members) <= _MAX_UNIONS or not all(
        isinstance(each, dict)
        and each.keys() & ASSERTIONS == {"required"}
        and 0 < len(listed(each, "required")) <= _MAX_UNIONS
        for each in members
    ):
        return None
    others = [negation(each) for each in members]
    if None in others:
        return None
    return {
        "anyOf": [{"allOf": [m, *others[:at], *others[at + 1 :]]} for at, m in enumerate(members)]
    }


def _violations(node: Node, keyword: str) -> list[Any] | None:
    """A schema for each way in which a value can fail one keyword."""
    match keyword, node[keyword]:
        case "type", str(name):
            return _violations({"type": [name]}, "type")
        case "type", list(names) if all(name in TYPES and name != "integer" for name in names):
            rest = [name for name in TYPES if name not in (*names, "integer")]
            return [{"type": rest}] if rest else []
        case "required", list(keys) if all(isinstance(key, str) for key in keys):
            return [{"type": "object", "properties": {key: False}} for key in keys]
        case "properties", dict(properties):
            wrong = {key: negation(each) for key, each in properties.items()}
            if None not in wrong.values():
                return [
                    {"type": "object", "properties": {key: each}, "required": [key]}
                    for key, each in wrong.items()
                    if each is not False
                ]
        case "const" | "enum", _ if choices := choices_of({keyword: node[keyword]}):
            return _other_values(choices)
        case "not", inner:
            return [inner]
        case "allOf" | "anyOf", list(members) if members:
            if None not in (negated := [*map(negation, members)]):
                return negated if keyword == "allOf" else [{"allOf": negated}]
    return None


def _other_values(choices: list[Any]) -> list[Any] | None:
    texts = [each for each in choices if isinstance(each, str)]
    if sum(map(len, texts)) > _MAX_EXCLUDED_CHARACTERS or not all(
        isinstance(each, str | bool | None) for each in choices
    ):
        return None
    words = [{"const": word} for word in (None, True, False) if word not in choices]
    strings = {"type": "string"} | ({"pattern": none_of(texts)} if texts else {})
    return [strings, *words, {"type": ["number", "array", "object"]}]
