import itertools
import json
import random

import pytest

from redline.lab.client.reply import Reply

DONE = b"data: [DONE]\n\n"


def frame(event):
    return b"data: %b\n\n" % json.dumps(event, ensure_ascii=False).encode()


def chunk(text, count=None, finish=None, key="content"):
    usage = count and {"prompt_tokens": 9, "completion_tokens": count}
    return frame({"choices": [{"delta": {key: text}, "finish_reason": finish}], "usage": usage})


def native(text, ids, count, finish=None):
    meta = {"completion_tokens": count, "prompt_tokens": 9, "finish_reason": finish}
    return frame({"text": text, "output_ids": ids, "meta_info": meta | {"cached_tokens": 4}})


def read(*reads):
    """Read number n arrives at time n."""
    reply = Reply()
    for now, data in enumerate(reads, 1):
        reply.feed(data, float(now))
    reply.close(99.0)
    return reply


def progress(reply):
    return list(zip(reply.arrivals, reply.counts, strict=True))


def test_counts_are_the_servers_where_chunks_carry_them():
    reply = read(chunk(""), chunk("a", 1), chunk("bcd", 4), chunk("", 5, "length"), DONE)
    assert progress(reply) == [(2, 1), (3, 4), (4, 5)]
    assert (reply.text, reply.tokens, reply.ended, reply.error) == ("abcd", 5, 5, None)


@pytest.mark.parametrize("text", ["", "a"])
def test_the_ids_in_completion_chunks_are_kept_for_the_next_turn(text):
    chunks = (frame({"choices": [{"text": text, "token_ids": ids}]}) for ids in ([7], [8, 9]))
    assert read(*chunks, DONE).ids == [7, 8, 9]


def test_a_final_usage_is_no_arrival():
    usage = {"completion_tokens": 8, "prompt_tokens_details": {"cached_tokens": 3}}
    reply = read(chunk("a"), chunk("b"), frame({"choices": [], "usage": usage}), DONE)
    assert (progress(reply), reply.tokens, reply.cached_tokens) == ([(1, 1), (2, 2)], 8, 3)


def test_reasoning_and_tool_calls_are_tokens_too():
    reply = read(chunk("hm", key="reasoning_content"), chunk([{}], key="tool_calls"), DONE)
    assert progress(reply) == [(1, 1), (2, 2)]


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("make", [lambda n: chunk("a"), lambda n: native("a" * n, [1] * n, n)])
@pytest.mark.parametrize(
    "error", [{"error": {"message": "x"}}, {"error": "x"}, {"object": "error", "message": "x"}]
)
def test_an_error_inside_a_stream_fails_it(before, make, error):
    assert read(*map(make, range(1, before + 1)), frame(error), DONE).error == "x"


@pytest.mark.parametrize(
    ("reads", "message"),
    [
        ([chunk("a"), chunk("b")], "the stream was cut short"),
        ([native("a" * n, [1] * n, n) for n in range(1, 5)], "the stream was cut short"),
        ([chunk("a", finish="stop"), chunk("b")[:20]], "the stream was cut short"),
        ([DONE], "the reply held no tokens"),
        ([chunk("a"), chunk("", finish="abort"), DONE], "the server ended it with abort"),
        ([chunk("a"), b"data: {oops\n\n", DONE], "an event is not JSON: {oops"),
        ([b"<html>Sign in</html>"], "the reply is not JSON: <html>Sign in</html>"),
        ([chunk("a", 10**30)], "the reply has an unknown form"),
        ([frame({"choices": 3})], "the reply has an unknown form"),
        ([b'data: {"a":' + b"[" * 10**5 + b"\n\n"], "an event is not JSON"),
        ([b'{"error": {"message": "x"}}'], "x"),
        ([chunk("a"), b'{"error": {"message": "x"}}\n', DONE], "x"),
    ],
)
def test_a_reply_that_is_not_whole_fails_and_says_why(reads, message):
    assert read(*reads).error.startswith(message)


def test_an_abort_at_the_end_of_a_cumulative_stream_fails_it():
    events = [native("a" * n, [1] * n, n) for n in range(1, 5)]
    last = native("aaaa", [1] * 4, 4, {"type": "abort", "message": "gone"})
    assert read(*events, last, DONE).error == "the server ended it with abort: gone"


@pytest.mark.parametrize("ids", [[7], []])
def test_text_that_repeats_is_known_whatever_the_ids_do(ids):
    reply = read(*(native("abcd"[:n], ids, n) for n in range(1, 5)), DONE)
    assert (reply.text, reply.ids, reply.tokens) == ("abcd", ids * 4, 4)


def test_a_stream_needs_a_finish_reason_or_done_but_not_both():
    assert read(chunk("a", finish="stop")).error is read(chunk("a"), DONE).error is None


def test_a_whole_document_is_one_arrival():
    body = {"choices": [{"message": {"content": "hi"}}], "usage": {"completion_tokens": 7}}
    reply = read(json.dumps(body, indent=1).encode())
    assert (progress(reply), reply.text, reply.ended, reply.error) == ([(99, 7)], "hi", 99, None)


def test_comments_and_events_over_several_lines_are_read():
    split = b'event: message\ndata: {"choices":\ndata: [{"text": "a"}]}\n\n'
    assert read(b": ping\n\n", split, DONE).text == "a"


def test_an_endless_line_is_given_up():
    reply = Reply()
    for _ in range(65):
        reply.feed(b"x" * 2**20, 0.0)
    assert reply.error == "an event is larger than 64 MiB"


@pytest.mark.parametrize("seed", range(60))
def test_how_the_bytes_are_cut_changes_nothing(seed):
    rng = random.Random(seed)
    pieces = rng.choices(["a", " é", "", '"completion_tokens":99}', "\n"], k=rng.randint(1, 12))
    pieces[0], events = "a", []
    for count, piece in enumerate(pieces, 1):
        finish = {"type": "length"} if count == len(pieces) else None
        forms = (
            chunk(piece, count, finish and "length"),
            native(piece, [count], count, finish),
            native("".join(pieces[:count]), list(range(1, count + 1)), count, finish),
        )
        events.append(forms[seed % 3].replace(b"\n", rng.choice([b"\n", b"\r\n"])))
    data = b"".join([*events, DONE])
    ends = [len(b"".join(events[:n])) for n in range(len(events) + 1) if rng.random() < 0.8]
    cuts = sorted({0, *ends, *rng.sample(range(len(data)), rng.randint(0, 4)), len(data)})
    reply = read(*(data[a:b] for a, b in itertools.pairwise(cuts)))
    assert (reply.error, reply.text, reply.tokens) == (None, "".join(pieces), len(pieces))
    assert (reply.counts[-1], reply.usage.prompt_tokens) == (len(pieces), 9)
    assert reply.ids == (list(range(1, len(pieces) + 1)) if seed % 3 else [])
