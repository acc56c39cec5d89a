import pytest

from redline.cli.flags import parse_settings
from redline.spec.errors import SettingError
from redline.spec.settings.declaration import flag
from redline.spec.settings.table import TABLE
from tests.spec.settings.page import MIGRATING, PAGE, render, render_migrating


def parse(line):
    return parse_settings(line.split(), "redline serve")


def test_the_docs_page_is_current():
    assert PAGE.read_text() == render(), "run `python -m tests.spec.settings.page`"
    assert MIGRATING.read_text() == render_migrating()


def test_flags_give_only_what_the_user_typed():
    assert parse("") == {}
    assert parse(
        "--tp 1 --mem-frac=0.8 --chunked-prefill-size -1 --disable-radix --dtype bf16"
    ) == {
        "tp_size": 1,
        "mem_fraction_static": 0.8,
        "chunked_prefill_size": -1,
        "disable_radix_cache": True,
        "dtype": "bfloat16",
    }


@pytest.mark.parametrize(
    "line",
    ["a/b --port 0", "--port 0 a/b", "--model a/b --port 0", "--model-path a/b --port 0"],
)
def test_the_model_can_be_named_in_three_ways(line):
    assert parse(line) == {"model_path": "a/b", "port": 0}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-runing-requests 4", "unknown flag --max-runing-requests; did you mean --max-runn"),
        ("--zzz=1", "unknown flag --zzz; see `redline serve --help`"),
        ("--max 4", "ambiguous"),
        ("--port x", "--port must be an integer from 0 to 65535, not 'x'"),
        ("--port", "--port needs a value"),
        ("--port 70000", "from 0 to 65535"),
        ("a b", "unexpected argument 'b'"),
        ("a --model-path b", "given twice"),
        ("--attn-cp-size 2", "not supported"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(SettingError, match=message):
        parse(line)


def test_help_lists_every_flag(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    printed = capsys.readouterr().out
    assert all(flag(name) in printed for name in TABLE)
