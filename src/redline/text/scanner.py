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

_IN_STRING = re.compile(r'["\\\x00-\x1f]')
_OUTSIDE_STRINGS = re.compile(r'["{}\[\]<]')
_SCALAR = re.compile(r"[\w.+-]{0,512}")


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # what has arrived and is not yet taken
        self.ended = False
        self.cut = False  # it ended early, perhaps in the middle of a mark
        self._taken: list[str] | None = None

    def take(self, count: int) -> str:
        piece, self.text = self.text[:count], self.text[count:]
        if self._taken is not None:
            self._taken.append(piece)
        return piece

    def remember(self) -> None:
        self._taken = []

    def forget(self) -> None:
        self._taken = None

    def rewind(self) -> None:
        """Back to the last `remember`."""
        self.text, self._taken = "".join(self._taken or ()) + self.text, None

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not self.text and not self.ended:
            yield
        return self.text[:1]

    def spaces(self) -> Reading[str]:
        taken = []
        while (yield from self.peek()).isspace():
            taken.append(self.take(len(self.text) - len(self.text.lstrip())))
        return "".join(taken)

    def sees(self, *marks: str) -> Reading[str | None]:
        """The mark that comes next, if any. A cut in the middle of one takes the rest."""
        while True:
            for mark in marks:
                if self.text.startswith(mark):
                    return mark
            if not any(mark.startswith(self.text) for mark in marks):
                return None
            if self.ended:
                if self.cut:
                    self.take(len(self.text))
                return None
            yield

    def accept(self, *marks: str) -> Reading[str | None]:
        """Takes any whitespace, and then one of the marks if it comes next."""
        yield from self.spaces()
        if mark := (yield from self.sees(*marks)):
            self.take(len(mark))
        return mark

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Takes the longest run of some class of characters."""
        while (match := pattern.match(self.text)) and match.end() == len(self.text):
            if self.ended:
                break
            yield
        return self.take(match.end() if match else 0)

    def until(self, marks: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Passes on the text before the first mark, and takes that. None is the text's end.

        No mark may hold another, except at its end.
        """
        whole, begun, longest = _patterns(marks)
        while not (found := whole.search(self.text)):
            held = begun.search(self.text, max(len(self.text) - longest, 0))
            if self.ended and not self.cut:
                held = None
            if piece := self.take(held.start() if held else len(self.text)):
                sink(piece)
            if self.ended:
                self.take(len(self.text))
                return None
            yield
        if piece := self.take(found.start()):
            sink(piece)
        return self.take(len(found[0]))

    def json_value(self, sink: Sink) -> Reading[None]:
        """Passes on one value, unchecked. One that is left open ends at the next tag."""
        yield from self.spaces()
        if (yield from self.peek()) not in ('"', "{", "["):
            sink((yield from self.run(_SCALAR)))
            return
        depth = 0
        while character := (yield from self._next_of(_OUTSIDE_STRINGS, sink)):
            if character == "<":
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
            # Models often write a line break as it is, which JSON forbids.
            sink(character if character in '"\\' else json.dumps(character)[1:-1])
            if character == '"':
                return
            if character == "\\" and (yield from self.peek()):
                sink(self.take(1))

    def _next_of(self, characters: re.Pattern[str], sink: Sink) -> Reading[str]:
        while (yield from self.peek()):
            found = characters.search(self.text)
            if piece := self.take(found.start() if found else len(self.text)):
                sink(piece)
            if found:
                return found[0]
        return ""


@cache
def _patterns(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For any whole mark, and for the beginning of one at the end of the text."""
    beginnings = sorted({mark[:length] for mark in marks for length in range(1, len(mark))})
    whole, begun = ("|".join(map(re.escape, each)) or "(?!)" for each in (marks, beginnings))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z"), max(map(len, marks), default=0)
