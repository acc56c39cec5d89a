"""Splits a reply into reasoning, content and tool calls as it arrives, in every syntax."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from redline.text.calls.json_reader import JsonReader
from redline.text.calls.reader import CallOutput, CallReader
from redline.text.calls.tag_reader import TagReader
from redline.text.calls.tools import Tool
from redline.text.scanner import Reading, Scanner, discard
from redline.text.stops import StopFinder
from redline.text.syntaxes import END_THINK, THINK, Syntax

Kind = Literal["reasoning", "content", "call", "arguments"]
# "open": the prompt has opened the reasoning. "optional": the model may. "off": there is none.
Thinking = Literal["open", "optional", "off"]

_MAX_TRIALS = 4  # the most calls in unclosed reasoning from which the reply's rest is parsed
_MAX_FALSE_STARTS = 4  # after so many texts that only began like an unmarked call, none is tried


class Part(NamedTuple):
    """A `call` holds a tool's name. The `arguments` after it join into that call's JSON."""

    kind: Kind
    text: str


@dataclass(frozen=True, kw_only=True)
class ReplyForm:
    """What to expect of a reply."""

    thinking: Thinking = "off"
    separate_reasoning: bool = True  # if false, reasoning stays in the content, with its marks
    syntax: Syntax | None = None  # None if no tool may be called
    tools: Mapping[str, Tool] = field(default_factory=dict)
    parallel: bool = True
    calls_lead: bool = False  # a reply that does not start with a call has none


class _Outcomes(list[bool]):
    """A `CallOutput` that only notes whether each call is whole."""

    def begin_call(self, name: str) -> None:
        pass

    def add_arguments(self, text: str) -> None:
        pass

    def end_call(self, *, whole: bool) -> None:
        self.append(whole)


class ReplyParser:
    """Parses one reply. `RequestState` feeds it text, and the wire formats read its `parts`.

    `parts` only grows, and joins into the same result however the text was split. A call's
    arguments are valid JSON if and only if the call is whole. Stop strings apply to the answer's
    text alone: not to reasoning, and not to calls.
    """

    def __init__(
        self, form: ReplyForm, stops: Sequence[str] = (), *, keep_stop: bool = False
    ) -> None:
        self.parts: list[Part] = []
        self.calls = 0
        self.broken_calls: set[int] = set()  # the indices of calls that are cut or unreadable
        self.thinking = form.thinking == "open"
        self.saw_end_think = False  # if still `thinking`, the mark may be part of an argument
        # The number of characters up to the end of the reasoning. None until that is known.
        self.reasoning_length: int | None = None
        self.stopped_by: str | None = None  # the stop string that ended the reply
        self.done = False  # nothing that follows could count
        self._form, self._stops = form, stops
        self._finder = StopFinder(stops, keep_stop=keep_stop) if stops else None
        self._scanner = Scanner()
        self._reader = self._new_reader(form.syntax, self) if form.syntax else None
        self._false_starts = 0
        self._trial: tuple[CallReader, _Outcomes] | None = None  # reads unmarked calls beforehand
        self._spaces: list[str] = []  # trailing whitespace, which is dropped if a mark follows
        self._said = False  # the reasoning or content being read has more than whitespace
        self._trims = False  # leading whitespace is dropped
        self._answering = False  # the content being read is subject to stop strings
        self._forced = False  # a budget added the next `</think>`, so it is part of no argument
        self._machine = self._reply()

    def feed(self, text: str) -> None:
        if not self.done:
            # The parser yields None while it needs more text, so True means that it has returned.
            ended = self._scanner.add(text) and next(self._machine, True) is True
            self.done = ended or self.stopped_by is not None

    def end_reasoning(self) -> None:
        """Feeds a `</think>` that ends the reasoning, even in the middle of a drafted call."""
        self._forced = True
        self.feed(END_THINK)

    def finish(self, *, cut: bool) -> None:
        """`cut` says that the model did not end the reply itself."""
        self._scanner.ended, self._scanner.cut = True, cut
        self.feed("")

    def begin_call(self, name: str) -> None:
        self._release_held()
        self._trims = True
        if self.stopped_by is None:
            self.calls += 1
        self._emit("call", name)
        self._emit("arguments", "{")

    def add_arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def end_call(self, *, whole: bool) -> None:
        if whole:
            self._emit("arguments", "}")
        elif self.stopped_by is None:
            self.broken_calls.add(self.calls - 1)

    def _new_reader(self, syntax: Syntax, output: CallOutput) -> CallReader:
        scanner, tools, parallel = self._scanner, self._form.tools, self._form.parallel
        if syntax.tags:
            return TagReader(scanner, output, syntax, syntax.tags, tools, parallel=parallel)
        return JsonReader(scanner, output, syntax, tools, parallel=parallel)

    def _reply(self) -> Reading[None]:
        scanner, syntax = self._scanner, self._form.syntax
        yield from self._reasoning()
        opens, inner = (syntax.opens, syntax.inner_opens) if syntax else ((), ())
        if syntax:
            self._content((yield from scanner.spaces()))
            first = yield from scanner.peek()
            if first and first in syntax.bare:
                yield from self._block("")
            elif self._form.calls_lead and not (yield from scanner.sees(*opens)):
                opens = inner = ()
            elif first and not (inner or syntax.bare or self._form.calls_lead):
                yield from self._unmarked("")
        while self._form.parallel or not self.calls:
            if not (mark := (yield from scanner.until(opens + inner, self._content))):
                break
            yield from self._unmarked(mark) if mark in inner else self._block(mark)
        if not self.calls and (self._said or not self._trims):
            self._show("".join(self._spaces))
        self._release_held()

    def _reasoning(self) -> Reading[None]:
        scanner, form = self._scanner, self._form
        if form.thinking == "optional":
            spaces = yield from scanner.spaces()
            self.thinking = bool((yield from scanner.skip(THINK)))
            self._answering = not self.thinking
            if not (self.thinking and form.separate_reasoning):
                self._content(spaces + THINK if self.thinking else spaces)
        if not self.thinking:
            self._answering, self.reasoning_length = True, 0
            return
        self._trims = form.separate_reasoning
        mark = yield from self._through_reasoning()
        # The EOS token has no text, and counts as reasoning if nothing else ended that.
        unended = not mark and scanner.exhausted
        self.thinking, self.reasoning_length = False, scanner.position + unended
        if form.separate_reasoning:
            self._spaces, self._said = [], False
        elif mark:
            self._content(mark)
        if mark and END_THINK in self._stops:
            self.stopped_by = END_THINK
        if not form.separate_reasoning:  # the blank line after the mark must not match a stop
            self._content((yield from scanner.spaces()))
        self._answering = True

    def _through_reasoning(self) -> Reading[str | None]:
        """Reads up to `</think>`, which it returns, or up to a call that ends the reasoning."""
        scanner, form, reader = self._scanner, self._form, self._reader
        opens, inner = (form.syntax.opens, form.syntax.inner_opens) if form.syntax else ((), ())
        if any(tool.strict for tool in form.tools.values()):
            inner = ()  # no grammar checks an unmarked call in the reasoning
        marks = (END_THINK, *opens, *inner)
        trials = 0
        while (mark := (yield from scanner.until(marks, self._thought))) not in (END_THINK, None):
            assert mark and reader
            start = scanner.position - len(mark)
            scanner.seek(start if mark in inner else scanner.position)
            called = (yield from reader.read_name()) in form.tools
            scanner.seek(start)
            if called and (yield from self._may_be_unclosed(unmarked=mark in inner)):
                trials += 1
                scanner.seek(start)
                if self._is_calls(scanner.take(2**62)):
                    scanner.seek(start)
                    return None
                marks = marks if trials < _MAX_TRIALS else (END_THINK,)
            elif called:
                marks = (END_THINK,)
            scanner.seek(start + len(mark))
            self._thought(mark)
        return mark

    def _may_be_unclosed(self, *, unmarked: bool) -> Reading[bool]:
        """Reads ahead from a call in the reasoning. False if that call was only a draft.

        A `</think>` inside a call may be part of an argument, which only the reply's end can show.
        """
        scanner, syntax = self._scanner, self._form.syntax
        assert syntax
        opens, close = syntax.opens, syntax.close
        if unmarked and syntax.tags:
            opens, close = syntax.inner_opens, syntax.tags.call_close
        marks, inside = (END_THINK, *opens, close.strip() or END_THINK), True
        while (mark := (yield from scanner.until(marks, discard))) not in (END_THINK, None):
            inside = mark in opens
        if mark and (self._forced or not inside):
            return False
        self.saw_end_think = bool(mark)
        yield from scanner.wait_for_end()
        return not scanner.cut

    def _is_calls(self, text: str) -> bool:
        """Whether the rest of the reply is whole calls, with no `</think>` outside them."""
        trial = ReplyParser(replace(self._form, thinking="off", parallel=True))
        trial.feed(text)
        trial.finish(cut=False)
        parts = joined(trial.parts)
        if trial.broken_calls or (trial._reader and trial._reader.open_quote):
            return False
        closes = any(kind == "content" and END_THINK in said for kind, said in parts)
        return bool(trial.calls) and parts[0].kind == "call" and not closes

    def _block(self, mark: str) -> Reading[None]:
        """Reads the calls after an opening mark. If none follows, the mark is content."""
        scanner, start = self._scanner, self._scanner.position
        assert self._reader
        called = yield from self._reader.read_block(bare=not mark)
        if not (called or (mark and scanner.cut and scanner.exhausted)):
            scanner.seek(start)
            self._content(mark)

    def _unmarked(self, mark: str) -> Reading[None]:
        """Reads calls whose block has no opening mark, after an inner mark or at the reply's start.

        Text can start like that too. So it counts only if it is a whole call to an offered tool,
        and it is held back until the reply's end shows that.
        """
        scanner, start = self._scanner, self._scanner.position - len(mark)
        assert self._reader
        scanner.seek(start)
        name = yield from self._reader.read_unmarked_start()
        tool = self._form.tools.get(name)
        # A grammar checks a strict tool's call only after a mark.
        if tool and (mark or not tool.strict) and self._false_starts < _MAX_FALSE_STARTS:
            yield from scanner.wait_for_end()
            scanner.seek(start)
            is_call = scanner.cut or (yield from self._is_whole_call())
            scanner.seek(start)
            if is_call and (yield from self._reader.read_block(bare=True)):
                return
            self._false_starts += 1
        scanner.seek(start + len(mark))
        if mark:
            self._content(mark)

    def _is_whole_call(self) -> Reading[bool]:
        """Reads the next calls of a reply that has ended, without passing them on."""
        scanner, start, syntax = self._scanner, self._scanner.position, self._form.syntax
        assert syntax
        if self._trial is None:
            outcomes = _Outcomes()
            self._trial = self._new_reader(syntax, outcomes), outcomes
        reader, outcomes = self._trial
        outcomes.clear()
        yield from reader.read_block(bare=True)
        if syntax.tags:
            is_closed = (syntax.tags.call_close or syntax.close).strip() in scanner.since(start)
        else:  # JSON that more text follows is an example
            yield from scanner.spaces()
            is_closed = scanner.exhausted or bool((yield from scanner.sees(*syntax.opens)))
        return is_closed and outcomes[:1] == [True]

    def _thought(self, text: str) -> None:
        if not self._form.separate_reasoning:
            self._emit("content", text)
        elif spoken := self._trimmed(text):
            self._emit("reasoning", spoken)

    def _content(self, text: str) -> None:
        if not self._answering:
            self._emit("content", text)
        elif self._reader:
            self._show(self._trimmed(text))
        else:  # no mark can follow, so a stop string need not wait for the next word
            text = text.lstrip() if self._trims and not self._said else text
            self._said |= bool(text)
            self._show(text)

    def _trimmed(self, text: str) -> str:
        """The text to pass on now. Whitespace at its end waits for the next word."""
        words = text.rstrip()
        if not words:
            self._spaces.append(text)
            return ""
        spoken = "".join(self._spaces) + words
        spoken = spoken.lstrip() if self._trims and not self._said else spoken
        self._spaces, self._said = [text[len(words) :]], True
        return spoken

    def _show(self, text: str) -> None:
        finder = self._finder
        if finder and text and self.stopped_by is None:
            self._emit("content", finder.add(text))
            self.stopped_by = finder.matched
        else:
            self._emit("content", text)

    def _release_held(self) -> None:
        """Passes on the text that might have begun a stop string."""
        if self._finder:
            self._emit("content", self._finder.finish())

    def _emit(self, kind: Kind, text: str) -> None:
        if text and self.stopped_by is None:
            self.parts.append(Part(kind, text))


def joined(parts: list[Part]) -> list[Part]:
    """The parts, with each run of one kind joined into one part. Calls stay apart."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in parts:
        if not runs or kind == "call" or kind != runs[-1][0]:
            runs.append((kind, []))
        runs[-1][1].append(text)
    return [Part(kind, "".join(texts)) for kind, texts in runs]
