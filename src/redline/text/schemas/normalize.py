"""Rewrites a client's JSON schema with only the keywords that a grammar can enforce.

Real schemas mix five drafts with OpenAPI's additions and with mistakes. The normal form has no
annotations, no `oneOf` and one spelling of tuples. Its references all point into its own `$defs`,
and its patterns are in llguidance's dialect. It allows at least the values that the original does.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from redline.spec.cancellation import check_cancelled
from redline.text.matcher import GrammarError
from redline.text.schemas import conditions
from redline.text.schemas.patterns import Rewritten, can_search, rewrite
from redline.text.schemas.schema import ASSERTIONS, TYPES, Node, Schema, listed, mapped

# llguidance enforces these formats. Any other is an annotation, as the standard allows.
_FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri".split()  # noqa: SIM905
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_APPLICATORS = ("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "if", *_DEPENDENCIES)
_LARGEST_COUNT = 2**31 - 1  # no reply is so long, so a maximum from here on limits nothing
_LARGEST_BOUND = 2**63  # llguidance fails on integers beyond this
_OLD_DRAFT = re.compile(r"draft-0[0-7]")  # there, the keywords beside a `$ref` have no effect
# What `charge` is told for each subschema and each pattern, which bounds the time spent here.
_NODE_CHARACTERS, _PATTERN_CHARACTERS = 64, 4096


@dataclass(frozen=True, kw_only=True)
class SchemaOptions:
    """How a schema is to be read."""

    strict: bool = False  # a keyword that cannot be enforced is an error, and is not skipped
    nullable: bool = False  # OpenAPI's `nullable` allows null
    # A malformed keyword is skipped. So are formats and conditions, which only a validator needs.
    forgiving: bool = False
    limits: bool = True  # if false, patterns, counts and bounds are skipped too


def normalize(
    root: Node, options: SchemaOptions, charge: Callable[[int], None]
) -> tuple[dict[str, Any], set[str]]:
    """Returns the normal form, and the keywords that it leaves unenforced. Raises GrammarError."""
    normalizer = _Normalizer(root, options, charge)
    top = normalizer.node(root)
    # `targets` grows while it is read.
    definitions = {str(at): normalizer.node(each) for at, each in enumerate(normalizer.targets)}
    top = top if isinstance(top, dict) else {"allOf": [top]}
    return top | ({"$defs": definitions} if definitions else {}), normalizer.skipped


class _Normalizer:
    def __init__(self, root: Node, options: SchemaOptions, charge: Callable[[int], None]) -> None:
        self.skipped: set[str] = set()
        self.targets: list[Any] = []  # what references name, in the order of `$defs`
        self._indices: dict[int, int] = {}
        self._schema, self._options = Schema(root), options
        self._is_old = bool(_OLD_DRAFT.search(str(root.get("$schema"))))
        self._charge = charge

    def node(self, node: Any) -> Any:
        if not isinstance(node, Mapping):
            if not isinstance(node, bool):
                self._malformed("a subschema", "an object or a boolean")
            return node is not False
        self._charge(_NODE_CHARACTERS)
        check_cancelled()
        is_nullable = self._options.nullable and node.get("nullable") is True
        if self._is_old and "$ref" in node:
            node = {"$ref": node["$ref"]}
        # llguidance orders properties by the keywords that bring them, so those keep their order.
        found: dict[str, Any] = {}
        for word in node:
            if word in ASSERTIONS:
                for name, value in self._keyword(node, word).items():
                    if name not in found:
                        found[name] = value
                    else:
                        more = value if name == "allOf" else [{name: value}]
                        found.setdefault("allOf", []).extend(more)
        found |= self._array(node) | self._other_keys(node)
        if conjuncts := [
            each for word in node if (each := self._condition(node, word)) is not None
        ]:
            found = {"allOf": [found, *map(self.node, conjuncts)]}
        return {"anyOf": [found, {"type": "null"}]} if is_nullable else found

    def _keyword(self, node: Node, word: str) -> dict[str, Any]:
        """What one keyword becomes, unless another method reads it."""
        value, limits = node[word], self._options.limits
        if word == "type":
            return self._type(value)
        if word in ("const", "enum"):
            return self._choices([value] if word == "const" else value)
        if word in ("$ref", "$dynamicRef", "$recursiveRef"):
            return self._reference({"$ref": value})
        if word in ("allOf", "anyOf", "oneOf"):
            if not (isinstance(value, list) and value):
                return {} if word == "allOf" and value == [] else self._malformed(word, "a list")
            if word == "oneOf" and self._exactly_one(node):
                return {}
            return {"allOf" if word == "allOf" else "anyOf": [*map(self.node, value)]}
        if word == "properties":
            if not isinstance(value, Mapping):
                return self._malformed(word, "an object")
            return {word: {key: self.node(each) for key, each in value.items()}}
        if word == "required" and not isinstance(value, bool):  # draft 3 marks each property
            if not (isinstance(value, list) and all(isinstance(key, str) for key in value)):
                return self._malformed(word, "a list of strings")
            return {word: value} if value else {}
        if word == "pattern" and limits:
            if not isinstance(value, str):
                return self._malformed(word, "a string")
            pattern, exact = self._pattern(value)
            return {word: pattern} | ({} if exact else self._skip(word))
        if word == "format":
            return {word: value} if value in _FORMATS and not self._options.forgiving else {}
        if word in _COUNTS and limits:
            return self._count(node, word)
        if word in _BOUNDS and limits:
            return self._bound(node, word)
        if word == "contains" or (word == "uniqueItems" and value is True):
            return self._skip(word)
        return {}

    def _type(self, value: Any) -> dict[str, Any]:
        names = [str(name).lower() for name in (value if isinstance(value, list) else [value])]
        if "any" in names:  # draft 3
            return {}
        if not names or not {*names} <= {*TYPES}:
            return self._malformed("type", f"one of {', '.join(TYPES)}, or a list of those")
        return {"type": names if len(names) > 1 else names[0]}

    def _choices(self, values: Any) -> dict[str, Any]:
        """An array or an object becomes a schema, so that a tool's keys may come in any order."""
        if not (isinstance(values, list) and values):
            return self._malformed("enum", "a list of values")
        scalars = [each for each in values if not isinstance(each, dict | list)]
        forms: list[dict[str, Any]] = [{"enum": scalars}] if scalars else []
        for each in values:
            if isinstance(each, dict):
                members = {key: {"const": member} for key, member in each.items()}
                shape = {"properties": members, "required": [*each], "additionalProperties": False}
                forms.append(self.node({"type": "object", **shape}))
            elif isinstance(each, list):
                shape = {"prefixItems": [{"const": member} for member in each], "items": False}
                forms.append(self.node({"type": "array", **shape, "minItems": len(each)}))
        return forms[0] if len(scalars) == len(values) else {"anyOf": forms}

    def _reference(self, node: Node) -> dict[str, Any]:
        if (target := self._schema.target(node)) is None:
            return self._malformed(f"$ref {str(node['$ref'])[:100]!r}", "a part of this schema")
        if self._indices.setdefault(id(target), len(self.targets)) == len(self.targets):
            self.targets.append(target)
        return {"$ref": f"#/$defs/{self._indices[id(target)]}"}

    def _count(self, node: Node, word: str) -> dict[str, Any]:
        value = node[word]
        if type(value) not in (int, float) or value < 0 or value != int(value):
            return self._malformed(word, "a whole number")
        least = len({*map(str, listed(node, "required"))}) if word == "minProperties" else 0
        limits_nothing = value >= _LARGEST_COUNT if word.startswith("max") else value <= least
        if limits_nothing:
            return {}
        if word.endswith("Properties") and (self._options.forgiving or not _can_count_keys(node)):
            return self._skip(word)
        return {word: int(value)}

    def _bound(self, node: Node, word: str) -> dict[str, Any]:
        value = node[word]
        if isinstance(value, bool) and word.startswith("exclusive"):  # draft 4
            inclusive = node.get(word.removeprefix("exclusive").lower())
            return self._bound({word: inclusive}, word) if value and _is_number(inclusive) else {}
        if not _is_number(value):
            return self._malformed(word, "a number")
        # A bound such as a float's largest only names the type that will hold the value.
        is_outward = value > 0 if word.lower().endswith("maximum") else value < 0
        return {} if abs(value) >= _LARGEST_BOUND - 1 and is_outward else {word: value}

    def _array(self, node: Node) -> dict[str, Any]:
        prefix, rest = node.get("prefixItems"), node.get("items")
        if isinstance(rest, list):  # a tuple, as drafts before 2020 write it
            prefix, rest = rest, node.get("additionalItems")
        if rest is None and node.get("unevaluatedItems", True) is not True:
            rest = self._unevaluated(node, "unevaluatedItems")
        found = {} if rest is None else {"items": self.node(rest)}
        if isinstance(prefix, list):
            return {"prefixItems": [*map(self.node, prefix)]} | found
        return found if prefix is None else self._malformed("prefixItems", "a list")

    def _other_keys(self, node: Node) -> dict[str, Any]:
        """The rules for an object's keys other than those in `properties`."""
        patterned: dict[str, Any] = {}
        for source, each in mapped(node, "patternProperties").items():
            pattern, exact = self._pattern(source)
            if not (exact and can_search(pattern)):
                # The subschema would be applied to keys that it is not meant for.
                each = self._skip("patternProperties")
            twin = patterned.get(pattern)
            patterned[pattern] = (
                self.node(each) if twin is None else {"allOf": [twin, self.node(each)]}
            )
        rest = node.get("additionalProperties")
        if rest is None and node.get("unevaluatedProperties", True) is not True:
            rest = self._unevaluated(node, "unevaluatedProperties")
        found = {"patternProperties": patterned} if patterned else {}
        found |= {} if rest is None else {"additionalProperties": self.node(rest)}

        names = node.get("propertyNames", True)
        if isinstance(names, Mapping):
            names = self._schema.target(names) if names.keys() == {"$ref"} else names
        if isinstance(names, Mapping):
            names = {k: v for k, v in names.items() if k in ASSERTIONS - {"type"}} or True
        if names is True:
            return found
        if not (patterned or "properties" in node or self._options.forgiving):
            value, closed = found.get("additionalProperties", True), {"additionalProperties": False}
            match names:
                case {"enum": list(keys), **others} if not others:
                    return {"properties": dict.fromkeys(map(str, keys), value)} | closed
                case {"pattern": str(source), **others} if not others:
                    pattern, exact = self._pattern(source)
                    if exact and can_search(pattern):
                        return {"patternProperties": {pattern: value}} | closed
        return found | self._skip("propertyNames")

    def _unevaluated(self, node: Node, word: str) -> Any:
        """Without subschemas that evaluate more, it means the same as its older counterpart."""
        if node.keys().isdisjoint(_APPLICATORS):
            return node[word]
        self._skip(word)
        return None

    def _condition(self, node: Node, word: str) -> Any:
        """The schema that a conditional keyword stands for. None for any other keyword."""
        if word == "oneOf":
            return self._exactly_one(node)
        if word == "not":
            found = conditions.negation(node[word])
        elif word == "if" and ("then" in node or "else" in node):
            found = conditions.conditional(node)
        elif word in _DEPENDENCIES:
            found = conditions.dependencies(node[word])
        else:
            return None
        if found is None or self._options.forgiving:
            self._skip(word)
            return None
        return found

    def _exactly_one(self, node: Node) -> Node | None:
        return None if self._options.forgiving else conditions.exactly_one(listed(node, "oneOf"))

    def _pattern(self, source: str) -> Rewritten:
        self._charge(_PATTERN_CHARACTERS)
        return rewrite(source)

    def _skip(self, word: str) -> dict[str, Any]:
        if self._options.strict:
            raise GrammarError(
                f"cannot be enforced: no grammar can check its `{word}`; remove that, or `strict`"
            )
        self.skipped.add(word)
        return {}

    def _malformed(self, what: str, wanted: str) -> dict[str, Any]:
        if not self._options.forgiving:
            raise GrammarError(f"is not a valid JSON schema: {what} must be {wanted}")
        return {}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _can_count_keys(node: Node) -> bool:
    """llguidance counts only keys that have no name, or else allows one optional key at most."""
    required = {*map(str, listed(node, "required"))}
    if mapped(node, "properties").keys() <= required:
        return True
    is_closed = node.get("additionalProperties") is False and "patternProperties" not in node
    one_more = len(required) + 1
    least, most = node.get("minProperties", 0), node.get("maxProperties", one_more)
    return is_closed and _is_number(least) and least <= one_more and most == one_more
