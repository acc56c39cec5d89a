"""Writes llguidance's grammars: for a reply's content, its tool calls, and reasoning first."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import grammar_from

from redline.text.compiling import to_lark, validate
from redline.text.matcher import GrammarError
from redline.text.reply_parser import Thinking
from redline.text.syntaxes import END_THINK, THINK, Syntax, Tags
from redline.text.tools import Tool, choices_of, types_of

MAX_CHARACTERS = 2**25  # of a whole grammar

_ANY = "/(?s:.*)/"
_KEY = "/[A-Za-z0-9_.-]{1,64}/"  # of an argument that the schema does not name
_BOUNDED_WHITESPACE = r"[ \t\n\r]{1,20}"  # unbounded, a weak model can write it for ever


@dataclass(frozen=True)
class Spacing:
    """The whitespace that may stand between two of JSON's tokens."""

    pattern: str | None = None
    none: bool = False

    def options(self) -> dict[str, Any]:
        if self.none:
            return {"whitespace_flexible": False, "whitespace_pattern": None}
        return {"whitespace_pattern": self.pattern or _BOUNDED_WHITESPACE}


class Grammar:
    """Collects rules. Each method returns a Lark expression, and `finish` takes the outermost."""

    def __init__(self, spacing: Spacing) -> None:
        self._spacing = spacing
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._characters = 0

    def finish(self, reply: str, thinking: Thinking = "off") -> str:
        if thinking != "off":
            thought = f"{self._through(END_THINK)} /\\n{{0,2}}/"
            reply = (
                f"{thought} {reply}"
                if thinking == "open"
                else f"({_text(THINK)} {thought})? {reply}"
            )
        lark = "\n".join([f"start: {reply}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]})

    def json(self, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
        """`lenient` passes over what llguidance cannot enforce, where it would otherwise refuse."""
        own = schema.get("x-guidance")
        options = {"lenient": True, "coerce_one_of": True} if lenient else {}
        options = options | (own if isinstance(own, dict) else {}) | self._spacing.options()
        return self._part(json_schema={**schema, "x-guidance": options})

    def regex(self, pattern: str) -> str:
        [part] = json.loads(grammar_from("regex", pattern))["grammars"]
        return self._part(lark_grammar=part["lark_grammar"])

    def ebnf(self, text: str) -> str:
        """Takes GBNF, which SGLang calls EBNF, or Lark."""
        try:
            return self._part(lark_grammar=to_lark(text))
        except ValueError as error:
            raise GrammarError(f"is not valid GBNF: {_brief(str(error))}") from None

    def one_of(self, texts: Sequence[str]) -> str:
        return _either([*map(_text, texts)])

    def tagged_text(self, tags: Mapping[str, list[tuple[str, str, str]]]) -> str:
        """Free text, in which each trigger goes on as one of its (text, expression, text)."""
        forms = [
            f"{self._through(trigger)} "
            + _either([f"{_text(begin)} {body} {_text(end)}" for begin, body, end in structures])
            for trigger, structures in tags.items()
        ]
        return f"({_either(forms)}* {_ANY})"

    def calls(self, syntax: Syntax, tools: Sequence[Tool], *, parallel: bool) -> str:
        """Nothing but calls."""
        inside = self._inside_block(syntax, tools, parallel)
        block = inside if syntax.single else f"{self.one_of(syntax.opens)} {inside}"
        if parallel and not (syntax.one_block or syntax.single):
            return f"({block} ({_text(syntax.between)} {block})*)"
        return f"({block})"

    def text_or_calls(self, syntax: Syntax, tools: Sequence[Tool]) -> str:
        """Free text, in which any call is valid."""
        inside = self._inside_block(syntax, tools, True)
        text = self.tagged_text({mark: [("", inside, "")] for mark in syntax.opens})
        if not syntax.bare:
            return text
        # A reply that starts as JSON would be read as a call, so it has to be one.
        prose = f"/\\s{{0,4}}[^\\s{re.escape(syntax.bare)}<]/ {text}"
        return f"({self.one_of(syntax.opens)}? {inside} | {prose})"

    def _inside_block(self, syntax: Syntax, tools: Sequence[Tool], parallel: bool) -> str:
        tags = syntax.tags
        forms = [self._tagged(tags, t) if tags else self._json_call(syntax, t) for t in tools]
        call = self._rule(_either(forms))
        if syntax.one_block and tags:
            call += "+" if parallel else ""
        elif syntax.one_block:
            call = f'"[" {call} (", " {call})* "]"' if parallel else f'"[" {call} "]"'
        return self._rule(f"{_text(syntax.before_json)} {call} {_text(syntax.close)}")

    def _json_call(self, syntax: Syntax, tool: Tool) -> str:
        head = f'{{"name": "{tool.name}", "{syntax.arguments_key}": '
        schema = {"type": "object", **tool.parameters}
        if not tool.parameters or "properties" in schema:  # as tags, where only these can be named
            schema.setdefault("additionalProperties", False)
        return f'{_text(head)} {self.json(schema, lenient=not tool.strict)} "}}"'

    def _tagged(self, tags: Tags, tool: Tool) -> str:
        schema = tool.follow(tool.parameters)
        required = schema.get("required")
        sequence = [_text(tags.call_open + tool.name + tags.name_close)]
        for key in tool.properties:
            argument = (
                f"{_text(tags.key_open + key + tags.key_close)} {self._value(tags, tool, key)}"
            )
            needed = isinstance(required, list) and key in required
            sequence.append(argument if needed else f"({argument})?")
        if (
            schema
            and "properties" not in schema
            and schema.get("additionalProperties") is not False
        ):
            key = f"{_text(tags.key_open)} {_KEY} {_text(tags.key_close + tags.value_open)}"
            sequence.append(f"({key} {self._through(tags.value_close.strip())})*")
        return " ".join([*sequence, _text(tags.call_close)])

    def _value(self, tags: Tags, tool: Tool, key: str) -> str:
        """Strings are written as they are, and all else as JSON."""
        strings, others = [], []
        alternatives = tool.alternatives(key)
        for schema in alternatives:
            types, choices = types_of(schema), choices_of(schema)
            if choices:
                texts = (choice for choice in choices if isinstance(choice, str))
                strings += [self._count(_text(each + tags.value_close)) for each in texts]
                if rest := [choice for choice in choices if not isinstance(choice, str)]:
                    others.append({"enum": rest})
                continue
            if "string" in types or not types:
                strings.append(self._string(schema, tags.value_close))
            declared = schema.get("type")
            if types - {"string"}:
                kinds = declared if isinstance(declared, list) else [declared]
                others.append({**schema, "type": [kind for kind in kinds if kind != "string"]})
            elif not types and tags.json_open:
                others.append({**schema})
        if not strings or not alternatives:  # the schema as it stands says the most
            others = [{**tool.follow(tool.properties[key])}]
        forms = [f"{_text(tags.value_open)} {_either(strings)}"] if strings else []
        if others:
            shared = {k: v for k, v in tool.parameters.items() if k in ("$defs", "definitions")}
            value = self.json({**shared, "anyOf": others}, lenient=not tool.strict)
            opening = tags.json_open or tags.value_open
            forms.append(f"{_text(opening)} {value} {_text(tags.value_close)}")
        return _either(forms)

    def _string(self, schema: Mapping[str, Any], close: str) -> str:
        least, most, pattern = (schema.get(word) for word in ("minLength", "maxLength", "pattern"))
        least, most = (bound if type(bound) is int else "" for bound in (least, most))
        limits = [f"/(?s:.{{{least or 0},{most}}})/"] if least or most != "" else []
        if isinstance(pattern, str):
            start, end = pattern.startswith("^"), pattern.endswith("$") and pattern[-2:] != "\\$"
            inner = re.sub(r"\\.|/|\n", _in_slashes, pattern[start : len(pattern) - end])
            limits.append(f"/{'' if start else '.*'}(?:{inner}){'' if end else '.*'}/")
        if not limits:
            return self._through(close.strip())
        return self._rule(f"({' & '.join(limits)}) {_text(close)}", "[lazy]")

    def _through(self, mark: str) -> str:
        """Any text, up to the end of the first `mark` in it."""
        return self._rule(f"{_ANY} {_text(mark)}", "[lazy]")

    def _rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(self._count(f"{name}{attributes}: {expression}"))
        return name

    def _part(self, **definition: Any) -> str:
        name = f"part_{len(self._parts)}"
        self._count(json.dumps(definition))
        self._parts.append({"name": name, **definition})
        return f"@{name}"

    def _count(self, text: str) -> str:
        """Each argument gets a copy of what it refers to, so a small schema can grow vast."""
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise GrammarError(f"would need a grammar of more than {MAX_CHARACTERS} characters")
        return text


def fault_in(grammar: str) -> str:
    """Why the grammar does not compile, or nothing. It can take seconds, without the GIL."""
    return _brief(validate(grammar))


def _brief(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if not re.match(r"\s*(\d+ \||\^)", line)]
    text = " ".join(filter(None, lines))
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def _in_slashes(match: re.Match[str]) -> str:
    return {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}.get(match[0], match[0])


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False).replace("\x7f", r"\u007f") if literal else ""


def _either(expressions: Sequence[str]) -> str:
    return f"({' | '.join(expressions)})"
