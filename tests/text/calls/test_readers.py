"""A call arrives as the model meant it, or not as a whole call."""

# ruff: noqa: RUF001

import json
import random
import re

import pytest

from redline.text import scanner
from redline.text.calls.tools import Tool
from redline.text.chat_template import ChatTemplate
from redline.text.reply_parser import ReplyForm, ReplyParser, joined
from redline.text.syntaxes import syntax_named
from tests.text.calls.cases import MARKS, random_case
from tests.text.replies import SYNTAXES, TAGGED, TOOLS, in_pieces, message, parse, parsed, written

each_syntax = pytest.mark.parametrize("syntax", SYNTAXES)
each_tagged_syntax = pytest.mark.parametrize("syntax", TAGGED)
PLUGIN = '<plugin>\n  <parameter name="depth">3</parameter>\n</plugin>'


def exactly(calls):
    """Unlike Python's equality, this tells 1 from 1.0 and from True."""
    return json.dumps(calls, sort_keys=True)


def calls_in(syntax, text, **options):
    """Each call's name and arguments, with None for a call that is not whole."""
    parser = parsed(syntax, text, **options)
    parts = joined(parser.parts)
    assert parts == parse(syntax, ["".join(text)], **options)
    names, texts = ([part.text for part in parts if part.kind == k] for k in ("call", "arguments"))
    for at in parser.broken_calls:
        with pytest.raises(json.JSONDecodeError):
            json.loads(texts[at])
        texts[at] = "null"
    return [*zip(names, map(json.loads, texts), strict=True)]


def random_tools_and_calls(rng, syntax):
    cases = {name: random_case(rng, syntax) for name in ["f", "g"][: rng.randint(1, 2)]}
    tools = {name: Tool(name, schema) for name, (schema, _) in cases.items()}
    return tools, [(name, arguments) for name, (_, arguments) in cases.items()]


@each_syntax
def test_any_arguments_of_any_schema_survive_streamed_or_whole(syntax):
    rng = random.Random(syntax)
    for _ in range(120 if syntax in TAGGED else 20):
        tools, calls = random_tools_and_calls(rng, syntax)
        text = written(syntax, calls)
        parts = parse(syntax, in_pieces(rng, text), tools=tools)
        assert parts == parse(syntax, [text], tools=tools), text
        assert exactly(calls_in(syntax, [text], tools=tools)) == exactly(calls), (text, tools)
        assert message(parts)[:2] == ("", "")


@pytest.mark.parametrize(
    "model", ["GLM-5", "GLM-5.3", "Qwen3.5-35B-A3B", "Qwen3.8-27B", "Qwen3-30B-A3B"]
)
def test_any_arguments_survive_a_published_template(shared_configs, model):
    template = ChatTemplate((shared_configs / model / "chat_template.jinja").read_text(), {})
    rng, syntax = random.Random(model), template.tool_call_parser
    for _ in range(30):
        tools, calls = random_tools_and_calls(rng, syntax)
        reply = {"role": "assistant", "content": "On it.", "reasoning_content": "Hm."}
        reply["tool_calls"] = [{"function": {"name": n, "arguments": a}} for n, a in calls]
        history = [{"role": "user", "content": "Go."}, reply]
        text = template.render(history, add_generation_prompt=False).partition("On it.")[2]
        parts = parse(syntax, in_pieces(rng, text.removesuffix("<|im_end|>\n")), tools=tools)
        assert exactly(message(parts)) == exactly(["", "", calls]), text


@each_tagged_syntax
@pytest.mark.parametrize("after", ["", "\nDone."])
def test_no_argument_changes_when_the_model_omits_one_mark(syntax, after):
    calls = [("run", {"code": "a/1", "x": {"a": [1]}, "text": PLUGIN, "count": 3})] * 2
    text = written(syntax, calls)
    omissible = r'</?arg_\w+>|</(｜DSML｜)?(function|invoke|tool_calls?)>| string="\w+"'
    omissible += r"|(?<=\n)</parameter>|</｜DSML｜parameter>|(?<=[=n]text)>|(?<==run)>"
    for mark in re.finditer(omissible, text):
        rest = text[mark.end() :]
        rest = rest.removeprefix("\n") if text[mark.start() - 1] == "\n" else rest
        # Text after GLM's last value, with no `</tool_call>`, may as well be a value cut short.
        damaged = text[: mark.start()] + rest + after * (bool(rest) or syntax != "glm47")
        assert exactly(calls_in(syntax, damaged)) == exactly(calls), damaged


@each_tagged_syntax
def test_a_strict_call_that_omits_a_closing_mark_is_not_handed_over_merged(syntax):
    string = {"type": "string"}
    tools = {"f": Tool("f", {"properties": {"a": string, "b": string}}, strict=True)}
    text = written(syntax, [("f", {"a": "first", "b": "second"})])
    merged = re.sub(r"\n?</(parameter|arg_value|｜DSML｜parameter)>", "", text, count=1)
    assert calls_in(syntax, merged, tools=tools) == [("f", None)]
    quoting = {"a": f"{PLUGIN} <parameter=b>", "b": "second"}
    assert calls_in(syntax, written(syntax, [("f", quoting)]), tools=tools) == [("f", quoting)]


@each_syntax
def test_a_reply_that_ends_inside_an_argument_holds_no_whole_call(syntax):
    text = written(syntax, [("run", {"count": 1, "text": "rm -rf /tmp/a", "x": {"a": [1]}})])
    for end in text.index("tmp/a"), text.index("[1]") + 2, text.index("text") + 2:
        assert calls_in(syntax, text[:end]) == [("run", None)]


