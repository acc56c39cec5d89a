"""Reads everything in a reply: its text, its tool calls, and each token with its logprobs."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec

from redline.lab.client.reply import NO_TOKENS, Choice, Delta, Reply
from redline.lab.io.redaction import redact_text

STOPPED = "stopped by the client"  # we stopped it on purpose, so it is not a failure
TIMED_OUT = "timed out"
_NEVER = -9999  # OpenAI's API writes a logprob of minus infinity as this
_SPARE_EVENTS = 1024
_MAX_CHARACTERS = 2**20
# "out of range float" is FastAPI's error when it cannot encode a NaN as JSON.
_NAN_ERROR = re.compile(r"(?i)\bnan\b|out of range float")


class Token(NamedTuple):
    name: str  # its text, or its id where the server gives no text
    logprob: float | None = None
    top: tuple[tuple[str, float], ...] = ()  # the top logprobs, the likeliest first

    def logprob_of(self, name: str) -> float | None:
        """Returns the logprob of the token `name` at this position, if it is among the top ones."""
        return next((logprob for each, logprob in self.top if each == name), None)


class Call(NamedTuple):
    name: str
    arguments: str


class Answer(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One finished reply. References and findings store it, so the fields are stored keys."""

    asked: int  # the request's max_tokens
    count: int = 0  # the number of tokens, or of chunks if the server gave no count
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = []
    tokens: list[Token] = []  # every token, or empty if the server left any out
    finish: str | None = None  # the finish reason, or None if we stopped it or it failed
    nan: bool = False
    error: str | None = None

    @property
    def timed_out(self) -> bool:
        return (self.error or "").startswith(TIMED_OUT)

    @property
    def ended(self) -> bool:
        """Whether the model stopped by itself, and not at the length limit."""
        return self.finish not in (None, "length")

    @property
    def scored(self) -> bool:
        """Whether every token has top logprobs, which show how close each choice was."""
        return bool(self.tokens) and all(len(token.top) > 1 for token in self.tokens)

    @property
    def written(self) -> str:
        """The reasoning, text and calls as one string."""
        calls = "".join(f" {call.name}({call.arguments})" for call in self.calls)
        return self.reasoning + self.text + calls


class _Entry(msgspec.Struct, gc=False):
    token: str | None = None
    logprob: float | None = None
    top_logprobs: "list[_Entry] | None" = None


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallPart(msgspec.Struct, gc=False):
    index: int | None = None
    function: _Function | None = None


class _Message(Delta):
    tool_calls: list[_CallPart] | None = None


class _Choice(Choice):
    delta: _Message | None = None
    message: _Message | None = None
    logprobs: _Logprobs | None = None


class _Rated(msgspec.Struct, array_like=True, gc=False):
    logprob: float | None
    id: int


class _Meta(msgspec.Struct, gc=False):
    completion_tokens: int | None = None
    output_token_logprobs: list[_Rated] | None = None
    output_top_logprobs: list[list[_Rated] | None] | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    meta_info: _Meta | None = None


_decode = msgspec.json.Decoder(_Event, strict=False).decode  # reads "NaN" as a number


