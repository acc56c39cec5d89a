"""Structured output from a model of random weights, on the CPU."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

import redline
from redline.api.replies import json_pieces
from redline.engine.core import structured_output
from redline.engine.frontend.openai.chat import ChatCall
from redline.spec.errors import RequestError
from redline.text.matcher import GrammarError, Matcher
from tests.api.limits.test_overload import until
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
    plain = hundred(folder, speculative_algorithm="NONE")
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
    tool["parameters"]["additionalProperties"] = False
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
        replies = [json.loads(b"".join(json_pieces(call.reply()))) for call in calls]
        return [choice for reply in replies for choice in reply["choices"]], calls

    plain, _ = choices(speculative_algorithm="NONE")
    drafted, calls = choices(speculative_algorithm="NGRAM")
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
    asked = {"regex": f"[a-z]{{{8 + stuck_at}}}", "sampling_seed": 1}
    expected = engine.generate("a", asked | {"regex": f"({asked['regex']})"})["text"]
    stuck, freed, calls, compute = threading.Event(), threading.Event(), [], Matcher._compute

    def slow(matcher, inner):
        on_a_thread = threading.current_thread().name != "redline-core"
        calls.extend([matcher] * on_a_thread)
        if on_a_thread and len(calls) == stuck_at:
            stuck.set()
            assert freed.wait(PATIENCE)
        return compute(matcher, inner)

    monkeypatch.setattr(Matcher, "_compute", slow)
    monkeypatch.setattr(structured_output, "_SECONDS_PER_MASK", -1)  # every mask counts as slow
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(engine.generate, "a", asked)
        assert stuck.wait(PATIENCE)
        free, digits = engine.generate(
            ["b", "c"], [{"min_tokens": 5, "max_tokens": 5}, {"regex": "[0-9]{3}"}]
        )
        assert len(free["output_ids"]) == 5 and digits["text"].isdigit() and not waiting.done()
        for _ in range(3):  # with no step to report, the core still shows that it is alive
            until(lambda heard_at=engine._core.heard_at: engine._core.heard_at > heard_at)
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


def test_waiting_requests_share_one_compiled_grammar_which_outlives_them(engine, monkeypatch):
    compiled, copies, init, copy = [], [], Matcher.__init__, Matcher.copy
    monkeypatch.setattr(Matcher, "__init__", lambda *given: compiled.append(1) or init(*given))
    monkeypatch.setattr(Matcher, "copy", lambda *given: copies.append(1) or copy(*given))
    asked = {"regex": "shared[0-9]", "n": 16}
    for _ in range(2):
        replies = engine.generate(["a", "b"], asked)
        assert all(re.fullmatch(asked["regex"], reply["text"]) for reply in replies)
    assert (len(compiled), len(copies)) == (1, 64)


def test_a_step_carries_each_mask_once_however_many_reads_have_it(engine, monkeypatch):
    steps, build = [], structured_output.GrammarMasks.masks

    def recorded(*given):
        steps.append(build(*given))
        return steps[-1]

    monkeypatch.setattr(structured_output.GrammarMasks, "masks", recorded)
    replies = engine.generate("a", {"regex": "[a-z]{9}", "n": 4})
    assert all(reply["text"].isalpha() for reply in replies)
    assert any(len(step.numbers) > len(step.distinct) for step in steps)
    assert all(len(np.unique(step.distinct, axis=0)) == len(step.distinct) for step in steps)


def test_callers_share_no_compiled_grammar_and_each_keeps_its_own(engine, monkeypatch):
    compiled, init = [], Matcher.__init__
    monkeypatch.setattr(Matcher, "__init__", lambda *given: compiled.append(1) or init(*given))
    salts = [f"user {at}" for at in range(24)]
    for _ in range(2):
        engine.generate(["a"] * 24, {"regex": "own"}, cache_salt=salts)
        assert len(compiled) == 24
    monkeypatch.setattr(structured_output, "_UNUSED_BYTES", 0)
    for _ in range(2):
        engine.generate("a", {"regex": "own"}, cache_salt="late")
    assert len(compiled) == 26


def test_a_minimum_of_tokens_holds_until_the_grammar_ends(engine):
    eager = {"regex": "[ab]{0,6}", "logit_bias": {"258": 100}}
    replies = engine.generate(["a"] * 3, [eager | {"min_new_tokens": n} for n in (0, 4, 20)])
    assert [len(reply["text"]) for reply in replies] == [0, 4, 6]
    assert {reply["meta_info"]["finish_reason"]["matched"] for reply in replies} == {258}


def test_grammars_wait_to_be_compiled_while_the_others_take_too_much_memory(engine, monkeypatch):
    monkeypatch.setattr(structured_output, "_MAX_COMPILED_BYTES", 0)
    replies = engine.generate(["a"] * 12, [{"guided_choice": [f"no. {at}"]} for at in range(12)])
    assert [reply["text"] for reply in replies] == [f"no. {at}" for at in range(12)]


@pytest.mark.parametrize("overlap", [True, False])
def test_after_a_slow_mask_the_other_choices_sit_out_and_keep_their_bits(
    tiny_model, monkeypatch, overlap
):
    asked = {"regex": "[a-z]{12}", "n": 4, "sampling_seed": 3}
    scoring = {"return_logprob": True, "logprob_start_len": 0}
    settings = {"context_length": 512, "disable_overlap_schedule": not overlap}
    with redline.Engine(tiny_model(HYBRID), device="cpu", **settings) as engine:
        plain = engine.generate("a" * 70, asked, **scoring)
        monkeypatch.setattr(structured_output, "_STALL_SECONDS", -1)  # every mask stalls its step
        put_off = engine.generate("a" * 70, asked, **scoring)
        assert engine.flush_cache()
    assert sum(reply["meta_info"]["num_retractions"] for reply in put_off) >= 3
    metas = [[reply["meta_info"] for reply in side] for side in (put_off, plain)]
    for name in ("input_token_logprobs", "output_token_logprobs"):
        assert [meta[name] for meta in metas[0]] == [meta[name] for meta in metas[1]]


def test_a_matcher_that_outgrows_its_memory_ends_only_its_own_request(engine, monkeypatch):
    monkeypatch.setattr(structured_output, "_MAX_MATCHER_BYTES", 2**21)
    with pytest.raises(RequestError, match=r"too much memory|too many"):
        engine.generate("a", {"regex": "[xy]((a{1000}){1000}){1000}"})
    assert engine.generate("a", {"regex": "ok"})["text"] == "ok"


def test_a_grammar_that_fails_ends_only_its_own_request(engine, monkeypatch):
    with pytest.raises(RequestError, match=r"sampling_params\.regex: .*unclosed group"):
        engine.generate("a", {"regex": "(a"})

    def fail(*arguments):
        raise GrammarError("too complex")

    with monkeypatch.context() as patch, pytest.raises(RequestError, match="regex: too complex"):
        patch.setattr(Matcher, "masks", fail)
        engine.generate("a", {"regex": "a"})
    assert engine.generate("a", {"guided_choice": ["yes"], "ignore_eos": True})["text"] == "yes"
    assert engine.flush_cache()


def test_ebnf_and_structural_tags_are_followed(engine):
    sums = {"ebnf": '\ufeffroot ::= n ("+" n){2}\r\nn ::= [0-9]\r\n'}
    assert re.fullmatch(r"\d\+\d\+\d", engine.generate("a", sums)["text"])
    tag = {"structures": [{"begin": "!f ", "schema": {"const": 7}, "end": ";"}], "triggers": ["!"]}
    asked = {"structural_tag": json.dumps(tag), "logit_bias": {"0": 100}, "max_tokens": 10}
    assert engine.generate("a", asked)["text"] == "!f 7;!f 7;"
