"""Reads text that arrives in pieces, as if it were all there.

Each reading method is a generator that yields whenever it needs more text. So a parser is written
top to bottom, and its result cannot depend on where the pieces were cut.
"""

import json
import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]
_Regex = re.Pattern[str]

WHITESPACE = " \t\r\n"

_SPACES = re.compile(f"[{WHITESPACE}]*")
_IN_STRING = re.compile(r'["\\\x00-\x1f]')
_OUTSIDE_STRINGS = re.compile(r'["{}\[\]<\\]')
_SCALAR = re.compile(r"[\w.+-]{0,512}")


class Scanner:
    """A cursor in a growing text, which a parser can move back.

    Adding a piece copies only the text ahead of the cursor. A reading method must therefore leave
    a bounded amount of text ahead of it when it yields, or parsing takes quadratic time.
    """

    def __init__(self) -> None:
        self.ended = False
        self.cut = False  # the text ended early, perhaps in the middle of a mark
        self._text = ""
        self._at = 0  # the cursor, as an index into `_text`
        self._earlier: list[str] = []  # the text before `_text`, kept for `seek`
        self._offset = 0  # the total length of `_earlier`
        # Set while a method waits with no text held: its search for a mark's start, and its sink.
        self._waiting: tuple[Callable[[str], object], Sink] | None = None

    @property
    def position(self) -> int:
        """The number of characters before the cursor."""
        return self._offset + self._at

    @property
    def exhausted(self) -> bool:
        """Whether the text has ended and the cursor is at its end."""
        return self.ended and self._at == len(self._text)

    def add(self, piece: str) -> bool:
        """Returns False if the reading method that waits need not be resumed.

        Most tokens cannot start a mark. They go straight to the sink, past the nested generators.
        """
        if self._at:
            self._earlier.append(self._text[: self._at])
        if self._waiting and piece and not self._waiting[0](piece):
            self._offset += self._at
            self._text, self._at = piece, len(piece)
            self._waiting[1](piece)
            return False
        self._text = self._text[self._at :] + piece
        self._offset += self._at
        self._at, self._waiting = 0, None
        return True

    def seek(self, position: int) -> None:
        """Moves the cursor to a position that it has had before."""
        if position < self._offset:
            pieces = [self._text]
            while position < self._offset:
                pieces.append(self._earlier.pop())
                self._offset -= len(pieces[-1])
            unneeded = position - self._offset  # keeping it would copy it at each later seek
            self._earlier.append(pieces[-1][:unneeded])
            pieces[-1], self._offset = pieces[-1][unneeded:], position
            self._text = "".join(reversed(pieces))
        self._at = position - self._offset

    def take(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        return piece

    def since(self, position: int) -> str:
        """The text from `position` up to the cursor."""
        count = self.position - position
        self.seek(position)
        return self.take(count)

    def peek(self) -> Reading[str]:
        """The next character, or an empty string at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def has(self, count: int) -> Reading[bool]:
        """Whether at least `count` more characters follow."""
        while len(self._text) - self._at < count:
            if self.ended:
                return False
            yield
        return True

    def wait_for_end(self) -> Reading[None]:
        """Returns, with the cursor where it was, once the whole text has arrived."""
        position = self.position
        while not self.ended:
            self._at = len(self._text)
            yield
        self.seek(position)

    def spaces(self) -> Reading[str]:
        taken = []
        while (character := (yield from self.peek())) and character in WHITESPACE:
            taken.append(self.take(self._match_length(_SPACES)))
        return "".join(taken)

    def sees(self, *marks: str) -> Reading[str | None]:
        """The mark that comes next, if any. Where a cut split a mark, its first half is skipped."""
        while True:
            ahead = self._text[self._at : self._at + max(map(len, marks), default=0)]
            for mark in marks:
                if ahead.startswith(mark):
                    return mark
            if not any(mark.startswith(ahead) for mark in marks):
                return None
            if self.ended:
                if self.cut:
                    self.take(len(ahead))
                return None
            yield

    def skip(self, *marks: str) -> Reading[str | None]:
        """Takes one of the marks, if it comes next."""
        if mark := (yield from self.sees(*marks)):
            self.take(len(mark))
        return mark

    def accept(self, *marks: str) -> Reading[str | None]:
        """Takes any whitespace, and then one of the marks if it comes next."""
        yield from self.spaces()
        return (yield from self.skip(*marks))

    def try_accept(self, *marks: str) -> Reading[str | None]:
        """Like `accept`, but leaves the whitespace too if no mark follows."""
        position = self.position
        if not ((mark := (yield from self.accept(*marks))) or (self.cut and self.exhausted)):
            self.seek(position)
        return mark

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Takes the longest match of a character class with a bounded repeat."""
        while self._at + (length := self._match_length(pattern)) == len(self._text):
            if self.ended:
                break
            yield
        return self.take(length)

    def until(self, marks: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Gives `sink` the text before the first mark, and takes the mark. Returns None at the end.

        No mark may contain another, except as its suffix.
        """
        whole, begun, first, longest = _patterns(marks)
        while not (found := whole.search(self._text, self._at)):
            held = begun.search(self._text, max(len(self._text) - longest, self._at))
            if self.ended and not self.cut:
                held = None
            if piece := self.take((held.start() if held else len(self._text)) - self._at):
                sink(piece)
            if self.ended:
                self._at = len(self._text)
                return None
            self._waiting = None if held else (first.search, sink)
            yield
        if piece := self.take(found.start() - self._at):
            sink(piece)
        return self.take(len(found[0]))

    def json_value(self, sink: Sink) -> Reading[None]:
        """Gives `sink` one JSON value, without checking it.

        An unclosed value ends before the first `<` or backslash outside its strings. So two
        attempts that overlap never agree on what is a string, and one of them ends at each tag.
        """
        yield from self.spaces()
        if (yield from self.peek()) not in ('"', "{", "["):
            sink((yield from self.run(_SCALAR)))
            return
        depth = 0
        while character := (yield from self._next_of(_OUTSIDE_STRINGS, sink)):
            if character in "<\\":
                return
            sink(self.take(1))
            if character == '"':
                yield from self._rest_of_string(sink)
            else:
                depth += 1 if character in "{[" else -1
            if not depth:
                return

    def _rest_of_string(self, sink: Sink) -> Reading[None]:
        while character := (yield from self._next_of(_IN_STRING, sink)):
            self.take(1)
            # Models often write a line break unescaped, which JSON forbids.
            sink(character if character in '"\\' else json.dumps(character)[1:-1])
            if character == '"':
                return
            if character == "\\" and (yield from self.peek()):
                sink(self.take(1))

    def _next_of(self, characters: re.Pattern[str], sink: Sink) -> Reading[str]:
        while (yield from self.peek()):
            found = characters.search(self._text, self._at)
            if piece := self.take((found.start() if found else len(self._text)) - self._at):
                sink(piece)
            if found:
                return found[0]
            self._waiting = characters.search, sink
        return ""

    def _match_length(self, pattern: re.Pattern[str]) -> int:
        match = pattern.match(self._text, self._at)
        return match.end() - self._at if match else 0


def discard(text: str) -> None:
    """The sink for text that the caller does not need."""


@cache
def _patterns(marks: tuple[str, ...]) -> tuple[_Regex, _Regex, _Regex, int]:
    """Regexes for a mark, its prefix at the end and its first character; and the longest size."""
    beginnings = sorted({mark[:length] for mark in marks for length in range(1, len(mark))})
    groups = marks, beginnings, {mark[0] for mark in marks}
    whole, begun, first = ("|".join(map(re.escape, each)) or "(?!)" for each in groups)
    longest = max(map(len, marks), default=0)
    return re.compile(whole), re.compile(rf"(?:{begun})\Z"), re.compile(first), longest
