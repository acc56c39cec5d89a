"""Parses one reply as it arrives: when its tokens came, how many, and whether it was complete."""

import re
from array import array
from typing import Annotated, Any

import msgspec

from redline.lab.client.sse import split_lines

NO_TOKENS = "the reply held no tokens"
_MAX_EVENT_BYTES = 64 * 2**20
_MAX_MESSAGE = 500
_SSE_FIELDS = (b":", b"event:", b"id:", b"retry:")
# Generated text cannot match this key, because its quotes would be escaped inside a JSON string.
_COUNT_KEY = b'"completion_tokens":'
_COUNT_TO_END = re.compile(rb'"completion_tokens": ?(\d{1,9})\b.*\}\r?\n\r?\n').fullmatch

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Details(msgspec.Struct, gc=False):
    cached_tokens: _Count | None = None


class _Usage(msgspec.Struct, gc=False):
    """OpenAI's `usage` and SGLang's `meta_info`."""

    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    cached_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    finish_reason: Any = None


class Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Any = None


class Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: Delta | None = None
    message: Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: Any = None


class _Event(msgspec.Struct, gc=False):
    choices: list[Choice] | None = None
    usage: _Usage | None = None
    text: str | None = None
    output_ids: list[int] | None = None
    meta_info: _Usage | None = None
    error: Any = None
    object: str | None = None
    message: Any = None


class _PlainDelta(msgspec.Struct, gc=False):
    content: str
    reasoning_content: None = None
    reasoning: None = None


class _PlainChoice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _PlainDelta | None = None
    token_ids: None = None
    finish_reason: None = None


class _PlainEvent(msgspec.Struct, gc=False):
    """An OpenAI chunk that only adds text. Decoding fails for any other kind of event."""

    choices: tuple[_PlainChoice]
    usage: _Usage | None = None
    error: None = None


_decode = msgspec.json.Decoder(_Event).decode
_decode_plain = msgspec.json.Decoder(_PlainEvent).decode


