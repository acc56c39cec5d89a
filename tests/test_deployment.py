"""The launch lines that docs/deploying.md and compose.yaml give to users."""

import re
import shlex
from pathlib import Path

import yaml

from redline.cli.flags import parse_settings

ROOT = Path(__file__).parent.parent
SERVICE = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["redline"]
LINES = re.findall(r"redline serve (nvidia/.*)", (ROOT / "docs" / "deploying.md").read_text())


def settings_of(line):
    return parse_settings(shlex.split(line.removeprefix("redline serve ")), "serve")


def test_each_recipe_is_a_valid_line_for_its_machine():
    assert [settings_of(line).get("tp_size", 1) for line in LINES] == [1, 4, 8, 4]


def test_compose_runs_the_documented_line_with_a_key_and_on_loopback():
    assert settings_of(SERVICE["command"]) == settings_of(LINES[-1])
    assert SERVICE["environment"]["VLLM_API_KEY"].startswith("${REDLINE_API_KEY:?")
    assert SERVICE["ports"] == ["127.0.0.1:30000:30000"]
