"""Collects the rules of one grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from redline.text.matcher import GrammarError

MAX_CHARACTERS = 2**25  # the largest size of a whole grammar

ANY_TEXT = "/(?s:.*)/"
_BOUNDED_WHITESPACE = r"[ \t\n\r]{1,20}"  # without a bound, a weak model can write it for ever


@dataclass(frozen=True)
class Spacing:
    """The whitespace that may stand between two JSON tokens."""

    pattern: str | None = None
    none: bool = False

    @property
    def regex(self) -> str | None:
        return None if self.none else self.pattern or _BOUNDED_WHITESPACE


class Rules:
    """Methods that add a rule or a subgrammar return its name, for use in other expressions."""

    def __init__(self, spacing: Spacing) -> None:
        self.spacing = spacing
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by definition, so that equal ones are compiled once
        self._parts: list[dict[str, Any]] = []
        self._reserved = 0
        self._characters = 0

    def source(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]})

    def reserve(self) -> str:
        """A name for a rule that `define` gives later, so that rules can refer to each other."""
        self._reserved += 1
        return f"rule_{self._reserved}"

    def define(self, head: str, expression: str) -> None:
        self.charge(len(head) + len(expression))
        self._lines.append(f"{head}: {expression}")

    def rule(self, expression: str, attributes: str = "") -> str:
        self.charge(len(expression))  # even a repeat took time to build
        if (definition := attributes + expression) not in self._names:
            name = self._names[definition] = self.reserve()
            self._lines.append(f"{name}{attributes}: {expression}")
        return self._names[definition]

    def lexeme(self, regex: str) -> str:
        """One lexeme. Unlike `shortest`, it leaves other lexemes that match the same text alive."""
        self.charge(len(regex))
        if (definition := f"lexeme {regex}") not in self._names:
            self._names[definition] = self.reserve().upper()
            self._lines.append(f"{self._names[definition]}: {regex}")
        return self._names[definition]

    def shortest(self, regex: str) -> str:
        """One lexeme that ends at the regex's first match."""
        return self.rule(regex, "[lazy]")

    def through(self, mark: str) -> str:
        """Any text, up to the end of the first `mark` in it."""
        return self.shortest(f"{ANY_TEXT} {literal(mark)}")

    def json(self, schema: Mapping[str, Any], own: Any = None) -> str:
        """Takes a schema's normal form, and any options that the client has for llguidance."""
        options: dict[str, Any] = {**own} if isinstance(own, dict) else {}
        options["whitespace_pattern"] = self.spacing.regex
        if self.spacing.none:
            options["whitespace_flexible"] = False
        return self.part(json_schema={**schema, "x-guidance": options})

    def part(self, **definition: Any) -> str:
        text = json.dumps(definition)
        self.charge(len(text))
        if text not in self._names:
            name = f"part_{len(self._parts)}"
            self._names[text] = f"@{name}"
            self._parts.append({"name": name, **definition})
        return self._names[text]

    def charge(self, characters: int) -> None:
        """Counts against the size limit, since references can make a small schema expand vastly."""
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise GrammarError(f"would need a grammar of more than {MAX_CHARACTERS} characters")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def either(expressions: Sequence[str]) -> str:
    return f"({' | '.join(expressions)})"


def regex(pattern: str) -> str:
    """A regex in Lark's slashes. Its digit and word classes are ASCII, as in a JSON schema."""
    spellings = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    return "/" + re.sub(r"\\.|/|\n", lambda m: spellings.get(m[0], m[0]), pattern) + "/"


def searching(pattern: str) -> str:
    """The regex for the strings that a normal form's `pattern` allows."""
    return regex(f"(?:{pattern[1:-1]})")
