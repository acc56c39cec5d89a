"""Reads the arguments of `Engine`'s methods, with the same code that reads the routes' bodies."""

import json
import sys
from base64 import b64encode
from collections.abc import Mapping
from typing import Any

import msgspec
from PIL import Image

from redline.engine.frontend import fields
from redline.engine.frontend.cache_salt import apply_cache_salt
from redline.engine.frontend.field_table import HARMLESS, REFUSED, WORKS, Route, check_fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.images.loader import RequestImages
from redline.engine.frontend.images.sources import as_png
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.frontend.json_text import parse_json
from redline.engine.frontend.native import NativeCall
from redline.engine.frontend.openai.chat import ChatCall
from redline.engine.frontend.request_state import Call, RequestState
from redline.spec.errors import RequestError
from redline.spec.settings.table import Settings

_ONLY_OVER_HTTP = frozenset(("text", "bootstrap_host", "bootstrap_port", "bootstrap_room"))


def generate_call(
    prompt: Any, keywords: Mapping[str, Any], processor: InputProcessor, settings: Settings
) -> Call:
    given = Fields(keywords)
    _check_keywords(given, "generate", "; does it belong in sampling_params?")
    call = NativeCall(
        {**keywords, "prompt": prompt},
        processor.for_caller(given),
        incremental=settings.incremental_streaming_output,
        max_sequences=sys.maxsize,
        text="prompt",
        as_json=False,
    )
    apply_cache_salt(given, call.sequences)
    return call


class PythonChat(Call):
    """One conversation, or a batch of them, each as a `ChatCall`. It answers with plain data."""

    def __init__(
        self,
        messages: Any,
        sampling_params: Any,
        keywords: Mapping[str, Any],
        processor: InputProcessor,
        settings: Settings,
    ) -> None:
        params = Fields({} if sampling_params is None else sampling_params, "sampling_params")
        check_fields(params, "sampling_params")
        given = Fields({**params.values, **fields.without_nulls(keywords)})
        _check_keywords(given, "chat")
        self.stream = given.flag("stream")
        self._batched = fields.is_list(messages) and any(map(fields.is_list, messages[:1]))
        if self._batched and self.stream:
            raise RequestError("stream", "takes one conversation, not a list of them")
        self._calls: list[ChatCall] = []
        found: RequestImages = {}  # one for the batch, which bounds the pixels that it holds
        for at, conversation in enumerate(messages if self._batched else [messages]):
            try:
                body = _as_json({**given.values, "messages": conversation})
                call = ChatCall(body, processor.for_caller(Fields(body), found=found), settings)
            except RequestError as error:
                if self._batched:
                    error.add_note(f"This is conversation {at} of the batch.")
                raise
            apply_cache_salt(Fields(body), call.sequences)
            self._calls.append(call)
        self.sequences = [each for call in self._calls for each in call.sequences]

    def events(self, sequence: RequestState) -> list[Any]:
        return list(_plain(self._calls[0].events(sequence)))

    def closing_events(self) -> list[Any]:
        return self._calls[0].closing_events()

    def reply(self) -> Any:
        replies = [_plain(call.reply()) for call in self._calls]
        return replies if self._batched else replies[0]


def _check_keywords(given: Fields, route: Route, hint: str = "") -> None:
    """A route ignores a name that nobody knows. In a program, that is a typing mistake."""
    known = (WORKS[route] - _ONLY_OVER_HTTP, REFUSED, HARMLESS)
    check_fields(given, route)
    for name, value in given.values.items():
        if value is not None and not any(name in names for names in known):
            raise RequestError(name, f"is not an argument{hint}")


def _as_json(body: dict[str, Any]) -> Any:
    """A copy, as the route would have parsed it. So the caller's own objects are never changed."""
    try:
        return parse_json(json.dumps(body, default=_jsonable).encode(), "messages")
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError("messages", f"the arguments must be JSON data: {error}") from None


def _jsonable(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # such as a message from OpenAI's client
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, Image.Image):
        return f"data:image/png;base64,{b64encode(as_png(value)).decode()}"
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    if isinstance(value, Mapping | set | frozenset):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"{type(value).__name__} is not")


def _plain(document: Any) -> Any:
    """Builds the lists that iterators stand for, and parses what a call has already encoded."""
    return msgspec.json.decode(msgspec.json.encode(document, enc_hook=list))
