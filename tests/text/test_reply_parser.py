# ruff: noqa: RUF001

import itertools
import json
import random
import re

import pytest

from redline.text.chat_template import ChatTemplate
from redline.text.reply_parser import ReplyForm, ReplyParser
from redline.text.syntaxes import syntax_named
from tests.text.replies import OFFERED, SYNTAXES, TOOLS, message, parse, written

each_syntax = pytest.mark.parametrize("syntax", SYNTAXES)
WORDS = ["a", " ", "\n", "<", "</", "<tool", "é🙂", '"', "\\", "}", "]", "12", "true", "2>&1", ";"]
MARKUP = re.compile(r"tool_call|think>|arg_|DSML|function=|parameter|python_tag|\"name\"")


def words(rng):
    return "".join(rng.choices(WORDS, k=rng.randrange(6)))


def random_calls(rng):
    def arguments():
        values = {"text": words(rng), "count": rng.randrange(99), "x": {"a": [words(rng), None]}}
        values |= {"flag": rng.choice([True, False, None]), "unit": rng.choice(["cc", 7])}
        return dict(rng.sample(list(values.items()), rng.randrange(6)))

    return [
        ("run", arguments()) if rng.random() < 0.8 else ("run_all", {})
        for _ in range(rng.randint(1, 3))
    ]


def in_pieces(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 4, len(text)])))
    return [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]


def every_cut(text):
    return [[text], list(text), *([text[:at], text[at:]] for at in range(len(text)))]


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
        assert parse(syntax, in_pieces(rng, text), **form) == parse(syntax, [text], **form), text


@pytest.mark.parametrize(
    ("model", "syntax"),
    [("GLM-5", "glm47"), ("Qwen3.5-35B-A3B", "qwen3_coder"), ("Qwen3-30B-A3B", "qwen")],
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
            "<tool_call><function=run><parameter=flag>True</parameter><parameter=count>\nNaN\n",
            [("run", {"flag": True, "count": "NaN\n"})],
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
