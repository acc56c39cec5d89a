"""vLLM's launch lines, variables and config files, with vLLM's meanings."""

import json
import random
import shlex

import pytest

from redline.cli.flags import parse_settings
from redline.cli.main import main
from redline.spec.cost.memory import GIB
from redline.spec.errors import SettingError
from redline.spec.hardware import Gpu, Hardware
from redline.spec.model_config import read_shape, shape_of
from redline.spec.settings.capacity import held_bytes
from redline.spec.settings.declaration import flag
from redline.spec.settings.foreign import VARIABLES
from redline.spec.settings.resolve import resolve
from redline.spec.settings.spellings import NAMES, VLLM_ONLY, as_typed, flag_words
from redline.spec.settings.table import TABLE
from redline.spec.settings.validation import MAX_PROBLEMS, validate
from tests.api.served import Served
from tests.spec.settings.test_resolve import CONFIG

MOE = shape_of(CONFIG | {"num_hidden_layers": 12, "max_position_embeddings": 2**18})
CARDS = Hardware(512 * GIB, (Gpu("a card", (9, 0), 80 * GIB, total_memory=80 * GIB),) * 8)
LINES = {
    "qwen3_5_moe": """--served-model-name big small --trust-remote-code --max-model-len 2K
        --max-num-seqs 6 --max-num-batched-tokens 512 --enable-prefix-caching --language-model-only
        --enable-auto-tool-choice --tool-call-parser qwen3_xml --reasoning-parser qwen3
        --speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'
        --enable-prompt-tokens-details --override-generation-config.top_k 1""",
    "glm_moe_dsa": """-tp 2 -dcp 2 --load-format fastsafetensors --kv-cache-dtype fp8_ds_mla
        --moe-backend cutlass --async-scheduling -cc.pass_config.fuse_allreduce_rms=True -O3
        --tool-call-parser glm47 --reasoning-parser glm45 --gpu-memory-utilization 0.9""",
    "deepseek_v4": """--block-size 256 --tokenizer-mode deepseek_v4 --tool-call-parser deepseek_v4
        --reasoning-parser deepseek_v4 --no-scheduler-reserve-full-isl --max-model-len -1
        --default-chat-template-kwargs.thinking=true --kernel-config.moe_backend triton""",
}


def parse(line, **variables):
    return parse_settings(shlex.split(line), "redline serve", variables)


def given(line, **variables):
    return {name: value for name, value in parse(line, **variables).items() if name in TABLE}


def settle(line, shape=MOE, hardware=CARDS, **variables):
    return resolve(parse(line, **variables), shape, hardware)[0]


def ignored(settings):
    return {name for name, entry in settings.explain().items() if entry["source"] == "ignored"}


def refusal(line, **variables):
    with pytest.raises(SettingError) as caught:
        settle(line, **variables)
    return str(caught.value)


@pytest.mark.parametrize(
    ("family", "unheeded"),
    [
        ("qwen3_5_moe", "trust_remote_code"),
        (
            "glm_moe_dsa",
            "decode_context_parallel_size load_format moe_backend optimization_level "
            "compilation_config.pass_config",
        ),
        ("deepseek_v4", "page_size scheduler_reserve_full_isl kernel_config"),
    ],
)
def test_a_line_for_each_family_starts_and_says_what_has_no_effect(tiny_model, family, unheeded):
    settings = settle(LINES[family], read_shape(tiny_model(family)), Hardware(16 * GIB))
    assert ignored(settings) == set(unheeded.split())


def test_speed_flags_of_sglangs_community_builds_have_no_effect():
    settings = settle(
        "--tp 2 --enable-pcie-oneshot-allreduce --enable-pcie-oneshot-allreduce-fusion "
        "--pcie-oneshot-allreduce-max-size auto --fp4-gemm-runner-backend cutlass "
        "--tool-call-parser qwen3"
    )
    assert len(settings.differences()) == len(ignored(settings)) == 4
    assert (settings.tool_call_parser, settings.port) == (None, 30000)


