"""Agents against the scripted server, whose own list of prompts is the independent answer."""

import json
import operator
import random
from dataclasses import replace
from itertools import pairwise, takewhile

import pytest

from redline.cli.main import main
from redline.lab.bench.agents.scripts import write_scripts
from redline.lab.bench.run import run_benchmark
from redline.lab.bench.sweep import SweepRequest, plan_sweep
from redline.lab.client.senders import run_here
from redline.lab.client.target import Target
from redline.lab.client.workload import Workload
from redline.spec.errors import SettingError
from tests.lab.bench.agents.traces import mooncake, subagent, weka, weka_turn, write
from tests.lab.scripted import Script, ScriptedServer

AGENTS = Workload(
    dataset_name="agentic",
    agentic_length_scale=0.01,
    agentic_wait_scale=0,
    max_concurrency=3,
    num_turns=4,
)
QUICK = Script(ttft=0.001, tpot=0, prefix_cache=True, context=1500)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(
        "redline.lab.bench.run.run_in_processes", lambda job, _, report, __: [run_here(job, report)]
    )
    with ScriptedServer(QUICK) as server:
        yield server


def run(server, workload=AGENTS, backend="sglang", **options):
    """Returns the record, and what the server saw of the measured turns."""
    record = run_benchmark(Target(server.url, backend), workload, **{"salt": 5} | options)
    return record, server.served[-record.completed :]


def replaying(path, **fields):
    fields = {"warmup_requests": 0, "num_prompts": 1, "tokenize_prompt": True} | fields
    return Workload(dataset_name="agentic", dataset_path=str(path), **fields)


def shared(a, b):
    return sum(takewhile(bool, map(operator.eq, a, b)))


def codes(record):
    return {each.code for each in record.warnings}


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat", "ids"])
def test_the_ideal_hit_rate_is_that_of_a_cache_of_every_prompt_and_reply(server, backend):
    ids = backend == "ids"
    workload = replace(AGENTS, num_turns=25, tokenize_prompt=ids)
    record, measured = run(server, workload, "sglang" if ids else backend)
    seen, hits = [], 0
    for each in server.served:
        if each in measured:
            hits += max(shared(each.prompt, old) for old in seen)
        seen.append(each.prompt + [7 if ids else "word"] * (each.tokens - 1))
    tokens = sum(len(each.prompt) for each in measured)
    assert (record.completed, record.agents, record.total_input_tokens) == (75, 3, tokens)
    assert record.ideal_cache_hit_rate == pytest.approx(hits / tokens, abs=0.001)
    assert record.cache_hit_rate == sum(each.cached for each in measured) / tokens
    assert max(len(each.prompt) + each.tokens for each in measured) <= 1350 + 4
    assert min(each.cached for each in measured) in range(150, 160)  # an agent was compacted
    assert codes(record) <= {"too-short", "client-bound"}


def test_contexts_are_read_after_the_flush_and_before_the_clock(server):
    record, measured = run(server, replace(AGENTS, flush_cache=True))
    assert [each.tokens for each in server.served[-15:-12]] == [1, 1, 1]
    assert record.cache_flushed
    assert record.cache_hit_rate > 0.8
    cold, _ = run(server, replace(AGENTS, warmup_requests=0), salt=6)
    assert cold.completed == len(measured) == 12
    assert cold.ideal_cache_hit_rate < 0.8


def test_a_salt_changes_the_words_and_not_the_lengths(server):
    runs = [sorted(e.prompt for e in run(server, salt=salt)[1]) for salt in (1, 1, 2)]
    assert runs[0] == runs[1]
    assert sorted(map(len, runs[0])) == sorted(map(len, runs[2]))
    assert runs[0][0][:9] != runs[2][0][:9]


def test_no_turn_is_sent_after_the_duration_and_none_before_its_wait(server):
    paced = {"agentic_wait_scale": 1, "agentic_max_wait": 0.1, "max_concurrency": 1}
    record, measured = run(server, replace(AGENTS, num_turns=None, duration=0.55, **paced))
    assert 1 <= record.completed <= 6
    assert all(b.arrived - a.ended > 0.095 for a, b in pairwise(measured))
    assert round(record.turn_throughput * 0.55, 1) in (record.completed, record.completed - 1)
    assert "ended-early" not in codes(record)
    assert "ended-early" in codes(run(server, replace(AGENTS, duration=600))[0])


def test_an_agent_with_a_failed_turn_is_not_within_the_limits(server):
    workload = replace(AGENTS, warmup_requests=0, goodput={"ttft": 60_000})
    server.script = replace(QUICK, fault=lambda number: 500 if number == 0 else None)
    record, _ = run(server, workload)
    assert (record.agents, record.agents_within_limits, record.failed) == (3, 2, 4)
    assert run(server, replace(workload, goodput={"ttft": 0.001}))[0].agents_within_limits == 0


@pytest.mark.parametrize("seed", range(5))
def test_a_replay_has_the_traces_lengths_and_shares_its_prefixes(server, tmp_path, seed):
    rng, ids, turns = random.Random(seed), [], []
    for number in range(20):
        ids = ids[: rng.choice([len(ids), len(ids), rng.randint(0, len(ids))])]
        ids += [f"{number}-{place}" for place in range(rng.randint(not ids, 9))]
        turns.append(weka_turn(ids, rng.randint(0, 7), rng.randint(1, 5)))
    workload = replaying(write(tmp_path / "a.json", weka(*turns)), agentic_max_context=150)
    record, served = run(server, workload)
    fitting = [turn for turn in turns if turn["in"] + turn["out"] <= 150]
    assert [(len(e.prompt), e.tokens) for e in served] == [(e["in"], e["out"]) for e in fitting]
    for a, first in zip(served, fitting, strict=True):
        for b, second in zip(served, fitting, strict=True):
            blocks = shared(first["hash_ids"], second["hash_ids"])
            assert shared(a.prompt, b.prompt) // 8 == blocks
    assert record.ideal_cache_hit_rate == pytest.approx(record.cache_hit_rate, abs=0.002)
    assert ("dataset-rows-skipped" in codes(record)) == (fitting != turns)


