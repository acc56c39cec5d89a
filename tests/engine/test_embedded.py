import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import redline
from redline.spec.errors import EngineError, RequestError, SettingError

SEEDED = {"max_new_tokens": 8, "ignore_eos": True, "sampling_seed": 7}
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}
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


def test_a_stream_grows_into_the_whole_reply(engine):
    chunks = list(engine.generate("one", SEEDED, stream=True))
    assert [chunk["meta_info"]["completion_tokens"] for chunk in chunks] == list(range(1, 9))
    assert essence(chunks[-1]) == essence(engine.generate("one", SEEDED))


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


def test_a_misspelt_setting_gets_a_suggestion(tiny_model):
    with pytest.raises(SettingError, match="did you mean context_length"):
        redline.Engine(tiny_model("llama"), context_lenght=64)


def test_shutdown_ends_calls_in_progress_and_every_thread(tiny_model):
    before = set(threading.enumerate())
    with redline.Engine(model_path=str(tiny_model("llama")), max_running_requests=3) as engine:
        assert engine.get_server_info()["max_running_requests"] == 3
        stream = engine.generate("one", ENDLESS, stream=True)
        next(stream)
    with pytest.raises(EngineError, match="shut down"):
        list(stream)
    with pytest.raises(EngineError, match="shut down"):
        engine.generate("one")
    engine.shutdown()
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("redline")]
