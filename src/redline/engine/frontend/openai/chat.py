"""The replies of /v1/chat/completions. `chat_prompt.py` reads its requests."""

import uuid
from collections.abc import Iterator
from typing import Any

from redline.engine.frontend.fields import Fields
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.frontend.openai.call import Json, OpenAICall
from redline.engine.frontend.openai.chat_prompt import read_chat
from redline.engine.frontend.reasoning import hides_reasoning
from redline.engine.frontend.request_state import RequestState, finite
from redline.spec.settings.table import Settings
from redline.text.reply_parser import Part, ReplyParser, joined
from redline.text.tokenizer import Tokenizer


class ChatCall(OpenAICall):
    """Words a reply as a message, from the reasoning, content and calls that its parser finds."""

    route = "chat"
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Any, processor: InputProcessor, settings: Settings) -> None:
        given = Fields(body)
        super().__init__(given, processor, settings)
        self._tokenizer = processor.need_tokenizer("messages")
        self._stream_reasoning = given.flag("stream_reasoning", True)
        self._parsed: dict[int, tuple[int, int]] = {}  # how many parts and calls each choice sent
        self._hidden = "reasoning" if hides_reasoning(given) else None  # the kind of part to omit
        top = given.integer("top_logprobs", 0, 0, self._most_top)
        if top or given.flag("logprobs"):
            self._top = top
        prompt = read_chat(given, processor)
        self._add_prompt("messages", prompt.ids, prompt.params)
        if given.flag("echo"):
            for sequence in self.sequences:
                sequence.echo = prompt.prefill

    def reply(self) -> Json:
        reply, first = super().reply(), self.sequences[0]
        if self._with_prompt_ids:
            reply["prompt_token_ids"] = iter(first.prompt)
        if self._prompt_top is not None:
            reply["prompt_logprobs"] = self._prompt_logprobs(first)
        return reply

    def events(self, sequence: RequestState) -> list[Any]:
        if not self._with_prompt_ids or self._sent:
            return super().events(sequence)
        first, *others = super().events(sequence)
        return [first | {"prompt_token_ids": iter(sequence.prompt)}, *others]

    def _choice(self, sequence: RequestState, text: str) -> Json:
        parts = joined(sequence.parser.parts) if sequence.parser else [Part("content", text)]
        shown = [part for part in parts if part.kind != self._hidden]
        choice = {
            "index": sequence.index,
            "message": _message([Part("content", sequence.echo), *shown]),
            "logprobs": None if self._top is None else self._logprobs(sequence, 0),
            **_ending(sequence),
        }
        if self._with_ids:  # under vLLM's name and SGLang's
            choice |= dict.fromkeys(("token_ids", "response_token_ids"), sequence.tokens)
        if self._with_prompt_ids:
            choice["prompt_token_ids"] = iter(sequence.prompt)
        return choice

    def _deltas(
        self, sequence: RequestState, text: str, first_token: int, *, opening: bool
    ) -> list[Json]:
        index, finish = sequence.index, sequence.finish
        deltas = [_delta(index, {"role": "assistant", "content": sequence.echo})] if opening else []
        if sequence.parser:
            changes = self._new_parts(index, sequence.parser)
        else:
            changes = [{"content": text}] if text else []
        if len(sequence.tokens) > first_token and (self._top is not None or self._with_ids):
            first, *changes = changes or [{"content": ""}]
            logprobs = None if self._top is None else self._logprobs(sequence, first_token)
            ids = {"token_ids": sequence.tokens[first_token:]} if self._with_ids else {}
            deltas.append(_delta(index, first, logprobs) | ids)
        deltas += [_delta(index, each) for each in changes]
        if finish:
            deltas.append(_delta(index, {}) | _ending(sequence))
        return deltas

    def _new_parts(self, index: int, parser: ReplyParser) -> list[Json]:
        if parser.thinking and not self._stream_reasoning:
            return []
        sent, calls = self._parsed.get(index, (0, 0))
        changes: list[Json] = []
        for kind, text in joined(parser.parts[sent:]):
            if kind == "call":
                changes.append({"tool_calls": [_call(text, "") | {"index": calls}]})
                calls += 1
            elif kind == "arguments":
                changes.append(
                    {"tool_calls": [{"index": calls - 1, "function": {"arguments": text}}]}
                )
            elif kind != self._hidden:
                changes.append({"content" if kind == "content" else "reasoning_content": text})
        self._parsed[index] = len(parser.parts), calls
        return changes

    def _logprobs(self, sequence: RequestState, first: int) -> Json:
        positions, top = range(first, len(sequence.tokens)), self._top or 0
        listed = token_logprobs(sequence, positions, top, self._tokenizer, self._names_are_ids)
        return {"content": listed}


def token_logprobs(
    sequence: RequestState,
    positions: range,
    top: int,
    tokenizer: Tokenizer,
    names_are_ids: bool = False,
) -> Iterator[Json]:
    """Lists these generated tokens lazily, each with `top` alternatives."""

    def entry(token: int, logprob: float) -> Json:
        return {
            "token": f"token_id:{token}" if names_are_ids else tokenizer.token_text(token),
            "bytes": list(tokenizer.token_bytes(token)),
            "logprob": finite(logprob),
        }

    for at in positions:
        row = sequence.scores[at]
        others = [*map(entry, row.top_ids[:top], row.top_logprobs)]
        yield entry(sequence.tokens[at], sequence.logprobs[at]) | {"top_logprobs": others}


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def _delta(index: int, delta: Json, logprobs: Json | None = None) -> Json:
    """OpenAI's client does not know `reasoning_content`, and raises if one reads a missing key."""
    return {
        "index": index,
        "delta": {"reasoning_content": None, **delta},
        "logprobs": logprobs,
        "finish_reason": None,
        "matched_stop": None,
    }


def _call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": new_call_id(), "type": "function", "function": function}


def _message(parts: list[Part]) -> Json:
    calls: list[Json] = []
    for kind, text in parts:
        if kind == "call":
            calls.append(_call(text, "") | {"index": len(calls)})
        elif kind == "arguments":
            calls[-1]["function"]["arguments"] += text
    content, reasoning = (
        "".join(text for kind, text in parts if kind == wanted)
        for wanted in ("content", "reasoning")
    )
    return {
        "role": "assistant",
        "content": content if content or not calls else None,
        "reasoning_content": reasoning or None,
        "tool_calls": calls or None,
    }


def _ending(sequence: RequestState) -> Json:
    finish = sequence.finish
    assert finish is not None
    if finish.reason == "stop" and sequence.parser and sequence.parser.calls:
        return {"finish_reason": "tool_calls", "matched_stop": None}
    return {"finish_reason": finish.reason, "matched_stop": finish.matched}
