"""SGLang's own format, which /generate and `Engine.generate` share."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from redline.engine.frontend import fields
from redline.engine.frontend.field_table import check_fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.images.image_data import FIELD, listed_images, sources_of
from redline.engine.frontend.images.loader import Picture
from redline.engine.frontend.images.prompt import with_one_token_each
from redline.engine.frontend.info import WEIGHT_VERSION
from redline.engine.frontend.input_processor import InputProcessor, Params, request_id
from redline.engine.frontend.reasoning import read_budget
from redline.engine.frontend.request_state import Call, RequestState, finite
from redline.engine.frontend.scores import ScoreRows
from redline.spec.errors import RequestError
from redline.spec.sampling import MAX_PROBES

_DEFAULT_NEW_TOKENS = 128
_STREAMED_BYTES = 80  # of a logprob that is kept as JSON, or of the object that holds some

Entry = tuple[float | None, int, str | None]  # logprob, token, and its text if asked for


class NativeCall(Call):
    """A batch's sequences are in the order of its prompts, each prompt's choices together."""

    def __init__(
        self,
        body: Any,
        processor: InputProcessor,
        *,
        incremental: bool,
        max_sequences: int,
        text: str = "text",
        as_json: bool = True,
    ) -> None:
        """`text` is the caller's name for the field that holds text prompts.

        `as_json` lets replies hold iterators and encoded JSON. A Python caller needs plain data.
        """
        self._as_json = as_json
        self._collect: Callable[[Iterable[Any]], Any] = iter if as_json else list
        given = Fields(body)
        check_fields(Fields({k: v for k, v in given.values.items() if k != text}), "generate")
        self.stream = given.flag("stream")
        spelled = given.flag("return_text_in_logprobs")
        self._tokenizer = processor.need_tokenizer("return_text_in_logprobs") if spelled else None

        is_text = given.get(text) is not None
        if is_text == (given.get("input_ids") is not None):
            raise RequestError(text, f"give either {text} or input_ids")
        name = text if is_text else "input_ids"
        value = given.get(name)
        batched = fields.is_list(value) and len(value) > 0 and (is_text or fields.is_list(value[0]))
        size = len(fields.sequence(name, value, max_sequences)) if batched else None

        self.sequences: list[RequestState] = []
        self._scored_from: list[int] = []
        shared_params, pictures = None, _pictures(given.get(FIELD), size, processor)
        budget = read_budget(given.only(["max_thinking_tokens", "custom_params"]))
        for member in range(size or 1):
            pick = _Member(given, member, size)
            field, prompt = (f"{name}[{member}]", value[member]) if batched else (name, value)
            ids = (
                processor.text_prompt(field, prompt)
                if is_text
                else processor.id_prompt(field, prompt)
            )
            if pictures and (own := pictures[member]):
                assert processor.images
                ids = with_one_token_each(field, ids, processor.images.spec.token, own)
                ids = processor.image_prompt(field, ids, own, range(len(own)))
            params_field, values = pick("sampling_params", {})
            params = shared_params or _params(Fields(values, params_field), processor, budget)
            shared_params = params if params_field == "sampling_params" else None
            if len(self.sequences) + params.choices > max_sequences:
                raise RequestError("n", f"a request may hold {max_sequences} sequences in all")
            start, scoring = _scoring(pick, len(ids), processor)
            self._scored_from += [start] * params.choices
            self.sequences += processor.sequences(
                _rids(pick, params.choices), len(self.sequences), field, ids, params, **scoring
            )
        self._single = not batched and len(self.sequences) == 1
        self._sent = [(0, 0)] * len(self.sequences)  # tokens and pieces
        self._texts = [""] * len(self.sequences)  # streamed so far, unless incremental
        # The same for output logprobs, by sequence and column. Making them anew for every event
        # would take quadratic time.
        self._streamed: defaultdict[tuple[int, str], list[Any]] = defaultdict(list)
        self._repeats_output = self.stream and not incremental
        for sequence in self.sequences:
            if self._repeats_output and sequence.sampling.logprobs:
                sequence.bytes_per_token += _STREAMED_BYTES * (3 + sequence.scores_per_position)

    def leave_out_prompt_logprobs(self) -> None:
        for sequence in self.sequences:
            self._scored_from[sequence.index] = len(sequence.prompt)
            sequence.sampling = replace(sequence.sampling, prompt_logprobs_from=None)

    def events(self, sequence: RequestState) -> list[Any]:
        index = sequence.index
        first_token, first_piece = self._sent[index]
        self._sent[index] = len(sequence.tokens), len(sequence.pieces)
        text = "".join(sequence.pieces[first_piece:])
        if self._repeats_output:
            self._texts[index] += text
            text, first_token = self._texts[index], 0
        event = self._output(sequence, text, first_token)
        if not self._single:
            event["index"] = index
        return [event]

    def reply(self) -> Any:
        outputs = (self._output(each, "".join(each.pieces), 0) for each in self.sequences)
        return next(outputs) if self._single else self._collect(outputs)

    def _output(self, sequence: RequestState, text: str, first_token: int) -> dict[str, Any]:
        meta: dict[str, Any] = {
            "id": sequence.rid,
            "finish_reason": sequence.finish and _finish_reason(sequence),
            "prompt_tokens": len(sequence.prompt),
            "completion_tokens": len(sequence.tokens),
            "cached_tokens": sequence.cached_tokens,
            "reasoning_tokens": 0,
            "num_retractions": sequence.preemptions,
            "weight_version": WEIGHT_VERSION,
            "cached_tokens_details": _cached_by_tier(sequence),
            "dp_rank": None,
        }
        if sequence.finish:
            meta["e2e_latency"] = sequence.updated_at - sequence.submitted_at
            meta["response_sent_to_client_ts"] = time.time()
            if (acceptance := sequence.acceptance).steps:
                meta["spec_verify_ct"] = acceptance.steps
                meta["spec_accept_length"] = acceptance.length
                meta["spec_accept_rate"] = acceptance.rate
                meta["spec_num_proposed_drafts"] = acceptance.drafted
                meta["spec_num_correct_drafts"] = acceptance.accepted
        if sequence.sampling.logprobs:
            meta |= self._logprobs(sequence, first_token)
        return {
            "text": text,
            "output_ids": sequence.tokens[first_token:],
            "meta_info": meta,
        }

    def _logprobs(self, sequence: RequestState, first: int) -> dict[str, Any]:
        """As in SGLang, the prompt's entries begin at `logprob_start_len` with a null logprob."""
        start, prompt = self._scored_from[sequence.index], sequence.prompt
        with_prompt = not first and start < len(prompt)
        # An abort may leave fewer logprobs than the prompt has tokens.
        scored = range(len(sequence.prompt_logprobs) if with_prompt else 0)
        inputs = self._columns(
            sequence, prompt, start + 1, sequence.prompt_logprobs, sequence.prompt_scores, scored
        )
        if with_prompt:
            for name, column in inputs.items():
                unscored = self._entry(None, prompt[start]) if name == "token" else None
                inputs[name] = chain([unscored], column)
        if self._repeats_output:
            first = len(self._streamed[sequence.index, "token"])
        new = range(first, len(sequence.logprobs))
        outputs = self._columns(
            sequence, sequence.tokens, 0, sequence.logprobs, sequence.scores, new
        )
        if self._repeats_output:
            for name, column in outputs.items():
                earlier = self._streamed[sequence.index, name]
                outputs[name] = chain(earlier.copy(), self._appended_to(earlier, column))
        return {
            f"{side}_{name}_logprobs": self._collect(column)
            for side, columns in (("input", inputs), ("output", outputs))
            for name, column in columns.items()
        }

    def _appended_to(self, kept: list[Any], entries: Iterator[Any]) -> Iterator[Any]:
        for entry in entries:
            kept.append(msgspec.Raw(msgspec.json.encode(entry)) if self._as_json else entry)
            yield kept[-1]

    def _columns(
        self,
        sequence: RequestState,
        tokens: Sequence[int],
        offset: int,
        logprobs: Sequence[float],
        scores: ScoreRows,
        positions: range,
    ) -> dict[str, Iterator[Any]]:
        """`logprobs[at]` and `scores[at]` belong to `tokens[offset + at]`."""
        entry, probes = self._entry, sequence.sampling.probe_ids
        columns: dict[str, Iterator[Any]] = {
            "token": (entry(logprobs[at], tokens[offset + at]) for at in positions)
        }
        if sequence.sampling.top_logprobs:
            rows = map(scores.__getitem__, positions)
            columns["top"] = ([*map(entry, row.top_logprobs, row.top_ids)] for row in rows)
        if probes:
            columns["token_ids"] = (
                [*map(entry, scores[at].probe_logprobs, probes)] for at in positions
            )
        return columns

    def _entry(self, logprob: float | None, token: int) -> Entry:
        text = self._tokenizer.token_text(token) if self._tokenizer else None
        return None if logprob is None else finite(logprob), token, text


