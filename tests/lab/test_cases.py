"""Files on which the lab could give a confident wrong answer, each with the right one."""

import json
import random
import shlex
from pathlib import Path

import pytest
import yaml

from redline.lab.bench.dataset_file import read_dataset
from redline.lab.explain.launch import find_launches
from tests.lab.log_lines import arguments, decode, stamp, start_up

CASES = Path(__file__).with_name("cases")
GPU = "--gpu", "h100"
SERVE = "sglang serve --model m"
COMPOSE = """
x-shared: &shared
  image: vllm/vllm-openai:v0.11.0
  environment: [HF_TOKEN=hunter2, RANKS=4, NCCL_P2P_DISABLE=1]
services:
  proxy: {image: nginx}
  llm:
    <<: *shared
    command: [--model, "${MODEL:-${OTHER:-m}}", -tp, 4, --api-key, "${KEY:-hunter2}"]
"""
COMPOSE_SHELL = """
services:
  llm:
    environment: {RANKS: 4, NCCL_P2P_DISABLE: 1, API_KEY: hunter2}
    entrypoint: [bash, -c]
    command:
      - |
        exec vllm serve m \\
          --tensor-parallel-size $$RANKS --api-key $${API_KEY}
"""
KUBERNETES = """apiVersion: v1
kind: Service
---
apiVersion: apps/v1
kind: Deployment
spec:
  template:
    spec:
      containers:
        - image: vllm/vllm-openai
          env:
            - {name: RANKS, value: "4"}
            - {name: NCCL_P2P_DISABLE, value: "1"}
            - {name: HF_TOKEN, value: hunter2}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          args: [--model=m, --tensor-parallel-size, $(RANKS), --api-key, hunter2]
"""


def case(name):
    return (CASES / name).read_text()


def changes(listed):
    return {one["name"]: (one["a"], one["b"]) for one in listed}


def points(report, *names):
    return [tuple(map(one.get, names)) for sweep in report["sweeps"] for one in sweep["points"]]


@pytest.mark.parametrize(
    ("name", "asked"),
    [("compose-?.yaml", {"tp_size": (2, 4)}), ("vllm-?.log", {"kv_cache_dtype": (None, "fp8")})],
)
def test_a_diff_finds_the_flag(result, name, asked):
    assert changes(result("diff", *sorted(CASES.glob(name)), *GPU)["asked"]) == asked


@pytest.mark.parametrize(
    "text",
    [
        COMPOSE,
        COMPOSE_SHELL,
        KUBERNETES,
        json.dumps(list(yaml.safe_load_all(KUBERNETES))[1], indent=1),
        "docker run -e NCCL_P2P_DISABLE=1 vllm/vllm-openai:latest --model m -tp 4",
        "docker run --name vllm -e NCCL_P2P_DISABLE=1 me/vllm-own:v1 --model m -tp 4",
        "services: {a: {image: vllm-b, command: serve m -tp 4, environment: [NCCL_P2P_DISABLE=1]}}",
    ],
    ids=range(7),
)
def test_a_container_gives_its_flags_and_hides_its_keys(result, saved, text):
    found = result("explain", saved(text), *GPU)
    given = {name: one["value"] for name, one in found["settings"].items()}
    assert given.items() >= {"model": "m", "tensor_parallel_size": 4}.items()
    assert found["environment"]["NCCL_P2P_DISABLE"] == "1" and "hunter2" not in str(found)


def test_compose_takes_a_variable_from_the_host_and_not_the_container(result, saved):
    found = result("explain", saved(COMPOSE.replace("4, --", "$RANKS, --")), *GPU)
    assert found["settings"]["tensor_parallel_size"]["value"] == "${host:RANKS}"
    assert not found["complete"]


def test_a_manifest_passes_on_the_words_that_it_lists():
    rng = random.Random(0)
    for _ in range(50):
        value = "".join(rng.choices(["a", " ", "'", '"', "#", ": ", "*", "0.10", "no"], k=4))
        words = ["--chat-template", value]
        given = {"entrypoint": SERVE, "command": rng.choice([words, shlex.join(words)])}
        (launch,) = find_launches(yaml.safe_dump({"services": {"llm": given}}))
        assert launch.flags[-1].words == [value]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("services:\n  llm: {image: my/vllm, command: run-it}", "no container whose command"),
        ("apiVersion: v1\nimage: vllm\n{{- if .Values.on }}\n", "line 3 is not valid YAML"),
        ("services:\n  llm: {command: [vllm, {a: b}]}", "not well formed"),
        ("services: &a [vllm, *a]", "not valid YAML"),
        (
            "services: &a0 [vllm]\n"
            + "".join(f"x{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "expands to more than 4 MiB",
        ),
    ],
    ids=range(5),
)
def test_a_manifest_that_cannot_be_read_is_refused(printed, saved, text, cause):
    assert cause in printed("explain", saved(text), status=2)


