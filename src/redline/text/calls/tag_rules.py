"""Grammar rules for calls whose arguments stand unquoted between tags.

A string ends at a closing mark only if the next key or the call's end follows, so it may contain
marks. It may also quote whole calls. `TagReader` reads a strict tool's call by the same rules.

The lexeme of a string thus includes the mark after it, and the grammar cannot refuse that mark
without pushing the model back into the string. So it accepts the mark and corrects the call: it
asks for a missing key after the call's closing mark, and closes the call if no key is left.
"""

from collections.abc import Sequence
from typing import Any

from redline.text.calls.boundaries import QUOTED_NAME, Marks
from redline.text.calls.json_rules import JsonRules, KeyOrder, Members, bounds, without_combiners
from redline.text.calls.tools import Tool
from redline.text.custom.definition import INPUT
from redline.text.custom.rules import unquoted_input
from redline.text.lark import ANY_TEXT, Rules, either, literal, searching
from redline.text.matcher import GrammarError
from redline.text.schemas.schema import ANY, NOTHING, Node, choices_of
from redline.text.syntaxes import Syntax, Tags

_SPACES = r"/[ \t\r\n]*/"
_KEY_CHARACTER = r'[^<>"\x00-\x1f]'  # of a key that the schema does not name
_NOT_STRING = {"type": ["null", "boolean", "number", "array", "object"]}


