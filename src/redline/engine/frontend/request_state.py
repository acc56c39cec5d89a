"""One sequence as the front end sees it: what was asked for, and what has come back."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, Protocol

from redline.engine.acceptance import Acceptance
from redline.engine.frontend.scores import ScoreRows
from redline.spec.errors import EngineError, RequestError
from redline.spec.messages import Bootstrap
from redline.spec.sampling import Sampling
from redline.text.detokenizer import Detokenizer
from redline.text.reply_parser import ReplyForm, ReplyParser
from redline.text.stops import StopFinder
from redline.text.tokenizer import Tokenizer

SCORE_BYTES = 8  # a token id and its logprob
_TOKEN_BYTES = 256
_LOGPROB_OF_NEVER = -9999.0  # OpenAI's stand-in, since JSON has no infinities


@dataclass(frozen=True, slots=True)
class TextRules:
    stops: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    form: ReplyForm | None = None  # where the text is to be parsed
    grammar_field: str = ""  # that asked for the grammar, if there is one


@dataclass(frozen=True, slots=True)
class Finish:
    reason: Literal["stop", "length", "abort", "error"]
    matched: int | str | None = None  # the stop token or string
    message: str = ""
    field: str = ""  # of the request, where that caused the error

    def error(self) -> RequestError | EngineError:
        return RequestError(self.field, self.message) if self.field else EngineError(self.message)


class RequestState:
    """Every list only grows, so a reader needs no more than its own place in each."""

    def __init__(
        self,
        rid: str,
        index: int,
        prompt: Sequence[int],
        sampling: Sampling,
        rules: TextRules,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.rid = rid
        self.index = index  # among the sequences of its call
        self.prompt = prompt
        self.sampling = sampling
        self.rules = rules
        self.echo = ""  # the prompt's text, where the reply is to start with it
        self.asked_tokens = 0  # the new tokens that the request named, as opposed to a default
        # About what each generated token takes here, with its text and its scores.
        self.bytes_per_token = _TOKEN_BYTES + SCORE_BYTES * (self.scores_per_position - 1)
        self.bootstrap: Bootstrap | None = None
        self.api_key = ""  # of the caller, who alone may abort it

        self.tokens: list[int] = []
        self.pieces: list[str] = []  # the text that is safe to show; none is empty
        self.logprobs = array("f")  # one for each token, if asked for; `scores` likewise
        self.scores = ScoreRows(sampling)
        self.prompt_logprobs = array("f")  # from `sampling.prompt_logprobs_from` on
        self.prompt_scores = ScoreRows(sampling)
        self.parser = rules.form and ReplyParser(rules.form)  # is fed the pieces
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.preemptions = 0
        self.acceptance = Acceptance()
        self.finish: Finish | None = None

        # Kept by the client of the core.
        self.number = -1
        self.listener: Callable[[RequestState], None] | None = None
        self.submitted_at = 0.0
        self.updated_at = 0.0
        self.counted = 0  # tokens that the metrics hold
        self.due = 1  # the number of tokens at which the listener is next called

        self._detokenizer = tokenizer and Detokenizer(
            tokenizer,
            skip_special_tokens=rules.skip_special_tokens,
            keep_markup=bool(rules.form or sampling.grammar),
        )
        self._stops = StopFinder(rules.stops, keep_stop=rules.keep_stop) if rules.stops else None

    @property
    def scores_per_position(self) -> int:
        return 1 + self.sampling.top_logprobs + len(self.sampling.probe_ids)

    def add(self, token: int, logprob: float, scores: bytes | None) -> None:
        """Tokens that arrive after the one that completed a stop are dropped."""
        if self.finish:
            return
        self.tokens.append(token)
        sampling = self.sampling
        if sampling.logprobs:
            self.logprobs.append(logprob)
            if scores:
                self.scores.extend(scores)
        if self.parser and self.parser.thinking:
            self.reasoning_tokens = len(self.tokens)
        is_stop = token in sampling.stop_ids
        if self._detokenizer and (not is_stop or self.rules.keep_stop):
            self._show(self._detokenizer.add(token))
        if is_stop:
            self.end(Finish("stop", token))

    def end(self, finish: Finish) -> None:
        """Releases the text that was held back. The first ending stands."""
        if finish.reason == "error":  # no more of it is shown
            self.finish = self.finish or finish
            return
        if self._detokenizer and not self.finish:
            self._show(self._detokenizer.finish())
        if self.finish:
            return
        if self._stops and (held := self._stops.finish()):
            self._release(held)
        self._close(finish)

    def _show(self, piece: str) -> None:
        if self._stops and piece:
            piece = self._stops.add(piece)
        if piece:
            self._release(piece)
        if self._stops and self._stops.matched is not None:
            self._close(Finish("stop", self._stops.matched))
        elif self.parser and self.parser.done:
            self._close(Finish("stop"))

    def _release(self, piece: str) -> None:
        self.pieces.append(piece)
        if self.parser:
            self.parser.feed(piece)
            if self.parser.thinking:
                self.reasoning_tokens = len(self.tokens)

    def _close(self, finish: Finish) -> None:
        self.finish = finish
        if self.parser:  # a stop string, too, may fall in the middle of an argument
            self.parser.finish(cut=finish.reason != "stop" or isinstance(finish.matched, str))


class Call(Protocol):
    """One request in some wire format, which may hold many sequences.

    In its events and its reply, an iterator may stand for a long list, which is then built only as
    it is written. Each event must be written in full before the next is asked for.
    """

    sequences: list[RequestState]
    stream: bool

    def events(self, sequence: RequestState) -> list[Any]:
        """What to stream for all that is new in this sequence since it was last asked."""

    def closing_events(self) -> list[Any]:
        """What to stream once every sequence has ended."""

    def reply(self) -> Any:
        """The answer without streaming, once every sequence has ended."""


def finite(logprob: float) -> float:
    return _LOGPROB_OF_NEVER if logprob == -inf else logprob
