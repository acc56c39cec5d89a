"""One sequence as the front end sees it: what was asked for, and what has come back."""

import copy
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from redline.engine.acceptance import Acceptance
from redline.engine.frontend.constraints import WrittenGrammar
from redline.engine.frontend.images.loader import Picture
from redline.engine.frontend.scores import ScoreRows
from redline.spec.errors import EngineError, RequestError
from redline.spec.messages import Bootstrap
from redline.spec.sampling import Sampling
from redline.text.detokenizer import Detokenizer
from redline.text.grammar import after_reasoning
from redline.text.reasoning_marks import ReasoningMarks
from redline.text.reply_parser import Part, ReplyForm, ReplyParser
from redline.text.stops import StopFinder
from redline.text.syntaxes import END_THINK
from redline.text.tokenizer import Tokenizer

SCORE_BYTES = 8  # a token id and its logprob
_TOKEN_BYTES = 256
_LOGPROB_OF_NEVER = -9999.0  # OpenAI's stand-in, since JSON has no infinities


@dataclass(frozen=True, slots=True)
class TextRules:
    """How a sequence's tokens become text, and where that text ends."""

    stops: tuple[str, ...] = ()
    keep_stop: bool = False  # the stop string or token stays in the text
    skip_special_tokens: bool = True
    form: ReplyForm | None = None  # set if the text is to be parsed for reasoning or tool calls
    budget: int | None = None  # the most tokens of reasoning
    grammar_field: str = ""  # the request's field that asked for a grammar, for errors to name
    # Writes one that enforces less, if the grammar cannot be compiled. `GrammarChecker` clears it.
    looser_grammar: Callable[[], WrittenGrammar] | None = None


@dataclass(frozen=True, slots=True)
class Finish:
    """Why a sequence ended."""

    reason: Literal["stop", "length", "abort", "error"]
    matched: int | str | None = None  # the stop token or string
    message: str = ""
    field: str = ""  # the request's field to blame, if the request caused the error
    unreadable_call: bool = False  # the model ended the reply itself, but wrote a call wrongly

    def error(self) -> RequestError | EngineError:
        return RequestError(self.field, self.message) if self.field else EngineError(self.message)


class Continuation(NamedTuple):
    """A new request for the core, which writes the answer after reasoning that a budget ended."""

    prompt: bytes  # int32 token ids
    sampling: Sampling


