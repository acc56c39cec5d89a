"""Splits a reply into reasoning, content and tool calls as it arrives, in every syntax."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from redline.text.scanner import Reading, Scanner, Sink
from redline.text.syntaxes import END_THINK, THINK, Syntax, Tags
from redline.text.tools import NAME, Tool, typed_value

Kind = Literal["reasoning", "content", "call", "arguments"]
# The prompt has opened the reasoning; or the model may; or there will be none.
Thinking = Literal["open", "optional", "off"]


class Part(NamedTuple):
    """A `call` holds a tool's name. The `arguments` after it join into that call's JSON."""

    kind: Kind
    text: str


@dataclass(frozen=True, kw_only=True)
class ReplyForm:
    """What to expect of a reply."""

    thinking: Thinking = "off"
    separate_reasoning: bool = True  # otherwise it stays in the content, with its marks
    syntax: Syntax | None = None  # None where no tool may be called
    tools: Mapping[str, Tool] = field(default_factory=dict)
    parallel: bool = True
    calls_lead: bool = False  # a reply that does not start with a call has none


class ReplyParser:
    """`parts` only grows. A call that a length limit cuts keeps its arguments unclosed."""

    def __init__(self, form: ReplyForm) -> None:
        self.parts: list[Part] = []
        self.calls = 0
        self.thinking = form.thinking == "open"
        self.done = False  # nothing that follows could count
        self._form = form
        self._scanner = Scanner()
        self._spaces = ""  # held back, since none is kept beside a mark
        self._said = False  # anything but whitespace, of the kind that is being read
        self._trims = False
        self._machine = self._reply()

    def feed(self, text: str) -> None:
        if not self.done:
            self._scanner.text += text
            self.done = next(self._machine, True) is True

    def finish(self, *, cut: bool) -> None:
        """`cut` says that the model did not end the reply itself."""
        self._scanner.ended, self._scanner.cut = True, cut
        self.feed("")

    def _reply(self) -> Reading[None]:
        scanner, syntax = self._scanner, self._form.syntax
        yield from self._reasoning()
        opens = syntax.opens if syntax else ()
        if syntax:
            self._content((yield from scanner.spaces()))
            first = yield from scanner.peek()
            if first and first in syntax.bare:
                yield from self._block(syntax, "")
            elif self._form.calls_lead and not (yield from scanner.sees(*opens)):
                opens = ()
        while self._form.parallel or not self.calls:
            mark = yield from scanner.until(opens, self._content)
            if not (mark and syntax):
                break
            yield from self._block(syntax, mark)
        if not self.calls and (self._said or not self._trims):
            self._emit("content", self._spaces)

    def _reasoning(self) -> Reading[None]:
        scanner, form = self._scanner, self._form
        if form.thinking == "optional":
            self._content((yield from scanner.spaces()))
            self.thinking = bool((yield from scanner.accept(THINK)))
            if self.thinking and not form.separate_reasoning:
                self._content(THINK)
        if not self.thinking:
            return
        if form.separate_reasoning:
            self._trims = True
            yield from scanner.until((END_THINK,), lambda text: self._say("reasoning", text))
            self._spaces, self._said = "", False
        else:
            self._content((yield from scanner.until((END_THINK,), self._content)) or "")
        self.thinking = False

    def _block(self, syntax: Syntax, mark: str) -> Reading[None]:
        """If no call follows the mark after all, then it was content."""
        scanner, before = self._scanner, self.calls
        scanner.remember()
        if syntax.tags:
            yield from self._tagged_calls(syntax, syntax.tags)
        else:
            yield from self._json_calls(known_only=not mark)
        if self.calls > before:
            if self._form.parallel:
                yield from self._close(syntax)
        elif not (mark and scanner.cut and not scanner.text):
            scanner.rewind()
            self._content(mark)

    def _close(self, syntax: Syntax) -> Reading[None]:
        spaces = yield from self._scanner.spaces()
        if not (yield from self._scanner.accept(syntax.close.strip() or "</tool_call>")):
            self._content(spaces)

    def _tagged_calls(self, syntax: Syntax, tags: Tags) -> Reading[None]:
        scanner, key_open = self._scanner, tags.key_open.strip()
        close = (tags.call_close or syntax.close).strip()
        while not tags.call_open or (yield from scanner.accept(tags.call_open.strip())):
            yield from scanner.spaces()
            name = yield from scanner.run(NAME)
            yield from scanner.spaces()
            if tags.name_close:
                named = yield from scanner.accept(tags.name_close)
            else:
                named = yield from scanner.sees(key_open, close)
            if not (name and named):
                return
            self._call(name)
            tool, separator = self._form.tools.get(name), ""
            self._arguments("{")
            ends = key_open, close, syntax.close.strip()
            while (mark := (yield from scanner.until(ends, _drop))) == key_open:
                key: list[str] = []
                if (yield from scanner.until((tags.key_close,), key.append)):
                    self._arguments(f"{separator}{_quoted(''.join(key))}: ")
                    yield from self._tagged_value(tags, tool.types("".join(key)) if tool else set())
                    separator = ", "
            if mark or not scanner.cut:
                self._arguments("}")
            if not (tags.call_open and self._form.parallel):
                return

    def _tagged_value(self, tags: Tags, types: set[str]) -> Reading[None]:
        scanner = self._scanner
        if tags.json_open:
            mark = yield from scanner.accept(tags.value_open.strip(), tags.json_open.strip(), ">")
            if mark != ">":
                types = set() if mark == tags.json_open.strip() else {"string"}
        elif not tags.value_open.isspace():
            yield from scanner.accept(tags.value_open)
        elif (yield from scanner.sees(tags.value_open)):
            scanner.take(len(tags.value_open))
        ends = tags.value_close, tags.value_close.strip()
        if types == {"string"}:  # it may be a whole file, so it is passed on as it comes
            self._arguments('"')
            mark = yield from scanner.until(ends, lambda text: self._arguments(_quoted(text)[1:-1]))
            value = '"'
        else:
            pieces: list[str] = []
            mark = yield from scanner.until(ends, pieces.append)
            value = typed_value("".join(pieces), types)
        if mark or not scanner.cut:
            self._arguments(value)

    def _json_calls(self, *, known_only: bool) -> Reading[None]:
        """One object, a list of them, or several with commas or semicolons between."""
        scanner = self._scanner
        listed = yield from scanner.accept("[")
        if not (yield from self._json_call(known_only)):
            return
        while self._form.parallel:
            scanner.remember()
            yield from scanner.accept(",", ";")
            if not (yield from self._json_call(known_only)):
                if not (scanner.cut and not scanner.text):
                    scanner.rewind()
                if listed:
                    yield from scanner.accept(",")
                    yield from scanner.accept("]")
                scanner.forget()
                return

    def _json_call(self, known_only: bool) -> Reading[bool]:
        scanner, before = self._scanner, self.calls
        early: list[str] = []  # arguments that come before the name
        has_arguments = False
        if not (yield from scanner.accept("{")):
            return False
        yield from scanner.spaces()
        while (yield from scanner.sees('"')):
            key, named = (yield from self._json()), self.calls > before
            if not (yield from scanner.accept(":")):
                break
            if key == "name" and not named:
                name = yield from self._json()
                if not (isinstance(name, str) and name and NAME.fullmatch(name)):
                    return False
                if known_only and name not in self._form.tools:
                    return False
                self._call(name)
                self._arguments("".join(early))
            elif key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                yield from self._json_arguments(self._arguments if named else early.append)
            elif known_only and not named and key != "type":
                return False
            else:
                yield from scanner.json_value(_drop)
            yield from scanner.accept(",")
            yield from scanner.spaces()
        closed = yield from scanner.accept("}")
        if self.calls > before and not has_arguments and (closed or not scanner.cut):
            self._arguments("{}")
        return self.calls > before

    def _json_arguments(self, sink: Sink) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.spaces()
        if (yield from scanner.peek()) == "{":
            yield from scanner.json_value(sink)
            return
        value = yield from self._json()  # some models quote the object, or write null
        if scanner.text or not scanner.cut:
            sink(value if isinstance(value, str) and value.lstrip().startswith("{") else "{}")

    def _json(self) -> Reading[object]:
        pieces: list[str] = []
        yield from self._scanner.json_value(pieces.append)
        try:
            value = json.loads("".join(pieces))
        except (ValueError, RecursionError):
            return None
        # An escape can spell half of a surrogate pair, which no reply could carry.
        return value.encode(errors="replace").decode() if isinstance(value, str) else value

    def _call(self, name: str) -> None:
        self._scanner.forget()
        self.calls += 1
        self._trims = True
        self._emit("call", name)

    def _arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _content(self, text: str) -> None:
        self._say("content", text)

    def _say(self, kind: Kind, text: str) -> None:
        words = text.rstrip()
        if not words:
            self._spaces += text
            return
        spoken = self._spaces + words
        self._emit(kind, spoken.lstrip() if self._trims and not self._said else spoken)
        self._spaces, self._said = text[len(words) :], True

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self.parts.append(Part(kind, text))


def joined(parts: list[Part]) -> list[Part]:
    """With each run of one kind as one part. Calls stay apart."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in parts:
        if not runs or kind == "call" or kind != runs[-1][0]:
            runs.append((kind, []))
        runs[-1][1].append(text)
    return [Part(kind, "".join(texts)) for kind, texts in runs]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _drop(text: str) -> None:
    pass
