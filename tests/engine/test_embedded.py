import asyncio
import copy
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import transformers
from openai.types.chat import ChatCompletion, ChatCompletionMessage

import redline
from redline.spec.errors import EngineError, RequestError, SettingError

SEEDED = {"max_new_tokens": 8, "ignore_eos": True, "sampling_seed": 7}
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}
HI = [{"role": "user", "content": "Hi"}]
PROMPTS = ["one", "a second", "and a third"]


@pytest.fixture(scope="module")
def engine(tiny_model):
    with redline.Engine(tiny_model("llama")) as engine:
        yield engine


def essence(reply):
    return reply["text"], reply["output_ids"], reply["meta_info"].get("output_token_logprobs")


def test_a_batch_equals_its_members_alone_and_from_threads(engine):
    params = [SEEDED | {"max_new_tokens": count} for count in (3, 8, 5)]
    batch = engine.generate(PROMPTS, params, return_logprob=True)
    assert [len(reply["output_ids"]) for reply in batch] == [3, 8, 5]
    with ThreadPoolExecutor() as pool:
        alone = pool.map(lambda *args: engine.generate(*args, return_logprob=True), PROMPTS, params)
    assert [*map(essence, alone)] == [*map(essence, batch)]


@pytest.mark.parametrize(
    ("before", "during"),
    [((700, 10, 10), (2000, 10, 50)), ((9000, 20, 10), (9000, 20, 50)), ((0, 10, 10), (0, 10, 10))],
)
def test_full_collections_are_rare_until_the_shutdown(tiny_model, request, before, during):
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(*before)
    with redline.Engine(tiny_model("llama")):
        assert gc.get_threshold() == during
    assert gc.get_threshold() == before


def test_a_stream_grows_into_the_whole_reply(engine):
    chunks = list(engine.generate("one", SEEDED, stream=True))
    assert [chunk["meta_info"]["completion_tokens"] for chunk in chunks] == list(range(1, 9))
    assert essence(chunks[-1]) == essence(engine.generate("one", SEEDED))


def test_each_chunk_of_a_stream_has_all_the_logprobs_so_far(engine):
    scoring = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [5]}
    whole = engine.generate("one", SEEDED, **scoring)["meta_info"]
    for chunk in list(engine.generate("one", SEEDED, stream=True, **scoring)):
        for name in "output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs":
            assert chunk["meta_info"][name] == whole[name][: len(chunk["output_ids"])]


def test_a_streamed_batch_says_which_sequence_each_chunk_is_of(engine):
    last = {chunk["index"]: chunk for chunk in engine.generate(PROMPTS, SEEDED, stream=True)}
    whole = engine.generate(PROMPTS, SEEDED)
    assert [essence(last[index]) for index in range(3)] == [*map(essence, whole)]


def test_numpy_ids_and_numbers_are_taken(engine):
    ids = np.array([[5, 6, 7], [8, 9, 10]])
    params = SEEDED | {"top_k": np.int64(5), "temperature": np.float32(0.5)}
    plain = engine.generate(None, SEEDED | {"top_k": 5, "temperature": 0.5}, ids.tolist())
    assert [*map(essence, engine.generate(None, params, ids))] == [*map(essence, plain)]


def test_it_can_be_called_from_a_running_event_loop(engine):
    async def notebook_cell():
        return engine.generate("one", SEEDED)

    assert essence(asyncio.run(notebook_cell())) == essence(engine.generate("one", SEEDED))


def test_closing_a_stream_frees_its_request(engine):
    stream = engine.generate("one", ENDLESS, stream=True)
    next(stream)
    assert not engine.flush_cache()
    stream.close()
    engine.generate("one", SEEDED)
    assert engine.flush_cache()


def test_a_bad_member_leaves_nothing_running(engine):
    with pytest.raises(RequestError, match=r"prompt\[1\]: is empty"):
        engine.generate(["fine", ""], ENDLESS, stream=True)
    assert engine.flush_cache()


def test_a_keyword_that_would_be_lost_is_refused(engine):
    with pytest.raises(RequestError, match=r"temperature: .*sampling_params"):
        engine.generate("one", temperature=0)
    with pytest.raises(RequestError, match="LoRA"):
        engine.generate("one", lora_path="adapter")
    assert engine.generate("one", SEEDED, lora_path=None, rid="mine")["meta_info"]["id"] == "mine"


def test_tasks_get_what_blocking_calls_do_whole_and_streamed(engine):
    async def streamed(prompt):
        return [chunk async for chunk in await engine.async_generate(prompt, SEEDED, stream=True)]

    async def main():
        whole = (engine.async_generate(each, SEEDED, return_logprob=True) for each in PROMPTS)
        return await asyncio.gather(*whole), await asyncio.gather(*map(streamed, PROMPTS))

    whole, streams = asyncio.run(main())
    scored = engine.generate(PROMPTS, SEEDED, return_logprob=True)
    assert [*map(essence, whole)] == [*map(essence, scored)]
    assert [chunks[-1]["output_ids"] for chunks in streams] == [r["output_ids"] for r in scored]
    assert {len(chunks) for chunks in streams} == {8}


