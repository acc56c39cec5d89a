"""Recognizes the marks at which an unquoted argument may end: GLM, Qwen3.5 and DeepSeek-V4.

These syntaxes have no escapes, so an argument may contain any of their marks. A mark is structure
only if what follows it continues the call. `BoundaryReader` reads what follows one mark, and
`look_ahead` gathers what the rest of the reply says about the marks that remain in doubt.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from redline.text.calls.tools import NAME, PLAIN_KEY
from redline.text.scanner import Reading, Scanner, discard
from redline.text.syntaxes import Syntax, Tags

# How a quoted call must spell its name. The grammar and the parser must agree on this.
QUOTED_NAME = r'[^ \t\r\n<>"]'
_QUOTED_NAME = re.compile(QUOTED_NAME + "{0,256}")

Kind = Literal[
    "key",  # the next argument starts
    "end",  # the call ends
    "quote",  # another call starts, inside the argument
    "close",  # a value's closing mark, followed by ordinary text
    "mention",  # something like a key's opening mark, which no key follows
    "text",
    "cut",  # the reply was cut before the mark could be judged
]


@dataclass(slots=True)
class Boundary:
    """One mark and what directly follows it, as it would read if it were structure."""

    kind: Kind
    closed: bool = False  # it starts with a value's closing mark
    direct: bool = False  # that mark is followed by one that opens a key or closes the call
    complete: bool = False  # it is spelled in full, on the lines where the template puts it
    key: str = ""
    declared: Literal["string", "json"] | None = None  # what DeepSeek's `string` attribute says
    # What follows the end of a call: another call, the end of the reply, or anything else.
    then: Literal["call", "nothing", "text"] = "text"


class Outlook(NamedTuple):
    """What the rest of the reply says about one boundary."""

    surplus: bool  # a later value is closed that nothing opened
    orphan: bool  # a later value is closed before another call starts
    repeated: bool  # the boundary's key comes again in this call


class Marks:
    """A syntax's marks without the line breaks that templates put around them."""

    def __init__(self, syntax: Syntax, tags: Tags) -> None:
        self.block_open, self.block_close = syntax.opens[0], syntax.close.strip()
        self.call_open = tags.call_open.strip() or self.block_open
        self.call_close = tags.call_close.strip() or self.block_close
        self.key_open, self.value_close = tags.key_open.strip(), tags.value_close.strip()
        self.key_prefix = re.split("[ =>]", self.key_open)[0]  # such as "<parameter"
        ending = (self.value_close, self.key_prefix, self.call_close, self.block_close)
        # A line break before one of these belongs to the mark, if the template writes one there.
        after_break = ending if tags.value_close.startswith("\n") else ending[1:]
        broken = ["\n" + mark for mark in after_break]
        self.all = (*ending, self.call_open, *(broken if tags.call_open else ()))


