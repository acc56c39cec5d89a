import json

import pytest

from redline.lab.bench.agents.trace_file import read_traces, trace_paths
from redline.lab.errors import FileError
from tests.lab.bench.agents.traces import mooncake, subagent, weka, weka_turn, write


@pytest.fixture
def read(tmp_path):
    paths = (tmp_path / f"{number}.json" for number in range(100))
    return lambda *rows: read_traces(write(next(paths), *rows))


def test_a_parent_waits_only_for_what_its_sub_agents_did_not_take(read):
    nested = subagent(weka_turn([7]), subagent(weka_turn([8])), weka_turn([7, 9]), duration_ms=4000)
    [trace] = read(weka(weka_turn([1]), nested, weka_turn([1, 2], think=10))).traces
    assert [(each.wait, len(each.subagents)) for each in trace.requests] == [(0, 0), (6, 1)]
    [child] = trace.requests[1].subagents
    assert [len(each.subagents) for each in child.requests] == [0, 1]


def test_without_a_think_time_the_wait_is_what_the_times_leave(read):
    turns = weka_turn([1], think=None, t=2, api_time=3), weka_turn([1, 2], think=None, t=12)
    assert read(weka(*turns)).traces[0].requests[1].wait == 7


def test_no_sub_agent_is_lost_at_a_conversations_edges(read):
    child = subagent(weka_turn([5]))
    [trace] = read(weka(child, weka_turn([1]), child)).traces
    assert len(trace.requests[0].subagents) == 2
    assert len(read(weka(child, child)).traces) == 2


def test_a_log_is_ordered_by_time_and_its_sessions_are_conversations(read):
    file = read(
        mooncake(1700, 600, [1, 2], session_id="s"),
        mooncake(1200, 100, [3], out=0),
        {"session_id": "s", "delay": 250, "input_tokens": 40, "output_tokens": 2},
    )
    assert file.is_log
    assert [each.arrival for each in file.traces] == pytest.approx([0, 0.5])
    assert [[each[:4] for each in trace.requests] for trace in file.traces] == [
        [(100, 1, 0, 0)],
        [(600, 3, 0, 0), (40, 2, 0.25, None)],
    ]


def test_a_log_of_smaller_blocks_is_recognized(read):
    assert read(mooncake(0, 600, [1, 2])).traces[0].block_tokens == 512
    assert read(mooncake(0, 600, list(range(10)))).traces[0].block_tokens == 64


def test_a_file_reads_the_same_however_it_was_saved(read, tmp_path):
    rows = [mooncake(0, 600, [1, 2]), mooncake(40, 700, [1, 3])]
    clean = read(*rows)
    assert read(rows[0], mooncake("40", 700.0, ["1", 3.0], out=" 3 ", delay="")) == clean
    (path := tmp_path / "array").write_text(json.dumps(rows, indent=1), "utf-16", newline="\r\n")
    assert read_traces(path) == clean


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a"}, "needs requests .* it has 'prompt'"),
        (3, "must be an object"),
        (mooncake(0, 2.5, []), "input_length must be a whole number .* not 2.5"),
        (mooncake(-1, 5, []), "timestamp must be a number"),
        (mooncake(float("nan"), 5, []), "timestamp must be a number"),
        (mooncake(10**400, 5, []), "timestamp must be a number"),
        (mooncake(0, True, []), "input_length must be a number"),
        (mooncake(0, 5, [[1]]), "hash_ids must be a list"),
        (weka(), "holds no request"),
        (weka(weka_turn([1]), size=0), "block_size must be a whole number from 1"),
        (weka(weka_turn([1]), hash_id_scope="file"), "must be local or global"),
        (weka(subagent(weka_turn([1]), {"in": 4})), r"requests\[0\].requests\[1\]: out is missing"),
        (weka({"type": "subagent"}), r"requests\[0\].requests must be a list"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(FileError, match=message):
        read(row)


def test_nesting_is_limited(read):
    entry = weka_turn([1])
    for _ in range(17):
        entry = subagent(entry)
    with pytest.raises(FileError, match="nested more than 16"):
        read(weka(entry))


def test_a_folder_gives_its_json_files(tmp_path):
    with pytest.raises(FileError, match=r"holds no \.json"):
        trace_paths(str(tmp_path))
    for name in ("b.JSON", "a.jsonl", "._a.json", "README.md"):
        (tmp_path / name).touch()
    assert [path.name for path in trace_paths(str(tmp_path))] == ["a.jsonl", "b.JSON"]
