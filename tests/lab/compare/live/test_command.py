import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redline.lab.compare.live.command import Command, grid, vary
from redline.spec.errors import SettingError


@pytest.mark.parametrize(
    ("command", "specification", "variants"),
    [
        ("serve m", "size=1,2", ["serve m --size 1", "serve m --size 2"]),
        ("serve --size 9 m", "--size=-1, 2", ["serve m --size -1", "serve m --size 2"]),
        ("serve --size=9 m -v", "size=1,2", ["serve m -v --size 1", "serve m -v --size 2"]),
        ("serve", "page_size=1,2", ["serve --page-size 1", "serve --page-size 2"]),
        ("serve --fast -v", "fast=off,on", ["serve -v", "serve -v --fast"]),
        ("serve --fast auto", "fast=off,on", ["serve --fast off", "serve --fast on"]),
        ("A=0 B=1 serve", "A=1,2", ["A=1 B=1 serve", "A=2 B=1 serve"]),
        ("s", 'j={"a":1,"b":"]"},{}', ["""s --j '{"a":1,"b":"]"}'""", "s --j '{}'"]),
        ("sh -c 's -x {value}'", "x=1,2", ["sh -c 's -x 1'", "sh -c 's -x 2'"]),
        ("serve \\\n  m", "x=$(id),b", ["serve m --x '$(id)'", "serve m --x b"]),
    ],
)
def test_vary_sets_one_flag_or_variable(command, specification, variants):
    assert [one.shown for one in vary(Command.parse(command), specification).values()] == variants


def test_a_grid_fills_each_mark_and_starts_with_the_first_values():
    found = grid(Command.parse("sh -c 's {x} {y}'"), ["x=1,2", "y=3,4", "V=a,b"])
    assert [one.shown for one in found.values()] == [
        f"V={v} sh -c 's {x} {y}'" for x in "12" for y in "34" for v in "ab"
    ]


@pytest.mark.parametrize(
    "specification", ["size", "size=1", "size=1,", "=1,2", "size=1,1", "a b=1,2", "api-key=a,b"]
)
def test_vary_refuses_what_it_cannot_run(specification):
    with pytest.raises(SettingError, match="--vary"):
        vary(Command.parse("serve"), specification)


@pytest.mark.parametrize("text", ["cd x && serve", "serve > log", "serve &", "A=1", "serve 'm"])
def test_what_needs_a_shell_is_refused(text):
    with pytest.raises(SettingError, match="launch command"):
        Command.parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "serve --api-key sesame --size 2",
        "serve --api-key=sesame --size 2",
        "serve --api-key 'open sesame' --size 2",
        "serve --api-key first sesame --size 2",
        "serve --api-key sesame --api-key last --size 2",
        "serve --api=first sesame --size 2",
        "bash -c 'serve --api-key first sesame --size 2'",
        "HF_TOKEN=sesame serve --size 2",
        "docker run -e HF_TOKEN=sesame image --size 2",
        "bash -c 'serve --admin-api-key sesame --size 2'",
        "serve --size 2 --store https://me:sesame@example.invalid/m",
        """serve --size 2 --extra '{"secret_key": "sesame"}'""",
    ],
)
def test_secrets_are_run_but_not_shown(text):
    command = Command.parse(text)
    assert "sesame" in repr(command)
    assert "sesame" not in f"{command.shown} {command.parts}"
    assert "--size 2" in command.shown


def test_parts_name_the_program_and_each_flag():
    assert Command.parse("A=1 python -m sglang.launch_server --tp=2 --fast --bs 1 2").parts == {
        "A": "1",
        "program": "python -m sglang.launch_server",
        "--tp": "2",
        "--fast": True,
        "--bs": "1 2",
    }


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text("ab -='\"$`*#", max_size=6), max_size=5))
def test_quoted_words_reach_the_program_unchanged(words):
    assert Command.parse(shlex.join(["serve", *words])).words == ("serve", *words)
