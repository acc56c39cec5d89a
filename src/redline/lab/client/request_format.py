"""Conversations to send, and how a turn becomes the JSON body that one server accepts."""

from typing import Any, NamedTuple

import msgspec

from redline.lab.client.target import Api

ROUTES: dict[Api, str] = {
    "generate": "/generate",
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
}

# OpenAI's routes take these at the top of the body, but /generate only inside `sampling_params`.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "stop", "ignore_eos", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)

Prompt = str | list[int] | list[dict[str, Any]]  # text, token ids or messages


class Block(NamedTuple):
    """Random tokens that the sender makes from `key`. Prompts share a prefix by sharing keys."""

    key: str
    tokens: int


class Turn(msgspec.Struct, frozen=True):
    prompt: Prompt  # only what this turn adds to the conversation
    prompt_tokens: int  # as the client counts them; with `kept`, those of the whole prompt
    max_tokens: int
    wait: float = 0.0  # seconds before it is sent
    blocks: list[Block] = []  # these stand for `prompt` if the job has a `Speller`
    # If this is set, the turn replaces the history. Its blocks follow so many of those that made up
    # the last such turn's prompt.
    kept: int | None = None
    subagents: list["Conversation"] = []  # these run together, and end before the wait begins

    @property
    def requests(self) -> int:
        return 1 + sum(turn.requests for each in self.subagents for turn in each.turns)


class Conversation(msgspec.Struct, frozen=True):
    """One user's turns. Each is sent after the previous reply, together with the history."""

    turns: list[Turn]
    arrival: float = 0.0  # seconds after the start of the run
    fields: dict[str, Any] = {}  # extra body fields for this conversation only
    routing_key: str | None = None


class RequestFormat(msgspec.Struct, frozen=True, kw_only=True):
    """How to address one server: its route, its headers and the body fields that it accepts.

    The handshake finds it before a run. It is then pickled and sent to each sender process.
    """

    base_url: str
    api: Api
    model: str | None = None
    headers: dict[str, str] = {}
    stream: bool = True
    ignore_eos: bool = True
    fields: dict[str, Any] = {}  # added to every body
    refused: frozenset[str] = frozenset()  # optional fields that this server does not take

    def body(self, prompt: Prompt, max_tokens: int, fields: dict[str, Any]) -> dict[str, Any]:
        """Builds a greedy request. The user's extra fields override ours, except for `stream`."""
        extra = self.fields | fields
        sampling: dict[str, Any] = {"temperature": 0.0}
        if self.ignore_eos:
            sampling["ignore_eos"] = True
        if self.api == "generate":
            sampling |= {name: extra.pop(name) for name in _SAMPLING if name in extra}
            # The user's parameters are merged in, so that adding one does not drop the length.
            sampling |= {"max_new_tokens": max_tokens, **extra.get("sampling_params", {})}
            kind = "text" if isinstance(prompt, str) else "input_ids"
            return {kind: prompt, **extra, "sampling_params": sampling, "stream": self.stream}

        body = {"model": self.model, "max_tokens": max_tokens, **sampling}
        if self.api == "chat":  # some servers read only max_tokens, and others only this
            body |= {"messages": _messages(prompt), "max_completion_tokens": max_tokens}
        else:
            body["prompt"] = prompt
        if self.stream:
            options = ("include_usage", "continuous_usage_stats")
            body["stream_options"] = {name: True for name in options if name not in self.refused}
        body = {name: value for name, value in body.items() if name not in self.refused}
        return body | extra | {"stream": self.stream}


def continued(api: Api, earlier: Prompt, text: str, ids: list[int], added: Prompt) -> Prompt:
    """Returns the next turn's whole prompt: `earlier`, its reply as text or ids, and `added`."""
    if api == "chat":
        return [*_messages(earlier), {"role": "assistant", "content": text}, *_messages(added)]
    if isinstance(earlier, str):
        return f"{earlier}{text}{added}"
    joined: list[Any] = [*earlier, *ids, *added]
    return joined


def _messages(prompt: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
