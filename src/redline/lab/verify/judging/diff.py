"""Measures how two answers to one prompt differ. `standard.py` decides whether that is a fault."""

import msgspec

from redline.lab.client.vocabulary import common_length
from redline.lab.verify.answer import Answer, Token

_HELD_BACK = 16  # a server may hold back so many characters, in case they start a marker
_FULL_LIST = 4  # with so many top logprobs, a token that is not among them was unlikely


class AnswerDiff(msgspec.Struct, kw_only=True):
    """The difference between an answer and its reference.

    Tokens are compared only up to `split`, since the contexts differ after it. Positions count from
    0, and logprobs are in nats.
    """

    tokens: int = 0  # how many tokens were compared
    scored: bool = False  # both answers have top logprobs
    first: int | None = None  # the first token with any changed bit
    split: int | None = None  # the first position with a different token
    margin: float = 0.0  # at the split, the larger of each token's leads over the other
    outside_top: bool = False  # the token at the split is not in the reference's top logprobs
    shift: float = 0.0  # the largest change in a chosen token's logprob
    shifted: int = 0  # the position of that change
    lead_change: float | None = None  # the largest change in a token's lead over the runner-up
    character: int | None = None  # the position of the first different character
    reworded: bool = False  # more than white space differs

    @property
    def same(self) -> bool:
        return self.first is None and self.character is None


def diff_answers(reference: Answer, answer: Answer) -> AnswerDiff:
    """Compares two answers. If either was cut short, only their common length counts."""
    whole = reference.asked == answer.asked and bool(reference.finish and answer.finish)
    found = AnswerDiff(tokens=min(reference.count, answer.count))
    if reference.tokens and answer.tokens:
        found.scored = reference.scored and answer.scored
        _compare_tokens(reference, answer, whole, found)
    _compare_text(reference, answer, whole, found)
    return found


def _compare_tokens(reference: Answer, answer: Answer, whole: bool, found: AnswerDiff) -> None:
    # Under a repetition penalty or a banned EOS, a greedy answer can skip the likeliest token.
    penalised = any(
        token.top and token.logprob is not None and token.logprob < token.top[0][1]
        for token in reference.tokens
    )
    for at, (old, new) in enumerate(zip(reference.tokens, answer.tokens, strict=False)):
        if old != new and found.first is None:
            found.first = at
        if old.name != new.name:
            found.split, found.tokens = at, at + 1
            if found.scored:
                before, after = _lead(old, new.name), _lead(new, old.name)
                found.margin = (before + after) / 2 if penalised else max(before, after)
                found.outside_top = (
                    not penalised
                    and len(old.top) >= _FULL_LIST
                    and old.logprob_of(new.name) is None
                )
            return
        if old.logprob is not None and new.logprob is not None:
            _compare_logprobs(old, new, new.logprob - old.logprob, at, found)
    shorter, longer = sorted((reference, answer), key=lambda each: len(each.tokens))
    if (at := len(shorter.tokens)) < len(longer.tokens) and (whole or shorter.ended):
        # One answer ended here with an EOS that is not listed. In the other, EOS was at best the
        # runner-up.
        found.split, found.first = at, at if found.first is None else found.first
        if found.scored and not penalised:
            (_, best), (_, second), *_ = longer.tokens[at].top
            found.margin = best - second


def _compare_logprobs(old: Token, new: Token, change: float, at: int, found: AnswerDiff) -> None:
    if abs(change) > found.shift:
        found.shift, found.shifted = abs(change), at
    for alternative, before in old.top:
        if alternative != old.name:
            if (after := new.logprob_of(alternative)) is not None:
                found.lead_change = max(found.lead_change or 0.0, abs(change - (after - before)))
            return


def _lead(token: Token, alternative: str) -> float:
    """Returns how far the chosen token's logprob is above that of `alternative`.

    An alternative that is not listed is at most as likely as the last one that is.
    """
    rated = token.logprob_of(alternative)
    own = token.top[0][1] if token.logprob is None else token.logprob
    return own - (token.top[-1][1] if rated is None else rated)


def _compare_text(reference: Answer, answer: Answer, whole: bool, found: AnswerDiff) -> None:
    shorter, longer = sorted((reference, answer), key=lambda each: len(each.written))
    one, other = shorter.written, longer.written
    if whole:
        parts = [(each.reasoning, each.text, each.calls) for each in (reference, answer)]
        differs = parts[0] != parts[1] or reference.finish != answer.finish
    else:
        if not shorter.ended:
            one = one[:-_HELD_BACK]
            other = other[: len(one)]
        differs = one != other
    if differs:
        found.character = common_length(one, other)
        one, other = "".join(one.split()), "".join(other.split())
        found.reworded = one != other if whole or shorter.ended else not _agree(one, other)


def _agree(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)
