"""Whole runs against the scripted server. Times are checked only in ways that load cannot upset."""

import contextlib
import json
import shutil
import ssl
import subprocess
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest

from redline.lab.bench.profiling import Profile, profiled
from redline.lab.bench.run import run_benchmark
from redline.lab.bench.sweep import SweepRequest, plan_sweep
from redline.lab.client import load
from redline.lab.client.load import Job
from redline.lab.client.progress import ignore_progress
from redline.lab.client.request_format import Conversation, RequestFormat, Turn
from redline.lab.client.senders import choose_processes, run_here
from redline.lab.client.target import Target
from redline.lab.client.workload import Workload
from redline.lab.errors import UnreachableError
from redline.spec.errors import SettingError
from tests.api.scripted import ScriptedServer as RealRoutes
from tests.lab.scripted import MODEL, Script, ScriptedServer

SMALL = Workload(num_prompts=6, max_concurrency=2, random_input_len=40, random_output_len=8)
COLD = replace(SMALL, warmup_requests=0)


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def in_process(monkeypatch):
    """Saves starting a sender, where that is not what is tested."""
    monkeypatch.setattr(
        "redline.lab.bench.run.run_in_processes", lambda job, _, report, __: [run_here(job, report)]
    )


def run(server, workload=SMALL, backend=None, script=None, **options):
    server.script = script or server.script
    return run_benchmark(Target(server.url, backend), workload, **options)


def codes(record):
    return {each.code for each in record.warnings}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_the_record_holds_what_the_server_did(server, in_process, backend, stream):
    record = run(server, replace(SMALL, disable_stream=not stream), backend, Script(chunk=3))
    served = server.served[-6:]
    assert [(len(each.prompt), each.tokens) for each in served] == [(40, 8)] * 6
    assert (record.completed, record.total_input_tokens, record.total_output_tokens) == (6, 240, 48)
    assert (record.backend, record.model, record.server_version) == (backend, MODEL, "1.2.3")
    assert server.peak <= record.peak_in_flight == 2
    assert record.duration >= max(e.ended for e in served) - min(e.arrived for e in served)
    if stream:
        assert record.mean_ttft_ms >= 1000 * fmean(each.first - each.arrived for each in served)
    else:
        assert record.mean_ttft_ms is record.mean_itl_ms is None


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai-chat"])
def test_a_failed_cut_or_aborted_request_is_never_a_success(server, in_process, backend):
    faults = dict(enumerate(["error", "late error", "cut", "unfinished", "abort", 500]))
    workload = replace(COLD, num_prompts=8)
    record = run(server, workload, backend, Script(fault=faults.get), details=True)
    assert (record.completed, record.failed, record.total_output_tokens) == (2, 6, 16)
    assert record.failures == {
        "x": 2,
        "the stream was cut short": 2,
        "the server ended it with abort": 1,
        "HTTP 500: x": 1,
    }
    assert sorted(record.output_lens) == [0] * 6 + [8] * 2
    assert "failed-requests" in codes(record)


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_our_own_routes_are_read(tiny_model, in_process, backend):
    with contextlib.closing(RealRoutes(tiny_model("llama"), max_running_requests=1)) as server:
        server.play("Hi", " é", "!")
        target = Target("{}:{}".format(*server.address), backend)
        record = run_benchmark(target, replace(SMALL, random_input_len=100), details=True)
    assert (record.input_lens, record.output_lens) == ([100] * 6, [6] * 6)
    assert (record.generated_texts, record.total_output_tokens_retokenized) == (["Hi é!"] * 6, 36)
    assert {"server-queueing", "short-outputs"} <= codes(record)


def test_a_stalled_request_times_out(server, in_process):
    workload = replace(COLD, num_prompts=2, request_timeout=0.05)
    record = run(server, workload, script=Script(fault=lambda number: "stall"))
    assert (record.completed, record.failures) == (0, {"timed out after 0.05 s": 2})


def test_a_reply_far_beyond_its_limit_fails(server, in_process, monkeypatch):
    monkeypatch.setattr(load, "_MAX_EXTRA_TOKENS", 5)
    record = run(server, replace(COLD, extra_request_body={"max_tokens": 14}), "vllm")
    assert record.failures == {"the reply ran more than 5 tokens past its limit": 6}


def test_a_silent_server_ends_the_run(server, monkeypatch):
    monkeypatch.setattr(load, "_SILENCE_SECONDS", 0.05)
    server.script = Script(fault=lambda number: "stall")
    conversations = dict.fromkeys(range(3), Conversation([Turn("a", 1, 8)]))
    job = Job(RequestFormat(base_url=server.url, api="generate"), conversations, slots=1)
    errors = [each.error.partition(":")[0] for each in run_here(job, ignore_progress).outcomes]
    assert errors == ["timed out", "not sent", "not sent"]


