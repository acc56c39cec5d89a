"""What each wire format sends to the core, and the shapes that come back."""

import json
import shutil
from array import array
from math import inf

import pytest
import tokenizers
from msgspec.structs import replace

from redline.spec.errors import CheckpointError
from redline.spec.sampling import Sampling
from tests.api.scripted import events, logprob_of

EOS = 258
CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


def prompt_text(server):
    ids = array("i", server.submitted().prompt).tolist()
    return server.processor.tokenizer.decode(ids, skip_special_tokens=False)


def test_both_spellings_of_every_parameter_reach_the_core(server):
    same = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.5}
    same |= {"frequency_penalty": -1.0, "presence_penalty": 2.0}
    lists = {"logit_bias": {"5": -100}, "stop_token_ids": [9, 9]}
    server.play("a")
    sglang = dict(max_new_tokens=8, min_new_tokens=2, sampling_seed=11, **same, **lists)
    server.post("/generate", text="hi", sampling_params=sglang)
    openai = dict(min_tokens=2, seed=11, **same, **lists)
    server.post("/v1/completions", prompt="hi", max_tokens=8, **openai)
    server.post(CHAT, messages=HI, max_completion_tokens=8, max_tokens=99, **openai)
    expected = Sampling(max_new_tokens=8, min_new_tokens=2, seed=11, **same)
    expected = replace(expected, logit_bias=((5, -100.0),), stop_ids=(9, EOS))
    assert [server.submitted().sampling for _ in range(3)] == [expected] * 3


def test_default_limits_follow_the_route_and_shrink_to_the_context(start):
    server = start(context_length=200)
    server.play("a")
    server.post("/generate", text="hi")
    server.post("/generate", text="x" * 190)
    server.post("/v1/completions", prompt="hi")
    prompt_tokens = server.post(CHAT, messages=HI)["usage"]["prompt_tokens"]
    limits = [server.submitted().sampling.max_new_tokens for _ in range(4)]
    assert limits == [128, 10, 16, 200 - prompt_tokens]


def test_eos_is_the_union_of_what_the_files_name(start, folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    server = start(folder)
    server.play("a")
    server.post("/generate", text="hi")
    server.post("/generate", text="hi", sampling_params={"ignore_eos": True, "stop_token_ids": [3]})
    assert server.submitted().sampling.stop_ids == (7, 8, 256, EOS)
    assert server.submitted().sampling.stop_ids == (3,)


def test_choices_get_distinct_reproducible_seeds(start):
    def seeds(server, **body):
        server.play("a")
        server.post("/v1/completions", prompt="hi", n=3, **body)
        return [server.submitted().sampling.seed for _ in range(3)]

    server = start(random_seed=5)
    drawn = seeds(server)
    assert seeds(server, seed=1) == seeds(server, seed=1)
    assert len({*drawn, *seeds(server), *seeds(server, seed=1), *seeds(server, seed=2)}) == 12
    assert seeds(start(random_seed=5)) == drawn


def test_a_native_batch_takes_a_list_for_each_parameter(server):
    server.play("a")
    replies = server.post(
        "/generate",
        input_ids=[[1, 2], [3, 4, 5]],
        sampling_params=[{"max_new_tokens": 3, "n": 2}, {"max_new_tokens": 4}],
        return_logprob=[False, True],
        token_ids_logprob=[None, [6]],
        rid=["x", "y"],
    )
    metas = [reply["meta_info"] for reply in replies]
    assert [(m["id"], m["prompt_tokens"]) for m in metas] == [("x_0", 2), ("x_1", 2), ("y", 3)]
    assert "output_token_logprobs" not in metas[0]
    assert metas[2]["output_token_ids_logprobs"] == [[[logprob_of(6), 6, None]]]
    assert [server.submitted().sampling.max_new_tokens for _ in range(3)] == [3, 3, 4]


def test_native_logprobs_have_sglangs_layout(server):
    def entry(token):
        return [logprob_of(token), token, server.processor.tokenizer.token_text(token)]

    server.play([40])
    body = {"input_ids": [10, 20, 30], "return_logprob": True, "return_text_in_logprobs": True}
    meta = server.post("/generate", logprob_start_len=1, top_logprobs_num=2, **body)["meta_info"]
    assert meta["input_token_logprobs"] == [[None, *entry(20)[1:]], entry(30)]
    assert meta["input_top_logprobs"] == [None, [entry(0), entry(1)]]
    assert meta["output_token_logprobs"] == [entry(40)]
    assert meta["output_top_logprobs"] == [[entry(0), entry(1)]]
    assert server.post("/generate", **body)["meta_info"]["input_token_logprobs"] == []


def test_each_native_event_repeats_the_logprobs_so_far(server):
    server.play([40], [41, 42], [43])
    body = {"input_ids": [10, 20], "return_logprob": True, "top_logprobs_num": 2}
    whole = server.post("/generate", **body)["meta_info"]
    streamed = server.post("/generate", stream=True, **body)
    assert streamed[-1]["output_ids"] == [40, 41, 42, 43]
    for event in streamed:
        for name in "output_token_logprobs", "output_top_logprobs":
            assert event["meta_info"][name] == whole[name][: len(event["output_ids"])]


def test_echo_scores_the_prompt_as_lm_eval_reads_it(server):
    prompt = server.ids("aéb")
    server.play()
    body = {"prompt": [prompt, prompt[:1]], "echo": True, "logprobs": 1, "max_tokens": 0}
    long, short = server.post("/v1/completions", **body)["choices"]
    assert (long["text"], short["text"]) == ("aéb", "a")
    assert long["logprobs"] == {
        "tokens": ["a", "bytes:\\xc3", "bytes:\\xa9", "b"],
        "token_logprobs": [None, *map(logprob_of, prompt[1:])],
        "top_logprobs": [None, *[{"!": 0.0}] * 3],
        "text_offset": [0, 1, 1, 2],
    }
    assert short["logprobs"]["token_logprobs"] == [None]


def test_streamed_echo_joins_into_the_whole_reply(server):
    server.play("c", "dé", "f")
    body = {"prompt": "ab", "echo": True, "logprobs": 0}
    [whole] = server.post("/v1/completions", **body)["choices"]
    parts = [chunk["choices"][0] for chunk in server.post("/v1/completions", stream=True, **body)]
    assert "".join(part["text"] for part in parts) == whole["text"] == "abcdéf"
    assert whole["logprobs"]["text_offset"] == [0, 1, 2, 3, 4, 4, 5]
    for key, values in whole["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][key]] == values


def test_an_impossible_token_has_a_finite_logprob(server):
    body = {"messages": HI, "logprobs": True, "top_logprobs": 1, "stream": True}
    with server.http.stream("POST", CHAT, json=body) as response:
        server.send(server.submitted(), server.ids("a"), "length", logprobs=[-inf])
        _, chunk, _ = events(response)
    top = [{"token": "!", "bytes": [33], "logprob": 0.0}]
    assert chunk["choices"][0]["logprobs"]["content"] == [
        {"token": "a", "bytes": [97], "logprob": -9999.0, "top_logprobs": top}
    ]


def test_usage_counts_a_prompt_once_whatever_n(start):
    server = start(enable_cache_report=True)
    server.play("a", "b")
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": ["abc", "de"], "n": 2}
    reply = server.post("/v1/completions", **body)
    *chunks, last = server.post("/v1/completions", stream=True, stream_options=options, **body)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert (last["choices"], last["usage"]) == ([], reply["usage"])
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (5, 13)
    assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 2}
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2] * 4


