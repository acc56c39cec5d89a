import itertools

import pytest

from redline.spec.errors import RequestError
from tests.text.schemas.languages import for_content, language

FREE = {"type": "any_text"}
NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}


def text(value):
    return {"type": "const_string", "value": value}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def sequence(*elements):
    return {"type": "sequence", "elements": [*elements]}


def accepting(given):
    wanted = {"type": "structural_tag", "format": given}
    return language(for_content(response_format=wanted).source)


TAGS = [tag("<f=a>", NUMBER, "</f>"), tag("<f=b>", FREE, ["</f>", ";"])]
CALLS = {"type": "triggered_tags", "triggers": ["<f="], "tags": TAGS}
LISTED = {"type": "tags_with_separator", "tags": TAGS, "separator": ","}
A, B = "<f=a>1</f>", "<f=b>x <y;"
THOUGHT = tag("<think>", FREE, "</think>")


@pytest.mark.parametrize(
    ("given", "good", "bad"),
    [
        (CALLS, ["", "Hi <f", f"x{A}y{B}z"], ["<f=c>", "<f=a>x</f>", "<f=b>x"]),
        (CALLS | {"at_least_one": True}, [A, f"{A}y{B}"], ["", f"x{A}"]),
        (CALLS | {"stop_after_first": True}, ["x", f"x{A}"], [f"{A}y", A + A]),
        (CALLS | {"at_least_one": True, "stop_after_first": True}, [B], ["", f"{B} "]),
        (CALLS | {"excludes": ["no"]}, [f"n{A}o"], [f"no{A}", f"{A}a note"]),
        (LISTED, ["", f"{A},{B},{A}"], [f"{A},", A + B, "x"]),
        (LISTED | {"at_least_one": True, "stop_after_first": True}, [A], ["", f"{A},{A}"]),
        (sequence(THOUGHT, CALLS), [f"<think>a</think>b{A}"], [A, "<think>a"]),
        (tag("[", CALLS, "]"), ["[]", f"[x{A}y]"], ["[x", "[<f=c>]", "[]x"]),
        (sequence(FREE, text("="), NUMBER), ["a=1", "=1"], ["a=b", "a"]),
        (sequence(FREE, {"type": "or", "elements": TAGS}), [f"x{A}", B], ["x"]),
        (sequence(FREE, {"type": "plus", "content": TAGS[0]}), [f"x{A}{A}"], ["x", f"{A}x"]),
        (sequence(FREE, {"type": "optional", "content": TAGS[0]}), ["x", f"x{A}"], [f"{A}x"]),
        (
            sequence({"type": "optional", "content": THOUGHT}, NUMBER),
            ["1", "<think></think>2"],
            [""],
        ),
        (
            {"type": "repeat", "min": 2, "max": 3, "content": text("a")},
            ["aa", "aaa"],
            ["a", "aaaa"],
        ),
        ({"type": "star", "content": text("ab")}, ["", "abab"], ["aba"]),
        (tag("(", {"type": "regex", "pattern": "[a-c]+"}, ")"), ["(ab)"], ["()", "(d)"]),
        (tag("(", {"type": "grammar", "grammar": 'root ::= "x" | "y"'}, ")"), ["(x)"], ["(z)"]),
        ({"type": "dispatch", "rules": [["#", TAGS[0]]]}, [f"a#{A}b#{A}"], ["a#b"]),
        ({"type": "dispatch", "rules": [["#", NUMBER]], "loop": False}, ["a", "a#1"], ["#1b"]),
    ],
)
def test_a_format_allows_what_xgrammar_defines(given, good, bad):
    accepts = accepting(given)
    assert [*itertools.filterfalse(accepts, good)] == [] == [*filter(accepts, bad)]


def test_the_older_form_is_a_format_of_triggered_tags():
    structures = [{"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}]
    older = for_content(structural_tag={"structures": structures, "triggers": ["<f="]})
    newer = for_content(structural_tag={"format": CALLS | {"tags": TAGS[:1]}})
    assert older.source == newer.source


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"type": "token", "token": 1}, "'token'"),
        ({"type": "tag", "begin": "a"}, "'tag'.*lacks a field"),
        (7, "'7'"),
        (NUMBER | {"style": "qwen_xml"}, "`style`"),
        (FREE | {"max_tokens": 5}, "`max_tokens`"),
        (FREE | {"excludes": [""]}, "`excludes`"),
        (CALLS | {"triggers": ["<g"]}, "triggers"),
        (sequence(FREE, NUMBER), "never end"),
        ({"type": "star", "content": FREE}, "never end"),
        ({"type": "repeat", "min": 3, "max": 2, "content": NUMBER}, "repeat"),
        (sequence(*[FREE, text("a")] * 600), "too many|more than"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_named(given, cause):
    with pytest.raises(RequestError, match=f"response_format.format: .*({cause})"):
        accepting(given)