@pytest.mark.parametrize(
    ("text", "gap"),
    [
        (f"{SERVE} --port 1 $MORE --trust-remote-code $LAST", "not known: $MORE, $LAST."),
        (f"{SERVE} --config c.yaml", "--config is not read"),
        (f'{SERVE} "$@"', "its caller may add"),
        (f"{SERVE} --tp 2\n{SERVE}", "the last of 2 launches"),
        ("python -m sglang.launch_server\n  --model m", "names no model"),
        (f"services:\n  a:\n    env_file: .env\n    command: {SERVE}", "takes variables from"),
        ("\n".join(start_up()[1:]), "no line of arguments"),
        ("\n".join([start_up(tp_size=2)[0][:-3], *start_up()[1:]]), "cut short"),
        (case("never-ready.log"), "never became ready"),
    ],
    ids=range(9),
)
def test_what_was_not_read_is_never_said_to_hold_or_to_agree(printed, saved, text, gap):
    explained, compared = (
        printed("explain", saved(text), *GPU),
        printed("diff", *[saved(text)] * 2, *GPU),
    )
    assert gap in explained and "what was asked holds" not in explained
    assert gap in compared and "Nothing." not in compared


def test_a_whole_log_is_said_to_hold_and_to_agree(printed, saved):
    log = saved(start_up())
    assert printed("explain", log).startswith("Findings\n  None: what was asked holds.")
    assert printed("diff", log, log).startswith("Asked differently\n  Nothing.")


def test_a_value_that_may_have_been_given_is_a_possible_cause(result):
    diff = result("diff", *sorted(CASES.glob("hybrid-?.log")))
    assert changes(diff["followed"]) == {"max_running_requests": (48, 26)}
    notes = {one["name"]: one["note"] for one in diff["asked"]}
    assert notes["mem_fraction_static"].startswith("a possible cause")


def test_slips_in_a_launch_line_are_found(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "Qwen/Qwen3-30B-A3B").mkdir(parents=True)
    (folder / "config.json").write_text('{"num_attention_heads": 32}')
    found = result("explain", CASES / "typo.sh", *GPU, status=1)["findings"]
    fraction, ranks, name = sorted(
        found, key=lambda one: (one["code"] != "refused", one["setting"])
    )
    assert name["remedy"] == "Write --max-running-requests." and "be 92" in fraction["message"]
    assert "32 attention heads cannot be divided among 3 ranks" in ranks["message"]


@pytest.mark.parametrize(
    ("command", "codes"),
    [
        ("vllm serve m --gpu-memory-utilization 90 --max-modl-len 8", ["refused", "misspelt"]),
        (f"{SERVE} --tp 6", ["unchecked"]),
        (f"{SERVE} --tp 6 --dp 3 --enable-dp-attention --mem-frac .9 --a-new-flag", []),
    ],
)
def test_slips_are_found_without_the_model(result, command, codes):
    found = result("explain", command, *GPU, status=int("refused" in codes))["findings"]
    assert [one["code"] for one in found] == codes


def test_ranks_add_up_and_logs_agrees_with_explain(result, printed):
    log = result("logs", CASES / "dp.log")
    assert (log["usual_tokens_per_s"], log["peak_queue"], log["peak_running"]) == (600, 10, 16)
    assert {(span["tokens_per_s"], span["peak_queue"]) for span in log["timeline"]} == {(600, 10)}
    (finding,) = log["findings"]
    assert "limit of 32 (2 ranks of 16)" in finding["message"]
    assert finding["remedy"].startswith("Raise --max-running-requests")
    assert "at most 16 on one rank" in printed("logs", CASES / "dp.log")
    assert "2 ranks of 16" in printed("explain", CASES / "dp.log")


def test_ranks_that_log_in_turn_add_up_and_an_idle_one_drops_out(result, saved):
    lines = [decode(4, 10 + n, ranks=f"DP{n % 4 if n < 40 else 0} TP0") for n in range(60)]
    log = result("logs", saved([*start_up(dp_size=4), *lines]))
    rates = [span["tokens_per_s"] for span in log["timeline"]]
    assert (set(rates[3:40]), rates[-1], log["peak_tokens_per_s"]) == ({400}, 100, 400)


def test_a_prefill_servers_queue_is_a_finding(result):
    log = result("logs", CASES / "prefill.log")
    assert (log["peak_queue"], log["usual_input_tokens_per_s"]) == (40, 4600)
    assert "up to 40 at once, while it read 4,600 input tok/s" in log["findings"][0]["message"]


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        (case("never-ready.log"), "its log ends in graph capture, with 1.2 GB free."),
        (f"{arguments(tp_size=1)}\n{stamp(1)} SIGTERM received.", "it was stopped in start-up."),
        (case("vllm-a.log") + "Starting to load model m...", "ends in the loading of weights."),
    ],
    ids=range(3),
)
def test_a_start_that_never_became_ready_is_a_failure(result, saved, text, ending):
    (finding,) = result("logs", saved(text), status=1)["findings"]
    assert finding["code"] == "never-ready" and finding["message"].endswith(ending)


@pytest.mark.parametrize(("free", "blamed"), [("1.2", True), ("65.1", False)])
def test_memory_is_blamed_for_a_stalled_start_only_if_little_is_free(result, saved, free, blamed):
    text = case("never-ready.log").replace("1.2", free)
    (finding,) = result("logs", saved(text), status=1)["findings"]
    assert ("--mem-fraction-static" in finding["remedy"]) == blamed


