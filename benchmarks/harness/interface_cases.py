"""The requests of `benchmarks.interfaces`: one conversation, through every interface."""

import random
from collections.abc import Callable
from typing import Literal, NamedTuple

import httpx

from benchmarks.harness.conversation import Conversation, Json
from benchmarks.harness.vocabulary import FIRST_WORD
from benchmarks.images import screenshot

GENERATE, CHAT = "/generate", "/v1/chat/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
IMAGE_MARKS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
MARKS = (*IMAGE_MARKS, "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>")
# It has the marks of Qwen3.5, so the server parses replies and writes grammars as for that model.
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}\
{{ message.content }}{% for call in message.tool_calls or [] %}\
<tool_call><function={{ call.function.name }}>{{ call.function.arguments | tojson }}\
{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>
"""

_TOOLS, _TURN_CHARACTERS, _SOURCE_TOKENS = 40, 4000, 200_000
_NOT_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
_RECORD = {
    "id": {"type": "integer", "minimum": 0, "maximum": 9999},
    "kind": {"enum": ["file", "folder", "link"]},
    "note": {"type": "string", "maxLength": 200},
}
# A random model must not be able to end the reply.
_RECORDS = {
    "type": "array",
    "minItems": 1000,
    "items": {
        "type": "object",
        "properties": _RECORD,
        "required": [*_RECORD],
        "additionalProperties": False,
    },
}


class Prompt:
    """A conversation of random words, with 40 tools or none, in about so many tokens.

    It is longer where the tools alone are. `ids` are those that chat makes of it.
    """

    def __init__(self, client: httpx.Client, vocab: int, tokens: int, *, tools: bool) -> None:
        def post(route: str, body: Json) -> Json:
            return client.post(route, json=body).raise_for_status().json()

        words = random.Random(0).choices(range(FIRST_WORD, vocab - len(MARKS)), k=_SOURCE_TOKENS)
        source = post("/detokenize", {"tokens": words})["text"]
        self.talk = talk = Conversation(source, system=100, task=300, tools=_TOOLS * tools)
        per_turn = _TURN_CHARACTERS * _SOURCE_TOKENS // len(source)
        while (turns := (tokens - post("/tokenize", talk.chat())["count"]) // per_turn) > 0:
            for _ in range(max(turns // 2, 1)):
                talk.add_turn(_TURN_CHARACTERS)
        self.ids: list[int] = post("/tokenize", talk.chat())["tokens"]
        self.text = post("/detokenize", {"tokens": self.ids, "skip_special_tokens": False})["text"]
        # Plain words stand for the image, since attention takes longer with its tokens.
        self.image_ids = (self.ids + words)[: post("/tokenize", _image(self))["count"]]


class Case(NamedTuple):
    route: str  # `Engine` takes the same fields as this route
    body: Callable[[Prompt], Json]
    tools: bool = False
    drafts_fit: bool = True  # false if its grammar forbids most random drafts
    through: Literal["server", "engine"] = "server"
    image: bool = False

    @property
    def baseline(self) -> str:
        """The case that sends as many tokens to /generate, as ids."""
        return "ids-tools" if self.tools else "ids-image" if self.image else "ids"


def with_limit(route: str, body: Json, tokens: int) -> Json:
    """The body of a stream that has exactly so many tokens, and ends by saying so."""
    if route == GENERATE:
        sampling = {"max_new_tokens": tokens, "ignore_eos": True}
        return body | {"sampling_params": sampling, "stream": True}
    limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
    usage = {"stream_options": {"include_usage": True}} if route == CHAT else {}
    return body | usage | {limit: tokens, "ignore_eos": True, "stream": True}


def _ids(prompt: Prompt) -> Json:
    return {"input_ids": prompt.ids}


def _scored_ids(prompt: Prompt) -> Json:
    return _ids(prompt) | {"return_logprob": True, "top_logprobs_num": 5}


def _chat(**fields: object) -> Callable[[Prompt], Json]:
    return lambda prompt: prompt.talk.chat() | fields


def _strict(prompt: Prompt) -> Json:
    body = prompt.talk.chat()
    tools = [each | {"function": each["function"] | {"strict": True}} for each in body["tools"]]
    return body | {"tools": tools}


def _call(prompt: Prompt) -> Json:
    """The reply is one long argument, as when an agent writes a file."""
    return _strict(prompt) | _NOT_THINKING | {"tool_choice": "required"}


def _image(prompt: Prompt) -> Json:
    """The image is added to the last message, so the text before it stays cached."""
    *earlier, last = prompt.talk.chat()["messages"]
    image = {"type": "image_url", "image_url": {"url": screenshot(1280, 720, random.Random(0))}}
    text = {"type": "text", "text": last["content"]}
    return {"messages": [*earlier, last | {"content": [text, image]}]}


def _json(prompt: Prompt) -> Json:
    wanted = {"type": "json_schema", "json_schema": {"name": "records", "schema": _RECORDS}}
    return prompt.talk.chat() | _NOT_THINKING | {"response_format": wanted}


CASES = {
    "ids": Case(GENERATE, _ids),
    "text": Case(GENERATE, lambda prompt: {"text": prompt.text}),
    "ids-logprobs": Case(GENERATE, _scored_ids),
    "chat": Case(CHAT, _chat()),
    "chat-logprobs": Case(CHAT, _chat(logprobs=True, top_logprobs=20)),
    "chat-json": Case(CHAT, _json, drafts_fit=False),
    "ids-image": Case(GENERATE, lambda prompt: {"input_ids": prompt.image_ids}, image=True),
    "chat-image": Case(CHAT, _image, image=True),
    "ids-tools": Case(GENERATE, _ids, tools=True),
    "chat-tools": Case(CHAT, _chat(), tools=True),
    "chat-strict": Case(CHAT, _strict, tools=True),
    "chat-call": Case(CHAT, _call, tools=True, drafts_fit=False),
    "messages": Case(MESSAGES, lambda prompt: prompt.talk.anthropic(), tools=True),
    "responses": Case(RESPONSES, lambda prompt: prompt.talk.responses(), tools=True),
    "engine-ids": Case(GENERATE, _ids, through="engine"),
    "engine-logprobs": Case(GENERATE, _scored_ids, through="engine"),
    "engine-chat": Case(CHAT, _chat(), through="engine"),
    "engine-json": Case(CHAT, _json, drafts_fit=False, through="engine"),
}
