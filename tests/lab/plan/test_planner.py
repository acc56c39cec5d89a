import json
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redline.cli import plan_flags
from redline.engine import launch
from redline.lab.plan.fitting import fit_layout
from redline.lab.plan.machine import Machine, named_card
from redline.lab.plan.model import read_model
from redline.spec.cost.memory import GIB
from redline.spec.hardware import Gpu, Hardware
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.capacity import NoRoomError
from redline.spec.settings.resolve import resolve
from tests.checkpoint.folders import read_config, rewrite

EIGHT = "--gpu", "rtx-pro-6000", "--mem-fraction-static", 0.92
NO_DRAFTS = "--speculative-algorithm", "NONE"
PUBLISHED_GB = {
    "GLM-5": 1507.7, "GLM-5-FP8": 756, "GLM-5-NVFP4": 461, "Qwen3.5-122B-A10B": 250.2,
    "Qwen3.5-122B-A10B-FP8": 127, "Qwen3.5-122B-A10B-NVFP4": 83.5, "Qwen3.5-35B-A3B": 71.9,
    "DeepSeek-V4-Flash": 159.6, "DeepSeek-V4-Flash-NVFP4": 168, "Qwen3-30B-A3B": 61,
    "Qwen3-30B-A3B-FP8": 31, "granite-3.1-1b-a400m-instruct": 2.67,
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLISHED_GB)
def test_a_checkpoints_size_is_the_published_one(shared_configs, result, name):
    plan = result("plan", shared_configs / name, "--gpu", "b200", "--tp", 2, "--pp", 6)
    assert plan["checkpoint_bytes"]["total"] == pytest.approx(PUBLISHED_GB[name] * 1e9, rel=0.01)


def test_glm_on_eight_cards_holds_a_little_more_than_sglang_found(configs, result):
    plan = result(
        "plan", configs["glm"], *EIGHT, "--tp", 8, "--kv-cache-dtype", "fp8_e4m3", *NO_DRAFTS
    )
    tokens = plan["max_total_tokens"]
    assert 0.95 <= tokens / 495488 <= 1.25
    assert plan["cache_bytes_per_token"] == 61464
    assert plan["requests_held"][0] == {"tokens": 256, "room": tokens // 256, "running": 256}
    spread = plan["alternatives"][-1]
    assert spread["change"] == "--dp-size 8 --enable-dp-attention"
    assert 2 * tokens < spread["max_total_tokens"] < 8 * tokens
    assert plan["launchable"] and spread["launchable"]


def test_only_layouts_that_can_launch_are_ranked(tmp_path, result):
    """Each of eight ranks would have 6 delta-net value heads, and the kernels take fours."""
    config = {
        "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 5120,
        "intermediate_size": 17408, "num_hidden_layers": 64, "full_attention_interval": 4,
        "max_position_embeddings": 262144, "num_attention_heads": 24, "num_key_value_heads": 4,
        "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 48,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = result("plan", tmp_path, *EIGHT, "--gpus", 8)
    assert plan["launchable"] and len(plan["layouts"]) > 5
    assert all(each["launchable"] for each in plan["layouts"] + plan["alternatives"])
    assert "value heads in fours" in result("plan", tmp_path, *EIGHT, "--tp", 8)["obstacles"][0]


def test_a_model_without_gpu_kernels_is_planned_and_called_so(configs, result):
    override = "--json-model-override-args", '{"num_hidden_layers": 4, "kv_lora_rank": 256}'
    plan = result("plan", configs["glm"], "--gpu", "h200", *override)
    assert plan["fits"] and plan["floors"] and not plan["launchable"]
    assert "only on the CPU" in plan["obstacles"][0]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "glm_moe_dsa", "deepseek_v4"])
def test_stored_weights_are_counted_unless_an_override_leaves_layers_out(
    tiny_model, result, family
):
    folder = tiny_model(family)
    whole = result("plan", folder, "--device", "cpu")
    assert (whole["weights_from"], whole["obstacles"]) == ("tensors", [])

    fewer = {"num_hidden_layers": len(read_model(folder, {}).shape.layers) - 1}
    if family == "qwen3_5_moe":  # only its last layer attends, and one must
        fewer["layer_types"] = ["linear_attention", "linear_attention", "full_attention"]
    flags = folder, "--device", "cpu", "--json-model-override-args", json.dumps(fewer)
    plan, dummy = result("plan", *flags), result("plan", *flags, "--load-format", "dummy")
    assert plan["weight_bytes_per_gpu"] == dummy["weight_bytes_per_gpu"]
    assert plan["weight_bytes_per_gpu"] < whole["weight_bytes_per_gpu"]
    assert dummy["launchable"] and not plan["launchable"]
    assert "--load-format dummy" in plan["obstacles"][0]