def test_a_later_node_need_not_report_ready(result, saved):
    assert result("logs", saved([arguments(node_rank=1)]))["findings"] == []


def test_a_cache_that_is_too_small_has_its_remedies(result):
    (finding,) = result("logs", CASES / "kv-too-small.log", status=1)["findings"]
    for flag in "--max-model-len", "--kv-cache-dtype fp8", "--gpu-memory-utilization":
        assert flag in finding["remedy"]


def test_runs_of_different_sizes_are_two_loads(result):
    assert points(result("report", CASES / "bursts.txt"), "label", "output_throughput") == [
        ("load not stated, 10 requests", pytest.approx(200)),
        ("load not stated, 1000 requests", pytest.approx(2000)),
    ]


@pytest.mark.parametrize(
    "change",
    [{}, {"model_id": "b"}, {"burstiness": 0.5}, {"num_prompts": 101}, {"completed": 50}],
    ids=str,
)
def test_only_results_that_are_described_alike_are_pooled(result, saved, change):
    first = {"model_id": "a", "num_prompts": 100, "completed": 100, "request_rate": "inf"}
    first |= {"burstiness": 1.0, "output_throughput": 10, "mean_e2el_ms": 5}
    runs = saved([json.dumps(first), json.dumps(first | change | {"output_throughput": 11})])
    assert points(result("report", runs), "runs") == ([(1,), (1,)] if change else [(2,)])


def test_a_load_that_is_printed_before_its_table_counts(result, saved):
    table = case("bursts.txt").split("=\n====")[0] + "=\n"
    text = "".join(
        f"Traffic request rate: {n}\nMaximum request concurrency: 8\n{table}" for n in "12"
    )
    assert points(result("report", saved(text)), "concurrency", "request_rate") == [(8, 1), (8, 2)]


def test_a_run_that_mostly_failed_has_only_that_warning(result):
    (warning,) = result("report", CASES / "mostly-failed.txt")["warnings"]
    assert "980 of 1000 requests failed (98.0%)" in warning["message"]


def test_lines_that_grep_left_are_runs(result, saved):
    report = result("report", *sorted(CASES.glob("grepped-?.txt")))
    loads, rates = zip(*points(report, "concurrency", "output_throughput"), strict=True)
    assert (loads, rates) == ((256, 512) * 2, pytest.approx((700.1, 1100.5, 704, 1119)))
    bare = saved([f"run.log:Output token throughput (tok/s): {n}" for n in (100, 900)])
    assert points(result("report", bare), "runs") == [(1,), (1,)]


@pytest.mark.parametrize("older", [False, True])
def test_aiperfs_summary_is_a_run(result, saved, older):
    export = json.loads(case("aiperf.json"))
    export["input_config"]["phases"].insert(0, {"name": "warmup", "concurrency": 1})
    if older:
        export["input_config"] = {"loadgen": {"concurrency": 8, "request_count": 90}}
    names = "concurrency", "output_throughput", "median_ttft_ms", "median_tpot_ms", "median_itl_ms"
    (point,) = points(result("report", saved(json.dumps(export))), *names)
    assert point == pytest.approx((8, 750, 115, 9.1, None))


def test_aiperfs_joined_files_are_one_sweep(result, saved):
    def export(users):
        phases = [{"name": "profiling", "concurrency": users, "requests": 10 * users}]
        config = {"phases": phases, "datasets": [{"type": "synthetic", "entries": 10 * users}]}
        return json.dumps(json.loads(case("aiperf.json")) | {"input_config": config}, indent=2)

    (sweep,) = result("report", saved(export(1) + export(8)))["sweeps"]
    assert [point["concurrency"] for point in sweep["points"]] == [1, 8]


def test_the_arguments_of_a_run_that_printed_no_table_are_forgotten(result, saved):
    text = "Namespace(request_rate=24.0)\nNamespace(request_rate=inf, max_concurrency=2)\n"
    report = result("report", saved(text + case("bursts.txt")))
    assert (2, None) in points(report, "concurrency", "request_rate")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"was_cancelled": True}, "cancelled"),
        ({"input_config": {"phases": [{"name": "a"}, {"name": "b"}]}}, "2 phases"),
        ({"time_to_first_token": {"unit": "sec"}}, "not in ms"),
        ({"request_count": 3}, "not the summary of one run"),
    ],
)
def test_an_export_that_is_not_one_whole_run_is_refused(printed, saved, change, cause):
    export = saved(json.dumps(json.loads(case("aiperf.json")) | change))
    assert cause in printed("report", export, status=2)


def test_datasets_of_vllm_and_of_plain_text_are_read():
    assert [one.max_tokens for one in read_dataset(str(CASES / "vllm-custom.jsonl")).samples] == [7]
    samples = read_dataset(str(CASES / "prompts.txt")).samples
    prompts = [one.exchanges[0].messages[0]["content"] for one in samples]
    assert prompts == ["Name a fish", "Name a bird"]