def test_history_is_normalized_before_the_template_sees_it(start, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}[{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}]"
        "{% endfor %}{{ mood }}"
    )
    server = start(chat_template=str(template))
    server.play("a")
    calls = [{"function": {"name": "f", "arguments": text}} for text in ("null", "", '{"x":1}')]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("one ", "two")]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "assistant", "content": "Well,", "tool_calls": None},
    ]
    server.post(CHAT, messages=messages, chat_template_kwargs={"mood": "!"})
    assert prompt_text(server) == '[one two][{}{}{"x": 1}][Well,]!'
    server.post(CHAT, messages=messages, continue_final_message=True)
    assert prompt_text(server).endswith("][Well,")


def test_bos_comes_once_from_the_template_or_the_tokenizer(start, folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)]
    )
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<|endoftext|>"}))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    server = start(folder)
    server.play("a")
    server.post(CHAT, messages=HI)
    server.post("/v1/completions", prompt="hi")
    assert [prompt_text(server), prompt_text(server)] == ["<|endoftext|>hi"] * 2


def test_the_fields_that_routers_and_benchmarks_add_are_tolerated(server):
    server.play("a")
    extra = {
        "model": "other",
        "lora_path": None,
        "image_data": [None],
        "return_hidden_states": False,
    }
    extra |= {
        "return_routed_experts": False,
        "bootstrap_room": 1,
        "no_logs": False,
        "made_up": {"a": []},
    }
    assert server.post("/generate", text="hi", **extra)["text"] == "a"
    assert server.post("/v1/completions", prompt="hi", best_of=1, **extra)["model"] == "other"
    extra |= {"response_format": {"type": "text"}, "separate_reasoning": True, "logprobs": False}
    for tools in ({"tools": [], "tool_choice": "auto"}, {"tools": [{}], "tool_choice": "none"}):
        [choice] = server.post(CHAT, messages=HI, **extra, **tools)["choices"]
        assert choice["message"]["content"] == "a"


@pytest.mark.parametrize("settings", [{"skip_tokenizer_init": True}, {"load_format": "dummy"}])
def test_without_a_tokenizer_ids_are_served_and_text_is_refused(start, folder, settings):
    (folder / "tokenizer.json").unlink()
    server = start(folder, **settings)
    server.play([5], [EOS], ending="stop")
    assert server.post("/generate", input_ids=[1])["output_ids"] == [5, EOS]
    chunks = server.post("/v1/completions", prompt=[1], stream=True, logprobs=1, echo=True)
    assert [chunk["choices"][0]["token_ids"] for chunk in chunks] == [[5], [EOS]]
    for route, body in (
        ("/generate", {"text": "hi"}),
        ("/v1/completions", {"prompt": [1], "stop": "x"}),
        (CHAT, {"messages": HI}),
    ):
        response = server.http.post(route, json=body)
        assert response.status_code == 400
        assert "needs a tokenizer" in response.json()["error"]["message"]


def test_real_weights_without_a_tokenizer_need_one_of_two_flags(start, folder, tiny_model):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"--tokenizer-path.*--skip-tokenizer-init"):
        start(folder)
    server = start(folder, tokenizer_path=str(tiny_model("llama")))
    server.play("a")
    assert server.post("/generate", text="hi")["text"] == "a"
