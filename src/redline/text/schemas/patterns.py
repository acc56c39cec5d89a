"""Rewrites a schema's `pattern`, which is in ECMAScript's dialect, in the one of llguidance.

llguidance has no assertions or backreferences, takes anchors only at the ends, and reads some
escapes differently. Leaving an assertion out only lets more text match, so the rest of such a
pattern is still enforced.
"""

import json
import re
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_MAX_DEPTH = 32  # of groups
_MAX_TRIED_LENGTH = 1024  # a longer pattern is compiled only with its grammar, in another process
_LIMITS = LLParserLimits(
    initial_lexer_fuel=20_000, step_lexer_fuel=20_000, max_lexer_states=2000, verbose_errors=False
)

_ANY = r"[\s\S]*"
_ESCAPE = (
    r"\\(?:[pP]\{[^}]{1,64}\}|[ux]\{[0-9a-fA-F]{1,6}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|k<\w+>|.)"
)
_POSIX_CLASS = r"\[:[a-z]{1,8}:\]"
_TOKEN = re.compile(
    rf"""(?P<set> \[\^\](?![^*+?{{]) | \[\^?+\]?(?:\\.|{_POSIX_CLASS}|[^\]\\])*+\] )
    | (?P<escape> {_ESCAPE} )
    | (?P<flags> \(\?[isxU]+\) )
    | (?P<open> \( (?:\? (?: <?[=!] | [is]*: | > | P?<\w+> ))? )
    | (?P<repeat> [*+?] | \{{[0-9]+(?:,[0-9]*)?\}} )
    | .""",
    re.VERBOSE | re.DOTALL,
)
_SET_MEMBER = re.compile(f"{_ESCAPE}|{_POSIX_CLASS}|.", re.DOTALL)
_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]"}
_CLASSES |= {"s": r"\s", "S": r"\S"}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_ANCHORS = {"^": "^", "$": "$", r"\A": "^", r"\Z": "$", r"\z": "$"}

# One side of a part of the pattern: any text may stand there; the string ends there; or neither.
_Edge = Literal["open", "fixed", "inner"]


class Rewritten(NamedTuple):
    pattern: str  # it starts with `^`, ends with `$`, and has no other anchor
    exact: bool  # if not, it matches more strings than the original


@dataclass
class _Group:
    opening: str
    alternatives: list[list["str | _Group"]]


class _UnreadableError(Exception):
    pass


def rewrite(pattern: str) -> Rewritten:
    """A pattern that cannot be read or compiled becomes one that matches everything."""
    try:
        rewriter = _Rewriter()
        found = f"^{rewriter.group(rewriter.parse(pattern), 'open', 'open')}$"
        if len(found) > _MAX_TRIED_LENGTH or _search(found, "") is not None:
            return Rewritten(found, rewriter.exact)
    except _UnreadableError:
        pass
    return Rewritten(f"^{_ANY}$", False)


def can_search(pattern: str) -> bool:
    """Whether `pattern_matches` really searches for this rewritten pattern."""
    return len(pattern) <= _MAX_TRIED_LENGTH


def pattern_matches(pattern: str, key: str) -> bool:
    """Searches with llguidance, since a client's pattern can take Python's `re` exponential time.

    A pattern that llguidance cannot compile, such as one with a lookahead, matches every key.
    """
    return len(pattern) > _MAX_TRIED_LENGTH or _search(pattern, key) is not False


def none_of(texts: list[str]) -> str:
    """A pattern for every string but these. Its size is quadratic in their lengths."""
    following: dict[str, set[str]] = {text: set() for text in ("", *texts)}
    for text in texts:
        for at, character in enumerate(text):
            following.setdefault(text[:at], set()).add(character)
    forms = []
    for start, characters in following.items():
        spelled = "".join(map(_literal, start))
        other = f"[^{''.join(map(_literal, sorted(characters)))}]" if characters else r"[\s\S]"
        forms += [spelled + other + _ANY] + [spelled] * (start not in texts)
    return f"^(?:{'|'.join(forms)})$"