@pytest.mark.parametrize("limit", [5, None])
def test_several_processes_send_each_prompt_once_and_keep_the_limit(server, limit):
    seen = []
    workload = replace(COLD, num_prompts=23, max_concurrency=limit)
    record = run(server, workload, processes=2, report=seen.append)
    assert (record.completed, record.client_processes) == (23, 2)
    assert len({tuple(each.prompt) for each in server.served}) == len(server.served) == 23
    assert server.peak <= record.peak_in_flight <= (limit or 23)
    assert ("running", 23, 23, 0, 0, 23 * 8, None) in seen


def test_processes_grow_with_the_streams_and_the_cores(monkeypatch):
    monkeypatch.setattr("redline.lab.client.senders.usable_cores", lambda: 16)
    assert [choose_processes(streams, None) for streams in (1, 512, 2048, 50_000)] == [1, 1, 4, 8]
    monkeypatch.setattr("redline.lab.client.senders.raise_open_file_limit", lambda: 256)
    assert choose_processes(2048, None) == 11
    with pytest.raises(SettingError, match="raise `ulimit -n`"):
        choose_processes(2048, 2)


def test_a_run_that_one_core_held_back_is_repeated_in_more_processes(server, monkeypatch):
    def send(job, processes, report, meanwhile):
        result = run_here(job, report)
        return [load.Result(result.outcomes, result.start, 1.0, 1 / processes, 0.0, {})]

    monkeypatch.setattr("redline.lab.bench.run.run_in_processes", send)
    monkeypatch.setattr("redline.lab.bench.run.usable_cores", lambda: 8)
    monkeypatch.setattr("redline.lab.bench.run._LEAST_BUSY_SECONDS", 0)
    record = run(server, COLD)
    assert (record.client_processes, "client-bound" in codes(record)) == (2, False)
    assert len({tuple(each.prompt) for each in server.served}) == 12
    assert "client-bound" in codes(run(server, COLD, processes=1))


def test_no_request_is_sent_before_its_arrival_time(server, in_process):
    record = run(server, replace(COLD, num_prompts=20, max_concurrency=None, request_rate=100))
    assert (record.completed, record.request_rate) == (20, 100)
    assert record.duration > 0.1


@pytest.mark.parametrize(
    ("backend", "changes", "script"),
    [
        (None, {}, Script()),
        ("sglang", {}, Script(incremental=True)),
        ("sglang", {"tokenize_prompt": True}, Script()),
        ("sglang-oai", {}, Script()),
    ],
)
def test_each_turn_holds_the_turns_and_replies_before_it(
    server, in_process, backend, changes, script
):
    workload = replace(SMALL, dataset_name="multi-turn", num_prompts=1, num_turns=3, **changes)
    record = run(server, workload, backend, replace(script, prefix_cache=True))
    turns = [each.prompt for each in server.served[-3:]]
    assert list(map(len, turns)) == [40, 88, 136]
    assert turns[2][:88] == turns[1]
    assert set(turns[1][40:48]) <= {"word", 7}
    assert (record.backend, "cache-hits" in codes(record)) == (backend or "sglang-oai-chat", False)


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai"])
def test_a_run_finds_nothing_of_the_last_in_the_cache_unless_the_salt_is_repeated(
    server, in_process, backend
):
    first = run(server, backend=backend, script=Script(prefix_cache=True))
    assert "cache-hits" not in codes(first) | codes(run(server, backend=backend))
    assert "cache-hits" in codes(run(server, backend=backend, salt=first.salt))
    flushed = run(server, replace(SMALL, flush_cache=True), backend, salt=first.salt)
    assert (flushed.cache_flushed, "cache-hits" in codes(flushed)) == (True, False)


@pytest.mark.parametrize(
    ("code", "script"),
    [
        ("short-outputs", Script(most_tokens=3)),
        ("eager-fallback", Script(eager=True)),
        ("server-queueing", Script(slots=1, info={"max_running_requests": 1})),
        ("tokens-estimated", Script(usage="never")),
    ],
)
def test_what_the_server_does_reaches_the_warnings(server, in_process, code, script):
    assert code not in codes(run(server, COLD, "vllm"))
    assert code in codes(run(server, COLD, "vllm", script))


def test_the_limit_in_effect_is_recorded_not_the_one_requested(server, in_process):
    state = {"effective_max_running_requests_per_dp": 9, "avg_spec_accept_length": 2.5}
    worker = {"max_running_requests": 32, "internal_states": [state], "version": "9"}
    record = run(server, COLD, script=Script(info={"prefill": [{}], "decode": [worker]}))
    assert record.server_settings == {"max_running_requests": 9}
    assert (record.accept_length, record.server_version) == (2.5, "9")


