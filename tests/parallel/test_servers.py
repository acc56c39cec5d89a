"""Whole servers of several processes, as a user starts them."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import psutil
import pytest

from tests.api.clients.test_other_clients import healthy_workers, python_with
from tests.api.served import Served
from tests.engine.test_exactness import SEEDED, request
from tests.parallel.ports import free_port
from tests.parallel.test_layouts import DEEPSEEK, HYBRID, QWEN

pytestmark = pytest.mark.slow

SERVE = sys.executable, "-m", "redline", "serve"
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in a sentence."}]
CHAT = {"messages": QUESTION, "temperature": 0, "max_tokens": 16}
SMALL = "--device", "cpu", "--max-total-tokens", 65536, "--context-length", 2048
ASK = (
    "import httpx, json, sys; body = json.loads(sys.argv[2]); "
    "print(httpx.post(sys.argv[1], json=body, timeout=500, trust_env=False).text)"
)


def family_of(served):
    return [(parent := psutil.Process(served.process.pid)), *parent.children(recursive=True)]


def test_granite_chats_on_two_ranks_that_listen_only_on_loopback(granite):
    with Served(granite, "--tp", 2, *SMALL) as served:
        reply = served.openai.chat.completions.create(model="granite", **CHAT)
        processes = family_of(served)
        sockets = [each for process in processes for each in process.net_connections()]
        assert len(processes) == 4
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
        processes[-1].kill()
        assert served.wait() == 1
    assert "Paris" in reply.choices[0].message.content
    assert "rank 1 (TP1) was ended by SIGKILL" in served.log
    assert not psutil.wait_procs(processes, 30)[1]


def test_a_stopped_rank_is_named_within_the_watchdogs_time(divisible):
    with Served(divisible(QWEN), "--pp", 2, "--watchdog-timeout", 10, *SMALL) as served:
        processes = family_of(served)
        processes[-1].suspend()
        reply = served.http.post("/v1/chat/completions", json=CHAT)
        assert served.wait() == 1
    assert "rank 1 (PP1) does not answer" in reply.json()["error"]["message"]
    assert not psutil.wait_procs(processes, 30)[1]


def test_replicas_share_the_requests_and_report_each_cache(divisible, tmp_path):
    prompts = [request(100, 0, {}, seed)[0] for seed in range(6)]
    with Served(divisible(QWEN), "--dp", 2, "--profile-dir", tmp_path, *SMALL) as served:
        served.http.post("/start_profile").raise_for_status()
        served.http.post("/generate", json={"input_ids": prompts}).raise_for_status()
        served.http.post("/stop_profile").raise_for_status()
        again = [served.http.post("/generate", json={"input_ids": each}).json() for each in prompts]
        assert [each["dp_rank"] for each in served.http.get("/v1/loads").json()["loads"]] == [0, 1]
        assert len(served.http.get("/server_info").json()["internal_states"]) == 2
        assert served.metric("max_total_num_tokens") == 2 * 65536
        served.read_until("DP0] Decode batch"), served.read_until("DP1] Decode batch")
    assert [reply["meta_info"]["cached_tokens"] for reply in again] == [64] * 6
    assert sorted(path.name[:3] for path in tmp_path.iterdir()) == ["DP0", "DP1"]


@pytest.fixture
def two_machines():
    """Network namespaces with a cable between them. Gives the start of a command for each."""
    names, ip = [f"redline-{os.getpid()}-{n}" for n in range(2)], shutil.which("ip")

    def run(line):
        return subprocess.run([ip, *line.split()], capture_output=True).returncode == 0

    try:
        if not ip or not all(run(f"netns add {name}") for name in names):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        assert run(f"link add cable netns {names[0]} type veth peer cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            assert run(f"-n {name} addr add 192.0.2.{number}/24 dev cable")
            assert run(f"-n {name} link set cable up") and run(f"-n {name} link set lo up")
        yield [(ip, "netns", "exec", name) for name in names]
    finally:
        for name in names if ip else ():
            run(f"netns delete {name}")


def test_granite_chats_across_two_machines(granite, two_machines):
    first, second = two_machines
    flags = granite, *SMALL, "--tp", 2, "--nnodes", 2, "--dist-init-addr", "192.0.2.1:20000"
    other = Served(*flags, "--node-rank", 1, program=(*second, *SERVE))
    try:
        with Served(*flags, program=(*first, *SERVE)) as served:
            url = f"{served.url}/v1/chat/completions"
            ask = *first, sys.executable, "-c", ASK, url, json.dumps(CHAT)
            reply = json.loads(subprocess.run(ask, check=True, capture_output=True).stdout)
        assert other.wait() == 1 and "node 0 has stopped the group" in other.log
    finally:
        other.stop()
    assert "Paris" in reply["choices"][0]["message"]["content"]


@contextmanager
def behind_the_router(*flags):
    python, port, bootstrap_port = python_with("ROUTER"), free_port(), free_port()
    pytest.importorskip("nixl")
    with ExitStack() as stack:
        split = *flags, "--disaggregation-bootstrap-port", bootstrap_port, "--disaggregation-mode"
        halves = [Served(*split, mode) for mode in ("prefill", "decode")]
        for half in halves:
            stack.callback(half.stop)
        prefill, decode = map(stack.enter_context, halves)
        line = (
            f"sglang_router.launch_router --pd-disaggregation --prefill {prefill.url} "
            f"{bootstrap_port} "
            f"--decode {decode.url} --host 127.0.0.1 --port {port} --disable-retries "
            f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        )
        router = subprocess.Popen([python, "-m", *line.split()])
        stack.callback(router.wait), stack.callback(router.kill)
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=500)
        stack.enter_context(http)
        while healthy_workers(http) < 2:
            assert router.poll() is None
            time.sleep(0.5)
        yield http, prefill, decode


def fp32(text):
    """The router reads and writes logprobs again, and may change a double's last digit."""
    return float(np.float32(text))


