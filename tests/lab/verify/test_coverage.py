"""The batch that a run claims is the batch that the engine ran."""

import pytest

from redline.lab.client.server_facts import ServerFacts, effective_settings
from redline.lab.verify.buckets import find_buckets
from tests.lab.verify.engine import Design, Engine

BUCKETS = {"cuda_graph_bs": [1, 2, 4, 8]}
UNBOUNDED = "--max-concurrency", 4096


def reached(result):
    return {level["target"]: level["batch"] for level in result["levels"]}


def test_each_bucket_is_held_full_padded_and_exceeded_with_agents_inside(verify):
    seen = set()

    def token(engine, row, word):
        if row.limit <= 64:  # no filler
            seen.add(engine.batch)
        return word

    with Engine(Design(BUCKETS, exact=True, graphs_to=8, token=token)) as engine:
        result = verify(engine, *UNBOUNDED)
    sizes = [1, 2, 3, 4, 5, 8, 9]
    assert reached(result) == dict(zip(sizes, sizes, strict=True)) and seen >= set(sizes)
    assert (result["verdict"], result["batch_source"], result["codes"]) == (
        "clean",
        "metrics",
        set(),
    )
    assert result["peak_batch"] == engine.peak == 9
    assert all(level["agent_turns"] and level["long_contexts"] for level in result["levels"])
    assert [level["target"] for level in result["levels"] if level["eager_steps"]] == [9]
    assert result["corruption_rate_bound"] == pytest.approx(1 - 0.05 ** (1 / result["compared"]))


def test_a_last_bucket_above_the_servers_limit_is_covered_by_its_fullest_batch(verify):
    info = {"graph_buckets": [4, 8], "max_running_requests": 6}
    with Engine(Design(info, exact=True, slots=6)) as engine:
        result = verify(engine, *UNBOUNDED)
    assert (result["verdict"], result["eager_steps"]) == ("clean", 0)
    assert reached(result) == {4: 4, 5: 5, 6: 6}


def test_a_batch_that_the_server_never_runs_is_untested(verify):
    with Engine(
        Design({"cuda_graph_bs": [2, 8]}, exact=True, slots=2, step_seconds=0.002)
    ) as engine:
        result = verify(engine, "--max-concurrency", 3)
    assert (result["verdict"], result["untested_buckets"]) == ("inconclusive", [8])
    assert (result["peak_batch"], result["timeouts"]) == (2, 0)


@pytest.mark.parametrize(
    ("design", "cause"),
    [
        (Design(BUCKETS), "--max-concurrency limits the batch to 4"),
        (Design(BUCKETS | {"max_running_requests": 3}), "the server limits the batch to 3"),
    ],
)
def test_a_bucket_beyond_a_limit_is_untested(verify, design, cause):
    with Engine(design) as engine:
        result = verify(engine)
    assert (result["verdict"], result["untested_buckets"]) == ("inconclusive", [8])
    assert cause in result["reasons"][0] and engine.peak <= 4


def test_a_bucket_whose_graph_did_not_run_is_untested(verify):
    with Engine(Design({"cuda_graph_bs": [1, 8]}, graphs_to=0)) as engine:
        result = verify(engine, "--max-concurrency", 2)
    assert result["untested_buckets"] == [1, 8] and "without a graph" in result["reasons"][0]


def test_a_log_gives_the_buckets_and_the_batch(verify, tmp_path):
    path = tmp_path / "server.log"
    old = "[2026-03-01 00:00:00] Decode batch, #running-req: 77, cuda graph: False, #queue-req: 0"
    path.write_text(f"[2026-03-01 00:00:00 TP0] Capture cuda graph bs [3]\n{old}\n")
    with path.open("a") as log:
        design = Design(BUCKETS, metrics=False, log=log, graphs_to=3, step_seconds=0.002)
        with Engine(design) as engine:
            result = verify(engine, "--server-log", path)
    assert (result["bucket_source"], result["batch_source"]) == ("the log", "log")
    assert (reached(result), result["peak_batch"]) == ({3: 3, 4: 4}, 4)


def test_without_metrics_or_a_log_the_batch_is_said_to_be_estimated(verify):
    with Engine(Design(), sglang=False) as engine:
        result = verify(engine, "--max-concurrency", 2)
    assert (result["batch_source"], result["peak_batch"]) == ("estimate", 2)
    assert result["codes"] == {"batch-estimated", "cache-kept"}


@pytest.mark.parametrize(
    ("script", "info", "api", "form"),
    [
        ({"refuses": ("tools", "chat_template_kwargs", "ignore_eos")}, {}, "chat", "chat"),
        ({"routes": ("/v1/completions",)}, {}, "completions", "text"),
        ({}, {"skip_tokenizer_init": True}, "completions", "ids"),
        ({"refuses": ("messages", "prompt", "text")}, {}, "generate", "ids"),
    ],
)
def test_the_prompts_take_a_form_that_the_server_accepts(verify, script, info, api, form):
    with Engine(Design(info, rounding=0.1), **script) as engine:
        result = verify(engine, "--max-concurrency", 2, "--buckets", 2)
    assert (result["api"], result["form"]) == (api, form)
    assert (result["verdict"], result["standard"]) == ("clean", "margins")


@pytest.mark.parametrize(
    ("info", "limit", "batches"),
    [
        ({"graph_buckets": [1, 2, 4, 8]}, 6, [1, 2, 3, 4, 5, 6]),
        ({"decode": [{"cuda_graph_bs": [8, 4, 4]}]}, 99, [4, 5, 8, 9]),
        ({"cuda_graph_config": {"decode": {"bs": [3]}}, "cuda_graph_bs": None}, 99, [3, 4]),
        ({"cuda_graph_max_bs": 20}, 99, [1, 2, 3, 4, 5, 8, 9, 12, 13, 16, 17, 20, 21]),
        ({"cuda_graph_bs": [8], "disable_cuda_graph": True}, 99, [1, 2, 4, 8, 16, 32, 64]),
        ({"graph_buckets": [], "max_running_requests": 6}, 6, [1, 2, 4, 6]),
        ({"cuda_graph_bs": ["8", -1, True, 2**70, None], "max_running_requests": 2}, 2, [1, 2]),
    ],
)
def test_the_batches_follow_from_what_the_server_says(info, limit, batches):
    facts = ServerFacts(info, effective_settings(info))
    assert find_buckets(facts, (), (), None).batches(limit) == batches


def test_a_server_that_reports_no_limit_gets_no_very_long_prompt(verify):
    with Engine(Design({"max_total_num_tokens": None}, exact=True), context=None) as engine:
        result = verify(engine, base=["--conversations", 1, "--tokens", 1, "--max-concurrency", 1])
    assert 500 < result["long_context_tokens"] < 1010


def test_llama_cpp_is_verified_with_tools_up_to_its_slots(verify):
    with Engine(Design(llama_cpp=True, slots=4), sglang=False) as engine:
        result = verify(engine, "--max-concurrency", 16)
    assert (result["verdict"], result["form"], result["peak_batch"]) == ("clean", "tools", 4)
    kinds = {("tools" in body, "logprobs" in body) for body in engine.bodies}
    assert kinds >= {(True, False), (False, True)}