class _Member:
    """Picks one prompt's value of a field that is given once for all, or as a list."""

    def __init__(self, given: Fields, index: int, batch_size: int | None) -> None:
        self._given = given
        self.index = index
        self.batch_size = batch_size

    def __call__(self, name: str, default: Any, *, of_lists: bool = False) -> tuple[str, Any]:
        value = self._given.get(name)
        listed = self.batch_size is not None and fields.is_list(value)
        if listed and of_lists:
            listed = len(value) > 0 and (value[0] is None or fields.is_list(value[0]))
        if listed:
            if len(value) != self.batch_size:
                raise RequestError(name, f"has {len(value)} entries for {self.batch_size} prompts")
            name, value = f"{name}[{self.index}]", value[self.index]
        return name, default if value is None else value


def _pictures(value: Any, batch_size: int | None, processor: InputProcessor) -> list[list[Picture]]:
    """By prompt, or empty if no prompt has any."""
    if value is None or not any(listed := listed_images(value, batch_size)):
        return []
    processor.check_image_count(FIELD, [*map(len, listed)])
    pictures: list[list[Picture]] = []
    for images, results in zip(listed, processor.read_images(sources_of(listed)), strict=True):
        for (field, _), result in zip(images, results, strict=True):
            if not isinstance(result, Picture):
                raise RequestError(field, f"this image cannot be read, because {result}")
        pictures.append([each for each in results if isinstance(each, Picture)])
    return pictures


