"""One request to /v1/responses, from its body to its reply and its entry in the store."""

import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import msgspec

from redline.api.responses.output import Output, OutputOptions
from redline.api.responses.request import ResponsesRequest
from redline.api.responses.store import ResponseStore, StoredResponse
from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.input_processor import InputProcessor, model_name, rid_or
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.chat import token_logprobs
from redline.engine.frontend.reasoning import hides_reasoning
from redline.engine.frontend.request_state import Call, RequestState
from redline.spec.errors import RequestError
from redline.spec.sampling import Sampling
from redline.spec.settings.table import Settings
from redline.text.reply_parser import joined
from redline.text.template_traits import EFFORTS
from redline.text.tokenizer import Tokenizer

LOGPROBS = "message.output_text.logprobs"
_PACKED_REASONING = "reasoning.encrypted_content"
_MAX_INCLUDES = 64  # the other values concern tools that are left out
_ITEM_BYTES = 48  # what Python needs for an encoded item, beside its JSON

_encode = msgspec.json.encode


class ResponsesCall(Call):
    """One request to /v1/responses. It runs as a chat request, and is answered in items.

    The route asks for `events` as tokens arrive, or for `reply` at the end. The response is stored
    before the client learns that it has ended, so the next request can name it at once.
    """

    def __init__(
        self, body: Any, processor: InputProcessor, settings: Settings, store: ResponseStore
    ) -> None:
        given = Fields(body)
        request = ResponsesRequest(given, processor, store)
        self.stream = given.flag("stream")
        # The id opens the stored response, so a client's `rid` does not replace it.
        self._id = f"resp_{uuid.uuid4().hex}"
        rid = rid_or(given, self._id)
        included = fields.sequence("include", given.get("include") or [], _MAX_INCLUDES)
        top = given.integer("top_logprobs", 0, 0, processor.max_top_logprobs)
        scored = bool(top) or LOGPROBS in included

        ids, params, _ = request.prompt()
        if scored and params.rules.form and params.rules.form.tools:
            problem = "logprobs cannot be given together with tools here; chat can give both"
            raise RequestError("top_logprobs" if top else "include", problem)
        # `max_output_tokens` is only an upper bound, so it shrinks to fit the context.
        self.sequences = processor.sequences(
            [rid], 0, "input", ids, params.shrinkable(), logprobs=scored, top_logprobs=top
        )
        [sequence] = self.sequences
        logprobs = _AnswerLogprobs(sequence, processor.need_tokenizer("input"))
        reasoning = request.chat.object("reasoning")
        summary = reasoning.get(reasoning.spelling("summary", "generate_summary"))
        self._output = Output(
            OutputOptions(
                targets=request.tools.targets(),
                hides_reasoning=hides_reasoning(given),
                summarizes=summary not in (None, "none"),
                # The AI SDK drops reasoning that it can neither send nor name.
                packs_reasoning=_PACKED_REASONING in included or not given.flag("store", True),
                logprobs=logprobs.entries,
            )
        )
        echo = _echo(given, request, params.sampling, settings) | {"id": self._id}
        self._echo = {name: _encode(value) for name, value in echo.items()}
        self._store, self._api_key = store if echo["store"] else None, processor.api_key
        self._inputs = tuple(item.encoded() for item in request.items) if self._store else ()
        held = (*self._echo.values(), *self._inputs)
        hash(held)  # each value caches its hash, so the store need not compute it on the event loop
        sequence.call_bytes = sum(_ITEM_BYTES + len(each) for each in held)
        self._prewarms = request.prewarms
        self._numbers = count()
        self._begun = self._ended = False
        self._sent = 0  # how many parts the output has been given

    def events(self, sequence: RequestState) -> list[Any]:
        if self._ended:
            return []
        events = self._begin()
        response = self._advance(sequence)
        events += self._output.take_events()
        if response:
            events.append({"type": f"response.{response['status']}", "response": response})
        return self._numbered(events)

    def waiting_events(self) -> list[Any]:
        """Codex gives up on a stream without events, whatever other bytes it has."""
        return [] if self._ended else self._numbered(self._begin() or [self._progress()])

    def error_events(self, error: Any) -> list[Any]:
        """OpenAI's client raises on the first of the two events, and Codex reads the second."""
        problem = error["error"]
        code = "invalid_prompt" if problem["type"] == "invalid_request_error" else "server_error"
        cause = {"code": code, "message": problem["message"], "param": problem["param"]}
        failed = self._response({"status": "failed", "error": cause})
        events = [
            {"type": "error", **cause, "error": problem | cause},
            {"type": "response.failed", "response": failed},
        ]
        return self._numbered([*self._begin(), *events])

    def reply(self) -> Json | None:
        return self._advance(self.sequences[0])

    def _advance(self, sequence: RequestState) -> Json | None:
        """Gives the output what is new. Returns the response once the sequence has ended."""
        parts = sequence.parts_from(self._sent)
        self._sent += len(parts)
        broken = sequence.parser.broken_calls if sequence.parser else set()
        for part in joined(parts):
            self._output.add(part, broken)
        if not (finish := sequence.finish):
            return None
        self._ended = True
        # An incomplete response ends an agent's task. Given a call whose arguments do not parse,
        # the agent instead tells the model, which tries again.
        cut = finish.reason != "stop" and not finish.unreadable_call
        self._output.finish(broken, cut=cut)
        ending: Json = {"usage": _usage(sequence)}
        if not (cut or self._output.dropped_call) or (self._prewarms and finish.reason == "length"):
            ending |= {"status": "completed", "completed_at": int(time.time())}
        else:  # the API has no reason for an abort
            reason = "max_output_tokens" if finish.reason == "length" else None
            ending |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        if self._store:
            own = {name: _encode(value) for name, value in (_UNENDED | ending).items()}
            outputs = {item["id"]: _encode_without_logprobs(item) for item in self._output.items}
            stored = StoredResponse(self._echo | own, self._inputs, outputs)
            self._store.put(self._api_key, self._id, stored)
        return self._response(ending) | {"output": self._output.items}

    def _begin(self) -> list[Json]:
        if self._begun:
            return []
        self._begun = True
        return [self._progress() | {"type": "response.created"}, self._progress()]

    def _progress(self) -> Json:
        return {"type": "response.in_progress", "response": self._response({})}

    def _response(self, ending: Json) -> Json:
        echo = {name: msgspec.Raw(value) for name, value in self._echo.items()}
        return {**echo, **_UNENDED, **ending, "output": []}

    def _numbered(self, events: list[Json]) -> list[Json]:
        for event in events:
            event["sequence_number"] = next(self._numbers)
        return events