def test_a_task_that_is_cancelled_or_leaves_its_stream_frees_its_request(engine):
    def is_idle():
        engine.generate("one", SEEDED)
        return engine.flush_cache()

    async def main():
        task = asyncio.create_task(engine.async_generate("one", ENDLESS))
        while engine.flush_cache():
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        assert is_idle()
        stream = await engine.async_generate("one", ENDLESS, stream=True)
        await anext(stream)
        assert not is_idle()
        await stream.aclose()
        assert is_idle()
        with pytest.raises(RequestError, match="temprature: is not an argument"):
            await engine.async_generate("one", temprature=0)

    asyncio.run(main())


def test_a_stream_whose_event_loop_has_closed_harms_no_other_call(engine):
    loop = asyncio.new_event_loop()
    params = ENDLESS | {"max_new_tokens": 50}
    stream = loop.run_until_complete(engine.async_generate("one", params, stream=True))
    loop.run_until_complete(anext(stream))
    loop.close()
    assert len(engine.generate("one", params)["output_ids"]) == 50


def test_chat_answers_the_prompt_that_transformers_renders(engine, tiny_model):
    oracle = transformers.AutoTokenizer.from_pretrained(tiny_model("llama"))
    ids = oracle.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    expected = engine.generate(None, SEEDED, ids)
    reply = engine.chat(HI, SEEDED, return_token_ids=True, logprobs=True)
    [choice] = ChatCompletion.model_validate(json.loads(json.dumps(reply))).choices
    assert (choice.prompt_token_ids, choice.token_ids) == (ids, expected["output_ids"])
    assert choice.message.content == expected["text"] and len(choice.logprobs.content) == 8


def test_chat_is_the_same_streamed_in_a_batch_and_from_a_task(engine):
    def content(reply):
        return reply["choices"][0]["message"]["content"]

    async def streamed():
        chunks = await engine.async_chat(HI, SEEDED, stream=True)
        return "".join([c["choices"][0]["delta"].get("content", "") async for c in chunks])

    talks = [HI, [*HI, ChatCompletionMessage(role="assistant", content="Yes."), *HI]]
    first, second = (content(engine.chat(talk, **SEEDED)) for talk in talks)
    assert [*map(content, engine.chat(talks, SEEDED))] == [first, second] and first != second
    assert content(asyncio.run(engine.async_chat(HI, SEEDED))) == asyncio.run(streamed()) == first
    *chunks, last = engine.chat(HI, SEEDED, stream=True, stream_options={"include_usage": True})
    assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == first
    assert last["usage"]["completion_tokens"] == 8


def test_chat_parses_calls_and_leaves_its_arguments_alone(tiny_model):
    parameters = {"properties": {"a": {"const": 1}}, "required": ["a"], "type": "object"}
    function = {"name": "f", "parameters": parameters | {"additionalProperties": False}}
    tools = [{"type": "function", "function": function | {"defer_loading": True}}]
    before = copy.deepcopy(tools)
    with redline.Engine(tiny_model("llama"), tool_call_parser="qwen") as engine:
        named = {"type": "function", "function": {"name": "f"}}
        [choice] = engine.chat(HI, tools=tools, tool_choice=named, seed=1)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("f", {"a": 1})
    assert choice["finish_reason"] == "tool_calls" and tools == before


@pytest.mark.parametrize(
    ("messages", "keywords", "complaint"),
    [
        ("Hi", {}, "messages: must be a list"),
        (HI, {"temprature": 0}, "temprature: is not an argument"),
        (HI, {"bootstrap_room": 1}, "bootstrap_room: is not an argument"),
        (HI, {"sampling_params": {"tools": [1]}}, "sampling_params.tools: has no meaning here"),
        ([HI, HI], {"stream": True}, "takes one conversation"),
        ([HI, []], {}, "is empty\nThis is conversation 1"),
        ([{"role": "user", "content": b"Hi"}], {}, "must be JSON data: bytes is not"),
        ([{"role": "user", "content": "x" * 5000}], {}, "prompt is too long"),
    ],
)
def test_chat_names_a_bad_argument(engine, messages, keywords, complaint):
    with pytest.raises(RequestError, match=complaint):
        engine.chat(messages, **keywords)


def test_a_misspelt_setting_gets_a_suggestion(tiny_model):
    with pytest.raises(SettingError, match="did you mean context_length"):
        redline.Engine(tiny_model("llama"), context_lenght=64)


def test_shutdown_ends_calls_in_progress_and_every_thread(tiny_model):
    before = set(threading.enumerate())
    with redline.Engine(model_path=str(tiny_model("llama")), max_running_requests=3) as engine:
        assert engine.get_server_info()["max_running_requests"] == 3
        stream = engine.generate("one", ENDLESS, stream=True)
        next(stream)
        unread = asyncio.run(engine.async_generate("one", ENDLESS, stream=True))
    for work in anext(unread), engine.async_chat(HI):
        with pytest.raises(EngineError, match="shut down"):
            asyncio.run(asyncio.wait_for(work, 60))
    with pytest.raises(EngineError, match="shut down"):
        list(stream)
    with pytest.raises(EngineError, match="shut down"):
        engine.generate("one")
    engine.shutdown()
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("redline")]
