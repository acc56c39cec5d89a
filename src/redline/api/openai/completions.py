"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from redline.api.bodies import MAX_SEQUENCES
from redline.api.openai.call import Json, OpenAICall
from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.input_processor import MAX_CHOICES, InputProcessor
from redline.engine.frontend.request_state import RequestState, finite
from redline.spec.errors import RequestError
from redline.spec.messages import Scores
from redline.spec.settings.table import Settings
from redline.text.detokenizer import Detokenizer

_DEFAULT_NEW_TOKENS = 16


class CompletionCall(OpenAICall):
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
        scored = wanted is not None and wanted is not False  # 0 asks for the tokens' own only
        if scored:
            self._top = 0 if wanted is True else given.integer("logprobs", 0, 0, self._most_top)
        special = given.flag("add_special_tokens", True)

        self._echoes: list[str] = []
        for field, prompt in _prompts(given.get("prompt")):
            if isinstance(prompt, str):
                ids, echo = processor.text_prompt(field, prompt, add_special_tokens=special), prompt
            else:
                ids, echo = processor.id_prompt(field, prompt), ""
                if self._echo and self._tokenizer:
                    skip = params.rules.skip_special_tokens
                    echo = self._tokenizer.decode(ids, skip_special_tokens=skip)
            self._add_prompt(field, ids, params, score_prompt=scored and self._echo)
            self._echoes += [echo if self._echo else ""] * params.choices
        self._places: dict[int, tuple[Detokenizer, int]] = {}  # how far each choice's offsets are

    def _choice(self, sequence: RequestState, text: str) -> Json:
        return self._part(sequence, text, 0, opening=True)

    def _deltas(
        self, sequence: RequestState, text: str, first_token: int, *, opening: bool
    ) -> list[Json]:
        news = text or sequence.finish or sequence.sampling.logprobs or self._with_ids
        if news or (opening and self._echo):
            return [self._part(sequence, text, first_token, opening=opening)]
        return []

    def _part(self, sequence: RequestState, text: str, first_token: int, *, opening: bool) -> Json:
        finish = sequence.finish
        part = {
            "index": sequence.index,
            "text": self._echoes[sequence.index] + text if opening else text,
            "logprobs": None,
            "finish_reason": finish and finish.reason,
            "matched_stop": finish and finish.matched,
        }
        if self._top is not None:
            part["logprobs"] = self._logprobs(sequence, first_token, opening and self._echo)
        if self._with_ids:
            part["token_ids"] = sequence.tokens[first_token:]
        if self._with_prompt_ids and opening:
            part["prompt_token_ids"] = list(sequence.prompt)
        if self._prompt_top is not None:
            part["prompt_logprobs"] = self._prompt_logprobs(sequence)
        return part

    def _logprobs(self, sequence: RequestState, first: int, with_prompt: bool) -> Json:
        tokens = sequence.tokens[first:]
        logprobs: list[float | None] = [*map(finite, sequence.logprobs[first:])]
        tops = self._tops(sequence.scores[first:], len(tokens))
        offsets = self._output_offsets(sequence, tokens)
        if with_prompt:  # nothing predicts its first token
            scored = len(sequence.prompt_logprobs)
            prompt = list(sequence.prompt[: 1 + scored])
            tokens = prompt + tokens
            logprobs = [None, *map(finite, sequence.prompt_logprobs), *logprobs]
            tops = [None, *self._tops(sequence.prompt_scores, scored), *tops]
            offsets = self._prompt_offsets(prompt, self._echoes[sequence.index]) + offsets
        return {
            "tokens": [*map(self._name, tokens)],
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _tops(self, scores: Sequence[Scores], positions: int) -> list[dict[str, float] | None]:
        if not scores:
            return [{}] * positions
        return [
            {
                self._name(token): finite(logprob)
                for token, logprob in zip(row.top_ids[: self._top], row.top_logprobs, strict=False)
            }
            for row in scores
        ]

    def _name(self, token: int) -> str:
        """Names are keys in `top_logprobs`, so tokens without whole text must differ too."""
        tokenizer = None if self._names_are_ids else self._tokenizer
        data = tokenizer.token_bytes(token) if tokenizer else b""
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _output_offsets(self, sequence: RequestState, tokens: list[int]) -> list[int]:
        if self._tokenizer is None:
            return [0] * len(tokens)
        detokenizer, offset = self._places.get(sequence.index) or (
            Detokenizer(self._tokenizer, skip_special_tokens=sequence.rules.skip_special_tokens),
            len(self._echoes[sequence.index]),
        )
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += len(detokenizer.add(token))
        self._places[sequence.index] = detokenizer, offset
        return offsets

    def _prompt_offsets(self, tokens: list[int], text: str) -> list[int]:
        if self._tokenizer is None:
            return [0] * len(tokens)
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
        offsets, offset = [], 0
        for token in tokens:
            offsets.append(offset)
            piece = detokenizer.add(token)
            if not text.startswith(piece, offset):  # the tokenizer added a BOS or a space
                piece = "" if token in self._tokenizer.special_ids else piece.removeprefix(" ")
            offset = min(offset + len(piece), len(text))
        return offsets


def _prompts(value: Any) -> list[tuple[str, Any]]:
    """Each prompt, as a string or a list of ids, with its field's name."""
    if not isinstance(value, str | list):
        raise fields.mismatch("prompt", "a string, a list of token ids, or a list of those", value)
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        members = fields.sequence("prompt", value, MAX_SEQUENCES)
        return [(f"prompt[{at}]", member) for at, member in enumerate(members)]
    return [("prompt", value)]