def test_a_strict_chat_server_is_found_and_spoken_to_as_it_likes(server, in_process):
    refuses = ("ignore_eos", "max_tokens")
    script = Script(sglang=False, routes=("/v1/chat/completions",), refuses=refuses, usage="final")
    seen = []
    record = run(server, replace(SMALL, flush_cache=True), script=script, report=seen.append)
    assert (record.backend, record.total_output_tokens, record.cache_flushed) == (
        "openai-chat",
        48,
        False,
    )
    assert [each.note for each in seen if each.note] == [
        "The server refuses ignore_eos, max_tokens; sending none.",
        "--flush-cache has no effect: the server gives 404.",
    ]


def test_of_several_listed_models_the_one_that_a_refusal_names_is_used(server, in_process):
    script = Script(sglang=False, models=("a/small", "b/large"), message="pinned to 'b/large'")
    record = run(server, script=replace(script, fault=lambda number: None if number else 400))
    assert (record.model, record.backend) == ("b/large", "openai")


def test_a_server_without_a_tokenizer_gets_ids(server, in_process):
    record = run(server, script=Script(info={"skip_tokenizer_init": True}))
    assert record.completed == 6
    assert {len(each.body["input_ids"]) for each in server.served[-6:]} == {40}


@pytest.mark.parametrize("extra", [{"sampling_params": {"temperature": 1}}, {"temperature": 1}])
def test_extra_sampling_parameters_reach_generate_and_keep_the_length(server, in_process, extra):
    run(server, replace(COLD, extra_request_body=extra))
    assert "temperature" not in server.served[-1].body
    expected = {"temperature": 1, "ignore_eos": True, "max_new_tokens": 8}
    assert server.served[-1].body["sampling_params"] == expected


def test_a_refused_profile_is_reported_in_the_servers_words(server):
    server.script, notes = Script(api_key="k"), []
    with profiled(Target(server.url), Profile({"output_dir": "/etc"}), notes.append):
        assert notes[0].note.endswith("/start_profile gives 401. bad key None")


def test_the_profiler_runs_around_the_measured_requests(server, in_process):
    run(server, COLD, profile=Profile({"activities": ["CPU"]}))
    assert [(route, body and json.loads(body)) for route, body in server.calls] == [
        ("/start_profile", {"activities": ["CPU"]}),
        ("/stop_profile", ""),
    ]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (Script(context=47), "may need 48 tokens, but the server's context holds 47"),
        (Script(api_key="k"), "answers 401; set OPENAI_API_KEY.* It says: bad key"),
        (
            Script(fault=lambda n: 400),
            "refuses a request of one token: /generate gives HTTP 400: x",
        ),
        (Script(fault=lambda n: 400 if n > 1 else None), "refuses this workload: HTTP 400: x"),
    ],
)
def test_a_run_that_cannot_work_stops_before_it_starts(server, script, message):
    with pytest.raises(SettingError, match=message):
        run(server, script=script)
    assert len(server.served) <= 4


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_is_spoken_and_its_certificate_checked(tmp_path, monkeypatch, in_process):
    flags = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", "req", *flags.split(), *names.split()]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with ScriptedServer(tls=context) as server:
        with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
            run(server)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert run(server).completed == 6


def test_an_open_run_is_sized_to_the_server(server):
    server.script = Script(tpot=0.03, context=100, info={"max_running_requests": 6})
    workloads = plan_sweep(Target(server.url), SweepRequest())
    assert [each.max_concurrency for each in workloads] == [1, 4, 6]
    assert Counter(each.longest for each in workloads) == {(64, 16): 3}


def test_a_run_that_is_fully_given_asks_the_server_nothing(server):
    request = SweepRequest({"dataset_name": "random"}, (1, 64), (None, 2.0))
    workloads = plan_sweep(Target(server.url), request)
    assert [each.conversations for each in workloads] == [16, 60, 256, 60]
    assert not server.served


def test_a_duration_ends_any_dataset_and_sizes_its_run(server, in_process):
    server.script = Script(ttft=0.05)
    given = {"random_input_len": 8, "random_output_len": 2, "duration": 0.3}
    [workload] = plan_sweep(Target(server.url), SweepRequest(given, (2,)))
    record = run(server, replace(workload, num_prompts=1000))
    assert workload.num_prompts >= 4
    assert (record.failed, record.workload["duration"]) == (0, 0.3)
    assert 2 <= record.completed <= 12
    assert "duration" not in SMALL.describe()