@pytest.mark.parametrize(
    ("vllm", "ours"),
    [
        ("--max-model-len 128k", "--context-length 128000"),
        ("--max_model_len=128K", "--context-length 131072"),
        ("--max-model-len 32.3k", "--context-length 32300"),
        ("--max-model-len 1M", "--context-length 1048576"),
        ("--max-model-len auto", ""),
        ("--max-model 99 --max-model-len -1", ""),
        ("-tp 4 -pp=2 -q fp8 --seed 7", "--tp 4 --pp 2 --quantization fp8 --random-seed 7"),
        ("--tokenizer t --quantization None", "--tokenizer-path t"),
        ("--no-enable-prefix-caching", "--disable-radix-cache"),
        ("--disable-prefix-caching", "--disable-radix-cache"),
        ("--enable-prefix-caching=false", "--disable-radix-cache"),
        ("--no-enable-prefix-caching --enable-prefix-caching", "--no-disable-radix-cache"),
        ("--no-async-scheduling", "--disable-overlap-schedule"),
        ("--enforce-eager --enable-log-requests", "--disable-cuda-graph --log-requests"),
        ("-cc.cudagraph_mode=FULL_DECODE_ONLY", "--disable-piecewise-cuda-graph"),
        ("--generation-config vllm", "--sampling-defaults openai"),
        ("--device-ids 1,3,5", "--base-gpu-id 1 --gpu-id-step 2"),
        ("--profiler-config.torch_profiler_dir /p", "--profile-dir /p"),
        ("--served-model-name a 'b, c' m", "m --served-model-name a --served-model-aliases 'b, c'"),
        ("--tool-call-parser llama3_json", "--tool-call-parser llama3"),
        ("--structured-outputs-config.reasoning_parser deepseek_r1", "--reasoning-parser think"),
        ("--spec-method ngram --spec-tokens 4", "--speculative-al NGRAM --speculative-num-steps 4"),
        ("""-sc '{"model": "ngram"}'""", "--speculative-algorithm NGRAM"),
        (
            """-sc '{"method": "mtp"}' -sc.num_speculative_tokens 99""",
            "--speculative-algorithm NEXTN --speculative-num-steps 16",
        ),
        (
            "--hf-overrides.a.b_c 2k --hf-overrides.a.d-e=x --hf-o.f+ 1,2 --hf-o.f+ 3",
            """--json-model '{"a": {"b_c": 2000, "d-e": "x"}, "f": ["1", "2", "3"]}'""",
        ),
    ],
)  # fmt: skip
def test_a_flag_means_what_it_does_in_vllm(vllm, ours):
    assert given(vllm) == given(ours)
    assert validate(parse(vllm)) == parse(vllm)
    again = shlex.join(flag_words(as_typed(parse(vllm))))
    assert given(f"{again} --port 1") == given(f"{vllm} --port 1")


def test_priority_puts_lower_values_first_and_then_the_oldest():
    settings = settle("--scheduling-policy priority")
    assert settings.enable_priority_scheduling and settings.schedule_low_priority_values_first
    assert settings.schedule_policy == "fcfs" and not ignored(settings)


def test_offloaded_gibibytes_are_divided_among_the_tp_ranks():
    settings = settle("--kv-offloading-size 64 -tp 4")
    assert settings.hicache_size == pytest.approx(16 * 2**30 / 1e9)
    assert ignored(settle("--kv-offloading-size 64 --hicache-size 3")) == {"kv_offloading_size"}


def test_experts_span_all_dp_ranks_and_limits_hold_for_each():
    limits = "--max-num-seqs 32 --max-num-batched-tokens 2048 --max-num-queued-reqs 200"
    settings = settle(f"-tp 2 -dp 4 -ep {limits}")
    assert (settings.tp_size, settings.ep_size, settings.attn_dp_size) == (8, 8, 4)
    assert (settings.max_running_requests, settings.chunked_prefill_size) == (32, 2048)
    assert settings.max_queued_requests == 200 - 4 * 32
    assert settle("-tp 4 --enable-expert-parallel").ep_size == 4


def test_a_share_is_of_the_whole_card_and_covers_the_step_too():
    def held(line, free):
        card = Gpu("a card", (9, 0), free * GIB, total_memory=80 * GIB)
        settings = settle(line, hardware=Hardware(GIB, (card,)))
        return settings, held_bytes(settings, MOE, 15 * GIB)

    for free in 80, 44:  # the second server on a card gets as much as the first
        settings, parts = held("--gpu-memory-utilization 0.5", free)
        assert 37 * GIB < sum(parts.values()) <= 40 * GIB
    settings, _ = held("--gpu-memory-utilization 0.9", 44)
    assert "--gpu-memory-utilization 0.9 cannot be met" in "".join(settings.differences())
    settings, parts = held("--gpu-memory-utilization 0.9 --kv-cache-memory-bytes 4G", 80)
    assert 3.99 * GIB < parts["pages"] <= 4 * GIB
    assert ignored(settings) == {"gpu_memory_utilization"}


def test_a_draft_model_is_reported_and_leaves_the_answers_alone():
    settings = settle("--spec-method eagle3 --spec-model a/b --spec-tokens 3")
    assert ignored(settings) == {"speculative_config.method"}


