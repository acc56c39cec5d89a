# ruff: noqa: RUF001

import json
import random
import re

import pytest

from redline.text.chat_template import ChatTemplate
from redline.text.reply_parser import ReplyForm, ReplyParser, joined
from redline.text.syntaxes import syntax_named
from tests.text.replies import (
    OFFERED,
    SYNTAXES,
    TOOLS,
    every_cut,
    in_pieces,
    message,
    parse,
    parsed,
    written,
)

each_syntax = pytest.mark.parametrize("syntax", SYNTAXES)
WORDS = ["a", " ", "\n", "<", "</", "<tool", "é🙂", '"', "\\", "}", "]", "12", "true", "2>&1", ";"]
MARKUP = re.compile(r"tool_call|think>|arg_|DSML|function=|parameter|python_tag|\"name\"")


def words(rng):
    return "".join(rng.choices(WORDS, k=rng.randrange(6)))


def is_json(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def random_calls(rng):
    def arguments():
        values = {"text": words(rng), "count": rng.randrange(99), "x": {"a": [words(rng), None]}}
        values |= {"flag": rng.choice([True, False, None]), "unit": rng.choice(["cc", 7])}
        return dict(rng.sample(list(values.items()), rng.randrange(6)))

    return [
        ("run", arguments()) if rng.random() < 0.8 else ("run_all", {})
        for _ in range(rng.randint(1, 3))
    ]


@each_syntax
def test_however_a_reply_is_cut_it_reads_as_it_was_meant(syntax):
    rng = random.Random(syntax)
    for _ in range(200):
        thought, said, calls = words(rng), words(rng), random_calls(rng)
        thinking = rng.choice(["open", "optional"])
        text = (
            "<think>" * (thinking == "optional")
            + f"{thought}</think>{said}\n{written(syntax, calls)}"
        )
        parts = parse(syntax, in_pieces(rng, text), thinking=thinking)
        assert message(parts) == (thought.strip(), said.strip(), calls), text


@each_syntax
def test_a_reply_that_stops_short_leaks_no_markup_and_closes_no_half_call(syntax):
    rng = random.Random(syntax)
    for _ in range(8):
        calls = random_calls(rng)
        text = f"<think>Hm.</think>Sure.{written(syntax, calls)}"
        for end in range(len(text)):
            parts = parse(syntax, in_pieces(rng, text[:end]), cut=True, thinking="optional")
            assert not any(MARKUP.search(part.text) for part in parts), text[:end]
            assert all("Sure.".startswith(t) for kind, t in parts if kind == "content"), text[:end]
            arguments = [part.text for part in parts if part.kind == "arguments"]
            for found, (_, meant) in zip(arguments, calls, strict=False):
                try:
                    assert json.loads(found) == meant, text[:end]
                except ValueError:
                    assert found is arguments[-1]


@each_syntax
def test_even_a_garbled_reply_streams_as_it_reads_whole(syntax):
    rng = random.Random(syntax)
    for _ in range(400):
        bits = re.findall(
            r"<[^<>]*>|\w+|.", f"<think>a</think> {written(syntax, random_calls(rng))} b", re.S
        )
        bits = bits[rng.choice([0, 4]) :]
        for _ in range(rng.randrange(5)):
            bits[rng.randrange(len(bits))] = rng.choice(["", "", words(rng), rng.choice(bits)])
        text = "".join(bits[: rng.choice([None, rng.randrange(len(bits))])])
        form = {"thinking": rng.choice(["open", "optional", "off"]), "cut": rng.random() < 0.5}
        form |= {
            name: rng.random() < 0.7 for name in ("parallel", "separate_reasoning", "calls_lead")
        }
        form["stops"] = rng.choice([(), ["\n"], ["a ", "</"]])
        parser = parsed(syntax, in_pieces(rng, text), **form)
        parts = joined(parser.parts)
        assert parts == parse(syntax, [text], **form), text
        arguments = [part.text for part in parts if part.kind == "arguments"]
        assert {at for at, each in enumerate(arguments) if not is_json(each)} == parser.broken_calls


@pytest.mark.parametrize(
    ("model", "syntax"),
    [
        ("GLM-5", "glm47"),
        ("GLM-5.3-Flash", "glm47"),
        ("Qwen3.5-35B-A3B", "qwen3_coder"),
        ("Qwen3-30B-A3B", "qwen"),
    ],
)
def test_what_a_published_template_writes_is_read_back(shared_configs, model, syntax):
    template = ChatTemplate((shared_configs / model / "chat_template.jinja").read_text(), {})
    assert (template.tool_call_parser, template.reasons) == (syntax, True)
    rng, asked = random.Random(0), [{"role": "user", "content": "Go."}]
    prompt = template.render(asked, variables={"tools": OFFERED})
    for _ in range(30):
        calls = random_calls(rng)
        reply = {"role": "assistant", "content": "On it.", "reasoning_content": "Hm."}
        reply["tool_calls"] = [{"function": {"name": n, "arguments": a}} for n, a in calls]
        text = template.render(
            [*asked, reply], add_generation_prompt=False, variables={"tools": OFFERED}
        )
        text = text.removeprefix(prompt).removesuffix("<|im_end|>\n")
        thinking = "open" if prompt.rstrip().endswith("<think>") else "optional"
        assert message(parse(syntax, text, thinking=thinking)) == ("Hm.", "On it.", calls)


def test_deepseeks_example_is_read_back(shared_configs):
    folder = shared_configs / "DeepSeek-V4-Flash" / "encoding_examples"
    meant = json.loads((folder / "test_input_1.json").read_text())["messages"][2]
    text = (folder / "test_output_1.txt").read_text().split("<｜Assistant｜><think>")[1]
    parts = parse("deepseekv4", text.partition("<｜end▁of▁sentence｜>")[0], thinking="open")
    [call] = (each["function"] for each in meant["tool_calls"])
    calls = [(call["name"], json.loads(call["arguments"]))]
    assert message(parts) == (meant["reasoning_content"], "", calls)


@pytest.mark.parametrize(
    ("syntax", "text", "calls"),
    [
        (
            "glm47",
            '<tool_call>run<arg_key>x</arg_key><arg_value>{"a":1}</arg_value></tool_call>',
            [("run", {"x": {"a": 1}})],
        ),
        (
            "glm47",
            "<tool_call>run\n<arg_key>text</arg_key>\n<arg_value>007</arg_value>\n</tool_call>",
            [("run", {"text": "007"})],
        ),
        (
            "deepseekv4",
            written("deepseekv4", [("run", {"text": "ls 2>&1", "count": "5"})]),
            [("run", {"text": "ls 2>&1", "count": "5"})],
        ),
        (
            "qwen3_coder",
            "<tool_call><function=run><parameter=flag>True</parameter><parameter=count>\nNaN\n</parameter>",
            [("run", {"flag": True, "count": "NaN"})],
        ),
        (
            "granite",
            '<tool_call>[{"arguments": {"count": 1}, "name": "run"}]',
            [("run", {"count": 1})],
        ),
        ("granite", ' [{"name": "run_all"}]', [("run_all", {})]),
        ("qwen", '<tool_call>{"name": "new", "arguments": "{\\"a\\": 1}"}', [("new", {"a": 1})]),
        (
            "qwen",
            '<tool_call>{"name": "run", "arguments": {"text": "a\n</tool_call>"}\n</tool_call>',
            [("run", {"text": "a\n</tool_call>"})],
        ),
        ("llama3", '{"type": "function", "name": "run", "parameters": null}', [("run", {})]),
    ],
)
def test_calls_as_models_really_write_them(syntax, text, calls):
    for pieces in every_cut(text):
        assert message(parse(syntax, pieces)) == ("", "", calls)


@each_syntax
@pytest.mark.parametrize(
    "text",
    [
        "Use <tool_call> tags, or <|python_tag|>. ",
        '{"name": "Ann"}',
        " [1, 2]\n",
        "a <",
        "1 </think>",
    ],
)
def test_text_that_only_looks_like_markup_stays_text(syntax, text):
    for pieces in every_cut(text):
        assert message(parse(syntax, pieces, thinking="optional")) == ("", text, [])


@each_syntax
def test_a_string_argument_is_streamed_before_it_ends(syntax):
    parser = ReplyParser(ReplyForm(syntax=syntax_named(syntax), tools=TOOLS))
    parser.feed(written(syntax, [("run", {"text": "first half|second"})]).partition("|second")[0])
    assert parser.parts[-1].text.endswith("first half")


def test_reasoning_can_stay_in_the_content():
    text = "<think>\na\n</think>\n\nb"
    assert parse(None, text, thinking="optional", separate_reasoning=False) == [("content", text)]


CALL = [("run", {"text": "a\n\nb", "count": 1})]
each_reasoning_syntax = pytest.mark.parametrize("syntax", SYNTAXES[:4])


def readings(syntax, text, **options):
    """The reasoning, content and calls, which must not depend on how the text is split."""
    whole, *others = (parse(syntax, each, thinking="open", **options) for each in ([text], text))
    assert others == [whole]
    return message(whole)


@each_reasoning_syntax
def test_a_whole_call_ends_reasoning_that_was_never_closed(syntax):
    mention = f"I use {syntax_named(syntax).opens[0]} now."
    for calls in CALL, CALL * 2, [("run", {"text": "</think>"})], [("run_all", {})]:
        assert readings(syntax, f"{mention}\n{written(syntax, calls)}") == (mention, "", calls)
    begun = written(syntax, CALL).partition("a\n")[0].partition("a\\n")[0] + "? No."
    assert readings(syntax, begun + written(syntax, CALL)) == (begun, "", CALL)


@each_reasoning_syntax
def test_a_call_that_is_only_drafted_or_mentioned_stays_reasoning(syntax):
    draft = written(syntax, [("run", {"text": "rm -r|f"})])
    for thought in draft, f"{draft} Or not.", draft.partition("|")[0], draft.replace("run", "f"):
        assert readings(syntax, f"{thought}</think>No.") == (thought, "No.", [])
        assert readings(syntax, f"{thought}</think>{written(syntax, CALL)}") == (thought, "", CALL)
        assert readings(syntax, thought, cut=True) == (thought, "", [])


@each_reasoning_syntax
def test_a_stop_string_ends_only_the_answers_text(syntax):
    stops, call = ["\n\n"], written(syntax, CALL)
    assert readings(syntax, "a\n\nb</think>\n\nc\n\nd", stops=stops) == ("a\n\nb", "c", [])
    assert readings(syntax, f"a</think>\n\nc\n\n{call}", stops=stops) == ("a", "c", CALL)
    assert readings(syntax, f"a\n\n{call}", stops=stops) == ("a", "", CALL)
    assert readings(syntax, f"a</think>c\n\nd{call}", stops=stops) == ("a", "c", [])
    kept = readings(syntax, "a\n\nb</think>\n\nc\n\nd", stops=stops, separate_reasoning=False)
    assert kept == ("", "a\n\nb</think>\n\nc", [])
    assert readings(syntax, "a</think>b", stops=["</think>"]) == ("a", "", [])