def test_an_override_that_describes_the_stored_weights_counts_them(tiny_model, result, tmp_path):
    folder = tiny_model("qwen3_moe")
    right = json.dumps({"num_hidden_layers": read_config(folder)["num_hidden_layers"]})
    cut = rewrite(folder, tmp_path / "cut", num_hidden_layers=48)
    plan = result("plan", cut, "--device", "cpu", "--json-model-override-args", right)
    assert (plan["weights_from"], plan["launchable"]) == ("tensors", True)


def test_glm_does_not_fit_four_cards_and_is_told_what_would(configs, result, printed):
    plan = result("plan", configs["glm"], *EIGHT, "--tp", 4, status=1)
    assert (plan["fits"], plan["max_total_tokens"], plan["limited_by"]) == (False, 0, "weights")
    assert plan["alternatives"][0]["change"].startswith("8 GPUs")
    assert "does not fit on 4 x" in printed("plan", configs["glm"], *EIGHT, "--gpus", 4, status=1)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    card=st.sampled_from(["h100", "h200", "gb10", "rtx-5090"]),
    name=st.sampled_from(["qwen", "small"]),
    asked=st.fixed_dictionaries(
        {},
        optional={
            "mem_fraction_static": st.floats(0.3, 1),
            "max_running_requests": st.integers(1, 4096),
            "max_total_tokens": st.integers(20000, 10**7),
            "kv_cache_dtype": st.just("fp8_e4m3"),
            "speculative_algorithm": st.sampled_from(["NEXTN", "NGRAM"]),
            "chunked_prefill_size": st.integers(1, 20000),
        },
    ),
)
def test_on_one_gpu_every_setting_is_the_servers_own(configs, card, name, asked):
    model, card = read_model(configs[name], asked), named_card(card)
    fit = fit_layout(model, asked, Machine(card), ParallelConfig())
    try:
        own, _ = resolve(asked, model.shape, Hardware(0, (card.gpu,)))
    except NoRoomError as error:
        assert fit.refusal == str(error)
    else:
        assert fit.settings(asked) == own.explain()
        assert sum(fit.memory.values()) <= card.gpu.free_memory


@pytest.mark.parametrize("gpus", [(), (Gpu("Unheard-of 9000", (12, 0), 90 * GIB),)])
def test_the_local_machine_is_planned_as_the_server_would_start(configs, result, monkeypatch, gpus):
    for module in launch, plan_flags:
        monkeypatch.setattr(module, "probe_hardware", lambda **_: Hardware(200 * GIB, gpus))
    asked = {
        "model_path": str(configs["qwen"]),
        "load_format": "dummy",
        "max_running_requests": 999,
    }
    plan = result("plan", configs["qwen"], "--load-format", "dummy", "--max-running-requests", 999)
    assert plan["settings"] == launch.prepare(asked).settings.explain()
    assert (plan["limited_by"], plan["floors"], plan["launchable"]) == ("state", [], True)
    assert plan["inputs"][0]["basis"] == "measured"


def test_the_total_is_near_what_an_h200_was_seen_to_hold(configs, result):
    flags = "--max-total-tokens", 507792, "--max-running-requests", 64, "--context-length", 9000
    plan = result("plan", configs["qwen"], "--gpu", "h200", *flags, *NO_DRAFTS)
    assert plan["total_bytes_per_gpu"] == pytest.approx(88939 * 2**20, rel=0.03)


def test_layouts_are_ranked_and_the_launch_line_gives_the_best_again(configs, result):
    plan = result("plan", configs["deepseek"], "--gpu", "h200", "--gpus", 8)
    speeds = [round(one["tokens_per_s"]) for one in plan["layouts"]]
    assert len(speeds) > 10 and speeds == sorted(speeds, reverse=True)
    again = result("plan", *shlex.split(plan["launch"])[2:], "--gpu", "h200")
    assert (again["layout"], again["memory"]) == (plan["layouts"][0]["layout"], plan["memory"])


def test_a_step_is_bound_by_bytes_then_arithmetic_and_on_a_slow_link_by_links(configs, result):
    words = "plan", configs["glm"], "--gpu", "b200", "--tp", 8, "--request-tokens", 64
    words += "--max-running-requests", 8192, "--concurrency", "1,8192"
    alone, crowded = result(*words)["floors"]
    assert (alone["bound"], alone["tokens_per_expert"]) == ("bytes", 1)
    assert (crowded["bound"], crowded["tokens_per_expert"]) == ("arithmetic", 8192 * 8 / 256)
    direct, staged = (result(*words, "--link", n)["floors"][1] for n in ("pcie", "pcie-no-p2p"))
    assert direct["bound"] == "links" and staged["links_ms"] == pytest.approx(
        38 / 22 * direct["links_ms"], rel=0.01
    )