class TagRules:
    """Writes the rules for one tool's call, from its name to the mark that closes the call."""

    def __init__(self, rules: Rules, syntax: Syntax, tags: Tags, tool: Tool) -> None:
        """The tool's parameters are in their normal form."""
        self._rules, self._tags, self._tool = rules, tags, tool
        self._json = JsonRules(rules, tool.parameters, strict=tool.strict)
        self._call_close = tags.call_close or syntax.close
        marks = Marks(syntax, tags)
        self._quote_close = marks.call_close
        self._quote_open = (
            f"{literal(marks.call_open)} /{QUOTED_NAME}{{1,256}}/ {literal(tags.name_close)} "
            f"{_SPACES} {literal(marks.key_open)}"
        )
        # Each pair of expressions here has one for "another key follows", then one for "none does".
        self._free_ends = [
            f"{literal(marks.value_close)} {_SPACES} {literal(mark)}"
            for mark in (marks.key_open, marks.call_close)
        ]
        self._exact_ends = [
            literal(tags.value_close + mark) for mark in (tags.key_open, self._call_close)
        ]

    def call(self) -> str:
        tags, tool = self._tags, self._tool
        if tool.input_grammar:
            head = tool.name + tags.name_close
            key = tags.key_open + INPUT + tags.key_close + tags.value_open
            end = tags.value_close + self._call_close
            value = unquoted_input(self._rules, tool.input_grammar, end)
            return f"{literal(head)} {literal(key)} {value}"
        forms = self._json.arguments()
        if isinstance(forms, str):
            raise GrammarError(f"cannot be enforced: {tool.name} has {forms} among its arguments")
        contested = self._contested(forms)
        arguments = either([self._arguments(members, contested) for members in forms])
        self._json.finish()
        return f"{literal(tool.name + tags.name_close)} {arguments}"

    def _arguments(self, members: Members, contested: set[str | None]) -> str:
        rules, tags, order = self._rules, self._tags, KeyOrder(members)
        key_open, call_close = literal(tags.key_open), literal(self._call_close)
        if not (members.named or members.others):
            return call_close
        opened, closed = rules.reserve(), rules.reserve()  # after `key_open`; after `call_close`
        tails: dict[tuple[str, str], str] = {}

        def tail(nodes: Sequence[Any]) -> str:
            more, last = self._value(nodes)
            if (more, last) not in tails:
                name = tails[more, last] = rules.reserve()
                rules.define(f"{name}::_", f"{more} {opened}::_ | {last} {closed}::_")
            return tails[more, last]

        forms = []
        for key, nodes in members.named.items():
            nodes = [] if key in contested else nodes
            forms.append(f"{literal(key + tags.key_close)} {order.then(key, tail(nodes))}")
        # Counting its characters costs a lexer state for each, which only a strict tool is worth.
        other_key = f"/{_KEY_CHARACTER}{'{1,256}' if self._tool.strict else '+'}/"
        for keys, nodes in members.others:
            name = rules.lexeme(f"({other_key} & {keys}) {literal(tags.key_close)}")
            forms.append(f"{name} {tail([] if None in contested else nodes)}::_")
        if order.exhausted:
            forms.append(f"{call_close} %if {order.exhausted}")
        rules.define(f"{opened}::_", "\n | ".join(forms))
        rules.define(
            f"{closed}::_",
            f'"" %if {order.satisfied}\n | {key_open} {opened}::_ %if not({order.satisfied})',
        )
        first = f"{key_open} {opened}::0x0"
        return first if members.required else either([first, call_close])

    def _contested(self, forms: list[Members]) -> set[str | None]:
        """The arguments that are a string in one form, and JSON in another. None is any other key.

        The lexer cannot follow both at once, and would always choose the string's form.
        """
        if self._tool.strict or self._tags.json_open or len(forms) + len(forms[0].others) < 2:
            return set()

        def readings(nodes: Sequence[Any]) -> set[bool]:
            types = self._json.schema.types(*nodes)
            if "string" in types.kinds:
                return {True}
            return {False} if types.possible_kinds - {"string"} else set()

        unnamed = [{r for _, nodes in form.others for r in readings(nodes)} for form in forms]
        keys = {key for form in forms for key in form.named}
        self._rules.charge(len(keys) * len(forms))
        found: dict[str | None, set[bool]] = {None: set().union(*unnamed)}
        for form, others in zip(forms, unnamed, strict=True):
            for key in keys:
                own = readings(form.named[key]) if key in form.named else others
                found.setdefault(key, set()).update(own)
        return {key for key, seen in found.items() if len(seen) > 1}

    def _value(self, nodes: Sequence[Any]) -> tuple[str, str]:
        """A value with the marks around it. Strings stand as they are, and all else as JSON."""
        rules, tags, schema = self._rules, self._tags, self._json.schema
        strings: list[str] = []  # a regex for each kind of string
        may_quote = is_limited = False
        others = []
        variants = self._json.variants(nodes)
        for variant in variants or []:
            if (types := schema.types(*variant)) == NOTHING:
                continue
            if "string" in types.possible_kinds:
                text, is_open_ended = self._string(variant)
                strings.append(text)
                may_quote |= is_open_ended
                is_limited |= "string" in types.kinds
            if types.possible_kinds - {"string"}:
                plain = [*map(without_combiners, variant)]
                if "string" in types.possible_kinds and types != ANY:
                    plain.append(_NOT_STRING)
                others.append({"allOf": plain or [{}]})
        # The lexer would follow a string with limits for too long to allow JSON beside it.
        if others and is_limited and not (self._tool.strict or tags.json_open):
            strings.append(ANY_TEXT)
        if variants is None and "string" in schema.types(*nodes).possible_kinds:
            strings.append(ANY_TEXT)

        forms: tuple[list[str], list[str]] = [], []
        is_free = ANY_TEXT in strings
        for form, free_end, exact_end in zip(forms, self._free_ends, self._exact_ends, strict=True):
            texts = [rules.shortest(f"{either(strings)} {exact_end}")] if strings else []
            if is_free:
                texts = [self._any_text(free_end)]
            elif may_quote:
                texts.append(f"{self._quote()} {self._any_text(free_end)}")
            if texts:
                form.append(f"{literal(tags.value_open)} {either(texts)}")
        # Any text includes JSON, except where the syntax opens JSON with a mark of its own.
        if (others or not strings or variants is None) and (tags.json_open or not is_free):
            narrowed = [schema.keep({"anyOf": others})] if strings and others else nodes
            value = f"{literal(tags.json_open or tags.value_open)} {self._json.value(narrowed)}"
            for form, end in zip(forms, self._exact_ends, strict=True):
                form.append(f"{value} {end}")
        return either(forms[0]), either(forms[1])

    def _any_text(self, end: str) -> str:
        return f"({self._quote()})* {self._rules.shortest(f'{ANY_TEXT} {end}')}"

    def _quote(self) -> str:
        """Any text through the end of a quoted call, within which no mark ends a value."""
        start = self._rules.shortest(f"{ANY_TEXT} {self._quote_open}")
        return f"{start} {self._rules.through(self._quote_close)}"

    def _string(self, nodes: list[Node]) -> tuple[str, bool]:
        """A regex for the strings that the nodes allow, and whether any text may be added."""
        limits = []
        for node in nodes:
            if texts := [each for each in choices_of(node) if isinstance(each, str)]:
                limits.append(either([literal(text) or '""' for text in texts]))
        if limits:
            return f"({' & '.join(limits)})", False
        least = max([0, *bounds(nodes, "minLength")])
        # A maximum would keep the string from quoting a call, and is slow to follow.
        most = min(bounds(nodes, "maxLength"), default=None) if self._tool.strict else None
        upper = "" if most is None else most
        limits = [searching(node["pattern"]) for node in nodes if "pattern" in node]
        is_open_ended = not limits and most is None
        if least or most is not None:
            limits.append(f"/(?s:.{{{least},{upper}}})/")
        return f"({' & '.join(limits)})" if limits else ANY_TEXT, is_open_ended
