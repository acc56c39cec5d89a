"""`explain` and `diff` on launch lines with vLLM's flags."""

import pytest

FLAGS = """-tp 4 --max-model-len 32K --kv-cache-dtype fp8 --no-enable-prefix-caching \
    --speculative-config.method ngram --speculative-config.num_speculative_tokens=2"""


@pytest.mark.parametrize("model", ["qwen", "absent"])
def test_our_command_shows_the_settings_that_vllms_flags_give(configs, result, model):
    command = f"redline serve {configs.get(model, '/no/model')} {FLAGS} -O3 --enforce-eager=false"
    explained = result("explain", f"VLLM_USE_V1=1 {command}", "--gpu", "h200")
    names = "tp_size", "context_length", "disable_radix_cache", "speculative_num_steps", "port"
    assert [explained["settings"][name]["value"] for name in names] == [4, 32768, True, 2, 8000]
    assert explained["settings"]["context_length"]["reason"] == "set by --max-model-len"
    unheeded = [one["message"] for one in explained["findings"] if one["code"] == "no-effect"]
    assert [message.split()[0] for message in unheeded] == ["VLLM_USE_V1", "--optimization-level"]


def test_each_problem_is_a_finding_and_nothing_is_printed_or_opened(result):
    command = "VLLM_PLUGINS=x redline serve m -h --conf /no/file --max-num-sqs 4 --seed x"
    findings = result("explain", command, "--gpu", "h200", status=1)["findings"]
    assert [one["code"] for one in findings] == ["refused"] * 3


def test_vllms_own_command_says_what_would_become_of_it_here(result):
    def last_note(flags):
        return result("explain", f"vllm serve m {flags}", "--gpu", "h200")["notes"][-1]

    note = last_note(f"{FLAGS} --moe-backend x --trust-remote-code")
    assert note.endswith("would have no effect: --trust-remote-code --moe-backend.")
    assert "would refuse these flags: --enable-lora" in last_note("--enable-lora")


def test_a_diff_between_engines_compares_meanings(result):
    ours = (
        "redline serve m --tp 4 --context-length 1000 --kv-cache-dtype fp8_e4m3 "
        "--disable-radix-cache --speculative-algorithm NGRAM --speculative-num-steps 2"
    )
    changes = result("diff", f"vllm serve m {FLAGS}", ours, "--gpu", "h200")
    assert [(one["name"], one["a"], one["b"]) for one in changes["asked"]] == [
        ("engine", "vllm", "redline"),
        ("context_length", 32768, 1000),
    ]
    assert not changes["one_sided"]


def test_json_in_a_variables_default_keeps_its_quotes(result, saved):
    script = saved(["#!/bin/sh", r'redline serve m -sc "${DRAFTS:-{\"method\": \"ngram\"}}"'])
    settings = result("explain", script, "--gpu", "h200")["settings"]
    assert settings["speculative_algorithm"]["value"] == "NGRAM"
