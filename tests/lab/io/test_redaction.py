import json

import pytest

from redline.lab.io.redaction import is_secret_name, printable, redact, redact_line

SECRET = "sk-0123456789"


@pytest.mark.parametrize(
    "value",
    [
        {"admin_api_key": SECRET},
        {"internal_states": [{"apiKey": SECRET}]},
        {"settings": {"api_key": {"value": SECRET, "requested": SECRET, "source": "user"}}},
        {"model_loader_extra_config": json.dumps({"aws_secret_access_key": SECRET})},
        {"model_path": f"s3://user:{SECRET}@bucket/model"},
        {"url": f"https://example.test/m?a=1&api_key={SECRET}"},
        [f"refused Bearer {SECRET}"],
    ],
)
def test_a_secret_is_hidden_wherever_a_server_puts_it(value):
    assert SECRET not in json.dumps(redact(value))


@pytest.mark.parametrize(
    "keys",
    [
        "--api-key alice --api-key bob",
        "--api-key alice 'bob'",
        "--api-k=alice  bob",
        "'--api-key', 'alice', 'bob'",
        "api_key=['alice', 'b]ob bob']",
        "'api_key': ('alice', 'bob')",
        "api-key: [alice, bob]",
        "TEAM_KEYS=alice,bob",
    ],
)
def test_each_of_several_keys_in_a_line_is_hidden(keys):
    line = redact_line(f"serve {keys} --port 80")
    assert "alice" not in line and "bob" not in line
    assert line.startswith("serve ") and line.endswith(" --port 80")


def test_a_known_secret_is_hidden_in_any_text():
    assert redact({"error": f"bad key {SECRET}"}, [SECRET, "k"]) == {"error": "bad key [hidden]"}


def test_names_of_tokens_are_not_all_secret():
    assert all(map(is_secret_name, ["HF_TOKEN", "--api-key", "ssl_keyfile_password", "X-Api-Key"]))
    assert not any(map(is_secret_name, ["max_total_tokens", "tokenizer_path", "eos_token"]))


def test_depth_is_bounded():
    assert json.dumps(redact(json.loads("[" * 500 + "]" * 500))).count("[") == 33


def test_a_terminal_gets_control_codes_as_text():
    assert printable("\x1b[2J\r\né\u202e\x9b") == r"\x1b[2J\r\né\u202e\x9b"
