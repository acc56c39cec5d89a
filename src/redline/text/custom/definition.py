"""Reads a custom tool's grammar, a regular expression or Lark, into a tree.

llguidance cannot take the text as it is. The input stands inside a call, where it is escaped as a
JSON string or followed by a closing mark, so `rules.py` writes the grammar anew from the tree.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from redline.text.matcher import GrammarError

INPUT = "input"  # the name of the argument, as the model sees it
START = "start"
MAX_CHARACTERS = 2**16
MAX_DEPTH = 32  # of brackets

_TOKEN = re.compile(
    r"""(?P<skip> [ \t\r\ufeff]+ | (?://|\#)[^\n]* | \\\r?\n )
    | (?P<text> "(?:\\.|[^"\\\n])*+"i? )
    | (?P<regex> /(?:\\.|[^/\\\n])++/[a-z]* )
    | (?P<name> [A-Za-z_](?:\w|-(?!>))*+ )
    | (?P<number> \d{1,9} )
    | (?P<mark> %\w+ | -> | \.\. | (?s:.) )""",
    re.VERBOSE | re.ASCII,
)
_REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_DECIMAL = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_NUMBER = rf"([0-9]+|{_DECIMAL})([eE][+-]?[0-9]+)?"
_FLOAT = rf"([0-9]+[eE][+-]?[0-9]+|{_DECIMAL}([eE][+-]?[0-9]+)?)"
# What `%import common.NAME` gives.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": r"\/\/.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Regex:
    pattern: str  # in Rust's syntax, with its slashes and line breaks escaped


@dataclass(frozen=True)
class Name:
    name: str

    @property
    def is_terminal(self) -> bool:
        return self.name.lstrip("_")[:1].isupper()


@dataclass(frozen=True)
class Series:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


Node = Text | Regex | Name | Series | Choice | Repeat


@dataclass(frozen=True)
class InputGrammar:
    """The language of a custom tool's input. Every name in it is defined, `START` among them."""

    definitions: dict[str, Node]
    recursive: bool = False  # if not, the whole language is one regular expression


def read_grammar(syntax: str, source: str) -> InputGrammar:
    """`syntax` is "regex" or "lark"."""
    if len(source) > MAX_CHARACTERS:
        raise GrammarError(f"may have {MAX_CHARACTERS} characters")
    if syntax == "regex":
        escapes = {"/": r"\/", "\n": r"\n"}
        pattern = re.sub(r"\\.|/|\n", lambda match: escapes.get(match[0], match[0]), source)
        return InputGrammar({START: Regex(pattern)})
    definitions = _LarkReader(source).read()
    uses = {name: {*_names_in(node)} for name, node in definitions.items()}
    if missing := {START}.union(*uses.values()) - definitions.keys():
        raise GrammarError(f"is not valid Lark: {min(missing)[:40]} is not defined")
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return InputGrammar(definitions, recursive=True)
    return InputGrammar(definitions)


def _names_in(node: Node) -> Iterator[str]:
    match node:
        case Name(name):
            yield name
        case Series(items) | Choice(items):
            for item in items:
                yield from _names_in(item)
        case Repeat(item):
            yield from _names_in(item)


def _after_ignored(node: Node, ignored: Node) -> Node:
    """Lets ignored text stand before each terminal of a rule."""
    match node:
        case Series(items) | Choice(items):
            return type(node)(tuple(_after_ignored(item, ignored) for item in items))
        case Repeat(item, least, most):
            return Repeat(_after_ignored(item, ignored), least, most)
        case Name(is_terminal=False):
            return node
    return Series((ignored, node))


class _LarkReader:
    """Reads the part of Lark that OpenAI takes, which has no templates and imports only `common`.

    What only shapes Lark's parse tree is passed over: aliases, priorities and a rule's `?` or `!`.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        tokens = [each for each in _TOKEN.finditer(source + " \n") if each.lastgroup != "skip"]
        self._tokens: list[re.Match[str]] = []  # those still to be read, the next one last
        for token in reversed(tokens):
            # A line that starts with `|` continues the one before it.
            if not (token[0] == "\n" and self._tokens and self._tokens[-1][0] == "|"):
                self._tokens.append(token)
        self._definitions: dict[str, Node] = {}

    def read(self) -> dict[str, Node]:
        definitions, ignored = self._definitions, []
        while self._tokens:
            if self._accept("%ignore"):
                ignored.append(self._choice(0))
            elif self._accept("%import"):
                self._import()
            elif self._tokens[-1][0] != "\n":
                self._definition()
            self._expect("\n")
        if ignored and START in definitions:
            gap = Repeat(Name("IGNORED text"), 0, None)  # no name in the source has a space
            for name, node in definitions.items():
                definitions[name] = node if Name(name).is_terminal else _after_ignored(node, gap)
            definitions["IGNORED text"] = Choice(tuple(ignored))
            definitions[START] = Series((definitions[START], gap))
        return definitions

    def _definition(self) -> None:
        self._accept("!")
        self._accept("?")
        name = self._take("name")
        if self._accept("."):
            self._accept("-")
            self._take("number")
        self._expect(":")
        self._define(name, self._choice(0))

    def _import(self) -> None:
        self._expect("common")
        listed = not self._accept(".")
        if listed:
            self._expect("(")
        while True:
            if (name := self._take("name")) not in _COMMON:
                raise self._error(f"common has no {name[:40]}")
            self._define(self._take("name") if self._accept("->") else name, Regex(_COMMON[name]))
            if not (listed and self._accept(",")):
                break
        if listed:
            self._expect(")")

    def _define(self, name: str, node: Node) -> None:
        if self._definitions.setdefault(name, node) != node:
            raise self._error(f"{name[:40]} is defined twice")

    def _choice(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise self._error(f"brackets are nested more than {MAX_DEPTH} deep")
        choices = [self._series(depth)]
        while self._accept("|"):
            choices.append(self._series(depth))
        return Choice(tuple(choices)) if len(choices) > 1 else choices[0]

    def _series(self, depth: int) -> Node:
        items = []
        while self._tokens[-1][0] not in ("|", ")", "]", "->", "\n"):
            items.append(self._repeated(self._item(depth)))
        if self._accept("->"):
            self._take("name")
        return items[0] if len(items) == 1 else Series(tuple(items))

    def _item(self, depth: int) -> Node:
        for opening, closing in "()", "[]":
            if self._accept(opening):
                inner = self._choice(depth + 1)
                self._expect(closing)
                return inner if opening == "(" else Repeat(inner, 0, 1)
        match self._tokens[-1].lastgroup:
            case "regex":
                pattern, _, flags = self._take("regex")[1:].rpartition("/")
                return Regex(f"(?{flags}){pattern}" if flags else pattern)
            case "text":
                return self._text()
        return Name(self._take("name"))

    def _text(self) -> Node:
        any_case = self._tokens[-1][0].endswith("i")
        text = self._string()
        if self._accept(".."):
            last = self._string()
            if len(text) != 1 or len(last) != 1:
                raise self._error("a range needs two single characters")
            return Regex(f"[{_escaped(text)}-{_escaped(last)}]")
        return Regex(f"(?i:{_escaped(text)})") if any_case else Text(text)

    def _string(self) -> str:
        """Lark has JSON's escapes and `\\xNN`. Before any other character a backslash stays."""

        def in_json(escape: re.Match[str]) -> str:
            if hex_digits := escape[1][1:]:
                return f"\\u00{hex_digits}"
            return escape[0] if escape[1] in '"\\/bfnrtu' else "\\" + escape[0]

        quoted = re.sub(r"\\(x[0-9a-fA-F]{2}|.)", in_json, self._take("text").removesuffix("i"))
        try:
            return json.loads(quoted, strict=False).encode().decode()
        except ValueError:
            raise self._error("a string has a bad escape") from None

    def _repeated(self, item: Node) -> Node:
        for mark, (least, most) in _REPEATS.items():
            if self._accept(mark):
                return Repeat(item, least, most)
        if self._accept("~"):
            least = int(self._take("number"))
            most = int(self._take("number")) if self._accept("..") else least
        elif self._accept("{"):
            least = self._count() or 0
            most = self._count() if self._accept(",") else least
            self._expect("}")
        else:
            return item
        if most is not None and most < least:
            raise self._error("a repeat ends before it starts")
        return Repeat(item, least, most)

    def _count(self) -> int | None:
        return int(self._take("number")) if self._tokens[-1].lastgroup == "number" else None

    def _accept(self, word: str) -> bool:
        if found := self._tokens[-1][0] == word:
            self._tokens.pop()
        return found

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            raise self._unexpected()

    def _take(self, kind: str) -> str:
        if self._tokens[-1].lastgroup != kind:
            raise self._unexpected()
        return self._tokens.pop()[0]

    def _unexpected(self) -> GrammarError:
        return self._error(f"{self._tokens[-1][0][:40]!r} is not expected")

    def _error(self, problem: str) -> GrammarError:
        line = self._source.count("\n", 0, self._tokens[-1].start()) + 1
        return GrammarError(f"is not valid Lark: in line {line}, {problem}")


def _escaped(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
