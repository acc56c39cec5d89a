"""Reads tool calls whose arguments stand unquoted between tags: GLM, Qwen3.5 and DeepSeek-V4."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_

from redline.text.calls.boundaries import Boundary, BoundaryReader, Outlook, look_ahead
from redline.text.calls.literals import LONGEST_WORD, as_json, json_kind, must_be_string, quoted
from redline.text.calls.reader import CallOutput, CallReader
from redline.text.calls.tools import NAME, Tool
from redline.text.scanner import Reading, Scanner, discard
from redline.text.schemas.schema import ANY, STRING, Types
from redline.text.syntaxes import Syntax, Tags

_NOT_STRING = Types(ANY.kinds - {"string"})
# A call's closing mark ends an unclosed value only if fewer characters of text follow it. The
# limit lets a file that mentions the mark go on streaming.
_MAX_TRAILING_TEXT = 1024


@dataclass
class _MarksSeen:
    """What the marks within one value have shown so far."""

    opening: Boundary  # the boundary that started the value
    quotes: int = 0  # calls that the value has started and not ended
    unopened: int = 0  # closing marks of values, minus opening marks of keys
    end: bool = False  # a call's closing marks were taken as text without looking further ahead
    sibling: bool = False  # another argument of the tool seemed to start, and was taken as text


class _Arguments:
    """Writes one call's arguments as JSON members, and streams each string as soon as it can."""

    def __init__(self, output: CallOutput, tool: Tool, *, python_words: bool) -> None:
        self.tool = tool
        self.readable = True
        self.texts: dict[str, str] = {}  # each finished argument, as the model wrote it
        self.key = ""  # the key of the argument being read
        self.types: set[Types] = set()  # its types under each branch of the schema
        self._output, self._python_words = output, python_words
        self._separator = ""
        self._undecided: list[str] = []  # keys whose types depend on other arguments
        self._pieces: list[str] = []
        self._streaming = False

    def begin(self, boundary: Boundary) -> None:
        self.key, self._pieces, self._streaming = boundary.key, [], False
        if boundary.declared:
            self.types = {STRING if boundary.declared == "string" else _NOT_STRING}
        else:
            self.types = self.tool.possible_types(self.key)
        self._stream_if_string()

    def expects(self, key: str) -> bool:
        """Whether the tool takes this key, and the call has not given it yet."""
        return key != self.key and key not in self.texts and self.tool.declares(key)

    def add(self, text: str) -> None:
        self._pieces.append(text)
        if self._streaming:
            self._output.add_arguments(quoted(text)[1:-1])
        elif len(self._pieces) <= LONGEST_WORD + 1:
            self._stream_if_string()

    def end(self) -> None:
        text = "".join(self._pieces)
        if self.key in self.texts:
            self.readable &= self.texts[self.key] == text  # or one of the two would be lost
            return
        self.texts[self.key] = text
        if self._streaming:
            self._output.add_arguments('"')
        elif len(readings := {self._as_json(text, types) for types in self.types}) == 1:
            self._write(self.key, readings.pop())
        else:
            self._undecided.append(self.key)

    def finish(self) -> None:
        if self._undecided:
            for key, types in self.tool.types_given(self._undecided, self.texts).items():
                self._write(key, self._as_json(self.texts[key], types))

    def _stream_if_string(self) -> None:
        text = "".join(self._pieces)
        if self.key not in self.texts and must_be_string(text, reduce(or_, self.types)):
            self._streaming = True
            self._write(self.key, quoted(text)[:-1])

    def _as_json(self, text: str, types: Types) -> str:
        return as_json(text, types, python_words=self._python_words)

    def _write(self, key: str, value: str) -> None:
        self._output.add_arguments(f"{self._separator}{quoted(key)}: {value}")
        self._separator = ", "


