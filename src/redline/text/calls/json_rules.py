"""Grammar rules for a tool's JSON values, in which an object's keys may come in any order.

llguidance's own JSON grammars put keys in the schema's order, so an optional argument that the
model writes late is lost. Objects, and the arrays and unions around them, are therefore written
here as parametric rules, whose 64-bit parameter records the keys seen so far. Their size is linear
in the number of keys. llguidance still compiles every other value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from redline.text.calls.literals import quoted
from redline.text.calls.schema import ANY, NOTHING, Node, listed, mapped
from redline.text.calls.tools import Tool, pattern_compiles, pattern_matches
from redline.text.lark import Rules, either, literal, regex, searching

_MAX_VARIANTS = 128  # the most alternatives into which one value's unions are expanded
_MAX_CONJUNCTS = 256
_VISIT_CHARACTERS = 64  # charged for each subschema visited, which bounds the time spent here
_FLAG_BITS = 48  # the parameter has a bit for each of this many keys, and then a counter
_COUNTER = f"[{_FLAG_BITS}:64]"
_OTHER_KEY = r'/([^"\\\x00-\x1f]|\\["\\nt]){1,256}/'  # a key that the schema does not name
_COMBINERS = ("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf")
# The keywords of objects and arrays that these rules do not enforce.
_UNENFORCED = (
    *("not", "if", "const", "enum", "propertyNames", "minProperties", "maxProperties"),
    *("dependentSchemas", "dependentRequired", "dependencies", "unevaluatedProperties"),
    *("prefixItems", "contains", "uniqueItems", "unevaluatedItems"),
)
# With these values they ask for nothing, or only for what the rules do anyway.
_HARMLESS = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
    ("unevaluatedProperties", False),
)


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
    """Writes the rules for one tool. Call `finish` last, which defines the rules it has named."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules, self._tool, self._schema = rules, tool, tool.schema
        spaces = rules.spacing.regex
        self._gap = f"{regex(spaces)}?" if spaces else ""
        # The nodes are kept so that their ids stay unique.
        self._names: dict[tuple[int, ...], tuple[str, Sequence[Any]]] = {}
        self._undefined: list[tuple[str, Sequence[Any]]] = []

    def value(self, nodes: Sequence[Any]) -> str:
        """A JSON value that satisfies all the nodes."""
        if self._schema.types(*nodes).kinds.isdisjoint(("object", "array")):
            return self.compiled({"allOf": [*nodes]})
        key = tuple(map(id, nodes))
        if key not in self._names:
            self._names[key] = self._rules.reserve(), nodes
            self._undefined.append(self._names[key])
        return self._names[key][0]

    def finish(self) -> None:
        while self._undefined:  # a loop, since a long chain of references would overflow the stack
            name, nodes = self._undefined.pop()
            self._rules.define(name, self._expression(nodes))

    def arguments(self) -> list[Members] | str:
        """The forms that the tool's arguments may take, or else what these rules cannot enforce."""
        tool = self._tool
        variants = self.variants([tool.parameters])
        if variants is None and tool.strict:
            return "a union of so many members"
        found = []
        for nodes in variants or [self._schema.conjuncts(tool.parameters, limit=_MAX_CONJUNCTS)]:
            if (keyword := _unenforced(nodes)) and tool.strict:
                return keyword
            # Unless the schema says otherwise, a tool takes only the arguments that it names.
            is_open = bool(tool.parameters) and not any("properties" in node for node in tool.nodes)
            if members := self._members(nodes, is_open=is_open):
                if keyword or variants is None:
                    self._add_conditional_keys(members)
                found.append(members)
        return found or "a schema that no arguments satisfy"

    def variants(self, nodes: Sequence[Any]) -> list[list[Node]] | None:
        """The nodes as alternatives without unions or references. None if there are too many."""
        done: list[list[Node]] = []
        waiting = [(self._schema.conjuncts(*nodes, limit=_MAX_CONJUNCTS), 0)]
        while waiting:
            conjuncts, expanded = waiting.pop()
            self._rules.charge(_VISIT_CHARACTERS * len(conjuncts))
            unions = [u for n in conjuncts for word in ("anyOf", "oneOf") if (u := listed(n, word))]
            members = unions[expanded] if expanded < len(unions) else []
            if len(done) + len(waiting) + len(members) > _MAX_VARIANTS:
                return None
            if len(conjuncts) >= _MAX_CONJUNCTS // 2 or any(self._dangles(n) for n in conjuncts):
                return None
            for member in reversed(members):
                if member is not False:
                    added = self._schema.conjuncts(member, limit=_MAX_CONJUNCTS)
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
            name = rules.shortest(f'"\\"" ({_OTHER_KEY} & {keys}) "\\""')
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
        return self._rules.json(self._schema.standalone(schema), lenient=not self._tool.strict)

    def enforces(self, pattern: str) -> bool:
        """A pattern that cannot be compiled is skipped, unless the tool is strict."""
        self._rules.charge(_VISIT_CHARACTERS * 64)
        return self._tool.strict or pattern_compiles(pattern)

    def _expression(self, nodes: Sequence[Any]) -> str:
        own, rest = [], []
        for variant in self.variants(nodes) or []:
            types = self._schema.types(*variant)
            left = [without_combiners(node) for node in variant]
            if expression := self._container(variant):
                own.append(expression)
                left.append({"type": ["null", "boolean", "number", "string"]})
                if types == ANY or types.kinds <= {"object", "array"}:
                    continue
            if types != NOTHING:
                rest.append({"allOf": left or [{}]})
        if not own:
            return self.compiled({"allOf": [*nodes] or [{}]})
        if any(isinstance(node, dict) and node.get("nullable") is True for node in nodes):
            own.append('"null"')
        return either([*own, self.compiled({"anyOf": rest})] if rest else own)

    def _container(self, nodes: list[Node]) -> str | None:
        """An object with described members, or an array of containers. Otherwise None."""
        kinds = self._schema.types(*nodes).kinds & {"object", "array"}
        if len(kinds) != 1 or (_unenforced(nodes) and self._tool.strict):
            return None
        if kinds == {"object"}:
            words = "properties", "additionalProperties"
            named = any(mapped(node, word) for node in nodes for word in words)
            fixed = any(word in node for node in nodes for word in ("const", "enum"))
            members = self._members(nodes, is_open=True) if named and not fixed else None
            return self.object(members) if members else None
        items = [node["items"] for node in nodes if "items" in node]
        held = self._schema.types(*items)
        if (
            _unenforced(nodes) == "prefixItems"
            or held == ANY
            or not held.kinds & {"object", "array"}
        ):
            return None
        least, most = (
            max([0, *bounds(nodes, "minItems")]),
            min(bounds(nodes, "maxItems"), default=None),
        )
        if most is not None and most < max(least, 1):
            return None
        item, gap = self.value(items), self._gap
        repeats = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        listing = (
            f"{item} {gap}" if most == 1 else f'{item} {gap} ("," {gap} {item} {gap}){repeats}'
        )
        return f'"[" {gap} ({listing}){"" if least else "?"} "]"'

    def _members(self, nodes: list[Node], *, is_open: bool) -> Members | None:
        """None if no object satisfies the nodes. `is_open` is the default for unnamed keys."""
        required = [*dict.fromkeys(str(key) for node in nodes for key in listed(node, "required"))]
        keys = dict.fromkeys([*(key for n in nodes for key in mapped(n, "properties")), *required])
        patterns = [each for node in nodes for each in mapped(node, "patternProperties").items()]
        self._rules.charge(_VISIT_CHARACTERS * len(keys) * (len(nodes) + 64 * len(patterns)))
        named = {key: [s for node in nodes for s in _subschemas(node, key)] for key in keys}
        named = {
            key: found for key, found in named.items() if self._schema.types(*found) != NOTHING
        }
        if not named.keys() >= {*required}:
            return None

        unnamed = f"~{either([literal(key) for key in keys if key])}" if any(keys) else _OTHER_KEY
        regexes = [searching(p) if self.enforces(p) else _OTHER_KEY for p, _ in patterns]
        others = [
            (f"{unnamed} & {keys_regex}", [schema])
            for keys_regex, (_, schema) in zip(regexes, patterns, strict=True)
            if schema is not False
        ]
        extra = [node["additionalProperties"] for node in nodes if "additionalProperties" in node]
        is_open &= not any(node.get("unevaluatedProperties") is False for node in nodes)
        if (extra or is_open) and not any(each is False for each in extra):
            unmatched = (f"~{each}" for each in regexes if each != _OTHER_KEY)
            others.append((" & ".join([unnamed, *unmatched]), extra))
        return Members(named, required, others)

    def _add_conditional_keys(self, members: Members) -> None:
        """Allows each argument that some branch declares, with any value that a branch allows."""
        declared: dict[str, list[Any]] = {}
        for node in self._tool.nodes:
            for key, schema in mapped(node, "properties").items():
                declared.setdefault(key, []).append(schema)
        self._rules.charge(_VISIT_CHARACTERS * sum(map(len, declared.values())))
        for key, schemas in declared.items():
            members.named.setdefault(key, [self._schema.keep({"anyOf": schemas})])

    def _dangles(self, node: Node) -> bool:
        return "$ref" in node and self._schema.target(node) is None


def bounds(nodes: Sequence[Node], keyword: str) -> list[int]:
    return [node[keyword] for node in nodes if type(node.get(keyword)) is int]


def without_combiners(node: Node) -> Node:
    """A member of a variant, without the keywords that the variant has already expanded."""
    return {word: value for word, value in node.items() if word not in _COMBINERS}


def _unenforced(nodes: Sequence[Node]) -> str | None:
    used = (
        word
        for node in nodes
        for word in _UNENFORCED
        if word in node and (word, node[word]) not in _HARMLESS
    )
    return next(used, None)


def _subschemas(node: Node, key: str) -> list[Any]:
    found = [s for p, s in mapped(node, "patternProperties").items() if pattern_matches(p, key)]
    if key in (properties := mapped(node, "properties")):
        found.append(properties[key])
    return found or ([node["additionalProperties"]] if "additionalProperties" in node else [])
