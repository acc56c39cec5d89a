"""Follows one reply through its grammar, and says which tokens may come next."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from redline.spec.errors import RedlineError
from redline.spec.step import Ints
from redline.text.compiling import LIMITS
from redline.text.tokenizer import Tokenizer

_LONGEST_GREEDY = 32  # bytes


class GrammarError(RedlineError):
    """A grammar cannot be compiled, or cannot be followed any further."""


class _Spelling:
    """Adapts our tokenizer to llguidance. Tool-call marks are plain text, as in the parser."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._control_ids = tokenizer.control_ids | {*eos_ids}
        self.eos_token_id = eos_ids[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = sorted(token for token in self._control_ids if token < size)

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that the grammar forces. It must not lose or add a byte."""
        ids = self._tokenizer.encode(data.decode(errors="replace"), add_special_tokens=False)
        spelled = b"".join(self._tokenizer.token_bytes(token) for token in ids)
        if (
            spelled == data
            and max(ids, default=0) < len(self.tokens)
            and self._control_ids.isdisjoint(ids)
        ):
            return ids
        # The tokenizer added a space, normalized the text or saw a control token, so go greedily.
        ids, start = [], 0
        while start < len(data):
            ends = range(min(start + _LONGEST_GREEDY, len(data)), start, -1)
            end = next((end for end in ends if data[start:end] in self._by_bytes), None)
            if end is None:
                break
            ids.append(self._by_bytes[data[start:end]])
            start = end
        return ids

    @cached_property
    def _by_bytes(self) -> dict[bytes, int]:
        return {data: at for at, data in enumerate(self.tokens) if at not in self._control_ids}


def read_vocabulary(tokenizer: Tokenizer, size: int, eos_ids: Sequence[int]) -> LLTokenizer:
    if not eos_ids:
        raise GrammarError("a grammar needs a model with an EOS token")
    try:
        spelling = TokenizerWrapper(_Spelling(tokenizer, size, eos_ids))
        return LLTokenizer(spelling, eos_token=list(eos_ids))
    except ValueError as error:
        raise GrammarError(f"llguidance cannot use this tokenizer: {error}") from None


class Matcher:
    """One sequence's position in its grammar. `GrammarMasks` owns it.

    Only one thread may use it at a time. The slow calls release the GIL.
    """

    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
        self._eos_ids = frozenset(vocabulary.eos_tokens)
        self._next: bytes | None = None
        # What `masks` last returned. A mask that repeats one of these becomes the same object,
        # whose hash Python has cached.
        self._latest: list[bytes] = []
        self._stop_ids: Sequence[int] = ()
        self._tokens_due = 0  # so many more must come before one of `_stop_ids`
        # llguidance cannot take a token back in a grammar that has `stop=` or `max_tokens=`.
        allowed = np.unpackbits(self.prepare().view(np.uint8), bitorder="little")
        trial = self._matcher.deep_copy()
        self._rewinds = trial.consume_token(int(allowed.argmax())) and trial.rollback(1)

    def copy(self, min_tokens: int = 0, stop_ids: Sequence[int] = ()) -> "Matcher":
        """Takes microseconds, since the copy shares the compiled rules and the next mask.

        `masks` leaves `stop_ids` out for `min_tokens`, unless the grammar allows nothing else.
        """
        other = copy.copy(self)
        other._tokens_due, other._stop_ids = min_tokens, stop_ids
        other._matcher = self._matcher.deep_copy()
        return other

    def advance(self, tokens: Sequence[int]) -> None:
        self._next = None
        self._tokens_due -= len(tokens)
        self._matcher.consume_tokens(list(tokens))

    def prepare(self) -> Ints:
        """The mask of the next token, which is kept until `advance`."""
        return np.frombuffer(self._next_mask(), np.int32)

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """The next token's mask, and one after each draft for as long as the grammar allows them.

        Bit `t % 8` of byte `t // 8` allows token `t`. A mask may be longer than the vocabulary.
        """
        masks = [self._next_mask()]
        matcher = self._matcher if self._rewinds or not drafts else self._matcher.deep_copy()
        for draft in drafts:
            if draft < 0 or draft in self._eos_ids or not masks[-1][draft // 8] >> draft % 8 & 1:
                break
            matcher.consume_token(draft)
            masks.append(self._compute(matcher))
        if len(masks) > 1 and self._rewinds:
            matcher.rollback(len(masks) - 1)
            _check(matcher)
        self._latest = masks
        if (early := self._tokens_due) > 0:
            return [*map(self._without_stops, masks[:early]), *masks[early:]]
        return masks

    def _next_mask(self) -> bytes:
        if self._next is None:
            self._next = self._compute(self._matcher)
        return self._next

    def _compute(self, matcher: LLMatcher) -> bytes:
        mask = matcher.compute_bitmask()
        _check(matcher)
        for known in self._latest:
            if known == mask:
                return known
        return mask

    def _without_stops(self, mask: bytes) -> bytes:
        others = bytearray(mask)
        for token in self._stop_ids:
            others[token // 8] &= ~(1 << token % 8)
        return bytes(others) if np.frombuffer(others, np.int32).any() else mask


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().strip().partition("\n")[0]
        raise GrammarError(f"cannot be enforced: {cause}")
