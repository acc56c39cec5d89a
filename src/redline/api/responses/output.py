"""Turns the parts of a reply into output items, and into the events that build them."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redline.api.responses.client_tools import CLIENT_TOOLS
from redline.api.responses.history import pack_reasoning
from redline.api.responses.tools import Target
from redline.engine.frontend.json_text import parse_json
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.chat import new_call_id
from redline.spec.errors import RequestError
from redline.text.custom.definition import INPUT
from redline.text.reply_parser import Part


class _TextForm(NamedTuple):
    """How an item holds its one text, and what its events are called."""

    item: Json  # the item without its text
    id_prefix: str
    holder: str  # the item's list of parts, which also names the events' index
    part: Json  # the part without its text
    part_event: str
    text_event: str


_MESSAGE = _TextForm(
    {"type": "message", "role": "assistant"},
    "msg",
    "content",
    {"type": "output_text", "annotations": []},
    "content_part",
    "output_text",
)
_REASONING = _TextForm(
    {"type": "reasoning", "summary": []},
    "rs",
    "content",
    {"type": "reasoning_text"},
    "content_part",
    "reasoning_text",
)
_SUMMARY = _TextForm(
    {"type": "reasoning"},
    "rs",
    "summary",
    {"type": "summary_text"},
    "reasoning_summary_part",
    "reasoning_summary_text",
)


class OutputOptions(NamedTuple):
    targets: Mapping[str, Target]
    hides_reasoning: bool
    summarizes: bool  # the reasoning goes where a client that asked for a summary looks
    packs_reasoning: bool  # it is repeated in `encrypted_content`
    # Gives the logprobs of the answer: all of them, or only those that it has not given yet.
    logprobs: Callable[[bool], Iterable[Json]]


@dataclass(slots=True)
class _Open:
    """The item that is being written. It has either a form or a target."""

    kind: str  # of the parts that continue it
    id: str
    form: _TextForm | None = None
    target: Target | None = None
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)


class Output:
    """The output of one response. `ResponsesCall` feeds it parts, streamed or not.

    At most one item is open. A function's arguments are streamed as they are written, and do not
    parse unless they are whole. Any other call is held until it is whole, and left out if it never
    is, since a client would run half of it.
    """

    def __init__(self, options: OutputOptions) -> None:
        self.items: list[Json] = []  # the finished ones
        self.dropped_call = False
        self._options = options
        self._events: list[Json] = []
        self._open: _Open | None = None
        self._calls = 0

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def add(self, part: Part, broken_calls: set[int]) -> None:
        kind, text = part
        if kind == "reasoning" and self._options.hides_reasoning:
            return
        if not (self._open and self._open.kind == kind):
            self._close(broken_calls, cut=False)
            self._open = self._begin_call(text) if kind == "call" else self._begin_text(kind)
        if kind == "call":
            return
        own = self._open
        own.pieces.append(text)
        if own.form:
            more = {"logprobs": self._options.logprobs(False)} if own.form is _MESSAGE else {}
            self._text_event(own, f"{own.form.text_event}.delta", delta=text, **more)
        elif own.target and own.target.kind == "function":
            self._emit("function_call_arguments.delta", item_id=own.id, delta=text)

    def finish(self, broken_calls: set[int], *, cut: bool) -> None:
        if not cut and not self._calls and not (self._open and self._open.form is _MESSAGE):
            # Agents take a response without a message for an unfinished turn, and ask again.
            self._close(broken_calls, cut=False)
            self._open = self._begin_text("content")
        self._close(broken_calls, cut=cut)

    def _begin_text(self, kind: str) -> _Open:
        reasoning = _SUMMARY if self._options.summarizes else _REASONING
        form = _MESSAGE if kind == "content" else reasoning
        own = _Open(kind, _new_id(form.id_prefix), form=form)
        self._announce({"id": own.id, **form.item, form.holder: []})
        self._text_event(own, f"{form.part_event}.added", part=form.part | {"text": ""})
        return own

    def _begin_call(self, name: str) -> _Open:
        """As in chat, a call to a tool that was not offered is passed on."""
        target = self._options.targets.get(name) or Target("function", name)
        prefix = {"function": "fc", "custom": "ctc"}.get(target.kind, "tc")
        own = _Open("arguments", _new_id(prefix), target=target, call_id=new_call_id())
        self._calls += 1
        if target.kind == "function":
            self._announce(_call_item(own, ""))
        return own

    def _close(self, broken_calls: set[int], *, cut: bool) -> None:
        own, self._open = self._open, None
        if not own:
            return
        text = "".join(own.pieces)
        if own.form:
            self._conclude(self._close_text(own, text), whole=not cut)
            return
        assert own.target
        whole = self._calls - 1 not in broken_calls
        if own.target.kind == "function":
            name = own.target.name
            self._emit("function_call_arguments.done", item_id=own.id, name=name, arguments=text)
            self._conclude(_call_item(own, text), whole=whole)
        elif whole:
            self._send_whole_call(own, text)
        else:
            self.dropped_call = True

    def _close_text(self, own: _Open, text: str) -> Json:
        form = own.form
        assert form
        more = {"logprobs": self._options.logprobs(True)} if form is _MESSAGE else {}
        part = form.part | {"text": text, **more}
        self._text_event(own, f"{form.text_event}.done", text=text, **more)
        self._text_event(own, f"{form.part_event}.done", part=part)
        item = {"id": own.id, **form.item, form.holder: [part]}
        if form is not _MESSAGE and self._options.packs_reasoning:
            item["encrypted_content"] = pack_reasoning(text)
        return item

    def _send_whole_call(self, own: _Open, arguments: str) -> None:
        item = _call_item(own, arguments)
        if "input" in item:
            self._announce(item | {"input": ""})
            self._emit("custom_tool_call_input.delta", item_id=own.id, delta=item["input"])
            self._emit("custom_tool_call_input.done", item_id=own.id, input=item["input"])
        else:
            self._announce(item)
        self._conclude(item, whole=True)

    def _announce(self, item: Json) -> None:
        self._emit("output_item.added", item=item | {"status": "in_progress"})

    def _conclude(self, item: Json, *, whole: bool) -> None:
        item = item | {"status": "completed" if whole else "incomplete"}
        self._emit("output_item.done", item=item)
        self.items.append(item)

    def _text_event(self, own: _Open, name: str, **more: Any) -> None:
        assert own.form
        self._emit(name, item_id=own.id, **{f"{own.form.holder}_index": 0}, **more)

    def _emit(self, name: str, /, **more: Any) -> None:
        self._events.append({"type": f"response.{name}", "output_index": len(self.items), **more})


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _call_item(own: _Open, arguments: str) -> Json:
    assert own.target
    kind, name, namespace = own.target
    item = {"id": own.id, "call_id": own.call_id}
    named = {"name": name, "namespace": namespace} if namespace else {"name": name}
    if kind == "function":
        return {"type": "function_call", **item, **named, "arguments": arguments}
    try:
        values = parse_json(arguments.encode())
    except RequestError:  # it is too deep or too large, which the client's tool can report
        values = {}
    if kind == "custom":
        # Without a grammar, a model may rename the argument, or write an object in its place.
        only, *others = [values[INPUT]] if INPUT in values else values.values() or [""]
        text = only if isinstance(only, str) and not others else arguments
        return {"type": "custom_tool_call", **item, **named, "input": text}
    known = CLIENT_TOOLS[kind]
    where = {"execution": "client"} if kind == "tool_search" else {}
    return {"type": f"{kind}_call", **item, **where, known.holder: known.fixed | values}
