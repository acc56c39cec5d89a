import pytest

from tests.lab.log_lines import QWEN, stamp, start_up

LAUNCH = "python3 -m sglang.launch_server"
DEAD = "--num-continuous-decode-steps 16 --enable-flashinfer-allreduce-fusion"


@pytest.mark.parametrize(
    ("slots", "changes", "arithmetic", "enough"),
    [
        (132, {}, "there are 132, and a request takes 5", 240),
        (None, {}, "there are 130 to 134", 240),
        (105, {"disable_overlap_schedule": True}, "there are 105, and a request takes 4", 192),
        (79, {"model_path": "/models/x"}, "there are 79, and a request takes 3", 144),
    ],
)
def test_48_became_26_because_of_the_state_slots(result, saved, slots, changes, arithmetic, enough):
    one = result("explain", saved(start_up(26, slots=slots, **QWEN | changes)))["settings"]
    one = one["max_running_requests"]
    assert (one["requested"], one["value"], one["source"]) == (48, 26, "limited")
    assert one["inferred"] and "state slots" in one["reason"] and arithmetic in one["reason"]
    assert one["seen"][:2] == ["the arguments say 48", "the scheduler's line says 26"]
    for remedy in f"size {enough}", "full-memory-ratio", "bfloat16", "--disable-radix-cache":
        assert remedy in " ".join(one["remedies"])


def test_slots_that_would_allow_more_are_not_blamed(result, saved):
    one = result("explain", saved(start_up(26, slots=900, **QWEN)))["settings"]
    assert "state slots" not in one["max_running_requests"]["reason"]


def test_the_dictionary_of_1_0_is_read_and_sets_the_rules(result, saved):
    line = f"{stamp()} server_args={QWEN | {'num_continuous_decode_steps': 4}!r}"
    explanation = result("explain", saved([line]))
    assert explanation["engine"] == "sglang"
    assert "warns" in explanation["settings"]["num_continuous_decode_steps"]["reason"]


@pytest.mark.parametrize(
    ("card", "fusion"), [("sm120", "ignored"), ("rtx-5090", "ignored"), ("b200", "user")]
)
def test_dead_flags_are_named(result, card, fusion):
    settings = result("explain", f"{LAUNCH} --model m --tp 8 {DEAD}", "--gpu", card)["settings"]
    steps = settings["num_continuous_decode_steps"]
    assert (steps["requested"], steps["source"]) == (16, "ignored")
    assert settings["enable_flashinfer_allreduce_fusion"]["source"] == fusion


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        ("--model m --speculative-algo NEXTN", {"max_running_requests": 48}),
        ("--model m --tp 4", {"cuda_graph_max_bs": 512, "chunked_prefill_size": 8192}),
        (
            "--model m --tp 8 --dp 8 --enable-dp-attention",
            {"chunked_prefill_size": 1024, "schedule_conservativeness": 0.3},
        ),
        ("--model m --enable-dp-attention", {"enable_dp_attention": False}),
        ("--model m --enable-torch-compile", {"disable_piecewise_cuda_graph": True}),
        ("--model m --speculative-algo NGRAM", {"disable_piecewise_cuda_graph": False}),
        ("--model GLM-5-NVFP4 --page-size 1", {"page_size": 64, "kv_cache_dtype": "fp8_e4m3"}),
        ("--model DeepSeek-V4-Flash", {"page_size": 256, "max_running_requests": 256}),
        ("--model Qwen3.5-35B", {"page_size": 1, "disable_overlap_schedule": True}),
        ("--model Qwen3-30B-A3B", {"disable_overlap_schedule": False}),
        (
            "--model Qwen3.5-35B --max-running-requests 32 --max-mamba-cache-size 47 "
            "--mamba-scheduler-strategy extra_buffer",
            {"max_running_requests": 9},
        ),
        ("--model m --disaggregation-mode decode", {"disable_radix_cache": True}),
        (
            "--model m --enable-fused-moe-sum-all-reduce --moe-runner-backend cutlass",
            {"enable_fused_moe_sum_all_reduce": False},
        ),
    ],
)
def test_overrides_are_forecast(result, flags, values):
    settings = result("explain", f"{LAUNCH} {flags}", "--gpu", "rtx-pro-6000")["settings"]
    assert {name: settings[name]["value"] for name in values} == values


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        (f"{LAUNCH} --model Qwen3.5-35B --speculative-algorithm EAGLE", "extra_buffer"),
        (f"docker run lmsysorg/sglang:v1.0.1 {LAUNCH} --enable-dp-attention", "--attn-dp-size"),
    ],
)
def test_what_sglang_would_refuse_is_a_finding(result, command, remedy):
    finding = result("explain", command, "--gpu", "h100", status=1)["findings"][0]
    assert finding["code"] == "refused" and remedy in finding["remedy"]


def test_a_rule_never_replaces_a_value_that_was_seen(result, saved):
    log = saved(start_up(model_path="GLM-5", page_size=32))
    assert result("explain", log, "--gpu", "b200")["settings"]["page_size"]["value"] == 32