@each_syntax
def test_a_repeated_key_is_accepted_only_with_the_same_value(syntax):
    def with_second(value):
        text = written(syntax, [("run", {"text": "a", "count": 1, "code": value}), ("run_all", {})])
        return calls_in(syntax, text.replace("code", "text"))

    assert with_second("a") == [("run", {"text": "a", "count": 1}), ("run_all", {})]
    assert with_second("b") == [("run", None), ("run_all", {})]


@each_tagged_syntax
def test_an_argument_that_the_tool_lacks_is_not_merged_into_another(syntax):
    calls = [("run", {"text": "a", "mode": "w", "count": 1})]
    assert calls_in(syntax, written(syntax, calls)) == calls


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("glm47", "run<arg_key>text</arg_key><arg_value>a</arg_value>, <arg_key>count</arg_key>"
         "<arg_value>1</arg_value>"),
        ("glm47", "run<arg_key>texta</arg_value>"),
        ("qwen3_coder", '<function=run><parameter name="text">a</parameter></function>'),
        ("qwen3_coder", '<function=run>{"text": "a"}</function>'),
        ("qwen", '{"name": "run", "arguments": {"text": "say "hi""}}'),
        ("qwen", '{"name": "run", "arguments": {"count": 1}, "text": "a"}}'),
        ("qwen", '{"name": "run", "args": {"count": 1}}'),
        ("qwen", '{"name": "run", "arguments": ["a"]}'),
        ("qwen", '{"name": "run", "arguments": "a"}'),
        ("qwen", '{"name": "run", "arguments": {"count": NaN}}'),
        ("qwen", '{"name": "run", "arguments": {"text": "a"} b"}}'),
    ],
)  # fmt: skip
def test_a_malformed_call_is_not_passed_off_as_whole(syntax, text):
    assert calls_in(syntax, f"<tool_call>{text}</tool_call>") == [("run", None)]


@pytest.mark.parametrize("braces", ["", "}", "}}"])
def test_a_json_call_may_omit_its_last_braces(braces):
    text = f'<tool_call>\n{{"name": "run", "arguments": {{"x": {{}}{braces}\n</tool_call>'
    assert calls_in("qwen", text) == [("run", {"x": {}})]


@each_syntax
@pytest.mark.parametrize("number", ["1" * 5000, "0.10000000000000000000001", "1E400", "-0.0"])
def test_a_number_keeps_its_digits(syntax, number):
    text = written(syntax, [("f", {"n": 42})]).replace("42", number)
    tools = {"f": Tool("f", {"properties": {"n": {"type": "number"}}})}
    assert parse(syntax, [text], tools=tools)[-1].text == f'{{"n": {number}}}'


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"type": "boolean"}, "True", True),
        ({"pattern": "^[0-9]+$"}, "12", "12"),
        ({"format": "int64"}, "12", 12),
        ({"type": ["string", "integer"], "allOf": [{"minLength": 1}]}, "12", 12),
        ({"if": {"minLength": 2}, "then": {"type": "string"}, "else": {"const": 1}}, "12", "12"),
        ({"anyOf": [{"$ref": "#/properties/v"}, {"type": "string"}]}, "12", "12"),
        ({"type": "integer"}, "twelve", "twelve"),
        ({}, '"a"', '"a"'),
        ({}, "[1]", [1]),
    ],
)
def test_an_unquoted_value_takes_the_type_that_its_schema_allows(schema, text, value):
    tools = {"f": Tool("f", {"properties": {"v": schema}})}
    found = calls_in("glm47", written("glm47", [("f", {"v": text})]), tools=tools)
    assert exactly(found) == exactly([("f", {"v": value})])


@each_syntax
@pytest.mark.parametrize("key", ["text", "tag", "undeclared"])
def test_a_long_string_streams_whatever_marks_it_mentions(syntax, key):
    value = f"A {PLUGIN} " + " and ".join(MARKS) + " word" * 400 + "|rest"
    parser = ReplyParser(ReplyForm(syntax=syntax_named(syntax), tools=TOOLS))
    text = written(syntax, [("run", {"count": 1, key: value})]).partition("|rest")[0]
    for at in range(0, len(text), 3):
        parser.feed(text[at : at + 3])
    sent = joined(parser.parts)[-1].text
    assert json.loads(sent + '"}')[key] == value.partition("|rest")[0]


@pytest.mark.parametrize("syntax", SYNTAXES[:4])
def test_the_text_handled_grows_linearly_with_the_reply(syntax, monkeypatch):
    handled = [0]

    def counting(method):
        def counted(self, argument):
            before, at = self._text, self.position
            result = method(self, argument)
            handled[0] += 1 + abs(self.position - at) + len(self._text) * (self._text is not before)
            return result

        return counted

    for name in "add", "seek":
        monkeypatch.setattr(scanner.Scanner, name, counting(getattr(scanner.Scanner, name)))

    def work(head, unit, count, thinking):
        handled[0], text = 0, head + unit * count
        parsed(syntax, (text[at : at + 7] for at in range(0, len(text), 7)), thinking=thinking)
        return handled[0]

    call = written(syntax, [("run", {"text": "a|b"})])
    head, tail = call.split("|")
    units = [call, head, tail, " " * 20, '<tool_call>{"arguments":["\\"', *MARKS[5::5], f"{call}x"]
    for unit in units:
        for start, thinking in (head, "off"), ("", "off"), ("", "open"):
            assert work(start, unit, 160, thinking) < 2.5 * work(start, unit, 80, thinking), unit