class Transcript(Reply):
    """A `Reply` that keeps every token and logprob, and so takes none of the fast paths.

    It calls `on_tokens` after each read that adds tokens. `answer` gives the final result.
    """

    def __init__(self, asked: int, on_tokens: Callable[["Transcript"], None] | None = None) -> None:
        super().__init__()
        self._asked = asked
        self._on_tokens = on_tokens
        self._events = self._characters = 0
        self._native = self._nan = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, Call] = {}
        self._scored: list[Token] = []

    @property
    def length(self) -> int:
        return max(self.tokens, self.progress, len(self._scored))

    def feed(self, data: bytes, now: float) -> None:
        before = self.length
        self._feed_lines(data, now)
        if self._events > 4 * self._asked + _SPARE_EVENTS or self._characters > _MAX_CHARACTERS:
            self.fail(f"the reply ran far past its limit of {self._asked:,} tokens")
        if self._on_tokens and self.length > before:
            self._on_tokens(self)

    def close(self, now: float) -> None:
        super().close(now)
        if self._on_tokens and self.length:  # a reply that was not streamed is read only now
            self._on_tokens(self)

    def answer(self, secrets: Sequence[str] = ()) -> Answer:
        error = None if self.error in (STOPPED, NO_TOKENS) else self.error
        tokens = self._scored or [Token(str(each)) for each in self.ids]
        # The list may lack the EOS token. If more are missing, as when SGLang's tool parser holds
        # tokens back, positions cannot be compared, so drop it.
        if self.tokens and not 0 <= self.tokens - len(tokens) <= 1:
            tokens = []
        text = self.text if self._native else "".join(self._content)
        answer = Answer(
            asked=self._asked,
            count=self.length,
            text=text,
            reasoning="".join(self._reasoning),
            calls=list(self._calls.values()),
            tokens=tokens,
            finish=None if error or self.error == STOPPED else self._reason or "length",
            nan=self._nan or bool(_NAN_ERROR.search(error or "")),
            error=error and redact_text(error, secrets),
        )
        return _without(secrets, answer) if secrets else answer

    def _parse(self, data: bytes) -> Any:
        try:
            event = _decode(data)
        except msgspec.ValidationError:
            raise
        except ValueError:  # a corrupt server can send a bare NaN or a broken character
            loose = json.loads(data.decode(errors="replace"), parse_constant=str)
            data = json.dumps(loose, ensure_ascii=False).encode(errors="replace")
            event = _decode(data)
        self._events += 1
        if event.choices is None and event.meta_info:
            self._take_meta(event.meta_info)
        for choice in (event.choices or ())[:1]:
            self._take_choice(choice)
        return super()._parse(data)

    def _take_meta(self, meta: _Meta) -> None:
        self._native = True
        rows = list(zip_longest(meta.output_token_logprobs or (), meta.output_top_logprobs or ()))
        if len(rows) == meta.completion_tokens:  # the event repeats all earlier ones
            rows = rows[len(self._scored) :]
        for chosen, top in rows:
            if chosen:
                self._add(
                    str(chosen.id), chosen.logprob, ((str(e.id), e.logprob) for e in top or ())
                )

    def _take_choice(self, choice: _Choice) -> None:
        message = choice.delta or choice.message or _Message(choice.text)
        content, reasoning = message.content, message.reasoning_content or message.reasoning
        for pieces, piece in (self._content, content), (self._reasoning, reasoning):
            if piece:
                pieces.append(piece)
                self._characters += len(piece)
        for part in message.tool_calls or ():
            self._take_call(part)
        if scores := choice.logprobs:
            for entry in scores.content or ():
                alternatives = (
                    (each.token or "", each.logprob) for each in entry.top_logprobs or ()
                )
                self._add(entry.token or "", entry.logprob, alternatives)
            columns = scores.tokens, scores.token_logprobs, scores.top_logprobs
            for name, logprob, top in zip_longest(*(column or () for column in columns)):
                if isinstance(name, str):
                    self._add(name, logprob, iter((top or {}).items()))  # type: ignore

    def _take_call(self, part: _CallPart) -> None:
        function = part.function or _Function()
        index = len(self._calls) - (not function.name) if part.index is None else part.index
        name, arguments = self._calls.get(index, ("", ""))
        more = function.arguments or ""
        more = more if isinstance(more, str) else json.dumps(more)
        self._characters += len(more)
        self._calls[index] = Call(name or function.name or "", arguments + more)

    def _add(
        self, name: str, logprob: float | None, alternatives: Iterator[tuple[str, float | None]]
    ) -> None:
        top = [
            (each, value)
            for each, given in alternatives
            if (value := self._number(given)) is not None
        ]
        top.sort(key=lambda pair: (-pair[1], pair[0]))
        self._scored.append(Token(name, self._number(logprob), tuple(top)))

    def _number(self, logprob: float | None) -> float | None:
        """Returns the logprob, or None for minus infinity.

        NaN also sets the answer's `nan` flag.
        """
        if logprob is None or _NEVER < logprob < math.inf:
            return logprob
        self._nan |= not logprob <= _NEVER
        return None


def _without(secrets: Sequence[str], answer: Answer) -> Answer:
    """Hides secrets in an answer.

    This happens on reading and not on saving, so that a saved answer still equals a new one.
    """

    def hidden(text: str) -> str:
        return redact_text(text, secrets)

    names = "\n".join({name for token in answer.tokens for name, _ in (token[:2], *token.top)})
    everything = answer.written + names
    if not any(secret in everything and hidden(secret) != secret for secret in secrets):
        return answer
    return msgspec.structs.replace(
        answer,
        text=hidden(answer.text),
        reasoning=hidden(answer.reasoning),
        calls=[Call(*map(hidden, call)) for call in answer.calls],
        tokens=[
            Token(hidden(name), logprob, tuple((hidden(each), value) for each, value in top))
            for name, logprob, top in answer.tokens
        ],
    )