def test_a_graphs_size_counts_the_drafts_that_the_line_asks_for():
    line = "--max-cudagraph-capture-size 128 --spec-method ngram --spec-tokens 3"
    assert settle(line).cuda_graph_max_bs == 32
    assert settle("--max-cudagraph-capture-size 128").cuda_graph_max_bs == 128
    assert not ignored(settle(f"{line} --max-num-seqs 8"))


def test_nodes_meet_at_the_masters_address():
    line = "-tp 2 -n 2 -r 1 --headless --master-addr"
    assert settle(f"{line} 10.0.0.1").dist_init_addr == "10.0.0.1:29501"
    assert settle(f"{line} fd00::1 --master-port 7").dist_init_addr == "[fd00::1]:7"


def test_a_line_with_vllms_flags_has_its_port_but_stays_on_loopback():
    for line in "--max-num-seqs 4", "--enable-auto-tool-choice", "-tp 2":
        settings = settle(line)
        assert (settings.host, settings.port) == ("127.0.0.1", 8000)
        assert "give --host 0.0.0.0" in "".join(settings.differences())
    assert not settle("--max-num-seqs 4 --host :: --port 1").differences()
    for line in "--tensor-parallel-size 2", "--tokenizer t --language-model-only":
        assert settle(line, VLLM_USE_V1="1").port == 30000


def test_a_prefix_that_sglang_takes_keeps_its_meaning():
    older = [alias for alias, name in NAMES.items() if name.partition(".")[0] not in VLLM_ONLY]
    assert not [name for name in VLLM_ONLY if any(alias.startswith(name) for alias in older)]
    assert given("--kv fp8 --model m") == {"kv_cache_dtype": "fp8_e4m3", "model_path": "m"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--max-model-len 1.5K", "--max-model-len must be -1 or an integer"),
        ("--max-model-len 1m", "--max-model-len 1000000 is more than the model's"),
        ("--max-model-len 99 --context-length 98", "by --max-model-len and --context-length"),
        ("--gpu-memory-utilization 0.1", "--gpu-memory-utilization 0.1 leaves no cache"),
        ("--override-generation-config.max_new_tokens 9", "max_new_tokens is not supported"),
        ("--generation-config /folder", "--generation-config is not supported"),
        ("-sc.rejection_sample_method synthetic", "rejection_sample_method is not supported"),
        ("--spec-method mpt", "method is not supported: .* mtp, dspark and ngram"),
        ("-sc.num_speculative_tokens many", "--speculative-config: .* must be an integer"),
        ("--structured-outputs-config.enable_in_reasoning true", "reasoning is not supported"),
        ("--reasoning-config.reasoning_end_str 'Enough.</think>'", "end_str is not supported"),
        ("--kv-transfer-config.kv_connector NixlConnector", "--disaggregation-mode"),
        ("--quantization-config.linear fp8", "--dense-format fp8"),
        ("--tokenizer-mode mistral", "--tokenizer-mode other than auto"),
        ("--tokenizer-revision v2 --revision v1", "--tokenizer-revision other than v1"),
        ("--ssl-certfile c.pem", "reverse proxy"),
        ("--no-exclude-tools-when-tool-choice-none", "--no-exclude.* is not supported"),
        ("--device-ids 0,1,3", "CUDA_VISIBLE_DEVICES"),
        ("--headless", "--node-rank above 0"),
        (r"""-cc '{"\ud800": 1}'""", "lone surrogate"),
        ("--port.number 1", "--port takes no JSON"),
        ("--hf-overrides..a 1", "keys between its dots"),
        (f"--hf-overrides{'.a' * 5000} 1", "keys between its dots"),
        ("--no-enable-prefix-cashing", r"did you mean --no-enable-prefix-caching\?"),
    ],
    ids=lambda value: value[:30],
)  # fmt: skip
def test_what_cannot_be_done_as_asked_stops_the_launch(line, cause):
    with pytest.raises(SettingError, match=cause):
        settle(line)


def test_every_problem_is_named_in_one_go(tmp_path, capsys, monkeypatch):
    (tmp_path / "c.yaml").write_text("prot: 1\nport: 1\nmax-num-seqs: many\n")
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    line = f"m --max-num-sqs 4 --gpu-memory-utilization 92 --enable-lora --config {tmp_path}/c.yaml"
    assert main(["serve", *line.split(), "--seed"]) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert error.startswith("redline serve: 7 problems: (1) unknown flag --max-num-sqs; did you")
    causes = "not 92", "LoRA", "line 1: unknown", "line 3: --max-num", "--seed needs", "MODELSCOPE"
    assert all(cause in error for cause in causes)
    many = " ".join(f"--unknown-{number}" for number in range(10_000))
    assert refusal(many).startswith(f"{MAX_PROBLEMS} or more problems")


