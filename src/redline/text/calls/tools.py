"""A tool that a model may call, and the types that its schema gives to unquoted arguments."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple

from redline.text.calls.literals import fits
from redline.text.custom.definition import InputGrammar
from redline.text.schemas.patterns import pattern_matches
from redline.text.schemas.schema import ANY, NOTHING, Node, Schema, Types, listed, mapped

NAME = re.compile(r'[^\s<>"\\]{0,256}')  # the tool names that every syntax can write
PLAIN_KEY = re.compile(r'[^<>"\n]{0,256}')  # a key that cannot be mistaken for part of a mark

# The parser looks arguments up on the event loop, so these bound the work for each argument.
_MAX_SUBSCHEMAS = 1024  # counts the subschemas of the arguments' object, not of each value
_MAX_UNUSUAL_KEYS = 64
_MAX_PATTERNS = 16


class _Branch(NamedTuple):
    """Subschemas that apply to the arguments together, if the branch's test gives `expected`."""

    nodes: list[Node]
    parent: int = 0  # the index of the branch that must apply too
    test: list[Node] | None = None
    expected: bool = True


@dataclass(frozen=True)
class Tool:
    """A tool as the request offered it. The readers of tool calls ask it about each argument.

    A schema is flattened, at its first use, into branches: one for what always applies, and one
    for each member of a union, each `then` or `else`, and each dependent schema.
    """

    name: str
    parameters: Mapping[str, Any]  # a JSON schema, which may be malformed
    strict: bool = False
    input_grammar: InputGrammar | None = None  # a custom tool's, for its one argument

    def private_copy(self) -> "Tool":
        """A copy with empty caches, for one grammar or one reply.

        Requests share equal tools. The caches are not safe across threads, and for a cyclic schema
        their results depend on the order of the questions.
        """
        return replace(self)

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.parameters)

    @cached_property
    def keys(self) -> frozenset[str]:
        """The arguments that some branch names."""
        return frozenset(key for node in self.nodes for key in mapped(node, "properties"))

    @cached_property
    def unusual_keys(self) -> list[str]:
        """The keys that a reader can find only by looking for them, the longest first."""
        found = (key for key in self.keys if len(key) <= 1024 and not PLAIN_KEY.fullmatch(key))
        return sorted(found, key=lambda key: (-len(key), key))[:_MAX_UNUSUAL_KEYS]

    @cached_property
    def required(self) -> frozenset[str]:
        """The arguments that every call must have."""
        nodes = self._branches[0].nodes
        return frozenset(str(key) for node in nodes for key in listed(node, "required"))

    def declares(self, key: str) -> bool:
        """Whether the schema expects this argument. One that names no argument expects any."""
        if key in self.keys or not self.keys:
            return True
        return any(True for node in self.nodes for _ in self._declarations(node, key))

    def possible_types(self, key: str) -> set[Types]:
        """The argument's types under each branch that declares it. Never empty."""
        return self._types(key, self._branches[1:])

    def types_given(self, keys: list[str], arguments: Mapping[str, str]) -> dict[str, Types]:
        """The types of some arguments, by the branches that fit the whole call.

        `arguments` holds each argument's text as the model wrote it.
        """
        applies = [True]
        for branch in self._branches[1:]:
            passes = all(self._passes(node, arguments) for node in branch.test or ())
            applies.append(applies[branch.parent] and passes == branch.expected)
        fitting = [each for each, fits in zip(self._branches, applies, strict=True) if fits][1:]
        return {key: reduce(or_, self._types(key, fitting)) for key in keys}

    def _types(self, key: str, branches: list[_Branch]) -> set[Types]:
        always = self._branch_types(self._branches[0], key)
        narrowed = {always & t for b in branches if (t := self._branch_types(b, key)) != ANY}
        return narrowed - {NOTHING} or {always}

    def _branch_types(self, branch: _Branch, key: str) -> Types:
        found = (each for node in branch.nodes for each in self._declarations(node, key))
        return self.schema.types(*found)

    def _declarations(self, node: Node, key: str) -> Iterator[Any]:
        """The subschemas that this node applies to the argument."""
        found = [s for p, s in self._patterns.get(id(node), ()) if pattern_matches(p, key)]
        if key in (properties := mapped(node, "properties")):
            found.append(properties[key])
        other = node.get(
            "additionalProperties", key not in self.keys and node.get("unevaluatedProperties")
        )
        yield from found or ([other] if other else [])

    def _passes(self, node: Node, arguments: Mapping[str, str]) -> bool:
        """Checks what tells branches apart: required and forbidden keys, and constants."""
        properties = mapped(node, "properties")
        if any(str(key) not in arguments for key in listed(node, "required")):
            return False
        closed = node.get("additionalProperties") is False and "patternProperties" not in node
        if closed and not arguments.keys() <= properties.keys():
            return False
        return all(
            fits(arguments[key], self.schema.types(properties[key]))
            for key in min(properties, arguments, key=len)
            if key in properties and key in arguments
        )

    @cached_property
    def _branches(self) -> list[_Branch]:
        branches = [_Branch(self.schema.conjuncts(self.parameters, limit=_MAX_SUBSCHEMAS))]
        left = _MAX_SUBSCHEMAS - len(branches[0].nodes)
        for at, branch in enumerate(branches):  # the list grows while it is read
            for body, test, expected in (c for node in branch.nodes for c in _conditionals(node)):
                if left <= 0:
                    return branches
                nodes, tests = (self.schema.conjuncts(each, limit=left) for each in (body, test))
                branches.append(_Branch(nodes, at, tests, expected))
                left -= max(len(nodes), len(tests), 1)
        return branches

    @cached_property
    def nodes(self) -> list[Node]:
        """The subschemas of every branch."""
        return [*{id(node): node for branch in self._branches for node in branch.nodes}.values()]

    @cached_property
    def _patterns(self) -> dict[int, list[tuple[str, Any]]]:
        """Each node's `patternProperties`, by the node's id."""
        found: dict[int, list[tuple[str, Any]]] = {}
        entries = [(n, e) for n in self.nodes for e in mapped(n, "patternProperties").items()]
        for node, entry in entries[:_MAX_PATTERNS]:
            found.setdefault(id(node), []).append(entry)
        return found


def _conditionals(node: Node) -> Iterator[tuple[Any, Any, bool]]:
    """Each subschema that applies only sometimes, its test, and the result that the test needs."""
    for member in *listed(node, "anyOf"), *listed(node, "oneOf"):
        yield member, member, True
    for word in "then", "else":
        if word in node:
            yield node[word], node.get("if"), word == "then"
    for word in "dependentSchemas", "dependencies":
        for key, body in mapped(node, word).items():
            yield body, {"required": [key]}, True