class RequestState:
    """Holds one sequence's prompt, and turns its tokens into text, parsed parts and a finish.

    `InputProcessor` creates it, `CoreClient` feeds it on the event loop, and a `Call` reads it to
    write the response. Every list only grows, so a reader needs only its own index into each. The
    result depends on the tokens alone, not on how steps grouped them.
    """

    def __init__(
        self,
        rid: str,
        index: int,
        prompt: Sequence[int],
        sampling: Sampling,
        rules: TextRules,
        tokenizer: Tokenizer | None,
        marks: ReasoningMarks | None = None,
    ) -> None:
        """`marks` has read the prompt, and is needed for a budget where there is no parser."""
        self.rid = rid
        self.index = index  # its position among the sequences of its `Call`
        self.prompt = prompt
        self.sampling = sampling
        self.rules = rules
        self.pictures: Sequence[Picture] = ()  # one for each of `sampling.images`
        self.echo = ""  # the prompt's text, if the reply must start with it
        self.asked_tokens = 0  # the new tokens that must fit; a default limit counts as one
        # The approximate memory of each generated token, with its text and its scores.
        self.bytes_per_token = _TOKEN_BYTES + SCORE_BYTES * (self.scores_per_position - 1)
        self.call_bytes = 0  # the memory that its `Call` holds beside it
        self.bootstrap: Bootstrap | None = None
        self.api_key = ""  # only a caller with this key may abort the sequence

        self.tokens: list[int] = []
        self.pieces: list[str] = []  # the decoded text so far, in pieces that are never empty
        self.logprobs = array("f")  # one for each token if requested, like the rows of `scores`
        self.scores = ScoreRows(sampling)
        self.prompt_logprobs = array("f")  # from `sampling.prompt_logprobs_from` on
        self.prompt_scores = ScoreRows(sampling)
        form = rules.form
        self.parser = ReplyParser(form, rules.stops, keep_stop=rules.keep_stop) if form else None
        self.resubmitted = False  # the core now runs a `Continuation` of it
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.fetched_tokens = 0, 0  # those of them that came from the host, and from the disk
        self.preemptions = 0
        self.acceptance = Acceptance()
        self.finish: Finish | None = None

        # `CoreClient` maintains these.
        self.number = -1  # the id by which the core knows the sequence
        self.listener: Callable[[RequestState], None] | None = None
        self.submitted_at = 0.0
        self.queue_seconds: float | None = None  # set when it starts to run
        self.first_token_at = 0.0
        self.updated_at = 0.0
        self.counted = 0  # the number of tokens already added to the metrics
        self.due = 1  # the number of tokens at which the listener is next called

        self._detokenizer = tokenizer and Detokenizer(
            tokenizer,
            skip_special_tokens=rules.skip_special_tokens,
            keep_markup=bool(rules.form or sampling.grammar),
        )
        # A parser finds stop strings itself, since only it knows where the answer is.
        unparsed = rules.stops and not self.parser
        self._stops = StopFinder(rules.stops, keep_stop=rules.keep_stop) if unparsed else None
        self._tokenizer = tokenizer
        # Where each token starts in the text, kept until the parser knows where the reasoning ends.
        self._starts = array("q") if self.parser else None
        self._characters = 0
        self._budget, self._marks = rules.budget, copy.copy(marks)
        self._opening_tokens = 0  # that came before the parser saw the reasoning open
        self._unscored_mark: list[int] = []  # the tokens of an added `</think>` that await logprobs

    @property
    def scores_per_position(self) -> int:
        return 1 + self.sampling.top_logprobs + len(self.sampling.probe_ids)

    def parts_from(self, first: int) -> list[Part]:
        """Text that no parser reads is all content."""
        if self.parser:
            return self.parser.parts[first:]
        return [Part("content", piece) for piece in self.pieces[first:]]

    def add(self, token: int, logprob: float, scores: bytes | None) -> Continuation | None:
        """Takes a generated token. Those after the one that completed a stop are dropped.

        So is the first token past the reasoning budget. The caller must then abort the core's
        request, drop its later tokens, and submit the continuation that this returns.
        """
        if self.finish:
            return None
        if self._budget is not None and self._exceeds_budget(token):
            self._budget = None
            if (continuation := self._end_reasoning()) or self.finish:
                return continuation
        if self._marks:
            self._marks.add(token)
        if self._starts is not None:
            self._starts.append(self._characters)
        self.tokens.append(token)
        sampling = self.sampling
        if sampling.logprobs:
            self.logprobs.append(logprob)
            if scores:
                self.scores.extend(scores)
        is_stop = token in sampling.stop_ids
        if self._detokenizer and (not is_stop or self.rules.keep_stop):
            self._show(self._detokenizer.add(token))
        if is_stop:
            self.end(Finish("stop", token))
        return None

    def add_prompt_scores(self, logprobs: bytes, scores: bytes) -> None:
        """Takes `PromptLogprobs`. A continuation's are those of the added `</think>`."""
        if not self._unscored_mark:
            self.prompt_logprobs.frombytes(logprobs)
            self.prompt_scores.extend(scores)
            return
        self.logprobs.frombytes(logprobs)
        self.scores.extend(scores)
        scored = len(self.logprobs) - len(self.tokens)
        self._add_mark(self._unscored_mark[:scored])
        del self._unscored_mark[:scored]

    def end(self, finish: Finish) -> None:
        """Releases the text that was held back. Only the first finish counts."""
        if finish.reason == "error":  # held-back text stays hidden after an error
            self.finish = self.finish or finish
            return
        if self._detokenizer and not self.finish:
            self._show(self._detokenizer.finish())
        if self.finish:
            return
        if self._stops:
            self._release(self._stops.finish())
        self._close(finish)

    def _exceeds_budget(self, token: int) -> bool:
        """Whether `token` would be one too many in the reasoning. Only the tokens decide that."""
        assert self._budget is not None
        spent = self._marks.spent if self._marks else None
        if (parser := self.parser) and parser.thinking and not parser.saw_end_think:
            spent = len(self.tokens) - self._opening_tokens
        else:
            self._opening_tokens = len(self.tokens) + 1
        return spent is not None and spent >= self._budget and token not in self.sampling.stop_ids

    def _end_reasoning(self) -> Continuation | None:
        """Adds `</think>`, if the limit leaves room for an answer. The mark may be a stop."""
        assert self._tokenizer and self._detokenizer
        mark, sampling = self._tokenizer.encode(END_THINK, add_special_tokens=False), self.sampling
        generated = len(self.tokens) + len(mark)
        if generated >= sampling.max_new_tokens:
            return None
        self._show(self._detokenizer.finish())
        if self.parser:
            self.pieces.append(END_THINK)
            self.parser.end_reasoning()
            self._starts = None
        elif not self.finish:
            self._show("".join(map(self._detokenizer.add, mark)))
        prompt = array("i", self.prompt) + array("i", self.tokens + mark)
        if sampling.logprobs:
            self._unscored_mark = mark
        else:
            self._add_mark(mark)
        if mark[-1] in sampling.stop_ids or (self.parser and self.parser.done):
            self.end(Finish("stop", mark[-1]))
        if self.finish:
            return None
        self.resubmitted = True
        sampling = replace(
            sampling,
            max_new_tokens=sampling.max_new_tokens - generated,
            min_new_tokens=max(sampling.min_new_tokens - generated, 0),
            generated_in_prompt=generated,
            grammar=after_reasoning(sampling.grammar),
            prompt_logprobs_from=len(prompt) - len(mark) if sampling.logprobs else None,
        )
        return Continuation(prompt.tobytes(), sampling)

    def _add_mark(self, tokens: list[int]) -> None:
        self.tokens += tokens
        if self.parser:
            self.reasoning_tokens = len(self.tokens)

    def _show(self, piece: str) -> None:
        if self._stops and piece:
            piece = self._stops.add(piece)
        self._release(piece)
        if self._starts is not None:
            self._count_reasoning(self._starts)
        if self._stops and self._stops.matched is not None:
            self._close(Finish("stop", self._stops.matched))
        elif self.parser and self.parser.done:
            self._close(Finish("stop"))

    def _release(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)
            if self.parser:
                self._characters += len(piece)
                self.parser.feed(piece)

    def _count_reasoning(self, starts: Sequence[int]) -> None:
        assert self.parser
        if (length := self.parser.reasoning_length) is not None:
            self.reasoning_tokens, self._starts = bisect_left(starts, length), None
        elif self.parser.thinking:
            self.reasoning_tokens = len(starts)

    def _close(self, finish: Finish) -> None:
        if parser := self.parser:
            parser.finish(cut=finish.reason != "stop")
            if self._starts is not None:
                self._count_reasoning(self._starts)
            if parser.stopped_by is not None:
                finish = Finish("stop", parser.stopped_by)
            if parser.broken_calls and finish.reason == "stop":
                # This is the one reason that tells chat's clients that a call is incomplete.
                finish = Finish("length", unreadable_call=True)
        self.finish = finish


class Call(ABC):
    """One request in some wire format, which may hold many sequences.

    In its events and its reply, an iterator may stand for a long list, which is then built only as
    it is written. Each event must be written in full before the next is asked for.
    """

    sequences: list[RequestState]
    stream: bool

    @property
    def has_grammar(self) -> bool:
        return any(each.sampling.grammar for each in self.sequences)

    @abstractmethod
    def events(self, sequence: RequestState) -> list[Any]:
        """The stream's events for whatever this sequence has gained since the last call."""

    def waiting_events(self) -> list[Any]:
        """The events for a stream that has been silent for a while, if its format has any.

        They include its opening event, unless `events` has given that already. OpenAI's and
        SGLang's formats have none, because some benchmarks take any chunk for the first token.
        """
        return []

    def closing_events(self) -> list[Any]:
        """The stream's last events, once every sequence has ended."""
        return []

    def error_events(self, error: Any) -> list[Any]:
        """The stream's last events after a failure, which `error` has in its API's words."""
        return [error]

    @abstractmethod
    def reply(self) -> Any:
        """The unstreamed response, once every sequence has ended."""


def finite(logprob: float) -> float:
    return _LOGPROB_OF_NEVER if logprob == -inf else logprob