def test_variables_work_are_reported_or_stop_the_launch():
    variables = {"VLLM_API_KEY": "sesame", "VLLM_LOGGING_LEVEL": "DEBUG", "VLLM_TOKEN": "sesame"}
    settings = settle("", **variables, VLLM_BATCH_INVARIANT="1")
    assert (settings.api_key, settings.log_level) == (("sesame",), "debug")
    assert ignored(settings) == {"VLLM_TOKEN"} and "sesame" not in str(settings.explain())
    assert settle("--api-key other", **variables).api_key == ("other",)
    for name, entry in VARIABLES.items():
        if entry.stops:
            assert refusal("", **{name: "7"}).startswith(name)
        else:
            assert ignored(settle("", **{name: "7"})) == {name}


def test_no_message_repeats_a_token():
    settings = settle("--hf-token sesame")
    assert ignored(settings) == {"hf_token"} and "sesame" not in str(settings.explain())
    for line in "m --hf-token a sesame", "--api-key -sesame", "--hf-token sesameé":
        assert "sesame" not in refusal(line)


def test_a_config_file_reads_as_the_same_flags_do(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: a/b\ntensor_parallel_size: 2\nmax-model-len: 64K\nenable-prefix-caching: false\n"
        "no-async-scheduling: true\nserved-model-name: [x, 1.10]\nmem-fraction-static: 0.7\n"
        "speculative-config:\n  method: mtp\n  num_speculative_tokens: 2\n"
        "default-chat-template-kwargs.thinking: true\ncudagraph-capture-sizes: []\n"
    )
    common = (
        "a/b -tp 2 --no-async-scheduling --served-model-name x 1.10 "
        "--default-chat-template-kwargs.thinking true"
    )
    others = "--max-model-len 64K --disable-prefix-caching --mem-frac 0.7 --spec-tokens 2"
    assert given(f"--config {tmp_path}/c.yaml") == given(f"{common} {others}")
    later = "--max-model-len auto --no-disable-radix-cache --spec-method ngram --gpu-mem 0.5"
    assert given(f"--config {tmp_path}/c.yaml {later}") == given(f"{common} {later}")


def test_a_config_file_may_be_json(tmp_path):
    config = {"served-model-name": ["🎨"], "speculative-config": {"method": " MTP"}}
    (tmp_path / "c.json").write_text(json.dumps(config))
    assert given(f"--config {tmp_path}/c.json") == given("--served-model-name 🎨 --spec-method mtp")


def test_spelling_and_order_do_not_change_a_lines_meaning():
    rng = random.Random(0)
    flags = {"max_model_len": "8k", "max_num_seqs": "4", "seed": "3", "kv_offloading_size": "2"}
    flags |= {"speculative_config.method": "ngram", "tensor_parallel_size": "2"}
    results = set()
    for _ in range(20):
        words = [
            rng.choice([flag(name), f"--{name}"]) + rng.choice(" =") + value
            for name, value in rng.sample(list(flags.items()), len(flags))
        ]
        words.insert(rng.randint(0, len(words)), "a/b")
        settings = settle(" ".join(words))
        results.add(tuple(getattr(settings, name) for name in TABLE))
    assert len(results) == 1


def test_plan_takes_the_same_flags(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    flags = "-tp 2 -dp 2 -ep --max-num-seqs 9 --gpu-memory-utilization 0.5 -O3 --gpu h200 --json"
    assert main(["plan", str(tmp_path), *flags.split(), "--kv-offloading-size", "8"]) == 0
    plan = json.loads(capsys.readouterr().out)
    planned = plan["settings"]
    relaunched = settle(plan["launch"].removeprefix("redline serve "))
    assert (relaunched.tp_size, relaunched.max_running_requests, relaunched.port) == (4, 9, 8000)
    names = "tp_size", "ep_size", "attn_dp_size", "max_running_requests"
    assert [planned[name]["value"] for name in names] == [4, 4, 2, 9]
    assert planned["hicache_size"]["value"] == pytest.approx(4 * 2**30 / 1e9)
    assert plan["tier_tokens"]["host"] > 0
    assert 0.4 < planned["mem_fraction_static"]["value"] < 0.5


def test_a_server_starts_from_a_vllm_line(tiny_model):
    with Served(tiny_model("qwen3_5_moe"), *shlex.split(LINES["qwen3_5_moe"])) as served:
        models = served.http.get("/v1/models").json()["data"]
        body = {"model": "small", "messages": [{"role": "user", "content": "hi " * 200}]}
        first, second = (
            served.http.post("/v1/chat/completions", json=body | {"max_tokens": 8}).json()
            for _ in range(2)
        )
    assert [(card["id"], card["max_model_len"]) for card in models] == [
        ("big", 2048),
        ("small", 2048),
    ]
    assert first["choices"] == second["choices"]  # top_k is 1
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
