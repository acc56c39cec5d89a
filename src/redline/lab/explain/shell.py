"""Finds the commands in a shell script by parsing it. Nothing is run, and no other file is opened.

Variables that the script sets are expanded. Any other expansion stays as written, and every branch
of a condition is read as if it were taken.
"""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from redline.lab.io.redaction import HIDDEN, is_secret_name
from redline.spec.errors import SettingError

_MAX_EXPANDED = 2**22  # characters that all expansions may produce together
_MAX_DEPTH = 8  # levels of expansions within expansions
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_PLAIN = re.compile(r"[^\s'\"\\$`;&|<>()]+")
_QUOTED = re.compile(r"[^\"\\$`]+")
_NAME = re.compile(r"[A-Za-z_]\w*|[@*#?!\d]")
_BRACED = re.compile(r"([A-Za-z_]\w*|\d+)(\[[@*]\])?(?:(:?)([-=+?])(.*))?", re.DOTALL)
_REDIRECTION = re.compile(r"\d?(?:<<<|<<-?|&>>?|>>|[<>]&?)")
_DECLARERS = {"export", "declare", "local", "readonly", "typeset"}
_KEYWORDS = {"if", "then", "else", "elif", "do", "while", "until", "!", "{", "time"}


class ShellCommand(NamedTuple):
    words: list[str]
    environment: Mapping[str, str]  # exported variables, and those set in front of it


def read_commands(text: str, variables: dict[str, str] | None = None) -> Iterator[ShellCommand]:
    """Yields each command. Its `environment` is a live view, so read it before the next one."""
    return _Reader(text, variables or {}).commands()


