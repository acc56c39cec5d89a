import json

import pytest

from redline.lab.bench.dataset_file import Exchange, read_dataset
from redline.lab.errors import FileError

ROWS = [
    {
        "id": n,
        "conversations": [
            {"from": "human", "value": f"Why {n} é?"},
            {"from": "gpt", "value": "So."},
        ],
    }
    for n in range(3)
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
ARRAY = json.dumps(ROWS, indent=1, ensure_ascii=False).encode()
ASKED = [[Exchange([{"role": "user", "content": f"Why {n} é?"}], "So.")] for n in range(3)]


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return read_dataset(str(path))

    return read


@pytest.mark.parametrize("data", [LINES, ARRAY], ids=["lines", "array"])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b"\n\n"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\n\n"])
def test_a_file_reads_the_same_however_it_was_saved(read, data, start, newline):
    samples, warnings = read(start + data.replace(b"\n", newline))
    assert ([sample.exchanges for sample in samples], warnings) == (ASKED, [])


@pytest.mark.parametrize("data", [LINES, ARRAY], ids=["lines", "array"])
def test_a_last_row_cut_anywhere_is_left_out_with_a_warning(read, data):
    for cut in range(data.index(b'"id": 2'), data.rindex(b"}")):
        samples, [warning] = read(data[:cut])
        assert [sample.exchanges for sample in samples] == ASKED[:2]
        assert warning.endswith("cut short, so it was left out")


@pytest.mark.parametrize(
    "row",
    [
        "Why?",
        {"prompt": "Why?", "label": 3},
        {"instruction": "Why?", "input": ""},
        {"messages": [{"role": "user", "content": "Why?"}]},
        {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "Why?"}]}},
        {"conversation": [{"content": "Why?"}]},
        {"conversations": [{"from": "gpt", "value": "..."}, {"from": "Human", "value": "Why?"}]},
    ],
)
def test_the_usual_forms_of_a_row_are_read(read, row):
    [sample], _ = read([row])
    assert sample.exchanges == [Exchange([{"role": "user", "content": "Why?"}], None)]


def test_a_request_keeps_its_history_length_and_sampling(read):
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    [sample], _ = read({"messages": messages, "max_tokens": 7, "top_p": 0.5, "source": "web"})
    assert sample.as_one_exchange() == Exchange(messages, None)
    assert (sample.max_tokens, sample.fields) == (7, {"top_p": 0.5})


def test_rows_without_a_prompt_are_counted(read):
    samples, [warning] = read(["Why?", " ", {"conversations": []}])
    assert len(samples) == 1
    assert warning.endswith("rows without a prompt were left out (2)")


def test_half_a_surrogate_pair_does_not_stop_a_run(read):
    [sample], _ = read(b'{"prompt": "a\\ud83d"}')
    assert sample.exchanges[0].messages[0]["content"] == "a?"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no prompt"),
        (b'{"prompt": "a"}\n{"prompt": "b\n{"prompt": "c"}\n', "line 2: not JSON"),
        (b'{"prompt": "a"}\n\n{"query": "b"}', "line 3: a row needs .* it has 'query'"),
        (b'{"prompt": "a", "max_tokens": 0}', "line 1: the output length must be from 1"),
        (b'{"messages": "hi"}', "line 1: a conversation must be a list"),
        (b'{"messages": [{"content": ' + b"[" * 99 + b"]" * 99 + b"}]}", "nested more than 64"),
        (b'{"conversations": [{"from": "usr", "value": "a"}]}', "line 1: the role 'usr' is not"),
        (b'{"messages": [], "top_p": "0.5"}', "line 1: top_p must be a number, not '0.5'"),
        (b"What is a token?\n", "line 1: not JSON"),
    ],
)
def test_a_bad_file_is_refused_by_line(read, data, message):
    with pytest.raises(FileError, match=message):
        read(data)
