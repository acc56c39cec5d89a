"""Estimates the host memory that a call holds, in the front end and the core together.

The constants are measured sizes of Python's objects, rounded up.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from redline.engine.frontend.request_state import SCORE_BYTES, RequestState
from redline.spec.errors import RequestError
from redline.text.calls.tools import Tool

# In one request, with each prompt counted once for every choice.
MAX_PROMPT_TOKENS = 2**25
MAX_SCORES = 2**25
MAX_CALL_BYTES = 2**30

_SEQUENCE_BYTES = 6 * 1024
_PROMPT_TOKEN_BYTES = 9  # an int32 in each process, and its share of a page's hash
_LIST_ENTRY_BYTES = 256  # of a bias or a token id, in both processes
_GRAMMAR_COPIES = 4  # its text in each process, as sent and as checked
_JSON_VALUE_BYTES = 100


class Footprint(NamedTuple):
    """What a call holds before its first token. `CoreClient` counts the tokens as they come."""

    own_bytes: int
    # The bytes of the grammars and tools that other calls may hold too, by the `id` of each.
    shared: dict[int, int]


def check_size(sequences: Sequence[RequestState]) -> None:
    """Prompts times choices can make a small body stand for a vast amount of work."""
    if sum(len(each.prompt) for each in sequences) > MAX_PROMPT_TOKENS:
        raise RequestError("n", f"a request may hold {MAX_PROMPT_TOKENS} prompt tokens")
    scores = sum(
        (_scored_prompt_tokens(each) + each.asked_tokens) * each.scores_per_position
        for each in sequences
        if each.sampling.logprobs
    )
    if scores > MAX_SCORES:
        raise RequestError("logprobs", f"a request may ask for {MAX_SCORES} of them, not {scores}")


def footprint(sequences: Sequence[RequestState]) -> Footprint:
    """Leaves out the grammars. Raises RequestError for a call that is too large to hold."""
    own: dict[int, int] = {}  # by `id`, since the sequences of a call share most of their parts
    shared: dict[int, int] = {}
    unshared = 0
    for each in sequences:
        sampling, rules = each.sampling, each.rules
        scores = _scored_prompt_tokens(each) * each.scores_per_position
        unshared += _SEQUENCE_BYTES + each.call_bytes + SCORE_BYTES * (scores + len(rules.stops))
        own[id(each.prompt)] = _PROMPT_TOKEN_BYTES * len(each.prompt) + sys.getsizeof(each.echo)
        for picture in each.pictures:
            own[id(picture)] = len(picture.file.content) + len(picture.fresh_pixels)
        for listed in sampling.logit_bias, sampling.stop_ids, sampling.probe_ids:
            own[id(listed)] = _LIST_ENTRY_BYTES * len(listed)
        if id(rules) not in own:
            own[id(rules)] = sum(map(sys.getsizeof, rules.stops))
            shared.update(_tools(each))
    return _within_limit(Footprint(unshared + sum(own.values()), shared))


def grammar_footprint(sequences: Sequence[RequestState]) -> Footprint:
    """Counts the grammars' text. The core bounds the memory of the compiled ones by itself."""
    grammars = (each.sampling.grammar for each in sequences)
    sizes = {id(grammar): _GRAMMAR_COPIES * len(grammar) for grammar in grammars if grammar}
    return _within_limit(Footprint(0, sizes))


def _within_limit(found: Footprint) -> Footprint:
    if (total := found.own_bytes + sum(found.shared.values())) > MAX_CALL_BYTES:
        raise RequestError(
            "body",
            f"its sequences would take {total >> 20} MiB of memory, and the limit is "
            f"{MAX_CALL_BYTES >> 20}; send them in several requests",
        )
    return found


def _scored_prompt_tokens(sequence: RequestState) -> int:
    first = sequence.sampling.prompt_logprobs_from
    return len(sequence.prompt) - first if first else 0


def _tools(sequence: RequestState) -> Iterator[tuple[int, int]]:
    tools: Sequence[Tool] = [*form.tools.values()] if (form := sequence.rules.form) else []
    for tool in tools:
        yield id(tool), _parsed_bytes(tool.parameters)


def _parsed_bytes(value: Any) -> int:
    text = msgspec.json.encode(value)
    return 2 * len(text) + _JSON_VALUE_BYTES * (1 + sum(map(text.count, b",:[{")))
