"""Follows the references in a JSON schema, and finds the types that a subschema allows."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import and_, or_
from typing import Any
from urllib.parse import unquote

Node = Mapping[str, Any]  # a schema or one of its subschemas; any keyword may be malformed

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
# The keywords that can make a value invalid, in any draft. All others are annotations.
ASSERTIONS = frozenset(
    """type const enum $ref $dynamicRef $recursiveRef allOf anyOf oneOf not if then else
    minLength maxLength pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
    items prefixItems additionalItems unevaluatedItems minItems maxItems uniqueItems contains
    properties patternProperties additionalProperties unevaluatedProperties propertyNames required
    minProperties maxProperties dependencies dependentRequired dependentSchemas""".split()  # noqa: SIM905
)

_MAX_DEPTH = 128  # the most nested references and unions that are followed for a value's types
_MAX_CHOICES = 256  # a longer enum is known only by its types

# "fraction" is a number that is not written as an integer.
_KINDS = frozenset(("string", "boolean", "null", "integer", "fraction", "array", "object"))
_KINDS_OF_TYPE = {kind: {kind} for kind in _KINDS} | {"number": {"integer", "fraction"}}
_KIND_OF_CLASS = {
    str: "string",
    bool: "boolean",
    type(None): "null",
    int: "integer",
    float: "fraction",
    list: "array",
    dict: "object",
}
# The keywords that apply to one type only, and so imply it where no type is declared.
_KEYWORDS_OF_TYPE = {
    "string": ("minLength", "maxLength", "pattern", "format", "contentMediaType"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
}
_SCHEMA_MAPS = ("properties", "patternProperties")
_NUMBER_FORMATS = ("int32", "int64", "uint32", "uint64", "float", "double")  # from OpenAPI


@dataclass(frozen=True, slots=True)
class Types:
    """The JSON values that a schema may allow: all values of some kinds, and some single values."""

    kinds: frozenset[str] = _KINDS
    choices: frozenset[tuple[str, str]] = frozenset()  # each value's kind and `unquoted` text

    @classmethod
    def of_choices(cls, values: Iterable[Any]) -> "Types":
        return cls() & cls(frozenset(), frozenset((kind_of(v), unquoted(v)) for v in values))

    @property
    def possible_kinds(self) -> frozenset[str]:
        return self.kinds | {kind for kind, _ in self.choices}

    def allows(self, kind: str, text: str) -> bool:
        return kind in self.kinds or (kind, text) in self.choices

    def __or__(self, other: "Types") -> "Types":
        return Types(self.kinds | other.kinds, self.choices | other.choices)._bounded()

    def __and__(self, other: "Types") -> "Types":
        either = self.choices | other.choices
        both = frozenset(each for each in either if self.allows(*each) and other.allows(*each))
        return Types(self.kinds & other.kinds, both)._bounded()

    def _bounded(self) -> "Types":
        return self if len(self.choices) <= _MAX_CHOICES else Types(self.possible_kinds)


ANY, NOTHING, STRING = Types(), Types(frozenset()), Types(frozenset({"string"}))


class Schema:
    """One whole schema. Results are cached by subschema, so each is visited only once."""

    def __init__(self, root: Node, *, implies_types: bool = True) -> None:
        self.root = root
        self._passes = (False, True) if implies_types else (False,)
        self._types: dict[tuple[int, bool], Types] = {}
        self._kept: list[Node] = []

    def keep(self, node: Node) -> Node:
        """Adopts a subschema that the caller made. The cache needs its id to stay unique."""
        self._kept.append(node)
        return node

    def target(self, node: Node) -> Any:
        """The subschema that the node's `$ref` names, or None if there is none in this schema."""
        reference = node.get("$ref", node.get("$dynamicRef"))
        if not isinstance(reference, str):
            return None
        address, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}")
        found: Any = self._named.get(address.rpartition("/")[2]) if address else self.root
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(found, list):
                index = int(step) if step.isdecimal() and len(step) < 9 else len(found)
                found = found[index] if index < len(found) else None
            elif isinstance(found, Mapping):
                found = found.get(step.replace("~1", "/").replace("~0", "~"))
            else:
                return None
        return found

    def conjuncts(self, *nodes: Any, limit: int) -> list[Node]:
        """The nodes and what they include by `$ref` or `allOf`, up to `limit` of them."""
        found: dict[int, Node] = {}
        waiting = list(nodes)
        for node in waiting:  # the list grows while it is read
            if isinstance(node, Mapping) and id(node) not in found:
                found[id(node)] = node
                included = [self.target(node), *listed(node, "allOf")[:limit]]
                waiting += [each for each in included if each][: max(limit - len(waiting), 0)]
        return [*found.values()]

    def types(self, *nodes: Any) -> Types:
        """The types that all the nodes allow: as declared, or else as their keywords imply."""
        for implied in self._passes:
            found = reduce(and_, [self._find_types(node, implied, 0) for node in nodes] or [ANY])
            if found != ANY:
                break
        return found

    def standalone(self, node: Any) -> dict[str, Any]:
        """A copy of a subschema of a normal form, which holds all that it refers to.

        Equal subschemas of different tools thus share one grammar.
        """
        targets: list[Any] = []
        indices: dict[int, int] = {}

        def copy(value: Any) -> Any:
            if not isinstance(value, Mapping):
                return [*map(copy, value)] if isinstance(value, list) else value
            copied: dict[str, Any] = {}
            for word, member in value.items():
                if word in _SCHEMA_MAPS:
                    copied[word] = {name: copy(each) for name, each in member.items()}
                elif word != "$defs":
                    copied[word] = copy(member)
            if (target := self.target(value)) is not None:
                if indices.setdefault(id(target), len(targets)) == len(targets):
                    targets.append(target)
                copied["$ref"] = f"#/$defs/{indices[id(target)]}"
            return copied

        top = {"allOf": [copy(node)]}
        # `targets` grows while it is read.
        return top | {"$defs": {str(at): copy(target) for at, target in enumerate(targets)}}

    def _find_types(self, node: Any, implied: bool, depth: int) -> Types:
        if not isinstance(node, Mapping) or depth > _MAX_DEPTH:
            return NOTHING if node is False else ANY
        if (known := self._types.get((id(node), implied))) is not None:
            return known
        self._types[id(node), implied] = NOTHING  # a cycle of references adds no value

        found = _own_types(node, implied)
        for member in self.target(node), *listed(node, "allOf"):
            found &= self._find_types(member, implied, depth + 1)
        outcomes = [node.get("then"), node.get("else")] if "if" in node else []
        for union in listed(node, "anyOf"), listed(node, "oneOf"), outcomes:
            if union:
                found &= reduce(or_, [self._find_types(m, implied, depth + 1) for m in union])
        if node.get("nullable") is True:
            found |= Types(frozenset({"null"}))
        self._types[id(node), implied] = found
        return found

    @cached_property
    def _named(self) -> dict[str, Node]:
        """The subschemas that have an anchor, by "#anchor", or an id, by its last segment."""
        named: dict[str, Node] = {}
        waiting: list[Any] = [self.root]
        for node in waiting:
            if isinstance(node, dict):
                for word, prefix in (
                    ("$anchor", "#"),
                    ("$dynamicAnchor", "#"),
                    ("$id", ""),
                    ("id", ""),
                ):
                    if isinstance(name := node.get(word), str):
                        named.setdefault(prefix + name.rstrip("#").rpartition("/")[2], node)
            members = node.values() if isinstance(node, dict) else node
            waiting += [member for member in members if isinstance(member, dict | list)]
        return named