def test_a_timed_replay_meets_its_agents_in_the_middle_of_their_work(server, tmp_path):
    turns = [weka_turn(list(range(blocks)), 0, 1) for blocks in range(1, 100)]
    workload = replaying(write(tmp_path / "a.json", weka(*turns)), warmup_requests=None)
    timed = replace(workload, num_prompts=None, max_concurrency=1, duration=0.3, num_turns=2)
    _, (first, second) = run(server, timed)
    assert len(first.prompt) > 3 * 8
    assert shared(first.prompt, second.prompt) == len(first.prompt) == len(second.prompt) - 8


def test_agents_that_are_under_way_are_mostly_in_long_conversations(tmp_path):
    for number, (turns, blocks) in enumerate([(2, 1), (40, 9)] * 10):
        write(tmp_path / f"{number}.json", weka(*[weka_turn([*range(blocks)], 0, 1)] * turns))
    workload = replaying(tmp_path, warmup_requests=None)
    timed = replace(workload, num_prompts=None, max_concurrency=100, duration=0.1)
    agents = write_scripts(timed, None).conversations
    assert sum(agent.turns[0].prompt_tokens > 64 for agent in agents) > 70  # 95% of turns are


def test_a_turn_that_appends_repeats_the_whole_prompt_before_it(server, tmp_path):
    trace = weka(weka_turn([1], 3), weka_turn([1], 6), weka_turn([1, 2, 3], 1))
    _, served = run(server, replaying(write(tmp_path / "a.json", trace)))
    assert [each.cached for each in served] == [0, 11, 14]


def test_sub_agents_run_together_and_their_parent_waits_for_them(server, tmp_path):
    server.script = replace(QUICK, ttft=0.05)
    nested = subagent(weka_turn([5, 6]), subagent(weka_turn([9] * 4)), weka_turn([5, 6, 7]))
    entries = weka_turn([1]), nested, subagent(weka_turn([5] * 5)), weka_turn([1] * 6)
    record, served = run(server, replaying(write(tmp_path / "a.json", weka(*entries))))
    assert [len(each.prompt) // 8 for each in served] == [1, 2, 5, 4, 3, 6]
    assert all(served[-1].arrived > each.ended for each in served[:-1])
    assert (record.agents, record.peak_in_flight) == (1, 2)
    assert record.ideal_cache_hit_rate == record.cache_hit_rate == 4 / 21


@pytest.mark.parametrize(("scope", "cached"), [("local", 0), ("global", 16)])
def test_block_ids_are_shared_as_the_file_says_and_never_between_passes(
    server, tmp_path, scope, cached
):
    for name in "ab":
        write(tmp_path / f"{name}.json", weka(weka_turn([1, 2]), hash_id_scope=scope))
    _, served = run(server, replaying(tmp_path, num_prompts=4, max_concurrency=1))
    assert [each.cached for each in served] == [0, cached, 0, cached]


def test_a_log_is_replayed_whole_at_its_own_times(server, tmp_path):
    rows = mooncake(5000, 600, [1, 2]), mooncake(5200, 520, [1, 3]), mooncake(5400, 100, [4])
    given = {"dataset_name": "agentic", "dataset_path": str(write(tmp_path / "a.jsonl", *rows))}
    [workload] = plan_sweep(Target(server.url), SweepRequest(given | {"agentic_wait_scale": 0.5}))
    record, served = run(server, workload)
    assert [(len(each.prompt), each.cached) for each in served] == [(600, 0), (520, 512), (100, 0)]
    assert record.turn_throughput <= 3 / 0.2
    assert record.ideal_cache_hit_rate == 512 / 1220


def test_a_trace_of_which_nothing_fits_is_refused(server, tmp_path):
    workload = replaying(write(tmp_path / "a.jsonl", mooncake(0, 5000, [])))
    with pytest.raises(SettingError, match=r"no turn .* fits in 1,350"):
        run(server, workload)
    assert len(run(server, replace(workload, agentic_length_scale=0.25))[1][0].prompt) == 1250


def test_a_sweep_of_agents_is_printed_reported_and_repeated(tmp_path, printed, capsys):
    path = tmp_path / "runs.jsonl"
    flags = "--agentic-length-scale 0.01 --agentic-wait-scale 0 --num-turns 2 --goodput ttft:60000"
    with ScriptedServer(QUICK) as server:
        sweep = "--max-concurrency", "1,4", "--processes", 2, "-o", path, "--verbose"
        text = printed("bench", server.url, *flags.split(), *sweep)
        again = f"--max-concurrency 4 --rounds 1 --json -o {tmp_path / 'again.jsonl'}"
        assert main(["compare", str(path), server.url, *again.split()]) == 3  # too few runs to tell
    again = json.loads(capsys.readouterr().out)
    assert "Agents within the limits:                4" in text
    assert "Serves 4 users" in text
    runs = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(run["agents"], run["completed"]) for run in runs] == [(1, 2), (4, 8)]
    assert again["rows"][0]["metric"] == "turn_throughput"
    assert again["runs"][-1]["total_input_tokens"] == runs[1]["total_input_tokens"]
    printed("report", path, "-o", tmp_path / "report.md")
    ideal = f"{runs[1]['ideal_cache_hit_rate']:.1%}"
    assert ideal in text and ideal in (tmp_path / "report.md").read_text()
