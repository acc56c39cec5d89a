"""A whole call without its outer mark is a call, and text that only looks like one is not."""

import json
import random

import pytest

from redline.text.calls.tools import Tool
from tests.text.calls.cases import random_case
from tests.text.replies import (
    SYNTAXES,
    every_cut,
    in_pieces,
    message,
    parse,
    parsed,
    unmarked,
    written,
)

CALL = ("run", {"text": "a\n", "count": 3})
each_syntax = pytest.mark.parametrize("syntax", SYNTAXES[:4])
with_inner_marks = pytest.mark.parametrize("syntax", ["qwen3_coder", "deepseekv4"])


@each_syntax
@pytest.mark.parametrize("keep_close", [False, True])
@pytest.mark.parametrize("call", [CALL, ("run_all", {})])
def test_a_reply_that_is_an_unmarked_call_is_a_call(syntax, keep_close, call):
    for pieces in every_cut("Hm.</think>\n" + unmarked(syntax, [call], keep_close)):
        assert message(parse(syntax, pieces, thinking="open")) == ("Hm.", "", [call])


@with_inner_marks
def test_unmarked_calls_may_follow_text_and_each_other(syntax):
    one = unmarked(syntax, [CALL])
    text = f"First:{one}{one}" + f"\nAnd:{one}" * 6 + "\n" + written(syntax, [CALL])
    for pieces in [text], list(text):
        _, content, calls = message(parse(syntax, pieces))
        assert content.split() == ["First:", *["And:"] * 6] and calls == [CALL] * 9
    assert message(parse(syntax, [text], parallel=False)) == ("", "First:", [CALL])


@with_inner_marks
def test_an_unmarked_call_ends_unclosed_reasoning_unless_it_was_a_draft(syntax):
    call = unmarked(syntax, [CALL])
    for pieces in every_cut(f"Hm.{call}"):
        assert message(parse(syntax, pieces, thinking="open")) == ("Hm.", "", [CALL])
    for pieces in every_cut(f"Hm.{call}</think>No."):
        assert message(parse(syntax, pieces, thinking="open")) == (f"Hm.{call}", "No.", [])


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("qwen3_coder", "<function=walk>\n</function>"),
        ("qwen3_coder", "Write <function=run_all>"),
        ("qwen3_coder", "`<function=run>` opens it, and `</function>` closes it."),
        ("qwen3_coder", "<function=run>\n<parameter=count>\n3 and so on"),
        ("qwen3_coder", "<function=run>\n<parameter=text>\n" * 50),
        ("deepseekv4", unmarked("deepseekv4", [("walk", {})]).strip()),
        ("glm47", "run the tests"),
        ("glm47", "run_all"),
        ("glm47", "running<arg_key>"),
        ("qwen", '{"name": "run"}'),
        ("qwen", '{"name": "walk", "arguments": {}}'),
        ("qwen", '{"name": "run_all", "arguments": {}} is how a call looks.'),
        ("qwen", '{"name": "run", "arguments": {"count": }}'),
    ],
)
def test_text_that_is_no_whole_call_to_an_offered_tool_stays_content(syntax, text):
    for pieces in [text], list(text):
        assert message(parse(syntax, pieces)) == ("", text, [])


@each_syntax
def test_an_unmarked_call_that_is_cut_is_incomplete(syntax):
    text = unmarked(syntax, [CALL])
    parser = parsed(syntax, [text[: text.index("count")]], cut=True)
    assert (parser.calls, parser.broken_calls) == (1, {0})


@pytest.mark.parametrize("syntax", ["glm47", "qwen"])
def test_no_call_is_found_where_a_grammar_has_not_checked_it(syntax):
    text = unmarked(syntax, [CALL]).strip()
    assert message(parse(syntax, [text], tools={"run": Tool("run", {}, True)})) == ("", text, [])
    assert message(parse(syntax, [text], calls_lead=True)) == ("", text, [])


@each_syntax
def test_any_arguments_are_read_as_with_the_mark(syntax):
    rng = random.Random(syntax)
    for _ in range(100):
        schema, arguments = random_case(rng, syntax)
        text = written(syntax, [("f", arguments)]).split(">", 1)[1]
        found = message(parse(syntax, in_pieces(rng, text), tools={"f": Tool("f", schema)}))
        assert found == ("", "", [("f", arguments)]), json.dumps(text)
