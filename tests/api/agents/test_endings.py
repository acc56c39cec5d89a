"""Stops and lengths give the same text, tokens and usage on every route, streamed or not."""

from typing import NamedTuple

import pytest

EOS, IM_START = 258, 257
HI = [{"role": "user", "content": "hi"}]


class Answer(NamedTuple):
    text: str
    reason: str
    matched: object
    tokens: int


def native(server, stream, params):
    reply = server.post(
        "/generate", text="hi", sampling_params=params, stream=stream, return_logprob=True
    )
    if stream:
        assert all(reply[-1]["text"].startswith(chunk["text"]) for chunk in reply)
        assert not any(chunk["meta_info"]["finish_reason"] for chunk in reply[:-1])
        reply = reply[-1]
    meta = reply["meta_info"]
    assert [token for _, token, _ in meta["output_token_logprobs"]] == reply["output_ids"]
    assert len(reply["output_ids"]) == meta["completion_tokens"]
    finish = meta["finish_reason"]
    return Answer(reply["text"], finish["type"], finish.get("matched"), meta["completion_tokens"])


def openai(server, route, stream, body, text_of, logprobs_key):
    reply = server.post(route, stream=stream, stream_options={"include_usage": True}, **body)
    chunks = reply if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    tokens = chunks[-1]["usage"]["completion_tokens"]
    assert tokens == sum(len(c["logprobs"][logprobs_key]) for c in choices if c["logprobs"])
    last = choices[-1]
    text = "".join(map(text_of, choices))
    return Answer(text, last["finish_reason"], last["matched_stop"], tokens)


def completions(server, stream, params):
    body = {"prompt": "hi", "logprobs": 1, **params}
    return openai(server, "/v1/completions", stream, body, lambda c: c["text"], "top_logprobs")


def chat(server, stream, params):
    def text_of(choice):
        return choice["delta" if stream else "message"].get("content", "")

    body = {"messages": HI, "logprobs": True, **params}
    return openai(server, "/v1/chat/completions", stream, body, text_of, "content")


@pytest.fixture
def ask(server):
    def ask(**params):
        routes = (native, completions, chat)
        answers = {route(server, stream, params) for route in routes for stream in (False, True)}
        assert len(answers) == 1, answers
        return answers.pop()

    return ask


def test_the_start_of_a_stop_string_is_held_until_it_is_decided(server, ask):
    server.play("A", "\nUser", ":", "more")
    assert ask(stop=["\nUser:"]) == ("A", "stop", "\nUser:", 7)
    server.play("A", "\nUser", "!")
    assert ask(stop=["\nUser:"]) == ("A\nUser!", "length", None, 7)


def test_held_text_is_released_when_the_sequence_ends(server, ask):
    server.play("A", "\nUs")
    assert ask(stop="\nUser:") == ("A\nUs", "length", None, 4)
    server.play("A", "\nUs", [EOS], ending="stop")
    assert ask(stop="\nUser:") == ("A\nUs", "stop", EOS, 5)


def test_a_stop_string_early_in_a_long_step_cuts_everything_after_it(server, ask):
    server.play(*"aEND12345678")
    one_by_one = ask(stop=["END"])
    server.play("aEND12345678")
    assert ask(stop=["END"]) == one_by_one == ("a", "stop", "END", 4)


def test_the_length_cap_does_not_hide_a_stop_in_the_same_step(server, ask):
    server.play("ab#cd", ending="length")
    [hash_id] = server.ids("#")
    assert ask(max_tokens=5, stop_token_ids=[hash_id]) == ("ab", "stop", hash_id, 3)
    assert ask(max_tokens=5, stop="d") == ("ab#c", "stop", "d", 5)


def test_nothing_after_eos_counts(server, ask):
    server.play([*server.ids("a"), EOS, *server.ids("bc")])
    assert ask() == ("a", "stop", EOS, 2)
    assert ask(ignore_eos=True) == ("abc", "length", None, 4)


def test_no_stop_trim_keeps_the_stop(server, ask):
    server.play("ab#cd")
    [hash_id] = server.ids("#")
    assert ask(stop="b#", no_stop_trim=True).text == "ab#"
    assert ask(stop_token_ids=[hash_id], no_stop_trim=True).text == "ab#"


def test_special_tokens_show_only_on_request(server, ask):
    server.play("a", [IM_START], "b", [EOS], ending="stop")
    assert ask().text == "ab"
    assert ask(skip_special_tokens=False).text == "a<|im_start|>b"
    assert ask(skip_special_tokens=False, no_stop_trim=True).text == "a<|im_start|>b<|im_end|>"


def test_characters_split_over_steps_arrive_whole(server, ask):
    server.play(*([token] for token in server.ids("é🙂日本")))
    assert ask().text == "é🙂日本"
    assert ask(stop="日") == ("é🙂", "stop", "日", 9)


def test_zero_is_a_limit(server, ask):
    server.play()
    assert ask(max_tokens=0) == ("", "length", None, 0)
    assert [server.submitted().sampling.max_new_tokens for _ in range(6)] == [0] * 6


def test_a_stop_string_frees_the_request_in_the_core(server):
    server.play("aEND", ending=None)
    assert native(server, False, {"stop": "END"}).text == "a"
    assert server.aborted() == server.submitted().request
