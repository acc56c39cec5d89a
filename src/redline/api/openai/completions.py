"""The requests and replies of /v1/completions."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.input_processor import MAX_CHOICES, MAX_SEQUENCES, InputProcessor
from redline.engine.frontend.openai.call import Json, OpenAICall
from redline.engine.frontend.request_state import RequestState, finite
from redline.engine.frontend.scores import Scores
from redline.spec.errors import RequestError
from redline.spec.settings.table import Settings
from redline.text.detokenizer import Detokenizer

MAX_ECHOED_CHARACTERS = 2**25
_DEFAULT_NEW_TOKENS = 16


class CompletionCall(OpenAICall):
    """Continues one prompt or a batch, as text or token ids, with no template and no parser."""

    route = "completions"
    id_prefix = "cmpl-"
    reply_object = chunk_object = "text_completion"

    def __init__(self, body: Any, processor: InputProcessor, settings: Settings) -> None:
        given = Fields(body)
        super().__init__(given, processor, settings)
        params = processor.params(given, _DEFAULT_NEW_TOKENS)
        if given.integer("best_of", 1, 1, MAX_CHOICES) > params.choices:
            raise RequestError("best_of", "choosing the best of several is not supported; use n")
        self._echo = given.flag("echo")
        self._tokenizer = processor.tokenizer
        self._with_ids |= processor.tokenizer is None
        wanted = given.get("logprobs")
        scored = wanted is not None and wanted is not False  # 0 asks for no alternatives
        if scored:
            self._top = 0 if wanted is True else given.integer("logprobs", 0, 0, self._most_top)
        special = given.flag("add_special_tokens", True)

        echoed = 0
        for field, prompt in _prompts(given.get("prompt")):
            if isinstance(prompt, str):
                ids, echo = processor.text_prompt(field, prompt, add_special_tokens=special), prompt
            else:
                ids, echo = processor.id_prompt(field, prompt), ""
                if self._echo and self._tokenizer:
                    skip = params.rules.skip_special_tokens
                    echo = self._tokenizer.decode([*ids], skip_special_tokens=skip)
            self._add_prompt(field, ids, params, score_prompt=scored and self._echo)
            if self._echo:
                if (echoed := echoed + len(echo)) > MAX_ECHOED_CHARACTERS:
                    raise RequestError("echo", f"may repeat {MAX_ECHOED_CHARACTERS} characters")
                for sequence in self.sequences[-params.choices :]:
                    sequence.echo = echo
        # For each choice: the detokenizer that measures `text_offset`, and the next offset.
        self._offsets: dict[int, tuple[Detokenizer, int]] = {}

    def _choice(self, sequence: RequestState, text: str) -> Json:
        return self._part(sequence, text, 0, opening=True)

    def _deltas(
        self, sequence: RequestState, text: str, first_token: int, *, opening: bool
    ) -> list[Json]:
        has_output = text or sequence.finish or sequence.sampling.logprobs or self._with_ids
        if has_output or (opening and self._echo):
            return [self._part(sequence, text, first_token, opening=opening)]
        return []

    def _part(self, sequence: RequestState, text: str, first_token: int, *, opening: bool) -> Json:
        finish = sequence.finish
        part = {
            "index": sequence.index,
            "text": sequence.echo + text if opening else text,
            "logprobs": None,
            "finish_reason": finish and finish.reason,
            "matched_stop": finish and finish.matched,
        }
        if self._top is not None:
            part["logprobs"] = self._logprobs(sequence, first_token, opening and self._echo)
        if self._with_ids:
            part["token_ids"] = sequence.tokens[first_token:]
        if self._with_prompt_ids and opening:
            part["prompt_token_ids"] = iter(sequence.prompt)
        if self._prompt_top is not None:
            part["prompt_logprobs"] = self._prompt_logprobs(sequence)
        return part

    def _logprobs(self, sequence: RequestState, first: int, with_prompt: bool) -> Json:
        new, scores = range(first, len(sequence.tokens)), sequence.scores
        tokens: Iterable[int] = sequence.tokens[first:]
        logprobs: Iterable[float | None] = map(finite, sequence.logprobs[first:])
        tops: Iterable[Json | None] = (self._alternatives(scores[at]) for at in new)
        offsets: Iterable[int] = self._output_offsets(sequence, tokens)
        if with_prompt:  # the prompt's first token has no logprob
            scored = len(sequence.prompt_logprobs)
            prompt = sequence.prompt[: 1 + scored]
            tokens = chain(prompt, tokens)
            logprobs = chain([None], map(finite, sequence.prompt_logprobs[:scored]), logprobs)
            prompt_tops = (self._alternatives(sequence.prompt_scores[at]) for at in range(scored))
            tops = chain([None], prompt_tops, tops)
            offsets = chain(self._prompt_offsets(prompt, sequence.echo), offsets)
        return {
            "tokens": map(self._name, tokens),
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _alternatives(self, row: Scores) -> Json:
        names = map(self._name, row.top_ids[: self._top])
        return dict(zip(names, map(finite, row.top_logprobs), strict=False))

    def _name(self, token: int) -> str:
        """Names are keys in `top_logprobs`, so a token that is not valid text needs its own too."""
        tokenizer = None if self._names_are_ids else self._tokenizer
        data = tokenizer.token_bytes(token) if tokenizer else b""
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _output_offsets(self, sequence: RequestState, tokens: Iterable[int]) -> Iterator[int]:
        if self._tokenizer is None:
            yield from (0 for _ in tokens)
            return
        detokenizer, offset = self._offsets.get(sequence.index) or (
            Detokenizer(self._tokenizer, skip_special_tokens=sequence.rules.skip_special_tokens),
            len(sequence.echo),
        )
        for token in tokens:
            yield offset
            offset += len(detokenizer.add(token))
        self._offsets[sequence.index] = detokenizer, offset

    def _prompt_offsets(self, tokens: Iterable[int], text: str) -> Iterator[int]:
        if self._tokenizer is None:
            yield from (0 for _ in tokens)
            return
        detokenizer, offset = Detokenizer(self._tokenizer, skip_special_tokens=False), 0
        for token in tokens:
            yield offset
            piece = detokenizer.add(token)
            if not text.startswith(piece, offset):  # the tokenizer added a BOS or a space
                piece = "" if token in self._tokenizer.special_ids else piece.removeprefix(" ")
            offset = min(offset + len(piece), len(text))


def _prompts(value: Any) -> list[tuple[str, Any]]:
    """Returns each prompt's field name and value, which is a string or a list of ids."""
    if not isinstance(value, str | list):
        raise fields.mismatch("prompt", "a string, a list of token ids, or a list of those", value)
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        members = fields.sequence("prompt", value, MAX_SEQUENCES)
        return [(f"prompt[{at}]", member) for at, member in enumerate(members)]
    return [("prompt", value)]
