"""Structured output from a model of random weights, on the CPU."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import redline
from redline.api.openai.chat import ChatCall
from redline.engine.core import structured_output
from redline.spec.errors import RequestError
from redline.text.matcher import GrammarError, Matcher
from tests.engine.test_exactness import assert_same_bits
from tests.engine.test_hybrid import HYBRID

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "names": {"type": "array", "items": {"enum": ["name", None, 1.5]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
PATIENCE = 60


def hundred(folder, **settings):
    tries = [{"json_schema": SCHEMA, "sampling_seed": i, "max_new_tokens": 400} for i in range(100)]
    with redline.Engine(folder, device="cpu", context_length=512, **settings) as engine:
        return engine.generate(['{"name"'] * 100, tries, return_logprob=True, top_logprobs_num=1)


@pytest.mark.usefixtures("full_depth")
@pytest.mark.parametrize("algorithm", ["NGRAM", pytest.param("NEXTN", marks=pytest.mark.slow)])
def test_a_hundred_tries_are_valid_and_speculation_changes_no_bit(tiny_model, algorithm):
    folder = tiny_model(HYBRID if algorithm == "NEXTN" else "llama")
    plain = hundred(folder)
    for reply in plain:
        jsonschema.validate(json.loads(reply["text"]), SCHEMA)
    assert len({reply["text"] for reply in plain}) > 90
    drafted = hundred(folder, speculative_algorithm=algorithm, speculative_num_steps=2)
    metas = [[reply["meta_info"] for reply in side] for side in (drafted, plain)]
    assert_same_bits(*metas, ["output"])
    assert 0 < sum(meta["spec_accept_rate"] for meta in metas[0]) < 100


@pytest.mark.usefixtures("full_depth")
def test_a_drafted_fence_after_the_reasoning_is_rejected(tiny_model, tmp_path):
    """The model favours `</think>` and backticks, and the prompt makes NGRAM draft both."""
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    vocabulary = folder / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text("utf-8").replace('"<259>"', '"</think>"'), "utf-8")
    (folder / "chat_template.jinja").write_text("{# <arg_key> #}{{ messages[0].content }}<think>")
    body = {
        "messages": [{"role": "user", "content": "`" * 20}],
        "n": 8,
        "seed": 0,
        "logprobs": True,
    }
    body |= {
        "logit_bias": {"259": 99, str(ord("`") - 33): 100},
        "temperature": 3,
        "max_tokens": 400,
    }
    tool = {"name": "f", "parameters": {"properties": {"a": {"enum": [1, "x"]}}, "required": ["a"]}}
    forms = (
        {"json_schema": SCHEMA},
        {"tools": [{"function": tool}], "tool_choice": {"function": tool}},
    )

    def choices(**settings):
        with redline.Engine(folder, device="cpu", context_length=512, **settings) as engine:
            calls = [
                ChatCall(body | form, engine._processor, engine._launch.settings) for form in forms
            ]
            for call in calls:
                engine._run(engine._core.complete(call.sequences))
        return [choice for call in calls for choice in call.reply()["choices"]], calls

    (plain, _), (drafted, calls) = choices(), choices(speculative_algorithm="NGRAM")
    assert [choice["logprobs"] for choice in drafted] == [choice["logprobs"] for choice in plain]
    assert any(each.acceptance.rate for each in calls[0].sequences)
    messages = [choice["message"] for choice in drafted]
    assert any(message["reasoning_content"] for message in messages)
    for message in messages[:8]:
        jsonschema.validate(json.loads(message["content"]), SCHEMA)
    for message in messages[8:]:
        [call] = message["tool_calls"]
        assert call["function"]["arguments"] in ('{"a": 1}', '{"a": "x"}')


@pytest.fixture(scope="module")
def engine(tiny_model):
    small = {"context_length": 512, "max_total_tokens": 512}
    with redline.Engine(tiny_model("llama"), device="cpu", **small) as engine:
        yield engine


@pytest.mark.parametrize("stuck_at", [1, 5], ids=["compiling", "a later mask"])
def test_a_slow_grammar_stalls_no_other_request(engine, monkeypatch, stuck_at):
    asked = {"regex": "[a-z]{8}", "sampling_seed": 1}
    expected = engine.generate("a", asked)["text"]
    stuck, freed, calls, prepare = threading.Event(), threading.Event(), [], Matcher.prepare

    def slow(matcher):
        calls.append(matcher)
        if calls.count(calls[0]) == stuck_at and not stuck.is_set():
            stuck.set()
            assert freed.wait(PATIENCE)
        return prepare(matcher)

    monkeypatch.setattr(Matcher, "prepare", slow)
    monkeypatch.setattr(structured_output, "_SECONDS_PER_MASK", -1)  # every mask counts as slow
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(engine.generate, "a", asked)
        assert stuck.wait(PATIENCE)
        free, digits = engine.generate(
            ["b", "c"], [{"min_tokens": 5, "max_tokens": 5}, {"regex": "[0-9]{3}"}]
        )
        assert len(free["output_ids"]) == 5 and digits["text"].isdigit() and not waiting.done()
        freed.set()
        assert waiting.result()["text"] == expected


@pytest.mark.parametrize("paced", [False, True])
def test_a_preempted_request_goes_on_where_its_grammar_was(engine, monkeypatch, paced):
    asked = [{"regex": "([a-z][0-9]){90}", "seed": i, "max_tokens": 200} for i in range(3)]
    expected = engine.generate("a" * 60, asked[-1])["text"]
    if paced:
        monkeypatch.setattr(structured_output, "_SECONDS_PER_MASK", -1)
    replies = engine.generate(["a" * 60] * 3, asked)
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies)
    assert all(re.fullmatch(asked[0]["regex"], reply["text"]) for reply in replies)
    assert replies[-1]["text"] == expected


def test_a_grammar_that_fails_ends_only_its_own_request(engine, monkeypatch):
    with pytest.raises(RequestError, match=r"sampling_params\.regex: .*unclosed group"):
        engine.generate("a", {"regex": "(a"})

    def fail(*arguments):
        raise GrammarError("too complex")

    with monkeypatch.context() as patch, pytest.raises(RequestError, match="regex: too complex"):
        patch.setattr(Matcher, "fill", fail)
        engine.generate("a", {"regex": "a"})
    assert engine.generate("a", {"guided_choice": ["yes"], "ignore_eos": True})["text"] == "yes"
    assert engine.flush_cache()


def test_ebnf_and_structural_tags_are_followed(engine):
    sums = {"ebnf": '\ufeffroot ::= n ("+" n){2}\r\nn ::= [0-9]\r\n'}
    assert re.fullmatch(r"\d\+\d\+\d", engine.generate("a", sums)["text"])
    tag = {"structures": [{"begin": "!f ", "schema": {"const": 7}, "end": ";"}], "triggers": ["!"]}
    asked = {"structural_tag": json.dumps(tag), "logit_bias": {"0": 100}, "max_tokens": 10}
    assert engine.generate("a", asked)["text"] == "!f 7;!f 7;"
