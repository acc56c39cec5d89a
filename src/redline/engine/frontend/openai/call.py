"""What OpenAI's two formats share: choices, usage, and the envelope of replies and chunks."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from redline.engine.frontend.field_table import Route, check_fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.info import WEIGHT_VERSION
from redline.engine.frontend.input_processor import (
    MAX_SEQUENCES,
    InputProcessor,
    Params,
    model_name,
    rid_or,
)
from redline.engine.frontend.request_state import Call, RequestState, finite
from redline.spec.errors import RequestError
from redline.spec.settings.table import Settings

Json = dict[str, Any]

_encode = msgspec.json.Encoder().encode
_GAP = "\0"  # stands for the text while a chunk's fixed parts are encoded


@dataclass(slots=True)
class _Sent:
    """How far one choice has been streamed."""

    tokens: int = 0
    pieces: int = 0
    # If its chunks differ only in their text, these hold the encoded JSON before and after the
    # text, so that a token costs no new envelope.
    head: bytes = b""
    tail: bytes = b""


class OpenAICall(Call):
    """One request to chat or to completions, from its checked fields to its reply.

    The constructor may run on a thread, and raises RequestError before anything is submitted. The
    route then asks for `events` as tokens arrive, or for `reply` at the end. A subclass reads its
    prompts and words its choices. The events of a stream must join into the unstreamed reply.
    """

    route: ClassVar[Route]
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, given: Fields, processor: InputProcessor, settings: Settings) -> None:
        self._processor = processor
        check_fields(given, self.route)
        self._with_ids = given.flag("return_token_ids")
        self._with_prompt_ids = self._with_ids or given.flag("return_prompt_token_ids")
        self._names_are_ids = given.flag("return_tokens_as_token_ids")
        self._most_top = processor.max_top_logprobs
        # How many alternatives to list for each output and prompt token. None lists no logprobs.
        self._top: int | None = None
        self._prompt_top: int | None = None
        if given.get("prompt_logprobs") is not None:
            self._prompt_top = given.integer("prompt_logprobs", 0, 0, self._most_top)
            if given.flag("stream"):
                raise RequestError("prompt_logprobs", "cannot be streamed")
        self._report_cache = settings.enable_cache_report
        self.stream = given.flag("stream")
        options = given.object("stream_options")
        self._closing_usage = options.flag("include_usage")
        self._running_usage = options.flag("continuous_usage_stats")

        self._model = model_name(given, settings.served_model_name)
        if self._model.startswith(f"{settings.served_model_name}:"):
            raise RequestError("model", "names a LoRA adapter, and LoRA is not supported")
        self._id = rid_or(given, self.id_prefix + uuid.uuid4().hex)
        self._created = int(time.time())

        self.sequences: list[RequestState] = []
        self._first_choices: list[RequestState] = []  # usage counts a prompt once, whatever `n` is
        self._sent: dict[int, _Sent] = {}

    def events(self, sequence: RequestState) -> list[Any]:
        sent = self._sent.get(sequence.index)
        opening = sent is None
        if sent is None:
            sent = self._sent[sequence.index] = self._start_stream(sequence)
        pieces, first_token = sequence.pieces, sent.tokens
        text = "".join(pieces[sent.pieces :])
        sent.tokens, sent.pieces = len(sequence.tokens), len(pieces)
        if sent.head and not (opening or sequence.finish):
            return [msgspec.Raw(sent.head + _encode(text) + sent.tail)] if text else []
        usage = self._usage([sequence], [sequence]) if self._running_usage else None
        return [
            self._envelope(self.chunk_object, [choice], usage)
            for choice in self._deltas(sequence, text, first_token, opening=opening)
        ]

    def closing_events(self) -> list[Any]:
        if not self._closing_usage:
            return []
        usage = self._usage(self._first_choices, self.sequences)
        return [self._envelope(self.chunk_object, [], usage)]

    def reply(self) -> Json:
        choices = (self._choice(each, "".join(each.pieces)) for each in self.sequences)
        usage = self._usage(self._first_choices, self.sequences)
        metadata = {"weight_version": WEIGHT_VERSION}
        return self._envelope(self.reply_object, choices, usage) | {"metadata": metadata}

    @abstractmethod
    def _choice(self, sequence: RequestState, text: str) -> Json:
        """Returns the choice for a finished sequence, in a reply that is not streamed."""

    @abstractmethod
    def _deltas(
        self, sequence: RequestState, text: str, first_token: int, *, opening: bool
    ) -> list[Json]:
        """Returns one choice for each chunk to stream. Tokens from `first_token` on are new."""

    def _start_stream(self, sequence: RequestState) -> _Sent:
        """Encodes the fixed parts of the choice's chunks, if those will hold only text."""
        more_than_text = self._running_usage or self._with_ids or sequence.sampling.logprobs
        if more_than_text or sequence.parser or sequence.finish:
            return _Sent()
        choices = self._deltas(sequence, _GAP, 0, opening=False)
        chunk = _encode(self._envelope(self.chunk_object, choices, None))
        head, _, tail = chunk.rpartition(_encode(_GAP))  # the id or model may hold one too
        return _Sent(head=head, tail=tail)

    def _add_prompt(
        self, field: str, prompt: Sequence[int], params: Params, *, score_prompt: bool = False
    ) -> None:
        first = len(self.sequences)
        if first + params.choices > MAX_SEQUENCES:
            raise RequestError("n", f"a request may hold {MAX_SEQUENCES} sequences in all")
        tops = [top for top in (self._top, self._prompt_top) if top is not None]
        score_prompt |= self._prompt_top is not None
        scoring = {
            "logprobs": bool(tops),
            "top_logprobs": max(tops, default=0),
            "prompt_logprobs_from": 1 if score_prompt and len(prompt) > 1 else None,
        }
        rids = [self._id] * params.choices
        self.sequences += self._processor.sequences(rids, first, field, prompt, params, **scoring)
        self._first_choices.append(self.sequences[first])

    def _prompt_logprobs(self, sequence: RequestState) -> Iterator[Json | None]:
        """Yields vLLM's form. A token that is not among the alternatives has no rank."""
        tokenizer = self._processor.tokenizer
        yield None  # nothing predicts the first token
        for at, logprob in enumerate(sequence.prompt_logprobs):
            ranked: dict[int, tuple[float, int | None]] = {sequence.prompt[at + 1]: (logprob, None)}
            row = sequence.prompt_scores[at]
            top = zip(row.top_ids[: self._prompt_top], row.top_logprobs, strict=False)
            ranked |= {token: (score, rank) for rank, (token, score) in enumerate(top, 1)}
            yield {
                str(token): {
                    "logprob": finite(score),
                    "rank": rank,
                    "decoded_token": tokenizer and tokenizer.token_text(token),
                }
                for token, (score, rank) in ranked.items()
            }

    def _envelope(self, kind: str, choices: Iterable[Json], usage: Json | None) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
            "usage": usage,
        }

    def _usage(self, prompts: list[RequestState], outputs: list[RequestState]) -> Json:
        prompt_tokens = sum(len(each.prompt) for each in prompts)
        completion_tokens = sum(len(each.tokens) for each in outputs)
        cached = {"cached_tokens": sum(each.cached_tokens for each in prompts)}
        reasoning = {"reasoning_tokens": sum(each.reasoning_tokens for each in outputs)}
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": cached if self._report_cache else None,
            "completion_tokens_details": reasoning,
            **reasoning,  # SGLang reports it at this level
        }
