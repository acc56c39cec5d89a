"""The cache's tiers and priorities, as a client and an operator see them."""

import re

import pytest

from redline.engine import logs
from tests.api.served import Served
from tests.engine.test_tiers import CACHED, PROBES

MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/generate": {"text": "Hello"},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 5, "model": "any"},
    "/v1/responses": {"input": "Hello"},
}


@pytest.mark.parametrize(("lowest_first", "sign"), [(False, 1), (True, -1)])
def test_a_priority_reaches_the_core_from_every_route(start, lowest_first, sign):
    server = start(enable_priority_scheduling=True, schedule_low_priority_values_first=lowest_first)
    server.play("Hi")
    for route, body in BODIES.items():
        server.post(route, **body, priority=7)
        assert server.submitted().sampling.priority == 7 * sign


def test_without_the_flag_the_log_says_once_that_a_priority_has_no_effect(server, log):
    logs._warned.clear()
    server.play("Hi")
    for _ in range(2):
        server.post("/generate", text="Hello", priority=7)
        assert server.submitted().sampling.priority == 0
    assert log.text.count("priority has no effect without --enable-priority-scheduling") == 1


def test_the_sequences_of_one_request_are_one_call(server):
    server.play("Hi")
    for _ in range(2):
        server.post("/v1/completions", prompt=["a", "b"], n=2)
    calls = [server.submitted().call for _ in range(8)]
    assert len(set(calls[:4])) == len(set(calls[4:])) == 1 and calls[0] != calls[4]


@pytest.mark.slow
def test_keys_stay_apart_in_every_tier_and_across_a_restart(tiny_model, tmp_path):
    flags = [tiny_model("llama"), "--device", "cpu", "--max-total-tokens", 1024]
    flags += ["--api-key", "one", "--api-key", "two", "--public-metrics", "--hicache-ratio", 8]
    flags += ["--hicache-storage-backend", "file", "--hicache-storage-dir", tmp_path]

    def hits(server, key, probe=0):
        body = {"input_ids": PROBES[probe][0], "sampling_params": {"max_new_tokens": 1}}
        reply = server.http.post("/generate", json=body, headers={"x-api-key": key}).json()
        return {
            tier: n for tier, n in (reply["meta_info"]["cached_tokens_details"] or {}).items() if n
        }

    with Served(*flags) as server:
        assert not any(hits(server, "one", probe) for probe in range(5))
        assert [hits(server, key) for key in ("two", "one")] == [{}, {"host": CACHED}]
        metrics = server.http.get("/metrics").text
        assert re.search(rf'cache_hit_tokens_total{{.*tier="host"}} {CACHED}', metrics)
        server.read_until(f"#host-hit: {CACHED}")
    with Served(*flags) as server:
        assert [hits(server, key, 4) for key in ("two", "one")] == [{}, {"storage": CACHED}]
        assert server.http.post("/flush_cache", headers={"x-api-key": "one"}).is_success
    assert not list(tmp_path.glob("*/*/*"))
