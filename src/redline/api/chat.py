"""/v1/chat/completions."""

from typing import Any

from redline.api.conversation import read_messages
from redline.api.openai_call import Json, OpenAICall
from redline.engine.fields import Fields
from redline.engine.generation import Generation, finite
from redline.engine.intake import Intake
from redline.spec.errors import RequestError
from redline.spec.sampling import MAX_TOP_LOGPROBS
from redline.spec.settings import Settings

_UNSUPPORTED = {
    "audio": "audio output",
    "chat_template": "a template in the request",
    "input_ids": "replacing the messages with token ids",
    "web_search_options": "searching the web",
}


class ChatCall(OpenAICall):
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Any, intake: Intake, settings: Settings) -> None:
        given = Fields(body)
        super().__init__(given, intake, settings)
        self._tokenizer = intake.need_tokenizer("messages")
        _refuse_tools(given)
        given.refuse(_UNSUPPORTED)
        params = intake.params(given, None)
        scored = given.flag("logprobs")
        top = given.integer("top_logprobs", 0, 0, min(MAX_TOP_LOGPROBS, intake.vocab))
        if top and not scored:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        prompt = intake.text_prompt("messages", _render(given, intake), add_special_tokens=False)
        self._add_prompt("messages", prompt, params, logprobs=scored, top_logprobs=top)

    def _choice(self, generation: Generation, text: str) -> Json:
        finish = generation.finish
        assert finish is not None
        message = {
            "role": "assistant",
            "content": text,
            "reasoning_content": None,
            "tool_calls": None,
        }
        return {
            "index": generation.index,
            "message": message,
            "logprobs": self._logprobs(generation, 0) if generation.sampling.logprobs else None,
            "finish_reason": finish.reason,
            "matched_stop": finish.matched,
        }

    def _deltas(
        self, generation: Generation, text: str, first_token: int, *, opening: bool
    ) -> list[Json]:
        index, finish = generation.index, generation.finish
        deltas = [_delta(index, {"role": "assistant", "content": ""})] if opening else []
        if len(generation.logprobs) > first_token:
            deltas.append(_delta(index, {"content": text}, self._logprobs(generation, first_token)))
        elif text:
            deltas.append(_delta(index, {"content": text}))
        if finish:
            ending = {"finish_reason": finish.reason, "matched_stop": finish.matched}
            deltas.append(_delta(index, {}) | ending)
        return deltas

    def _logprobs(self, generation: Generation, first: int) -> Json:
        content = []
        for at in range(first, len(generation.tokens)):
            row = generation.scores[at] if generation.scores else None
            top = [*map(self._entry, row.top_ids, row.top_logprobs)] if row else []
            entry = self._entry(generation.tokens[at], generation.logprobs[at])
            content.append(entry | {"top_logprobs": top})
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._tokenizer.token_text(token),
            "bytes": list(self._tokenizer.token_bytes(token)),
            "logprob": finite(logprob),
        }


def _delta(index: int, delta: Json, logprobs: Json | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _refuse_tools(given: Fields) -> None:
    for tools, choice in (("tools", "tool_choice"), ("functions", "function_call")):
        if given.get(choice) != "none":
            given.refuse({tools: "calling tools"})
        if given.get(choice) not in (None, "none", "auto"):
            raise RequestError(choice, "calling tools is not supported")


def _render(given: Fields, intake: Intake) -> str:
    messages = read_messages(
        given.get("messages"), intake.template.roles if intake.template else ()
    )
    if intake.template is None:
        raise RequestError(
            "messages",
            "the model has no chat template; start with --chat-template, or use /v1/completions",
        )
    variables = dict(given.object("chat_template_kwargs").values)
    if effort := given.string("reasoning_effort"):
        variables.setdefault("reasoning_effort", effort)
    # As in SGLang, only the assistant's own message is ever continued.
    continued = given.flag("continue_final_message") and messages[-1]["role"] == "assistant"
    return intake.template.render(
        messages,
        add_generation_prompt=given.flag("add_generation_prompt", True),
        continue_final_message=continued,
        variables=variables,
    )
