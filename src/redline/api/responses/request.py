"""Rewords a request to the Responses API as one to chat, and builds its prompt there."""

import re
from bisect import bisect_left
from typing import Any

from redline.api.responses.history import History
from redline.api.responses.items import input_items
from redline.api.responses.store import ResponseStore
from redline.api.responses.tools import ToolSet
from redline.engine.frontend import fields
from redline.engine.frontend.field_table import CHAT_OPTIONS, check_fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.chat_prompt import ChatPrompt, read_chat
from redline.engine.frontend.openai.content import paragraphs
from redline.spec.errors import ContextLengthError, RequestError

# These names work on other routes, where they mean something else.
_REFUSED = {"prompt": "a saved prompt", "context_management": "compaction on the server"}
_KEEPS_REASONING = {"auto": None, "current_turn": False, "all_turns": True}
# For a template that does not read `verbosity`.
_VERBOSITY = {"low": "Keep your answers short.", "medium": "", "high": "Answer in full detail."}
_TRUNCATES = {"auto": True, "disabled": False}
_ROOM_FOR_REPLY = 1 / 8  # the share of the context that truncation frees, if the reply may need it
_ENTRY = re.compile(r"(messages|tools)\[(\d+)\]")


class ResponsesRequest:
    """One request as chat would take it. `ResponsesCall` reads it, and keeps only small parts."""

    def __init__(self, given: Fields, processor: InputProcessor, store: ResponseStore) -> None:
        given.refuse(_REFUSED)
        if given.get("messages") is not None:  # the error below would be about `input`
            raise RequestError("body", "has messages, which belong in /v1/chat/completions")
        check_fields(given, "responses")
        self._processor = processor
        given.integer("max_output_tokens", 0, 0, 2**63 - 1)  # checked here, under its own name
        self.truncates = _word(given, "truncation", _TRUNCATES, "disabled")
        self.prewarms = given.object("prompt_cache_options").flag("prewarm")
        self.items = input_items(given, processor.api_key, store)
        if self.items and self.items[-1].value.get("type") == "compaction_trigger":
            raise RequestError(self.items[-1].field, "compaction on the server is not supported")

        self.tools = ToolSet(given)
        history = History(self.tools)
        verbosity = _word(given.object("text"), "verbosity", _VERBOSITY, "medium")
        reads_verbosity = "verbosity" in processor.traits.variables
        instructions = paragraphs(given.get("instructions"), "" if reads_verbosity else verbosity)
        if instructions:
            history.add("instructions", {"role": "system", "content": instructions})
        for item in self.items:
            history.add(item.field, item.value)
        offers = self.tools.offers
        self._fields = {"messages": history.fields, "tools": [offer.field for offer in offers]}
        self._grammars = {each.function["name"]: each.grammar for each in offers if each.grammar}

        reworded = {
            "messages": history.messages(),
            "tools": [{"type": "function", "function": offer.function} for offer in offers],
            "tool_choice": self.tools.choice(given),
            "parallel_tool_calls": given.get("parallel_tool_calls"),
            "max_new_tokens": 0 if self.prewarms else given.get("max_output_tokens"),
            "response_format": history.updates.get("format") or given.object("text").get("format"),
            "verbosity": given.object("text").get("verbosity") if reads_verbosity else None,
            **_reasoning(given, history.updates.get("effort")),
        }
        self.chat = given.only(CHAT_OPTIONS).with_values(fields.without_nulls(reworded))

    def prompt(self) -> ChatPrompt:
        try:
            return self._truncated() if self.truncates else self._read(self.chat)
        except RequestError as error:
            if not (entry := _ENTRY.match(error.field)):
                raise
            own = self._fields[entry[1]][int(entry[2])]
            raise RequestError(own + error.field[entry.end() :], error.problem) from None

    def _read(self, chat: Fields) -> ChatPrompt:
        return read_chat(chat, self._processor, self._grammars)

    def _truncated(self) -> ChatPrompt:
        """Drops the oldest messages until the prompt leaves room for a reply.

        The number dropped is one of a fixed series, so that the next turns start with the same
        message, and hit the prefix cache.
        """
        messages, limit = self.chat.get("messages"), self._processor.max_length
        counts = [0]
        while counts[-1] < len(messages):
            counts.append(counts[-1] + counts[-1] // 4 + 1)

        def without(count: int) -> ChatPrompt:
            return self._read(self.chat.with_values({"messages": _newest(messages, count)}))

        def if_it_fits(count: int) -> ChatPrompt | None:
            try:
                prompt = without(count)
            except ContextLengthError:
                return None
            room = min(prompt.params.sampling.max_new_tokens, limit * _ROOM_FOR_REPLY)
            return prompt if len(prompt.ids) + room <= limit else None

        if whole := if_it_fits(0):
            return whole
        first = bisect_left(counts, True, 1, len(counts) - 1, key=lambda n: bool(if_it_fits(n)))
        return without(counts[min(first, len(counts) - 1)])


def _newest(messages: list[Json], dropped: int) -> list[Json]:
    """The opening system messages and the user's last one stay. Results go with their calls."""
    roles = [message["role"] for message in messages]
    opening = next((at for at, r in enumerate(roles) if r not in ("system", "developer")), 0)
    asked = max((at for at, role in enumerate(roles) if role == "user"), default=None)
    starts = [at for at, role in enumerate(roles) if role != "tool"] or [0]
    first = starts[min(bisect_left(starts, opening + dropped), len(starts) - 1)] if dropped else 0
    return [each for at, each in enumerate(messages) if at < opening or at == asked or at >= first]


def _reasoning(given: Fields, updated_effort: Any) -> Json:
    if isinstance(given.get("reasoning"), bool):  # chat takes this for a switch
        return {}
    section = given.object("reasoning")
    if section.string("mode", "standard") != "standard":
        raise fields.mismatch(section.path("mode"), "standard", section.get("mode"))
    return {
        "reasoning": {**section.values, "effort": updated_effort or section.get("effort")},
        "preserve_thinking": _word(section, "context", _KEEPS_REASONING, "auto"),
    }


def _word(given: Fields, name: str, meanings: dict[str, Any], default: str) -> Any:
    if (word := given.string(name, default)) not in meanings:
        raise fields.mismatch(given.path(name), f"one of {', '.join(meanings)}", word)
    return meanings[word]
