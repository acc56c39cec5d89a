"""Grammar rules for a custom tool's input, as it stands in a call: unquoted, or as JSON."""

import json
import re

from llguidance import LLMatcher, LLTokenizer

from redline.text.compiling import LIMITS
from redline.text.custom.definition import (
    MAX_DEPTH,
    START,
    Choice,
    InputGrammar,
    Name,
    Node,
    Regex,
    Repeat,
    Series,
    Text,
)
from redline.text.lark import Rules, either, literal
from redline.text.matcher import GrammarError

# The pieces of a regex. A `character` is whatever matches exactly one.
_PIECE = re.compile(
    r"""(?P<anchor> [$^] | \\[AzZ] )
    | (?P<group> \( (?: \?P?<\w+> | \?(?P<flags>[a-zA-Z-]*)[:)] )? )
    | (?P<operator> [)|*+?] | \{[\d, ]*\} | \\[bB] )
    | (?P<character> \\[pPxuU]\{[^}]{0,64}\} | \\[pP]. | \\x.. | \\u.{4} | \\U.{8} | \\.
        | \[\^?\]? (?: \\. | \[(?:\\.|[^][\\])*+\] | [^][\\] )*+ \] | . )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPED_IN_JSON = '"\\' + "".join(map(chr, range(0x20)))
_FROM_ESCAPE = r"/\\(?s:.*)/"
# These are charged against the grammar's size, which bounds the time spent here.
_VISIT_CHARACTERS, _CLASS_CHARACTERS = 16, 2**14


def unquoted_input(rules: Rules, grammar: InputGrammar, end: str) -> str:
    """The input as it is, and then the mark `end`."""
    writer = _Writer(rules, grammar)
    if grammar.recursive:
        return _Ending(rules, grammar, writer, end).start
    return rules.shortest(f"{writer.start} {literal(end)}")


def quoted_input(rules: Rules, grammar: InputGrammar) -> str:
    """The input as a JSON string."""
    return f'"\\"" {_JsonWriter(rules, grammar).start} "\\""'


class _Writer:
    """Defines each of the grammar's names in `rules`.

    Without recursion they all become terminals. llguidance then follows the input as one lexeme,
    which is quick, and in which no token of the client's can swallow the start of the next.
    """

    def __init__(self, rules: Rules, grammar: InputGrammar) -> None:
        self._rules, self._definitions = rules, grammar.definitions
        self._names: dict[str, str] = {}
        for name in grammar.definitions:
            is_rule = grammar.recursive and not Name(name).is_terminal
            self._names[name] = rules.reserve() if is_rule else rules.reserve().upper()
        for name, own in self._names.items():
            rules.define(own, self.expression(grammar.definitions[name], in_rule=own.islower()))
        self.start = self._names[START]

    def expression(self, node: Node, in_rule: bool = False) -> str:
        match node:
            case Text(text):
                return self._text(text) or '""'
            case Regex(pattern):
                return f"/(?:{''.join(self._pieces(pattern))})/"
            case Name(name):
                return self._names[name]
            case Choice(items):
                return either([self.expression(item, in_rule) for item in items])
            case Series(items) if items:
                return f"({' '.join(self.expression(item, in_rule) for item in items)})"
            case Repeat(item, least, most) if most != 0:
                counts = f"{least},{'' if most is None else most}"
                return f"({self.expression(item, in_rule)}{{{counts}}})"
        return '""'

    def _text(self, text: str) -> str:
        return literal(text)

    def _character(self, regex: str, dot_is_any: bool) -> str:
        return regex

    def _pieces(self, pattern: str) -> list[str]:
        """Anchors are left out, since the regex matches a whole token anyway."""
        pieces, dot_is_any = [], [False]  # one entry for each open group
        for piece in _PIECE.finditer(pattern):
            text = piece[0]
            if piece["group"]:
                on, _, off = (piece["flags"] or "").partition("-")
                if others := {*on} - {*"isu"}:
                    raise GrammarError(f"cannot be enforced: a regex has the flag {min(others)}")
                now = "s" in on or (dot_is_any[-1] and "s" not in off)
                if text.endswith(")"):  # the flags hold for the rest of the group around them
                    dot_is_any.pop()
                dot_is_any.append(now)
                if text.endswith(">"):
                    text = "("
            elif text == ")":
                if len(dot_is_any) == 1:
                    raise GrammarError("cannot be enforced: a regex closes a group too many")
                dot_is_any.pop()
            elif piece["character"]:
                if text in ("[", "\\"):
                    raise GrammarError(f"cannot be enforced: a regex has an unfinished {text}")
                text = self._character(text, dot_is_any[-1])
            if not piece["anchor"]:
                pieces.append(text)
        return pieces


class _JsonWriter(_Writer):
    """Spells each character as it stands in a JSON string.

    Every escape starts with a backslash, and llguidance's lexer never goes back. So `/.*/` would
    take the backslash of a line break after it, and then refuse the `n`. In a rule, a token that
    ends in a repeat is therefore cut before each escape, where the next token may start as well.
    """

    def __init__(self, rules: Rules, grammar: InputGrammar) -> None:
        self._spellings: dict[str, str] = {}
        self._cut_tokens: dict[Node, str] = {}
        super().__init__(rules, grammar)

    def expression(self, node: Node, in_rule: bool = False) -> str:
        is_token = isinstance(node, Regex) or (isinstance(node, Name) and node.is_terminal)
        if not (in_rule and is_token):
            return super().expression(node, in_rule)
        if node not in self._cut_tokens:
            self._cut_tokens[node] = self._cut(node, MAX_DEPTH)
        return self._cut_tokens[node]

    def _cut(self, token: Node, depth: int) -> str:
        self._rules.charge(_VISIT_CHARACTERS * 16)
        if isinstance(token, Name) and depth > 0:
            return self._cut(self._definitions[token.name], depth - 1)
        if isinstance(token, Choice):
            return self._rules.rule(either([self._cut(item, depth - 1) for item in token.items]))
        whole = self.expression(token)
        if not (unit := self._repeated_at_end(token)):
            return self._terminal(whole)
        first, later = (
            self._terminal(f"{part} & ~({part} {_FROM_ESCAPE})")
            for part in (whole, f"({unit}+ & {_FROM_ESCAPE})")
        )
        return f"({first} {later}*)"

    def _repeated_at_end(self, token: Node) -> str | None:
        """What may follow any match of the token, any number of times."""
        match token:
            case Series([*_, last]):
                return self._repeated_at_end(last)
            case Repeat(item, most=None):
                return self.expression(item)
            case Regex(pattern) if pattern.endswith(("*", "+")):
                pieces, start, depth = self._pieces(pattern), 0, 0
                for at, piece in enumerate(pieces[:-1]):
                    if not depth:
                        if piece == "|" or piece.startswith("(?i)"):
                            return None
                        start = at
                    depth += piece.startswith("(") - (piece[0] in "()" and piece.endswith(")"))
                return f"/{''.join(pieces[start:-1])}/" if pieces[-1] in ("*", "+") else None
        return None

    def _terminal(self, regex: str) -> str:
        self._rules.define(name := self._rules.reserve().upper(), regex)
        return name

    def _text(self, text: str) -> str:
        return literal(literal(text)[1:-1])

    def _character(self, regex: str, dot_is_any: bool) -> str:
        if regex == ".":
            regex = r"[\s\S]" if dot_is_any else r"[^\n]"
        if len(regex) == 1 and regex not in _ESCAPED_IN_JSON:
            return regex
        if regex not in self._spellings:
            self._rules.charge(_CLASS_CHARACTERS + len(regex))
            self._spellings[regex] = _with_escapes(regex)
        return self._spellings[regex]


def _with_escapes(regex: str) -> str:
    """Takes a regex for one character, and returns one for that character in a JSON string."""
    matcher = LLMatcher(LLTokenizer("byte"), f"start: /{regex}/", log_level=0, limits=LIMITS)
    found = [each for each in _ESCAPED_IN_JSON if matcher.validate_tokens([ord(each)])]
    if not found:  # also if it is malformed, which compiling the whole grammar then reports
        return regex
    escapes = "|".join(json.dumps(each)[1:-1].replace("\\", "\\\\") for each in found)
    return rf'(?:[{regex}&&[^"\\\x00-\x1f]]|(?-i:{escapes}))'


class _Ending:
    """Writes a second form of each rule, in which the closing mark follows it.

    llguidance's lexer is greedy. A last token such as `/[^()]+/` would swallow the mark, and the
    model could never close the call. So the last token may also form one lazy lexeme with the mark.
    """

    def __init__(self, rules: Rules, grammar: InputGrammar, writer: _Writer, end: str) -> None:
        self._rules, self._plain, self._end = rules, writer.expression, end
        self._mark = rules.shortest(literal(end))
        self._empty: set[str] = set()  # the names that match the empty text
        definitions = grammar.definitions
        while found := {
            name
            for name, node in definitions.items()
            if name not in self._empty and self._may_be_empty(node)
        }:
            self._empty |= found
        self._names = {name: rules.reserve() for name in definitions if not Name(name).is_terminal}
        for name, own in self._names.items():
            rules.define(own, self._closed(definitions[name]))
        self.start = self._names[START]

    def _closed(self, node: Node) -> str:
        rules, plain, end, mark = self._rules, self._plain, self._end, self._mark
        match node:
            case Name(name) if name in self._names:
                return self._names[name]
            case Name() | Regex():
                token = plain(node)
                swallowed = f"(({token} {literal(end[0])}) & {token}) {literal(end[1:])}"
                return f"({token} {mark} | {rules.shortest(swallowed)})"
            case Choice(items):
                return either([*map(self._closed, items)])
            case Series(items) if items:
                forms: list[str] = []
                before = ""
                for item in items:
                    forms = forms if self._may_be_empty(item) else []
                    forms.append(f"{before} {self._closed(item)}")
                    before = rules.rule(f"{before} {plain(item)}")
                return either(forms)
            case Repeat(item, least, most) if most != 0:
                earlier = Repeat(item, max(least - 1, 0), most and most - 1)
                return either([f"{plain(earlier)} {self._closed(item)}", *[mark] * (not least)])
        return f"({plain(node)} {mark})"

    def _may_be_empty(self, node: Node) -> bool:
        self._rules.charge(_VISIT_CHARACTERS)
        match node:
            case Name(name):
                return name in self._empty
            case Choice(items):
                return any(map(self._may_be_empty, items))
            case Series(items):
                return all(map(self._may_be_empty, items))
            case Repeat(item, least):
                return not least or self._may_be_empty(item)
        return node == Text("")