class _Reader:
    """A one-pass parser for the part of shell syntax that launch scripts use."""

    def __init__(self, text: str, variables: dict[str, str]) -> None:
        self._text, self._at = text, 0
        self._variables = {name: [value] for name, value in variables.items()}
        self._exported = dict(variables)
        self._documents: list[str] = []  # delimiters of here-documents that start on the next line
        self._expanded = 0

    def commands(self) -> Iterator[ShellCommand]:
        while self._at < len(self._text):
            words, own = self._command()
            if words and words[0] in _DECLARERS:
                for name in (*own, *words[1:]) if words[0] == "export" else ():
                    self._exported[name] = " ".join(self._variables.get(name, ()))
            elif words:
                yield ShellCommand(words, ChainMap(own, self._exported))

    def _command(self) -> tuple[list[str], dict[str, str]]:
        words: list[str] = []
        assigned: dict[str, list[str]] = {}
        while self._skip_blanks():
            if self._redirection():
                continue
            if (character := self._text[self._at]) in "\n;&|()":
                self._at += 1
                if character == "\n":
                    self._skip_documents()
                break
            named = _ASSIGNMENT.match(self._text[self._at : self._at + 200])
            if named and (not words or words[0] in _DECLARERS):
                self._at += named.start(3)
                assigned[named[1]] = self._value(named[1], append=bool(named[2]))
                if words or not self._command_follows():
                    self._set(named[1], assigned[named[1]])
            else:
                words += self._word()
                if len(words) == 1 and words[0] in _KEYWORDS:
                    words = []
        return words, {name: " ".join(value) for name, value in assigned.items()}

    def _command_follows(self) -> bool:
        """Whether a command follows this assignment, which then applies to that command only."""
        if not self._skip_blanks() or self._text[self._at] in "\n;&|)":
            return False
        return not _ASSIGNMENT.match(self._text[self._at : self._at + 200])

    def _set(self, name: str, value: list[str]) -> None:
        self._variables[name] = value
        if name in self._exported:
            self._exported[name] = " ".join(value)

    def _value(self, name: str, append: bool) -> list[str]:
        before = self._variables.get(name, []) if append else []
        self._spend(sum(map(len, before)) + len(before))
        if not self._text.startswith("(", self._at):
            value = [" ".join(before) + " ".join(self._word(split=False))]
        else:
            self._at, value = self._at + 1, list(before)
            while self._skip_blanks() and self._text[self._at] != ")":
                if self._text[self._at] in "\n;&|<>(":
                    self._at += 1
                else:
                    value += self._word()
            self._at += 1
        return [HIDDEN] if is_secret_name(name) and any(value) else value

    def _skip_blanks(self) -> bool:
        """Skips white space and comments, and returns whether any text is left."""
        text = self._text
        while self._at < len(text):
            if text[self._at] == "#":
                end = text.find("\n", self._at)
                self._at = len(text) if end < 0 else end
            elif text.startswith("\\\n", self._at):
                self._at += 2
            elif text[self._at].isspace() and text[self._at] != "\n":
                self._at += 1
            else:
                return True
        return False

    def _redirection(self) -> bool:
        if not (match := _REDIRECTION.match(self._text, self._at)):
            return False
        self._at = match.end()
        target = self._word() if self._skip_blanks() else []
        if match[0].lstrip("0123456789") in ("<<", "<<-"):
            self._documents += target[:1]
        return True

    def _skip_documents(self) -> None:
        for end in self._documents:
            last = re.compile(rf"^\t*{re.escape(end)}$", re.MULTILINE).search(self._text, self._at)
            self._at = last.end() if last else len(self._text)
        self._documents = []

    def _word(self, split: bool = True) -> list[str]:
        """Reads one word, and returns the words that it expands to."""
        text, parts, quoted = self._text, [""], False
        while self._at < len(text):
            character = text[self._at]
            if plain := _PLAIN.match(text, self._at):
                parts[-1] += plain[0]
                self._at = plain.end()
            elif character == "\\":
                parts[-1] += text[self._at + 1 : self._at + 2].strip("\n")
                self._at += 2
            elif character == "'":
                if (end := text.find("'", self._at + 1)) < 0:
                    raise self._unclosed("'")
                parts[-1] += text[self._at + 1 : end]
                self._at, quoted = end + 1, True
            elif character == '"':
                quoted |= self._double_quoted(parts)
            elif character in "$`":
                values, known = self._expansion()
                _extend(parts, " ".join(values).split() if split and known else [" ".join(values)])
            else:
                break
        return parts if quoted or parts != [""] else []

    def _double_quoted(self, parts: list[str]) -> bool:
        """Appends a quoted string to `parts`.

        Returns False for an empty array, which is no word.
        """
        text, opened, empty = self._text, self._at, False
        self._at += 1
        while not text.startswith('"', self._at):
            if self._at >= len(text):
                self._at = opened
                raise self._unclosed('"')
            if plain := _QUOTED.match(text, self._at):
                parts[-1] += plain[0]
                self._at = plain.end()
            elif text[self._at] == "\\":
                following = text[self._at + 1 : self._at + 2]
                parts[-1] += following.strip("\n") if following in '"\\$`\n' else f"\\{following}"
                self._at += 2
            else:
                values, _ = self._expansion()
                empty = not values
                _extend(parts, values)
        self._at += 1
        return not empty

    def _expansion(self) -> tuple[list[str], bool]:
        """Reads one expansion. Returns its values and True, or else its own text and False."""
        text, start = self._text, self._at
        if text[start] == "`":
            if (end := text.find("`", start + 1)) < 0:
                raise self._unclosed("`")
            self._at = end + 1
            return ["$(...)"], False
        if text.startswith(("$(", "${"), start):
            self._at = self._closing(start + 1)
            if text[start + 1] == "(":
                return ["$(...)"], False
            values = self._braced(text[start + 2 : self._at - 1], _MAX_DEPTH)
        elif name := _NAME.match(text, start + 1):
            self._at = name.end()
            values = [] if name[0] in "@*" else self._variables.get(name[0])
        else:
            self._at += 1
            return ["" if text.startswith("'", self._at) else "$"], False
        if values is None:
            return [text[start : self._at]], False
        self._spend(sum(map(len, values)) + len(values))
        return values, True

    def _braced(self, inside: str, depth: int) -> list[str] | None:
        """Expands the inside of `${...}`, or returns None if its value is not known."""
        if not depth or not (match := _BRACED.fullmatch(inside)):
            return [] if inside == "@" else None
        name, _, colon, operator, other = match.groups()
        values = self._variables.get(name)
        if operator in (None, "?"):
            return values
        is_set = values is not None and (any(values) or not colon)
        if is_set != (operator == "+"):
            return values if is_set else []

        def filled(inner: re.Match[str]) -> str:
            found = self._braced(inner[1] or inner[2], depth - 1)
            self._spend(sum(map(len, found or ())))
            return inner[0] if found is None else " ".join(found)

        if is_secret_name(name) and operator != "+":
            other = other and HIDDEN
        unquoted = re.sub(r'\\(")|"', r"\1", other)
        value = [re.sub(r"\$\{(.*)\}|\$(\w+)", filled, unquoted)]
        if operator == "=":
            self._set(name, value)
        return value

    def _closing(self, opening: int) -> int:
        text, depth = self._text, 0
        marks = "()" if text[opening] == "(" else "{}"
        for mark in re.compile(f"[{marks}]").finditer(text, opening):
            depth += 1 if mark[0] == marks[0] else -1
            if not depth:
                return mark.end()
        raise self._unclosed(f"${marks[0]}")

    def _spend(self, characters: int) -> None:
        """Counts expanded characters, so that a script cannot double a variable without end."""
        self._expanded += characters
        if self._expanded > _MAX_EXPANDED:
            raise SettingError(f"its variables expand to more than {_MAX_EXPANDED >> 20} MiB")

    def _unclosed(self, mark: str) -> SettingError:
        line = self._text.count("\n", 0, self._at) + 1
        return SettingError(f"the {mark} on line {line} is never closed")


def _extend(parts: list[str], values: list[str]) -> None:
    parts[-1] += values[0] if values else ""
    parts += values[1:]
