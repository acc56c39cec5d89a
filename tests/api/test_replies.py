"""Replies and events of any size are written a piece at a time, and come out the same."""

import json
import random
import tracemalloc

import pytest

from redline.api.replies import PIECE_BYTES, json_pieces
from redline.engine.frontend.native import NativeCall
from tests.api.limits.test_overload import answer, until
from tests.api.scripted import logprob_of
from tests.api.test_streams import open_request, read_events


def random_document(rng, depth=0):
    """Returns a value with lists, and the same with iterators in place of some."""
    kind = rng.randrange(4 if depth < 3 else 2)
    if kind < 2:
        value = rng.choice([None, 1.5, "\0", 'a"]', "x" * rng.randrange(3000)])
        return value, value
    pairs = [random_document(rng, depth + 1) for _ in range(rng.choice([0, 1, 2, 7, 20]))]
    plain, lazy = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if kind == 2:
        return tuple({str(at): each for at, each in enumerate(side)} for side in (plain, lazy))
    return plain, rng.choice([iter, iter, list])(lazy)


@pytest.mark.parametrize("seed", range(4))
def test_iterators_are_written_as_the_lists_that_they_stand_for(seed):
    rng = random.Random(seed)
    for _ in range(40):
        plain, lazy = random_document(rng)
        *whole, last = json_pieces(lazy)
        assert json.loads(b"".join([*whole, last])) == plain
        assert all(len(piece) >= PIECE_BYTES for piece in whole) and len(last) < PIECE_BYTES


def test_a_long_list_is_never_held_whole():
    rows = ([[-at / 7, at, None]] * 64 for at in range(2000))
    tracemalloc.start()
    try:
        written = sum(map(len, json_pieces({"top": rows})))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert written > 3_000_000 and peak < 200_000


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_of_many_pieces_arrives_whole(server, stream, version):
    prompt = [at % 200 for at in range(600)]
    server.play([5], [6], [7])
    body = {"input_ids": [prompt] * 3, "return_logprob": True, "logprob_start_len": 0}
    body |= {"top_logprobs_num": 8, "stream": stream}
    with open_request(server, "/generate", body, version) as connection:
        if stream:
            replies = [e for e in read_events(connection) if e["meta_info"]["finish_reason"]]
        else:
            replies = answer(connection)[1]
    assert len(replies) == 3
    for meta in (reply["meta_info"] for reply in replies):
        assert meta["input_token_logprobs"][1:] == [[logprob_of(t), t, None] for t in prompt[1:]]
        assert len(meta["input_top_logprobs"]) == 600 and len(meta["output_top_logprobs"]) == 3
    until(lambda: server.admission.held_bytes == 0)


def test_large_events_are_merged_rather_than_made_for_every_step(server, monkeypatch):
    made, events = [], NativeCall.events
    monkeypatch.setattr(NativeCall, "events", lambda *given: made.append(1) or events(*given))
    server.play(*[[5]] * 300)
    body = {"input_ids": [1] * 2000, "return_logprob": True, "logprob_start_len": 0}
    last = server.post("/generate", **body, stream=True, sampling_params={"max_tokens": 300})[-1]
    assert last["output_ids"] == [5] * 300 and len(made) < 100
    assert len(last["meta_info"]["input_token_logprobs"]) == 2000
