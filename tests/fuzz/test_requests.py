"""No body, and no reply of the model's, gets a 500."""

import json

import pytest

from tests.api.agents.test_agents import EOS, REPLY, TEMPLATE
from tests.api.scripted import ScriptedServer
from tests.api.served import Served
from tests.fuzz.damage import capped, cases, damaged_json, damaged_text, words_of
from tests.text.replies import OFFERED, SCHEMAS, SYNTAXES, parse, written

WORDS = words_of("api/**/*.py", "engine/frontend/*.py", "text/**/*.py")
WORDS += ["$ref", "#", "#/$defs/pair", "items", "minimum", "multipleOf", "format", "not"]
SAMPLING = {
    "max_tokens": 6, "min_tokens": 0, "temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1,
    "repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": {"5": 1}, "seed": 1, "n": 2,
    "stop": ["x"], "stop_token_ids": [7],
}  # fmt: skip
CALL = {"id": "1", "type": "function", "function": {"name": "run", "arguments": '{"count": 1}'}}
HISTORY = [
    {"role": "system", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "reasoning_content": "b", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "c"},
]
BLOCKS = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "run", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
]
TAG = {"triggers": ["<a"], "structures": [{"begin": "<a>", "schema": {}, "end": "</a>"}]}
SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
CHAT, SHORT = "/v1/chat/completions", {"max_tokens": 6}
BODIES = [
    ("/generate", {"text": ["a", "bc"], "sampling_params": SAMPLING, "rid": "r", **SCORED}),
    ("/generate", {"input_ids": [1, 2], "token_ids_logprob": [3], "stream": True, **SCORED}),
    ("/generate", {"text": "a", "sampling_params": {"structural_tag": TAG, **SHORT}}),
    ("/v1/completions", {"prompt": [[1, 2]], "echo": True, "logprobs": 1, **SAMPLING}),
    ("/v1/completions", {"prompt": "a", "guided_json": SCHEMAS["run"], "stream": True}),
    ("/v1/completions", {"prompt": "a", "ebnf": 'root ::= "a" [0-9]+ root?', "regex": None}),
    (CHAT, {"messages": HISTORY, "chat_template_kwargs": {"a": 1}, "stream": True, **SHORT}),
    (CHAT, {"messages": HISTORY[:1], "tools": OFFERED, "tool_choice": "required", **SHORT}),
    (
        "/v1/messages",
        {"messages": BLOCKS, "tools": [{"name": "run", "input_schema": SCHEMAS["run"]}], **SHORT},
    ),
    ("/v1/messages/count_tokens", {"messages": BLOCKS, "system": "a"}),
    ("/tokenize", {"messages": HISTORY, "tools": OFFERED[1:]}),
    ("/detokenize", {"tokens": [[1, 2], [3]], "skip_special_tokens": False}),
    ("/abort_request", {"rid": "r", "abort_all": False}),
]


@pytest.fixture(scope="module", params=["scripted", pytest.param("real", marks=pytest.mark.slow)])
def server(request, tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("fuzz") / "template.jinja"
    template.write_text(TEMPLATE)
    if request.param == "real":
        flags = "--chat-template", template, "--context-length", 1024
        with Served(tiny_model("llama"), *flags, "--speculative-algorithm", "NGRAM") as served:
            yield served
        return
    server = ScriptedServer(tiny_model("llama"), chat_template=template)
    server.play([*server.ids(REPLY), EOS], ending="stop")
    yield server
    server.close()


def test_a_damaged_request_gets_an_answer_or_a_400(server):
    for rng in cases(120):
        route, body = rng.choice(BODIES)
        if rng.random() < 0.7:
            text = json.dumps(damaged_json(rng, body, WORDS))
        else:
            text = damaged_text(rng, [json.dumps(body)], WORDS)
        with capped():
            response = server.http.post(route, content=text.encode(errors="surrogatepass"))
        assert response.status_code in (200, 400), response.text
        assert '"server_error"' not in response.text and '"api_error"' not in response.text
        assert response.status_code == 200 or len(response.text) < 4000


CALLS = [("run", {"text": 'a"\n', "count": 12, "x": {"a": [1]}, "flag": None}), ("run_all", {})]
MARKS = words_of("text/syntaxes.py", "text/reply_parser.py", "text/calls/*.py")


def test_a_damaged_reply_is_parsed_alike_however_it_is_cut():
    for rng in cases(30):
        syntax, size = rng.choice(SYNTAXES), rng.randint(1, 9)
        text = damaged_text(rng, [f"<think>a</think>\nb\n{written(syntax, CALLS)}c"], MARKS)
        text = text.replace("\ud800", "")  # a detokenizer makes none
        pieces = [text[at : at + size] for at in range(0, len(text), size)]
        form = {"cut": rng.random() < 0.5, "parallel": rng.random() < 0.5, "thinking": "optional"}
        with capped():
            whole, streamed = parse(syntax, [text], **form), parse(syntax, pieces, **form)
        assert streamed == whole
        kinds = [part.kind for part in whole]
        assert all(kinds[at - 1] == "call" for at, kind in enumerate(kinds) if kind == "arguments")
        assert json.dumps(whole, ensure_ascii=False).encode()