def native(length, **fields):
    prompt, sampling = request(length, 20, SEEDED, length)
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **fields}


@pytest.mark.parametrize(("family", "ranks"), [(HYBRID, 1), (DEEPSEEK, 2)])
def test_a_pair_behind_the_router_gives_one_servers_bits(divisible, family, ranks):
    flags = divisible(family), "--tp", ranks, "--speculative-algorithm", "NEXTN", *SMALL
    chat = CHAT | {"model": str(flags[0]), "logprobs": True, "messages": QUESTION * 3}

    def answers(http):
        bodies = native(300), native(700), native(9), native(400, logprob_start_len=0)
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(
                lambda body: http.post("/generate", json=body).json(parse_float=fp32), bodies
            )
            metas = [reply["meta_info"] for reply in replies]
        choices = http.post("/v1/chat/completions", json=chat).json(parse_float=fp32)["choices"]
        stream = http.post("/v1/chat/completions", json=chat | {"stream": True}).text
        deltas = [
            json.loads(line[6:])["choices"] for line in stream.splitlines() if "choices" in line
        ]
        streamed = "".join(each[0]["delta"].get("content") or "" for each in deltas if each)
        scores = [meta[f"{side}_token_logprobs"] for meta in metas for side in ("input", "output")]
        return (scores, choices, streamed), [meta["cached_tokens"] for meta in metas]

    with Served(*flags) as single:
        expected, _ = answers(single.http)
    with behind_the_router(*flags) as (http, prefill, decode):
        found, moved = answers(http)
        assert prefill.metric("generation_tokens_total") == prefill.metric("num_requests_total")
        assert [idle_tokens(half) for half in (prefill, decode)] == [0, 0]
    assert found == expected
    assert moved == [256, 640, 0, 384]


def test_keys_and_salts_keep_callers_apart_across_a_pair(divisible):
    pytest.importorskip("nixl")
    port = free_port()
    flags = divisible(QWEN), *SMALL, "--api-key", "alice", "--api-key", "mallory"
    flags += "--disaggregation-bootstrap-port", port, "--disaggregation-mode"
    with Served(*flags, "prefill") as prefill, Served(*flags, "decode") as decode:

        def cached_tokens(room, *callers):
            for half, (key, salt) in zip((prefill, decode), callers, strict=True):
                body = native(300, cache_salt=salt, bootstrap_room=room, bootstrap_port=port)
                body["bootstrap_host"] = "localhost"
                reply = half.http.post("/generate", json=body, headers={"x-api-key": key})
            return reply.json()["meta_info"]["cached_tokens"]

        callers = [("alice", "a"), ("mallory", "a"), ("alice", "b")]
        found = [cached_tokens(room, callers[0], each) for room, each in enumerate(callers)]
    assert found == [256, 0, 0]


def idle_tokens(served):
    for _ in range(600):
        if not (held := served.metric("num_used_tokens") + served.metric("num_queue_reqs")):
            break
        time.sleep(0.1)
    return held


@pytest.mark.parametrize("killed", ["prefill", "decode"])
def test_killing_a_half_in_mid_transfer_is_an_error_and_leaks_nothing(divisible, killed):
    """Each half is frozen in turn, so that the pages are lent and their read cannot end."""
    with behind_the_router(divisible(HYBRID), *SMALL) as (http, prefill, decode):
        cores = [family_of(half)[1] for half in (prefill, decode)]
        with ThreadPoolExecutor(1) as pool:
            cores[0].suspend()
            asked = pool.submit(http.post, "/generate", json=native(1500))
            while not decode.metric("num_queue_reqs"):
                time.sleep(0.05)
            cores[0].resume()
            prefill.read_until("Prefill batch")
            cores[1].suspend()
            while not prefill.metric("num_requests_total") or not prefill.metric("num_used_tokens"):
                time.sleep(0.05)
            cores[0].suspend()
            cores[1].resume()
            while not decode.metric("num_used_tokens"):
                time.sleep(0.05)
            victim, survivor = (prefill, decode) if killed == "prefill" else (decode, prefill)
            for process in family_of(victim):
                process.kill()
            if survivor is prefill:
                cores[0].resume()
            assert asked.result().status_code >= 500
        assert idle_tokens(survivor) == 0
        assert survivor.http.post("/generate", json=native(1500)).status_code == 200
