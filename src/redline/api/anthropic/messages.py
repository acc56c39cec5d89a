"""The replies of Anthropic's /v1/messages. `request.py` reads its requests."""

import uuid
from typing import Any

import msgspec

from redline.api.anthropic.request import as_chat
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.input_processor import InputProcessor, model_name, rid_or
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.chat_prompt import read_chat
from redline.engine.frontend.reasoning import hides_reasoning
from redline.engine.frontend.request_state import Call, RequestState
from redline.spec.settings.table import Settings
from redline.text.reply_parser import Part, joined

# For each kind of part: its block's type, its delta's type, and the field that holds its text.
_FORMS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "content": ("text", "text_delta", "text"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}
# Some clients send reasoning back only if it came with a signature. Nothing checks this one.
_SIGNATURE = "unsigned"


class MessagesCall(Call):
    """One request to /v1/messages. It runs as a chat request, and is answered in content blocks.

    The route asks for `events` as tokens arrive, or for `reply` at the end. A stream has at most
    one block open at a time.
    """

    def __init__(self, body: Any, processor: InputProcessor, settings: Settings) -> None:
        given = Fields(body)
        self.stream = given.flag("stream")
        self._model = model_name(given, settings.served_model_name)
        self._id = rid_or(given, f"msg_{uuid.uuid4().hex}")
        prompt, params, _ = read_chat(as_chat(given), processor)
        self._hidden = "reasoning" if hides_reasoning(given) else None  # the kind of part to omit
        # Agents send a large `max_tokens` whatever the prompt, so it shrinks to fit.
        self.sequences = processor.sequences([self._id], 0, "messages", prompt, params.shrinkable())
        self._begun = False
        self._sent = 0  # how many parts have been streamed
        self._blocks = 0  # how many blocks have been closed
        self._open = ""  # the type of the block that is being streamed

    def events(self, sequence: RequestState) -> list[Any]:
        events = self._begin()
        parts = sequence.parts_from(self._sent)
        self._sent += len(parts)
        for kind, text in self._shown(parts):
            block, delta, field = _FORMS.get(kind, _FORMS["arguments"])
            if kind == "call" or block != self._open:
                events += self._close_block()
                events.append(self._event("start", content_block=_empty_block(kind, text)))
                self._open = block
            if kind != "call":
                events.append(self._event("delta", delta={"type": delta, field: text}))
        if sequence.finish:
            events += self._close_block()
            ending = {"delta": _ending(sequence), "usage": _usage(sequence)}
            events.append({"type": "message_delta", **ending})
        return events

    def waiting_events(self) -> list[Any]:
        return self._begin() or [{"type": "ping"}]

    def closing_events(self) -> list[Any]:
        return [{"type": "message_stop"}]

    def reply(self) -> Json:
        [sequence] = self.sequences
        blocks: list[Json] = []
        broken, calls = sequence.parser.broken_calls if sequence.parser else (), 0
        for kind, text in self._shown(sequence.parts_from(0)):
            if kind == "arguments":  # they are not parsed, so that numbers keep their digits
                blocks[-1]["input"] = msgspec.Raw(text.encode())
                if calls - 1 in broken:  # a client would take any `input` for a complete call
                    blocks.pop()
            elif kind == "call":
                blocks.append(_empty_block(kind, text))
                calls += 1
            else:
                signed = {"signature": _SIGNATURE} if kind == "reasoning" else {}
                blocks.append(_empty_block(kind, text) | {_FORMS[kind][2]: text} | signed)
        return self._message(blocks, _ending(sequence), sequence)

    def _begin(self) -> list[Json]:
        """A request that still waits has no cache hit yet. `message_delta` then corrects usage."""
        if self._begun:
            return []
        self._begun = True
        start = self._message([], {"stop_reason": None, "stop_sequence": None}, self.sequences[0])
        return [{"type": "message_start", "message": start}]

    def _shown(self, parts: list[Part]) -> list[Part]:
        return [part for part in joined(parts) if part.kind != self._hidden]

    def _message(self, blocks: list[Json], ending: Json, sequence: RequestState) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": blocks, **ending, "usage": _usage(sequence)}

    def _event(self, name: str, **more: Json) -> Json:
        return {"type": f"content_block_{name}", "index": self._blocks, **more}

    def _close_block(self) -> list[Json]:
        if not self._open:
            return []
        events = [self._event("stop")]
        if self._open == "thinking":
            signing = {"type": "signature_delta", "signature": _SIGNATURE}
            events.insert(0, self._event("delta", delta=signing))
        self._open = ""
        self._blocks += 1
        return events


def _empty_block(kind: str, name: str) -> Json:
    if kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{uuid.uuid4().hex[:24]}",
            "name": name,
            "input": {},
        }
    if kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _ending(sequence: RequestState) -> Json:
    finish = sequence.finish
    assert finish is not None
    if finish.reason != "stop":  # Anthropic's API has no stop reason for an abort
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if isinstance(finish.matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.matched}
    called = sequence.parser and sequence.parser.calls
    return {"stop_reason": "tool_use" if called else "end_turn", "stop_sequence": None}


def _usage(sequence: RequestState) -> Json:
    return {
        "input_tokens": len(sequence.prompt) - sequence.cached_tokens,
        "cache_read_input_tokens": sequence.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(sequence.tokens),
    }