def _params(given: Fields, processor: InputProcessor, budget: int | None) -> Params:
    check_fields(given, "sampling_params")
    return processor.params(given, _DEFAULT_NEW_TOKENS, budget)


def _scoring(
    pick: _Member, prompt_length: int, processor: InputProcessor
) -> tuple[int, dict[str, Any]]:
    """The first prompt position to list, and the logprob fields of `Sampling`."""
    if not fields.flag(*pick("return_logprob", False)):
        return prompt_length, {}
    start = fields.integer(*pick("logprob_start_len", -1), -1, prompt_length)
    start = prompt_length if start < 0 else start
    probes = fields.token_ids(
        *pick("token_ids_logprob", [], of_lists=True), processor.vocab, MAX_PROBES
    )
    return start, {
        "logprobs": True,
        "prompt_logprobs_from": start + 1 if start + 1 < prompt_length else None,
        "top_logprobs": fields.integer(*pick("top_logprobs_num", 0), 0, processor.max_top_logprobs),
        "probe_ids": tuple(probes),
    }


def _rids(pick: _Member, choices: int) -> list[str]:
    field, value = pick("rid", None)
    if value is None:
        return [uuid.uuid4().hex for _ in range(choices)]
    rid = request_id(field, value)
    if pick.batch_size is not None and field == "rid":
        rid = f"{rid}_{pick.index}"
    return [rid] if choices == 1 else [f"{rid}_{choice}" for choice in range(choices)]


def _finish_reason(sequence: RequestState) -> dict[str, Any]:
    finish = sequence.finish
    assert finish is not None
    if finish.reason == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.reason == "length":
        return {"type": "length", "length": len(sequence.tokens)}
    return {"type": "abort", "message": finish.message, "status_code": None, "err_type": None}


def _cached_by_tier(sequence: RequestState) -> dict[str, int] | None:
    """In SGLang's form, which is null without a hit."""
    cached, (host, disk) = sequence.cached_tokens, sequence.fetched_tokens
    return {"device": cached - host - disk, "host": host, "storage": disk} if cached else None