def test_drafts_count_only_with_an_accept_length(configs, result):
    words = "plan", configs["qwen"], "--gpu", "h200", "--speculative-algorithm", "NEXTN"
    plain, drafted = result(*words)["floors"][0], result(*words, "--accept-length", 3)["floors"][0]
    assert plain["step_ms"] < drafted["step_ms"] < 4 * plain["step_ms"]
    assert drafted["tokens_per_s"] == pytest.approx(3000 / drafted["step_ms"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_users_card_says_where_each_figure_comes_from(configs, result, saved, encoding):
    card = {"like": "h100", "free_mib": 50000, "bandwidth_gb_s": 1000, "measured": ["free_mib"]}
    path = saved(json.dumps(card).encode(encoding), "mine.json")
    plan = result("plan", configs["qwen"], "--gpu", path, "--tp", 2)
    assert [(one["value"], one["basis"]) for one in plan["inputs"]] == [
        (50000, "measured"), (1000, "given"), (797, "measured"), (1463, "measured"),
        (450, "data sheet"), (5, "estimate"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        ('{"memory_mib": 9000}', "lacks compute_capability, bandwidth_gb_s"),
        ('{"like": "h100", "memory_gb": 80}', "unknown field `memory_gb`"),
        ('{"like": "h100", "bf16_tflops": 0}', "bf16_tflops"),
        ('{"like": "h100", "format_version": 2}', "format_version"),
        ('{"like": "h100", "compute_capability": 8.6}', "need 9.0 or later"),
        ("[" * 5000, "not valid JSON"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_card_is_refused_with_the_cause(configs, printed, saved, card, cause):
    assert cause in printed("plan", configs["small"], "--gpu", saved(card, "c.json"), status=2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp 3", "32 attention heads do not go into 3"),
        ("--tp 4 --gpus 8", "takes 4"),
        ("--pp 24", "no attention layer"),
        ("--tp 4 --dp 3 --enable-dp-attention", "must divide --tp-size 4"),
        ("--gpus 0", "from 1 to 256"),
        ("--gpu a1000", "rtx-pro-6000"),
        ("--accept-length 2 --speculative-algorithm none", "needs speculation"),
        ("--max-runing-requests 2", "did you mean --max-running-requests"),
    ],
)
def test_bad_flags_are_refused_with_the_cause(configs, printed, flags, cause):
    assert cause in printed("plan", configs["qwen"], "--gpu", "h200", *flags.split(), status=2)


def test_none_of_the_four_commands_imports_torch(configs, saved):
    log, serve = saved("Decode batch. #running-req: 1"), f"redline serve {configs['small']}"
    runs = [
        ["plan", str(configs["small"])],
        ["diff", serve, serve],
        ["explain", serve],
        ["logs", str(log)],
    ]
    code = (
        f"import sys; from redline.cli.main import main; assert not any(map(main, {runs!r})); "
        "assert not {'torch', 'scipy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_each_tier_holds_conversations_with_their_state(configs, result):
    flags = "--hicache-size 64 --hicache-storage-backend file --hicache-storage-size 500"
    asked = (
        "plan",
        configs["qwen"],
        "--gpu",
        "h200",
        "--request-tokens",
        105_000,
        *flags.split(),
        *NO_DRAFTS,
    )
    plan = result(*asked)
    each = 105_000 * 12 * 2 * 2 * 256 * 2 + 36 * (64 * 128 * 128 * 4 + 3 * 12288 * 2)
    held = {"tokens": 105_000, "device": 23, "host": 64e9 // each, "disk": 500e9 // each}
    assert plan["conversations_held"] == [pytest.approx(held, rel=0.01)]
    assert plan["tier_tokens"]["host"] == pytest.approx(64e9 / 24576, rel=0.001)
    # The host's size is for each rank, and the disk's for the whole server.
    [two] = result(*asked, "--dp", 2)["conversations_held"]
    assert two == pytest.approx(held | {"device": 46, "host": 46}, rel=0.015)


@pytest.mark.parametrize(
    ("flags", "gigabytes"),
    [
        ("", None),
        ("--hicache-storage-backend file", None),
        ("--hicache-size 0", 0),
        ("--disable-radix-cache", 0),
        ("--host-memory 100", 50),
        ("--host-memory 100 --hicache-size 400", 90),
    ],
)
def test_the_hosts_tier_is_sized_only_from_what_is_known(
    configs, result, printed, flags, gigabytes
):
    asked = "plan", configs["qwen"], "--gpu", "h200", *flags.split(), *NO_DRAFTS
    tokens = gigabytes and pytest.approx(gigabytes * 1e9 / 24576, rel=0.001)
    assert result(*asked)["tier_tokens"]["host"] == tokens
    assert ("give --host-memory" in printed(*asked)) == (gigabytes is None)


def test_settings_that_do_not_hold_are_worded_as_in_the_servers_log(configs, printed):
    flags = "--gpu", "h100", "--no-enable-metrics", "--page-size", 16, "--chunked-prefill-size", 100
    out = printed("plan", configs["small"], *flags)
    assert "--no-enable-metrics has no effect" in out and "--page-size 16 has no effect" in out
    assert "--chunked-prefill-size is 64, not 100: " in out