class _Rewriter:
    def __init__(self) -> None:
        self.exact = True

    def parse(self, pattern: str) -> _Group:
        groups = [_Group("(?:", [[]])]
        for token in _TOKEN.finditer(pattern):
            text, kind, items = token[0], token.lastgroup, groups[-1].alternatives[-1]
            if kind == "open":
                items.append(_Group(text, [[]]))
                groups.append(items[-1])  # type: ignore[arg-type]
            elif kind == "flags" and token.start() == 0 and "x" not in text:
                groups[0].opening = f"{text[:-1]}:"
            elif text == ")":
                groups.pop()
            elif text == "|":
                groups[-1].alternatives.append([])
            elif kind == "flags" or text in ("[", "\\") or (kind == "repeat" and not items):
                raise _UnreadableError
            else:
                items.append(text if kind == "repeat" else _ANCHORS.get(text) or self._atom(text))
            if not 0 < len(groups) <= _MAX_DEPTH:
                raise _UnreadableError
        if len(groups) > 1:
            raise _UnreadableError
        return groups[0]

    def group(self, group: _Group, start: _Edge, end: _Edge) -> str:
        opening = group.opening if group.opening.endswith(":") else "(?:"
        if group.opening.endswith(("=", "!")):
            self.exact, group = False, _Group(opening, [[]])
        return f"{opening}{'|'.join(self._series(a, start, end) for a in group.alternatives)})"

    def _series(self, items: list["str | _Group"], start: _Edge, end: _Edge) -> str:
        """A group at an open side takes that side over, since its alternatives may be anchored."""
        if start != "inner" and items[:1] == ["^"] and not _is_repeated(items, 0):
            items, start = items[1:], "fixed"
        if end != "inner" and items[-1:] == ["$"]:
            items, end = items[:-1], "fixed"
        parts, before, after = [], start, end
        for at, item in enumerate(items):
            if isinstance(item, _Group):
                is_first, is_last = at == 0 and not _is_repeated(items, 0), at == len(items) - 1
                parts.append(
                    self.group(item, start if is_first else "inner", end if is_last else "inner")
                )
                before, after = "inner" if is_first else before, "inner" if is_last else after
            elif item in ("^", "$"):
                self.exact = False
                parts.append("(?:)")
            else:
                parts.append(item)
        return _ANY * (before == "open") + "".join(parts) + _ANY * (after == "open")

    def _atom(self, text: str) -> str:
        if text in (r"\b", r"\B") or re.match(r"\\([1-9]|k<)", text):
            self.exact = False
            return "(?:)" if text[1] in "bB" else f"(?:{_ANY})"
        if text.startswith("["):
            return _set(text)
        return text if text == "." else _member(text)[0]


def _is_repeated(items: list["str | _Group"], at: int) -> bool:
    after = items[at + 1] if at + 1 < len(items) else None
    return isinstance(after, str) and after[0] in "*+?{"


def _set(text: str) -> str:
    negated = text.startswith("[^")
    spelled = _SET_MEMBER.findall(text[1 + negated : -1])
    if not spelled:
        return r"[\s\S]" if negated else r"[^\s\S]"
    members, parts, at = [*map(_member, spelled)], [], 0
    while at < len(members):
        # A hyphen makes a range only between two single characters.
        is_range = spelled[at + 1 : at + 2] == ["-"] and at + 2 < len(members)
        is_range = is_range and members[at][1] and members[at + 2][1]
        parts.append(f"{members[at][0]}-{members[at + 2][0]}" if is_range else members[at][0])
        at += 3 if is_range else 1
    return f"[{'^' * negated}{''.join(parts)}]"


def _member(text: str) -> tuple[str, bool]:
    """Rewrites a character, an escape or a POSIX class, and says whether it is one character."""
    if len(text) == 1:
        return _literal(text), True
    name = text[1:]
    if text.startswith("[") or name.startswith(("p{", "P{")) or name in _CLASSES:
        return _CLASSES.get(name, text), False
    if name[0] in "ux" and len(name) > 1 and (code := int(name[1:].strip("{}"), 16)) < 0x110000:
        return _literal(chr(code)), True
    if name not in _CONTROLS and name[0].isascii() and name[0].isalnum():
        raise _UnreadableError
    return _literal(_CONTROLS.get(name, name)), True


def _literal(character: str) -> str:
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def _search(pattern: str, key: str) -> bool | None:
    """This is not cached, since a hit would tell one caller of another's patterns."""
    grammar = json.dumps({"grammars": [{"json_schema": {"type": "string", "pattern": pattern}}]})
    matcher = LLMatcher(_bytes(), grammar, log_level=0, limits=_LIMITS)
    spelled = json.dumps(key, ensure_ascii=False).encode()
    if matcher.is_error():
        return None
    return matcher.consume_tokens([*spelled]) and matcher.is_accepting()