_UNENDED = {
    "status": "in_progress",
    **dict.fromkeys(("error", "incomplete_details", "completed_at", "usage")),
}
# A lazy list, which only logprobs are, is encoded as an empty one.
_encode_without_logprobs = msgspec.json.Encoder(enc_hook=lambda lazy: []).encode


class _AnswerLogprobs:
    """Lists the tokens between the reasoning and the stop token, anew each time it is encoded."""

    def __init__(self, sequence: RequestState, tokenizer: Tokenizer) -> None:
        self._sequence, self._tokenizer = sequence, tokenizer
        self._streamed = 0  # the position up to which deltas have had them

    def entries(self, whole: bool) -> Iterable[Json]:
        if not self._sequence.sampling.logprobs:
            return []
        if whole:
            return self
        first, self._streamed = self._streamed, self._end()
        return self._between(first, self._streamed)

    def __iter__(self) -> Iterator[Json]:
        return self._between(0, self._end())

    def _end(self) -> int:
        finish = self._sequence.finish
        return len(self._sequence.tokens) - bool(finish and isinstance(finish.matched, int))

    def _between(self, first: int, end: int) -> Iterator[Json]:
        sequence = self._sequence
        positions = range(max(first, sequence.reasoning_tokens), end)
        return token_logprobs(sequence, positions, sequence.sampling.top_logprobs, self._tokenizer)


def _echo(given: Fields, request: ResponsesRequest, sampling: Sampling, settings: Settings) -> Json:
    """The fields of a response that repeat its request. Clients check them against their types."""
    reasoning = request.chat.object("reasoning")
    effort = reasoning.get("effort")
    text = given.object("text")
    return {
        "object": "response",
        "created_at": int(time.time()),
        "model": model_name(given, settings.served_model_name),
        "instructions": given.get("instructions"),
        "tools": request.tools.echo,
        "tool_choice": given.get("tool_choice") or "auto",
        "parallel_tool_calls": given.flag("parallel_tool_calls", True),
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_logprobs": given.get("top_logprobs") or 0,
        "text": {
            "format": text.get("format") or {"type": "text"},
            "verbosity": text.get("verbosity") or "medium",
        },
        "reasoning": {
            "effort": effort if effort in ("none", *EFFORTS) else None,
            "summary": None if reasoning.get("summary") == "none" else reasoning.get("summary"),
        },
        "truncation": "auto" if request.truncates else "disabled",
        "store": given.flag("store", True),
        "background": False,
        "service_tier": "default",
        "metadata": given.get("metadata") or {},
        **{name: given.get(name) for name in _REPEATED},
    }


_REPEATED = (
    *("previous_response_id", "max_output_tokens", "max_tool_calls"),
    *("prompt_cache_key", "safety_identifier", "user"),
)


def _usage(sequence: RequestState) -> Json:
    return {
        "input_tokens": len(sequence.prompt),
        "input_tokens_details": {"cached_tokens": sequence.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(sequence.tokens),
        "output_tokens_details": {"reasoning_tokens": sequence.reasoning_tokens},
        "total_tokens": len(sequence.prompt) + len(sequence.tokens),
    }
