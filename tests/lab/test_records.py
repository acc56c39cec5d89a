import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from redline.lab.errors import FileError
from redline.lab.records import (
    RunRecord,
    RunWarning,
    append_record,
    check_appendable,
    parse_records,
)
from tests.lab.runs import read_records, record_of, simulate

RECORDS = [
    record_of(
        simulate(n, 2), tag="naïve ✓\u2028", warnings=[RunWarning("too-short", "m", {"a": 1})]
    )
    for n in (2, 3, 4)
]
# As the first release wrote it. Every later one must read this.
VERSION_1 = (
    '{"format_version":1,"backend":"sglang","request_rate":null,"max_concurrency":8,"seed":1,'
    '"salt":5,"workload":{"num_prompts":32},"server_settings":{"tp_size":1},"duration":4.4,'
    '"completed":32,"failed":0,"output_throughput":370.9,"gpus":[{"index":0,"name":"H100"}],'
    '"warnings":[{"code":"too-short","message":"m","evidence":{},"command":"redline bench"}]}'
)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "runs.jsonl"
    for record in RECORDS:
        append_record(path, record)
    return path


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\n\xef\xbb\xbf", 1),
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \t\n\n"),
        lambda data: data.rstrip(),
        lambda data: data.decode().encode("utf-16"),
        lambda data: json.dumps(
            {"runs": list(map(json.loads, data.splitlines()))}, indent=1
        ).encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(path, save):
    path.write_bytes(save(path.read_bytes()))
    assert read_records(path) == (RECORDS, [])


def test_a_last_line_cut_anywhere_is_left_out_with_a_warning(path):
    data = path.read_bytes()
    start = data.rindex(b"\n", 0, -1) + 1
    cuts = [
        *range(start + 1, start + 140),
        *random.Random(0).sample(range(start + 1, len(data) - 1), 100),
    ]
    for cut in cuts:
        path.write_bytes(data[:cut])
        assert read_records(path) == (
            RECORDS[:2],
            [f"{path}, line 3: cut short, so it was left out"],
        )


def test_a_record_added_after_a_cut_line_is_kept(path):
    path.write_bytes(path.read_bytes()[:-50])
    append_record(path, RECORDS[0])
    records, [warning] = read_records(path)
    assert records == [*RECORDS[:2], RECORDS[0]]
    assert "line 3" in warning


def test_writers_at_once_lose_nothing(tmp_path):
    large = RunRecord(completed=1, generated_texts=["x" * 100_000])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_record, [tmp_path / "f"] * 8, [large] * 8))
    assert read_records(tmp_path / "f") == ([large] * 8, [])


def test_version_1_is_read_and_keys_from_later_releases_are_ignored():
    [record], _ = parse_records(VERSION_1.replace('"seed"', '"novel":[1],"seed"'), "f")
    kept = msgspec.to_builtins(record)
    assert (record.gpus[0].name, record.warnings[0].command) == ("H100", "redline bench")
    assert all(kept[k] == v for k, v in json.loads(VERSION_1).items() if not isinstance(v, list))


def test_bench_servings_line_is_read_without_its_secrets():
    line = '{"request_rate": Infinity, "completed": 3, "std_itl_ms": NaN, '
    line += '"server_info": {"api_key": "k"}}'
    [record], _ = parse_records(line, "f")
    assert (record.request_rate, record.std_itl_ms, record.completed) == (None, None, 3)
    assert record.server_info == {"api_key": "[hidden]"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 2}', "line 1: format version 2 is newer than 1; upgrade redline"),
        ('\n{"prompt": "hi"}', "line 2: not the record of a run"),
        ('{"completed": "many"}', r"line 1: Expected `int \| null`, got `str` - at `\$.completed`"),
        ("a,b\n1,2", "line 1: not JSON"),
        ('{"completed": 1}\n{completed: 1}\n', "line 2: not JSON"),
        ('{"a":' * 10**5, "line 1: nested too deeply"),
        ('{"completed": ' + "9" * 5000 + "}", "line 1: not JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_by_line(text, message):
    with pytest.raises(FileError, match=f"^f, {message}"):
        parse_records(text, "f")


def test_a_file_that_is_not_utf8_is_refused_by_line(tmp_path):
    (tmp_path / "f").write_bytes(b'{"completed": 1}\n{"completed": 1, "tag": "caf\xe9"}\n')
    with pytest.raises(FileError, match="line 2: not UTF-8"):
        read_records(tmp_path / "f")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (".", "is a folder"),
        ("no/runs.jsonl", "there is no folder"),
        ("notes", "not a UTF-8 JSON Lines"),
    ],
)
def test_a_file_that_cannot_take_records_is_refused_before_the_run(tmp_path, name, message):
    (tmp_path / "notes").write_text("Dear diary\n")
    with pytest.raises(FileError, match=message):
        check_appendable(tmp_path / name)


def test_a_full_disk_leaves_no_part_of_a_record(tmp_path):
    path, record = tmp_path / "runs.jsonl", RunRecord(completed=1)
    append_record(path, record)
    before = path.read_bytes()
    script = f"""
import pathlib, resource
from redline.lab.records import RunRecord, append_record
resource.setrlimit(resource.RLIMIT_FSIZE, ({len(before) + 10},) * 2)
append_record(pathlib.Path({str(path)!r}), RunRecord(completed=1))
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith("runs.jsonl cannot be written: File too large\n")
    assert path.read_bytes() == before
