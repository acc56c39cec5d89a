"""The real `openai` client against a real server."""

import json
import shlex
import subprocess
import sys

import openai
import pytest

from tests.api.served import READY, Served

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def served(tiny_model):
    flags = "--served-model-name tiny --max-running-requests 1 --page-size 1 --enable-cache-report"
    with Served(tiny_model("granitemoe"), *flags.split()) as served:
        yield served


def test_start_up_logs_the_settings_and_an_example_that_works(served):
    log = served.log
    assert log.index("server_args={") < log.index("--page-size") < log.index(READY)
    _, url, _, _, _, body = shlex.split(log[log.index("curl ") :].splitlines()[0])
    assert served.http.post(url, json=json.loads(body)).json()["object"] == "chat.completion"


def test_the_model_is_listed(served):
    assert [model.id for model in served.openai.models.list()] == ["tiny"]


def test_seeded_chat_choices_differ_and_stream_as_they_are_whole(served):
    def create(**more):
        return served.openai.chat.completions.create(
            model="tiny", messages=HI, max_tokens=12, seed=3, n=2, logprobs=True, **more
        )

    whole = create(extra_body=ENDLESS)
    *chunks, last = create(extra_body=ENDLESS, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].logprobs != whole.choices[1].logprobs
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 24
    for choice in whole.choices:
        deltas = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert deltas[0].delta.role == "assistant"
        assert "".join(d.delta.content or "" for d in deltas) == choice.message.content
        entries = [entry for d in deltas if d.logprobs for entry in d.logprobs.content]
        assert entries == choice.logprobs.content
        assert deltas[-1].finish_reason == choice.finish_reason == "length"


def test_echo_gives_generated_tokens_about_the_logprobs_they_were_drawn_with(served):
    def create(**more):
        return served.openai.completions.create(model="tiny", logprobs=2, **more).choices[0]

    prompt = [10, 20, 30]
    sampled = create(prompt=prompt, max_tokens=4, seed=1, extra_body={"return_token_ids": True})
    scored = create(prompt=prompt + sampled.token_ids, max_tokens=0, echo=True)
    assert scored.logprobs.token_logprobs[0] is None
    assert scored.logprobs.tokens[3:] == sampled.logprobs.tokens
    expected = pytest.approx(sampled.logprobs.token_logprobs, abs=0.1)
    assert scored.logprobs.token_logprobs[3:] == expected


def test_a_repeated_prompt_is_cached_until_the_cache_is_flushed(served):
    def cached():
        reply = served.openai.completions.create(model="tiny", prompt="z" * 130, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached()] == [0, 128]
    assert served.http.post("/flush_cache?timeout=60").status_code == 200
    assert cached() == 0


def test_a_refusal_reaches_the_client_with_its_field(served):
    with pytest.raises(openai.BadRequestError) as refusal:
        served.openai.chat.completions.create(model="tiny", messages=HI, temperature=-1)
    assert refusal.value.param == "temperature"


def test_a_closed_stream_gives_up_the_only_slot_and_its_memory(served):
    aborted = served.metric("num_aborted_requests_total")
    with served.openai.chat.completions.create(
        model="tiny", messages=HI, stream=True, extra_body=ENDLESS
    ) as stream:
        next(stream)
    assert served.http.get("/health_generate").status_code == 200
    assert served.metric("num_aborted_requests_total") == aborted + 1
    assert served.http.post("/flush_cache?timeout=60").status_code == 200
    assert served.metric("num_used_tokens") == served.metric("num_running_reqs") == 0


def assert_chats_sensibly(folder):
    def ask(*turns, **more):
        roles = ["user", "assistant"] * len(turns)
        messages = [{"role": r, "content": turn} for r, turn in zip(roles, turns, strict=False)]
        return served.openai.chat.completions.create(
            model="granite", messages=messages, temperature=0, max_tokens=48, **more
        )

    with Served(folder, "--max-total-tokens", 4096) as served:
        question = "What is the capital of France? Answer in one short sentence."
        [answer] = ask(question).choices
        assert "Paris" in answer.message.content
        assert answer.finish_reason == "stop"
        stream = ask(question, answer.message.content, "And that of Japan?", stream=True)
        assert "Tokyo" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)


@pytest.mark.slow
def test_granite_chats_sensibly(granite):
    assert_chats_sensibly(granite)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["fp8", "nvfp4"])
def test_quantized_granite_chats_sensibly(granite, tmp_path, weights):
    out = tmp_path / weights
    command = [sys.executable, "-m", "redline", "quantize", granite, out, "--format", weights]
    subprocess.run(command, check=True)
    assert_chats_sensibly(out)