class BoundaryReader:
    """Reads marks for `TagReader`. It knows their spelling, but not which ones are structure."""

    def __init__(self, scanner: Scanner, syntax: Syntax, tags: Tags) -> None:
        self.marks = Marks(syntax, tags)
        self._scanner, self._tags = scanner, tags
        self._unusual_keys: tuple[str, ...] = ()

    def expect(self, keys: Collection[str]) -> None:
        """Takes the `unusual_keys` of the tool being called."""
        self._unusual_keys = tuple(key + self._tags.key_close for key in keys)

    def after(self, mark: str) -> Reading[Boundary]:
        """Reads on from a mark that the scanner has just taken.

        The cursor ends after a "key" or an "end" boundary, and directly after the mark otherwise.
        """
        scanner, marks = self._scanner, self.marks
        position, bare = scanner.position, mark.lstrip("\n")
        found: Boundary | None
        fallback: Kind = "text"
        if bare == marks.value_close:
            found, fallback = (yield from self.after_value()), "close"
        elif bare == marks.key_prefix:
            opened = yield from scanner.skip(marks.key_open.removeprefix(bare))
            found = (yield from self._key()) if opened else None
            if found and self._tags.call_open:
                found.complete &= mark != bare
            fallback = "mention"
        elif bare == marks.call_open:
            found, fallback = None, "quote" if (yield from self._quote()) else "text"
        else:
            found = yield from self._end(bare)
        if found:
            return found
        if scanner.cut and scanner.exhausted:
            return Boundary("cut")
        scanner.seek(position)
        return Boundary(fallback)

    def after_value(self) -> Reading[Boundary | None]:
        """Reads what may follow a value's closing mark or a tool's name. None if nothing does."""
        scanner, marks = self._scanner, self.marks
        found = None
        mark = yield from scanner.accept(marks.key_open, marks.call_close, marks.block_close)
        direct = mark in (marks.key_open, marks.call_close)
        if direct:
            # A grammar corrects one of these marks by writing the other after it: see `TagRules`.
            other = marks.call_close if mark == marks.key_open else marks.key_open
            mark = (yield from scanner.try_accept(other)) or mark
        if mark == marks.key_open:
            found = yield from self._key()
        elif not mark and (then := (yield from self._what_follows())) != "text":
            found = None if scanner.cut and then == "nothing" else Boundary("end", then=then)
        elif not mark and self._tags.key_close.startswith("</"):  # only `<arg_key>` is missing
            found = yield from self._key()
            found = found if found and found.complete else None
        if mark and mark != marks.key_open:
            found = yield from self._end(mark)
        if found:
            found.closed, found.direct = True, direct
        return found

    def name(self) -> Reading[str]:
        """Reads a tool's name after the mark that opens its call. Empty if there is none."""
        scanner, marks = self._scanner, self.marks
        yield from scanner.spaces()
        name = yield from scanner.run(NAME)
        yield from scanner.spaces()
        if self._tags.name_close and (yield from scanner.skip(self._tags.name_close, ">")):
            return name
        return name if (yield from scanner.sees(marks.key_open, marks.call_close)) else ""

    def _key(self) -> Reading[Boundary | None]:
        """Reads a key and the marks between it and its value, of which one may be missing."""
        scanner, tags = self._scanner, self._tags
        if unusual := (yield from scanner.skip(*self._unusual_keys)):
            key, closed = unusual.removesuffix(tags.key_close), True
        else:
            key = yield from scanner.run(PLAIN_KEY)
            closed = bool((yield from scanner.skip(tags.key_close)))
        found = Boundary("key", key=key)
        if tags.value_open.isspace():
            opened = bool((yield from scanner.skip(tags.value_open)))
        else:
            string, other = tags.value_open.strip(), tags.json_open.strip()
            mark = yield from scanner.try_accept(*((string, other, ">") if other else (string,)))
            if other and mark in (string, other):
                found.declared = "string" if mark == string else "json"
            opened = bool(mark)
        if scanner.cut and scanner.exhausted and not opened:
            return None
        found.complete = closed and opened
        return found if (opened and (closed or key)) or (closed and not tags.json_open) else None

    def _end(self, mark: str) -> Reading[Boundary]:
        """Reads on from the mark that closes a call or a block."""
        scanner, marks = self._scanner, self.marks
        complete = mark == marks.block_close or (yield from scanner.try_accept(marks.block_close))
        position = scanner.position
        then = yield from self._what_follows()
        scanner.seek(position)
        return Boundary("end", complete=bool(complete), then=then)

    def _what_follows(self) -> Reading[Literal["call", "nothing", "text"]]:
        """Looks past any whitespace, and leaves the cursor there."""
        scanner, marks = self._scanner, self.marks
        yield from scanner.spaces()
        position = scanner.position
        if marks.call_open != marks.block_open:
            yield from scanner.skip(marks.block_open)
        opened = yield from scanner.accept(marks.call_open)
        start = scanner.position
        called = opened and (yield from self.name())
        if scanner.position > start and not (called or self._tags.call_open):
            # GLM's first `<arg_key>` may be missing.
            called = yield from scanner.sees(self._tags.key_close)
        if not called and scanner.exhausted and (scanner.cut or scanner.position == position):
            return "nothing"
        scanner.seek(position)
        return "call" if called else "text"

    def _quote(self) -> Reading[bool]:
        """Whether a name and a key's opening mark follow, spelled as the grammar expects them."""
        scanner, name_close = self._scanner, self._tags.name_close
        if not (yield from scanner.run(_QUOTED_NAME)):
            return False
        if name_close and not (yield from scanner.skip(name_close)):
            return False
        return bool((yield from scanner.accept(self.marks.key_open)))


def look_ahead(scanner: Scanner, reader: BoundaryReader) -> Reading[dict[int, Outlook]]:
    """Judges each boundary after the cursor in a reply that has ended, by its mark's end position.

    Opening and closing marks are paired like brackets, from the end of the reply backwards. One
    pass serves every later doubt, which keeps the parser linear.
    """
    start = scanner.position
    boundaries = []
    while mark := (yield from scanner.until(reader.marks.all, discard)):
        boundaries.append((scanner.position, (yield from reader.after(mark))))
    scanner.seek(start)

    outlooks = {}
    unpaired: list[bool] = []  # later closing marks, the nearest last; True if it can end a value
    surplus, orphan = 0, False
    keys: set[str] = set()
    for position, boundary in reversed(boundaries):
        opens = boundary.kind == "key" or (boundary.kind == "mention" and unpaired[-1:] == [False])
        if opens and unpaired:
            surplus -= unpaired.pop()
        orphan &= boundary.kind != "quote"
        outlooks[position] = Outlook(surplus > 0, orphan, boundary.key in keys)
        if boundary.closed or boundary.kind == "close":
            unpaired.append(boundary.closed)
            surplus += boundary.closed
        if boundary.closed:
            orphan = True
            keys = keys if boundary.kind == "key" else set()
            keys.add(boundary.key)
    return outlooks