def listed(node: Node, keyword: str) -> list[Any]:
    """The keyword's list, or an empty one if it is missing or malformed."""
    return value if isinstance(value := node.get(keyword), list) else []


def mapped(node: Node, keyword: str) -> Node:
    """The keyword's object, or an empty one if it is missing or malformed."""
    return value if isinstance(value := node.get(keyword), dict) else {}


def choices_of(node: Node) -> list[Any]:
    return [node["const"]] if "const" in node else listed(node, "enum")


def kind_of(value: Any) -> str:
    return _KIND_OF_CLASS[type(value)]


def unquoted(value: Any) -> str:
    """A value as the tagged syntaxes write it: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _own_types(node: Node, implied: bool) -> Types:
    declared = node.get("type")
    names = [declared] if isinstance(declared, str) else listed(node, "type")
    if implied and not names:
        names = [
            name for name, words in _KEYWORDS_OF_TYPE.items() if not node.keys().isdisjoint(words)
        ]
        names = ["number"] if node.get("format") in _NUMBER_FORMATS else names
    kinds = {kind for name in names for kind in _KINDS_OF_TYPE.get(str(name).lower(), ())}
    found = Types(frozenset(kinds)) if kinds else ANY
    return found & Types.of_choices(choices) if (choices := choices_of(node)) else found