class TagReader(CallReader):
    """Decides where each value ends, though values may contain marks and models may omit them.

    Most boundaries are clear from the few characters after them. At one that is not, the reader
    waits for the reply's end, and prefers the reading in which the most marks are paired.
    """

    def __init__(
        self,
        scanner: Scanner,
        output: CallOutput,
        syntax: Syntax,
        tags: Tags,
        tools: Mapping[str, Tool],
        *,
        parallel: bool,
    ) -> None:
        super().__init__(scanner, output, syntax, tools, parallel=parallel)
        self._tags = tags
        self._boundaries = BoundaryReader(scanner, syntax, tags)
        self._marks = self._boundaries.marks
        self._called: dict[str, Tool] = {}
        self._outlooks: dict[int, Outlook] | None = None

    def read_block(self, *, bare: bool) -> Reading[bool]:
        scanner = self._scanner
        if not (name := (yield from self.read_name())):
            return False
        while name:
            yield from self._call(name)
            position = scanner.position
            more = self._parallel and self._tags.call_open
            name = (yield from self.read_name()) if more else ""
        if not (scanner.cut and scanner.exhausted):
            scanner.seek(position)
        if self._parallel:
            yield from self._skip_block_close()
        return True

    def read_name(self) -> Reading[str]:
        scanner = self._scanner
        if self._tags.call_open and not (yield from scanner.accept(self._marks.call_open)):
            return ""
        position = scanner.position
        name = yield from self._boundaries.name()
        if name or self._tags.call_open or (scanner.cut and scanner.exhausted):
            return name
        # GLM's first key runs into the name when the model omits `<arg_key>`.
        scanner.seek(position)
        word = yield from scanner.run(NAME)
        splits = [(word[:at], word[at:]) for at in range(len(word), 0, -1)]
        for name, rest in splits:
            if (tool := self._tools.get(name)) and (not rest or rest in tool.keys):
                scanner.seek(position + len(name))
                found = yield from self._boundaries.after_value()
                if found and found.kind == "key":
                    scanner.seek(position + len(name))
                    return name
        return ""

    def read_unmarked_start(self) -> Reading[str]:
        scanner, marks = self._scanner, self._marks
        if self._tags.call_open:
            name = yield from self.read_name()
        else:  # GLM's call starts with its name, and any other text is passed on at once
            starts = (name + after for name in self._tools for after in "<\n")
            name = scanner.take(len(((yield from scanner.sees(*starts)) or "")[:-1]))
        return (
            name if name and (yield from scanner.accept(marks.key_open, marks.call_close)) else ""
        )

    def _call(self, name: str) -> Reading[None]:
        if not (tool := self._called.get(name)):
            tool = self._called[name] = self._tools.get(name, Tool(name, {})).private_copy()
        arguments = _Arguments(self._output, tool, python_words=self._tags.python_words)
        self._output.begin_call(name)
        self._boundaries.expect(tool.unusual_keys)
        boundary = yield from self._boundaries.after_value()
        if boundary is None:
            yield from self._scanner.until((self._marks.call_close,), discard)
        while boundary and boundary.kind == "key":
            arguments.begin(boundary)
            following = yield from self._json_value(arguments)
            if boundary := following or (yield from self._text_value(arguments, boundary)):
                arguments.end()
        if boundary is None or not arguments.readable:
            self._output.end_call(whole=False)
            return
        arguments.finish()
        # Without its closing marks, a call may have been abandoned between two arguments.
        marked = boundary.complete or boundary.then == "call"
        self._output.end_call(whole=marked or tool.required <= arguments.texts.keys())

    def _json_value(self, arguments: _Arguments) -> Reading[Boundary | None]:
        """Reads an array or object, in whose strings no mark counts. None for any other value."""
        scanner, start = self._scanner, self._scanner.position
        types = reduce(or_, arguments.types)
        is_json = "string" not in types.kinds
        if is_json:
            yield from scanner.spaces()
        kind = {"[": "array", "{": "object"}.get((yield from scanner.peek()))
        # For a strict tool, the grammar has read the value as a string if it can be one.
        if kind in types.possible_kinds and (is_json or not arguments.tool.strict):
            pieces: list[str] = []
            yield from scanner.json_value(pieces.append)
            text = "".join(pieces) if is_json else scanner.since(start)
            marks = self._marks.all
            mark = (
                (yield from scanner.accept(*marks))
                if is_json
                else (yield from scanner.skip(*marks))
            )
            if mark and json_kind(text):
                boundary = yield from self._boundaries.after(mark)
                if boundary.kind in ("key", "end") and (is_json or boundary.closed):
                    arguments.add(text)
                    return boundary
        scanner.seek(start)
        return None

    def _text_value(self, arguments: _Arguments, opening: Boundary) -> Reading[Boundary | None]:
        """Reads up to the boundary that ends the value. None if the reply ends first."""
        scanner, marks, strict = self._scanner, self._marks, arguments.tool.strict
        seen = _MarksSeen(opening)
        while mark := (yield from scanner.until(marks.all, arguments.add)):
            position = scanner.position
            boundary = yield from self._boundaries.after(mark)
            if boundary.kind == "cut":
                break
            if strict:  # the grammar has allowed no omission, and has judged each mark like this
                ends = boundary.direct and not seen.quotes
                if boundary.kind == "key" and boundary.complete and not (ends or seen.quotes):
                    seen.sibling |= arguments.expects(boundary.key)
            elif (clear := (yield from self._is_clearly_end(boundary, arguments, seen))) is None:
                ends = self._is_end(boundary, seen, (yield from self._outlook(mark, position)))
            else:
                ends = clear
            if ends:
                self.open_quote |= seen.quotes > 0
                # Either reading of these needs two mistakes of the model's, so neither is safe.
                if (seen.unopened > 0 and not boundary.closed) or (seen.end and seen.quotes):
                    arguments.readable = False
                # The model may have omitted a closing mark, and the grammar has not checked the
                # argument after it. So the two can be neither joined nor parted.
                if seen.sibling and seen.unopened < 0:
                    arguments.readable = False
                return boundary
            scanner.seek(position)
            arguments.add(mark)
            bare = mark.lstrip("\n")
            seen.unopened += (bare == marks.value_close) - (bare == marks.key_prefix)
            if boundary.kind == "quote":
                seen.quotes = 1 if strict else seen.quotes + 1
            elif bare == marks.call_close:
                seen.quotes = max(seen.quotes - 1, 0)
        return None

    def _is_clearly_end(
        self, boundary: Boundary, arguments: _Arguments, seen: _MarksSeen
    ) -> Reading[bool | None]:
        """Whether a boundary ends the value. None if only the rest of the reply can tell."""
        if boundary.kind == "key":
            expected = arguments.expects(boundary.key)
            if boundary.closed:
                return True if not seen.quotes and (expected or seen.unopened >= 0) else None
            return None if expected and (boundary.complete or not seen.opening.complete) else False
        if boundary.kind != "end":
            return False
        if boundary.closed:
            return True if boundary.then != "text" and not seen.quotes else None
        if boundary.then != "text":
            return None
        if boundary.complete and not (yield from self._scanner.has(_MAX_TRAILING_TEXT)):
            return None
        seen.end |= boundary.complete and not seen.quotes
        return False

    def _is_end(self, boundary: Boundary, seen: _MarksSeen, outlook: Outlook) -> bool:
        if outlook.surplus or (self._scanner.cut and (seen.quotes or not boundary.closed)):
            return False
        if boundary.kind == "end":
            return not outlook.orphan
        return boundary.closed or not outlook.repeated

    def _outlook(self, mark: str, position: int) -> Reading[Outlook]:
        scanner = self._scanner
        if self._outlooks is None:
            resume = scanner.position
            yield from scanner.wait_for_end()
            scanner.seek(position - len(mark))
            self._outlooks = yield from look_ahead(scanner, self._boundaries)
            scanner.seek(resume)
        # The table lacks a mark that lies within an earlier boundary, which was taken as text.
        return self._outlooks.get(position, Outlook(True, True, True))
