"""Finds defects in an answer's text, such as wrong facts, loops or garbage.

It needs no logprobs.
"""

import json
import re
from collections.abc import Iterator

from redline.lab.verify.answer import Answer, Call
from redline.lab.verify.probes import CODE, TOOLS, Probe

_MARKUP = re.compile(
    r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|\uff5cDSML\uff5c|\[/?(?:TOOL_CALLS|INST)\]|</?s>"
    r"|</?(?:tool_calls?|tool_response|think|function|parameter|arg_key|arg_value)\b"
)
# This matches a short piece eight times in a row, or a longer phrase four times.
_LOOP = re.compile(r"(\S.{0,7}?)\1{7,}|(\S.{8,79}?)\2{3,}", re.DOTALL)
_BROKEN = re.compile(r"[\ufffd\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_FOREIGN_LETTER = re.compile(r"[^\W\x00-\u024f]")  # every prompt is English
_MOST_FOREIGN_LETTERS = 1
_SEARCHED = 4096  # characters of an answer that are searched
# The defects in each group are symptoms of the same weakness in a model.
_RELATED = (
    frozenset({"wrong-fact", "lost-fact", "broken-call", "invented-call"}),
    frozenset({"loop", "garbage", "leaked-markup"}),
)


def defects(probe: Probe, answer: Answer, characters: int | None = None) -> frozenset[str]:
    """Returns the names of the answer's defects. `characters` limits the check to its start."""
    return frozenset(_find(probe, answer, min(characters or _SEARCHED, _SEARCHED)))


def related_defects(found: frozenset[str]) -> frozenset[str]:
    """Returns the groups of these defects.

    Rounding alone can turn one into another of its group.
    """
    return frozenset().union(*(group for group in _RELATED if group & found))


def _find(probe: Probe, answer: Answer, characters: int) -> Iterator[str]:
    arguments = "".join(f" {call.arguments}" for call in answer.calls)
    said = (answer.text + arguments)[:characters]
    everything = (answer.reasoning + said)[:characters]
    if probe.facts:
        if set(CODE.findall(said)) - probe.codes:
            yield "wrong-fact"
        elif not all(fact in " ".join(said.split()) for fact in probe.facts):
            yield "lost-fact"
    for call in answer.calls:
        if call.name not in TOOLS or call.name != probe.call:
            yield "invented-call"
        elif not _is_whole(call):
            yield "broken-call"
    if probe.call and not answer.calls:
        yield "broken-call"
    if _MARKUP.search(said):
        yield "leaked-markup"
    if _LOOP.search(everything):
        yield "loop"
    # max_tokens can cut the last character in half, which is not a defect.
    broken = _BROKEN.search(everything.rstrip("\ufffd"))
    if broken or len(_FOREIGN_LETTER.findall(everything)) > _MOST_FOREIGN_LETTERS:
        yield "garbage"


def _is_whole(call: Call) -> bool:
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return False
    return isinstance(arguments, dict) and list(arguments) == [TOOLS[call.name][0]]