class Reply:
    """The state of one reply, in OpenAI's format or that of SGLang's /generate.

    An `Exchange` feeds it the body's bytes, which may be server-sent events or one JSON document.
    Once `done` is set, `error` is None only if the reply was complete and held a token. `feed` runs
    for every chunk of a benchmark, so its two fast paths set what the client costs.
    """

    __slots__ = (
        *("arrivals", "counts", "progress", "tokens", "usage", "ids", "ended", "error", "done"),
        *("_arrived", "_counted", "_pieces", "_finished", "_cumulative", "_last"),
        *("_text_repeats", "_rest", "_partial", "_plain", "_reason"),
    )

    def __init__(self) -> None:
        # For each socket read that brought tokens, these hold its time and `progress` at that time.
        self.arrivals = array("d")
        self.counts = array("d")
        self.progress = 0  # tokens so far if every chunk carried a count, or else chunks
        self.tokens = 0  # the server's latest count
        self.usage = _Usage()
        self.ids: list[int] = []
        self.ended = 0.0  # when the last event came
        self.error: str | None = None
        self.done = False  # nothing more is needed from the connection
        self._arrived: float | None = None
        self._counted = True
        self._pieces: list[str] = []
        self._finished = False
        self._reason: str | None = None  # the server's finish reason
        self._text_repeats = False
        self._cumulative = False  # each event repeats all output so far, as /generate's do
        self._last: bytes | None = None  # the latest cumulative read, not yet fully decoded
        self._rest = bytearray()  # the start of an unfinished line
        self._partial = b""  # the start of an event that spans several lines
        self._plain = bytearray()  # body lines that are not SSE, such as a JSON reply

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def cached_tokens(self) -> int | None:
        details = self.usage.prompt_tokens_details
        return details.cached_tokens if details else self.usage.cached_tokens

    def feed(self, data: bytes, now: float) -> None:
        # Two fast paths handle nearly every chunk of a run: a whole cumulative event, and a whole
        # OpenAI chunk of text.
        if not (self._rest or self._partial or self.done) and data[:6] == b"data: ":
            if self._cumulative:
                # Read only the count. Decoding every cumulative event would take time quadratic in
                # the reply's length.
                if match := _COUNT_TO_END(data, data.rfind(_COUNT_KEY)):
                    self._last, self.ended = data, now
                    if (count := int(match[1])) > self.tokens:
                        self._arrive(count, now)
                    return
            elif data[-2:] == b"\n\n" and self._take_plain_chunk(data[6:], now):
                return
        self._feed_lines(data, now)

    def _take_plain_chunk(self, data: bytes, now: float) -> bool:
        """Takes one OpenAI event that only adds text. For any other, returns False at once."""
        try:
            event = _decode_plain(data)
        except (ValueError, RecursionError):
            return False
        [choice] = event.choices
        if not (text := choice.delta.content if choice.delta else choice.text):
            return False
        self._pieces.append(text)
        self.ended = now
        if usage := event.usage:
            self.usage = usage
        self._arrive((usage and usage.completion_tokens) or 0, now)
        return True

    def _feed_lines(self, data: bytes, now: float) -> None:
        for line in split_lines(self._rest, data):
            if self.done:
                return
            if line.startswith(b"data:"):
                self._take(line[5:], now)
            elif line or self._partial:
                self._take_other(line)
        self._bound(len(self._rest))

    def close(self, now: float) -> None:
        """Ends the reply, after the HTTP body has ended normally."""
        if self._rest and not self.done:
            self.feed(b"\n", now)
        if self._plain and not self.done and not self.arrivals:
            self._partial, self._finished = b"", True
            self._take(bytes(self._plain), now)
            if self._partial:
                self.fail(f"the reply is not JSON: {error_message(bytes(self._plain))}")
        self._conclude(now, whole=not self._partial and self._finished)

    def fail(self, message: str) -> None:
        if not self.done:
            self.error, self.done = message[:_MAX_MESSAGE], True

    def _take(self, data: bytes, now: float) -> None:
        self.ended = now
        if self._partial:
            data, self._partial = self._partial + b"\n" + data, b""
        try:
            event = self._parse(data)
        except (ValueError, RecursionError) as error:
            if data.strip() == b"[DONE]":
                self._conclude(now, whole=True)
            elif isinstance(error, msgspec.ValidationError):
                self.fail(f"the reply has an unknown form: {error}")
            else:
                self._partial = data.strip()
                self._bound(len(data))
        else:
            if event.error or event.object == "error":
                self.fail(_describe(event.error or event.message))
            elif event.choices is None and (event.meta_info or event.text):
                self._take_native(event, event.meta_info or _Usage(), now)
            else:
                self._take_choices(event, now)

    def _parse(self, data: bytes) -> _Event:
        """Decodes one event. `verify` overrides this to read the logprobs too."""
        return _decode(data)

    def _take_other(self, line: bytes) -> None:
        if self._partial and not line.strip():
            self.fail(f"an event is not JSON: {error_message(self._partial)}")
        elif line.strip() and not line.startswith(_SSE_FIELDS):
            self._plain += line
            self._bound(len(self._plain))

    def _take_native(self, event: _Event, meta: _Usage, now: float) -> None:
        """Takes one event of /generate."""
        count, text, ids = meta.completion_tokens or 0, event.text or "", event.output_ids or []
        # SGLang sends either all output so far or only what is new. Some releases do one for the
        # text and the other for the ids.
        all_ids = 0 < self.tokens < count == len(ids)
        if len(self._pieces) == 1 and len(text) > len(self._pieces[0]):
            self._text_repeats |= text.startswith(self._pieces[0])
        self._text_repeats |= all_ids
        self._cumulative |= all_ids or (self._text_repeats and count > 0 and not ids)
        if self._text_repeats:
            self._pieces.clear()
        if text:
            self._pieces.append(text)
        if self._cumulative:
            self.ids.clear()
        self.ids += ids
        self._last = None
        self.usage = meta
        if count > self.tokens or (text and not count):
            self._arrive(count, now)
        if meta.finish_reason:
            self._finish(meta.finish_reason)

    def _take_choices(self, event: _Event, now: float) -> None:
        count = 0
        if event.usage is not None:
            self.usage = event.usage
            count = event.usage.completion_tokens or 0
        for choice in event.choices or ():
            text, other = choice.text, choice.token_ids
            self.ids += other or ()
            if delta := choice.delta or choice.message:
                text = (delta.reasoning_content or delta.reasoning or "") + (delta.content or "")
                other = other or delta.tool_calls
            if text:
                self._pieces.append(text)
            # A token may add no text, as when it is half of a character.
            if text or other or (self._counted and count > self.tokens):
                self._arrive(count, now)
            if choice.finish_reason:
                self._finish(choice.finish_reason)
        if count > self.tokens:
            self.tokens = count

    def _arrive(self, count: int, now: float) -> None:
        """Records that tokens arrived. `count` is the server's total, or 0 if it gave none."""
        if count > self.tokens:
            self.tokens = count
        elif not count:
            self._counted = False
        self.progress = progress = self.tokens if self._counted else self.progress + 1
        if now == self._arrived:
            self.counts[-1] = progress
        else:
            self._arrived = now
            self.arrivals.append(now)
            self.counts.append(progress)

    def _finish(self, reason: Any) -> None:
        kind = reason.get("type") if isinstance(reason, dict) else reason
        self._finished, self._reason = True, str(kind)[:40]
        if kind in ("abort", "error"):
            message = reason.get("message") if isinstance(reason, dict) else None
            self.fail(f"the server ended it with {kind}" + (f": {message}" if message else ""))

    def _conclude(self, now: float, whole: bool) -> None:
        """Marks the reply as done, and fails it if it is incomplete or empty."""
        if self._last is not None and not self.done:
            try:
                event = _decode(self._last.rstrip().rpartition(b"\n")[2].removeprefix(b"data:"))
                self._take_native(event, event.meta_info or self.usage, now)
            except (ValueError, RecursionError):
                self.fail("the last event is not JSON")
            whole = whole or (self._finished and not self._partial)
        if self._plain and self.arrivals and b'"error"' in self._plain and not self._finished:
            self.fail(error_message(bytes(self._plain)))
        if not whole:
            self.fail("the stream was cut short")
        elif not self.arrivals and self.tokens:
            self._arrive(self.tokens, now)
        elif not self.arrivals:
            self.fail(NO_TOKENS)
        self.done = True

    def _bound(self, size: int) -> None:
        if size > _MAX_EVENT_BYTES:
            self.fail(f"an event is larger than {_MAX_EVENT_BYTES >> 20} MiB")


def error_message(body: bytes) -> str:
    """Returns the message in an error's body, whether that is JSON of any usual shape or text."""
    try:
        return _describe(msgspec.json.decode(body))
    except (ValueError, RecursionError):
        return " ".join(body[: 4 * _MAX_MESSAGE].decode(errors="replace").split())[:_MAX_MESSAGE]


def _describe(error: Any) -> str:
    while isinstance(error, dict):
        inner = error.get("error") or error.get("message") or error.get("detail")
        if not inner:
            break
        error = inner
    return str(error or "the server reported an error")[:_MAX_MESSAGE]
