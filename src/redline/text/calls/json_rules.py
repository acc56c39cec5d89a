"""Grammar rules for a tool's JSON values, in which an object's keys may come in any order.

llguidance's own JSON grammars put keys in the schema's order, so an optional argument that the
model writes late is lost. Objects, and the arrays and unions around them, are therefore written
here as parametric rules, whose 64-bit parameter records the keys seen so far. Their size is linear
in the number of keys. llguidance still compiles every other value.

The schema is in its normal form. For a strict tool, the rules allow only valid values. For any
other, they allow all valid values, and leave out what they cannot enforce.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from redline.text.calls.literals import quoted
from redline.text.lark import Rules, either, literal, regex, searching
from redline.text.schemas.patterns import pattern_matches
from redline.text.schemas.schema import NOTHING, Node, Schema, listed, mapped

_MAX_VARIANTS = 128  # the most alternatives into which one value's unions are expanded
_MAX_CONJUNCTS = 256
_VISIT_CHARACTERS = 64  # charged for each subschema visited, which bounds the time spent here
_FLAG_BITS = 48  # the parameter has a bit for each of this many keys, and then a counter
_COUNTER = f"[{_FLAG_BITS}:64]"
_OTHER_KEY = r'/([^"\\\x00-\x1f]|\\["\\bfnrt])*/'  # a key that the schema does not name
_ANY_KEY = "/(?s:.*)/"
_CONTAINERS = frozenset(("object", "array"))
_COMBINERS = ("$ref", "allOf", "anyOf")
_OBJECT_KEYWORDS = ("properties", "patternProperties", "additionalProperties", "required")
_KEY_COUNTS = ("minProperties", "maxProperties")  # only llguidance enforces these
_ARRAY_KEYWORDS = ("items", "prefixItems", "minItems", "maxItems")
_NOT_FOR_SCALARS = frozenset((*_COMBINERS, *_OBJECT_KEYWORDS, *_KEY_COUNTS, *_ARRAY_KEYWORDS))


@dataclass
class Members:
    """The keys that an object may have, each with the subschemas that its value must satisfy."""

    named: dict[str, list[Any]]
    required: list[str]
    others: list[tuple[str, list[Any]]]  # a Lark regex for keys that the schema does not name


class KeyOrder:
    """The parameter and conditions that let keys come in any order, and require some of them.

    Past the 48th key, the optional keys may repeat, and the required ones keep their own order.
    """

    def __init__(self, members: Members) -> None:
        keys = [*dict.fromkeys([*members.required, *members.named])]
        flagged, required = min(len(keys), _FLAG_BITS), len(members.required)
        self._indices, self._required = {key: at for at, key in enumerate(keys)}, required
        counted = f"eq({_COUNTER}, {max(required - _FLAG_BITS, 0)})"
        self.satisfied = (
            f"and({counted}, is_ones([0:{min(required, flagged)}]))" if required else counted
        )
        endless = members.others or len(keys) > max(flagged, required) or not keys
        self.exhausted = None if endless else f"and({counted}, is_ones([0:{flagged}]))"

    def then(self, key: str, rule: str) -> str:
        """Ends an alternative that has read `key`: goes on to `rule`, if the key was still due."""
        at = self._indices[key]
        if at < _FLAG_BITS:
            return f"{rule}::set_bit({at}) %if bit_clear({at})"
        if at < self._required:
            return f"{rule}::incr({_COUNTER}) %if eq({_COUNTER}, {at - _FLAG_BITS})"
        return f"{rule}::_"


class JsonRules:
    """Writes the rules for one schema. Call `finish` last, which defines the rules it has named."""

    def __init__(self, rules: Rules, root: Node, *, strict: bool) -> None:
        self._rules, self.strict = rules, strict
        self.schema = Schema(root, implies_types=strict)
        spaces = rules.spacing.regex
        self._gap = f"{regex(spaces)}?" if spaces else ""
        # The nodes are kept so that their ids stay unique.
        self._names: dict[tuple[int, ...], tuple[str, Sequence[Any]]] = {}
        self._undefined: list[tuple[str, Sequence[Any]]] = []

    def value(self, nodes: Sequence[Any]) -> str:
        """A JSON value that satisfies all the nodes."""
        is_free = all(each in (True, {}) for each in nodes)
        if is_free or self.schema.types(*nodes).kinds.isdisjoint(_CONTAINERS):
            return self.compiled(True if is_free else {"allOf": [*nodes]})
        key = tuple(map(id, nodes))
        if key not in self._names:
            self._names[key] = self._rules.reserve(), nodes
            self._undefined.append(self._names[key])
        return self._names[key][0]

    def finish(self) -> None:
        while self._undefined:  # a loop, since a long chain of references would overflow the stack
            name, nodes = self._undefined.pop()
            self._rules.define(name, self.expression(nodes) or self.compiled(not self.strict))

    def arguments(self) -> list[Members] | str:
        """The forms that a tool's arguments may take, or else what these rules cannot enforce."""
        root = self.schema.root
        variants = self.variants([root])
        if variants is None and self.strict:
            return "a union of so many members"
        variants = variants or [self.schema.conjuncts(root, limit=_MAX_CONJUNCTS)]
        everywhere = [node for nodes in variants for node in nodes]
        if self.strict and (keyword := _first_of(everywhere, _KEY_COUNTS)):
            return keyword
        # Unless the schema says otherwise, a strict tool takes only the arguments that it names.
        # A tool without a schema takes none.
        is_open = bool(root) and not (self.strict and _first_of(everywhere, ["properties"]))
        found = [each for nodes in variants if (each := self._members(nodes, is_open=is_open))]
        return found or ("a schema that no arguments satisfy" if self.strict else [_any_members()])

    def variants(self, nodes: Sequence[Any]) -> list[list[Node]] | None:
        """The nodes as alternatives without unions or references. None if there are too many."""
        done: list[list[Node]] = []
        waiting = [(self.schema.conjuncts(*nodes, limit=_MAX_CONJUNCTS), 0)]
        while waiting:
            conjuncts, expanded = waiting.pop()
            self._rules.charge(_VISIT_CHARACTERS * len(conjuncts))
            unions = [u for n in conjuncts if (u := listed(n, "anyOf"))]
            members = unions[expanded] if expanded < len(unions) else []
            if len(done) + len(waiting) + len(members) > _MAX_VARIANTS:
                return None
            if len(conjuncts) >= _MAX_CONJUNCTS // 2:
                return None
            for member in reversed(members):
                if member is not False:
                    added = self.schema.conjuncts(member, limit=_MAX_CONJUNCTS)
                    merged = {id(node): node for node in (*conjuncts, *added)}
                    waiting.append(([*merged.values()], expanded + 1))
            if not members:
                done.append(conjuncts)
        return done

    def object(self, members: Members) -> str:
        """A JSON object with these members, in any order."""
        rules, gap, order = self._rules, self._gap, KeyOrder(members)
        if not (members.named or members.others):
            return f'"{{" {gap} "}}"'
        member, rest = rules.reserve(), rules.reserve()
        forms = [
            f'{literal(quoted(key))} {gap} ":" {gap} {self.value(nodes)} {order.then(key, rest)}'
            for key, nodes in members.named.items()
        ]
        for keys, nodes in members.others:
            name = rules.lexeme(f'"\\"" ({_OTHER_KEY} & {keys}) "\\""')
            forms.append(f'{name} {gap} ":" {gap} {self.value(nodes)} {rest}::_')
        rules.define(f"{member}::_", "\n | ".join(forms))
        more = f" %if not({order.exhausted})" if order.exhausted else ""
        rules.define(
            f"{rest}::_", f'{gap} "}}" %if {order.satisfied}\n | {gap} "," {gap} {member}::_{more}'
        )
        first = f"{member}::0x0"
        return f'"{{" {gap} ' + (first if members.required else either([first, '"}"']))

    def compiled(self, schema: Any) -> str:
        """Leaves a subschema to llguidance."""
        return self._rules.json(self.schema.standalone(schema))

    def expression(self, nodes: Sequence[Any]) -> str | None:
        """Like `value`, but it gives the value no name. None if no value satisfies the nodes."""
        variants = self.variants(nodes)
        if variants is None and self.strict:
            return self.compiled({"allOf": [*nodes]})
        forms, scalars = [], []
        for variant in variants or [self.schema.conjuncts(*nodes, limit=_MAX_CONJUNCTS)]:
            kinds = self.schema.types(*variant).possible_kinds
            forms += [self._object_of(variant)] if "object" in kinds else []
            forms += [self._array_of(variant)] if "array" in kinds else []
            if kinds - _CONTAINERS:
                left = [{k: v for k, v in n.items() if k not in _NOT_FOR_SCALARS} for n in variant]
                scalars.append(
                    {"allOf": [{"type": ["null", "boolean", "number", "string"]}, *left]}
                )
        forms += [self.compiled({"anyOf": scalars})] if scalars else []
        found = [*dict.fromkeys(filter(None, forms))]
        return either(found) if found else None

    def _object_of(self, nodes: list[Node]) -> str | None:
        """None if no object satisfies the nodes."""
        if self.strict and _first_of(nodes, _KEY_COUNTS):
            return self.compiled({"allOf": [{"type": "object"}, *map(without_combiners, nodes)]})
        members = self._members(nodes, is_open=True)
        return self._rules.rule(self.object(members)) if members else None

    def _array_of(self, nodes: list[Node]) -> str | None:
        """None if no array satisfies the nodes."""
        least = max([0, *bounds(nodes, "minItems")])
        most = min(bounds(nodes, "maxItems"), default=None)
        length = max((len(listed(node, "prefixItems")) for node in nodes), default=0)
        self._rules.charge(_VISIT_CHARACTERS * length * len(nodes))
        places = [[_item(node, at) for node in nodes] for at in range(length + 1)]
        places = [[each for each in place if each is not True] for place in places]
        for at, place in enumerate(places):
            if self.schema.types(*place) == NOTHING:
                most = at if most is None else min(at, most)
        if most is not None and most < max(least, 1):
            return None if least else f'"[" {self._gap} "]"'

        # From the last place that an array can reach, back to the first.
        gap, last = self._gap, length if most is None else min(length, most - 1)
        item = f"{self.value(places[last])} {gap}"
        repeats = f"{{{max(least - last - 1, 0)},{'' if most is None else most - last - 1}}}"
        listing = item if most == last + 1 else f'{item} ("," {gap} {item}){repeats}'
        for at in reversed(range(last)):
            rest = f'("," {gap} {self._rules.rule(listing)}){"" if least > at + 1 else "?"}'
            listing = f"{self.value(places[at])} {gap} {rest}"
        return f'"[" {gap} ({listing}){"" if least else "?"} "]"'

    def _members(self, nodes: list[Node], *, is_open: bool) -> Members | None:
        """None if no object satisfies the nodes. `is_open` is the default for unnamed keys."""
        if "object" not in self.schema.types(*nodes).kinds:
            return None
        required = [*dict.fromkeys(str(key) for node in nodes for key in listed(node, "required"))]
        keys = dict.fromkeys([*(key for n in nodes for key in mapped(n, "properties")), *required])
        patterns = [(n, *each) for n in nodes for each in mapped(n, "patternProperties").items()]
        self._rules.charge(_VISIT_CHARACTERS * len(keys) * (len(nodes) + 64 * len(patterns)))
        named = {key: [s for node in nodes for s in _subschemas(node, key)] for key in keys}
        named = {key: found for key, found in named.items() if self.schema.types(*found) != NOTHING}
        if not named.keys() >= {*required}:
            return None

        unnamed = f"~{either([literal(key) for key in keys if key])}" if any(keys) else _ANY_KEY
        regexes = [searching(pattern) for _, pattern, _ in patterns]
        self._rules.charge(sum(map(len, regexes)) * len(regexes))
        others = []
        for own, (owner, pattern, _) in zip(regexes, patterns, strict=True):
            # A key that several patterns match is left out for a strict tool. Otherwise it may fit
            # any one of their subschemas.
            rivals = [f"~{each}" for each in regexes if each != own and self.strict]
            schemas = [schema for _, each, schema in patterns if each == pattern]
            schemas += [
                node["additionalProperties"]
                for node in nodes
                if node is not owner and "additionalProperties" in node
                if self.strict or "patternProperties" not in node
            ]
            if self.schema.types(*schemas) != NOTHING:
                others.append((" & ".join([unnamed, own, *rivals]), schemas))
        extra = [node["additionalProperties"] for node in nodes if "additionalProperties" in node]
        if (extra or is_open) and self.schema.types(*extra) != NOTHING:
            others.append((" & ".join([unnamed, *(f"~{each}" for each in regexes)]), extra))
        # `KeyOrder` would hold further required keys to their order.
        return Members(named, required if self.strict else required[:_FLAG_BITS], others)


def bounds(nodes: Sequence[Node], keyword: str) -> list[int]:
    return [node[keyword] for node in nodes if type(node.get(keyword)) is int]


def without_combiners(node: Node) -> Node:
    """A member of a variant, without the keywords that the variant has already expanded."""
    return {word: value for word, value in node.items() if word not in _COMBINERS}


def _first_of(nodes: Sequence[Node], keywords: Sequence[str]) -> str | None:
    return next((word for node in nodes for word in keywords if word in node), None)


def _any_members() -> Members:
    return Members({}, [], [(_ANY_KEY, [])])


def _item(node: Node, at: int) -> Any:
    """The subschema that the node applies to an array's item."""
    prefix = listed(node, "prefixItems")
    return prefix[at] if at < len(prefix) else node.get("items", True)


def _subschemas(node: Node, key: str) -> list[Any]:
    found = [s for p, s in mapped(node, "patternProperties").items() if pattern_matches(p, key)]
    if key in (properties := mapped(node, "properties")):
        found.append(properties[key])
    return found or ([node["additionalProperties"]] if "additionalProperties" in node else [])
