"""The routes that describe and manage the server."""

from prometheus_client.parser import text_string_to_metric_families

from redline.spec.messages import Load, StepOutputs


def test_every_route_answers_503_until_the_model_is_loaded(start):
    server = start(ready=False)
    routes = ("/health", "/v1/models", "/server_info")
    assert [server.http.get(route).status_code for route in routes] == [503] * 3
    server.become_ready()
    assert [server.http.get(route).status_code for route in routes] == [200] * 3


def test_health_generate_makes_one_token(server):
    server.play("a")
    assert server.http.get("/health_generate").status_code == 200
    assert server.submitted().sampling.max_new_tokens == 1


def test_server_info_shows_both_what_was_asked_for_and_what_holds(start):
    server = start(page_size=1, max_running_requests=9, max_total_tokens=1024)
    info = server.http.get("/server_info").json()
    assert info == server.http.get("/get_server_info").json()
    assert (info["page_size"], info["settings"]["page_size"]["requested"]) == (64, 1)
    assert info["settings"]["page_size"]["reason"]
    assert (info["exact"], info["graph_buckets"]) == (True, [1, 2, 4])
    [state] = info["internal_states"]
    assert state["effective_max_running_requests_per_dp"] == 9
    assert state["memory_usage"] == {
        "weight": 1,
        "kvcache": 0.5,
        "token_capacity": 1024,
        "graph": 0,
    }


def test_the_model_is_described_under_its_served_name(start):
    server = start(served_model_name="our/model", context_length=512)
    [card] = server.http.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == ("our/model", 512)
    assert server.http.get("/v1/models/our/model").json() == card
    assert server.http.get("/v1/models/other").status_code == 404
    for route in ("/model_info", "/get_model_info"):
        assert server.http.get(route).json()["architectures"] == ["LlamaForCausalLM"]


def test_flush_cache_fails_while_requests_remain_or_waits_for_them(server):
    server.flush_answers = [False, False, False]
    assert server.http.post("/flush_cache").status_code == 400
    assert server.http.get("/flush_cache?timeout=60.0").status_code == 200
    assert not server.flush_answers
    for timeout in ("soon", "nan", "-1"):
        assert server.http.get(f"/flush_cache?timeout={timeout}").json()["param"] == "timeout"


def test_unknown_routes_and_methods_get_json_errors(server):
    assert server.http.get("/v1/embeddings").json()["error"]["code"] == 404
    response = server.http.get("/v1/completions")
    assert (response.json()["error"]["code"], response.headers["Allow"]) == (405, "POST")


def test_metrics_can_be_asked_for_by_name(server):
    names = ["sglang:num_running_reqs", "redline:delivery_lag_seconds_count"]
    families = text_string_to_metric_families(
        server.http.get("/metrics", params={"name[]": names}).text
    )
    assert [sample.name for family in families for sample in family.samples] == names


def test_metrics_count_tokens_rather_than_steps_and_escape_their_label(start):
    name = 'a "quoted" \\ name} 1'
    server = start(served_model_name=name, max_total_tokens=1024)
    server.play("a", "bcd", "eSTOPx")
    server.post("/generate", text="hello", sampling_params={"stop": "STOP"})
    server.tell(
        StepOutputs(
            load=Load(running=3, queued=2, used_tokens=256, busy_seconds=1.5, active_seconds=2)
        )
    )
    server.settle()
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["model_name"] for sample in samples} == {name}
    values = {sample.name.removeprefix("sglang:"): sample.value for sample in samples}
    expected = {
        "num_running_reqs": 3,
        "num_queue_reqs": 2,
        "token_usage": 0.25,
        "prompt_tokens_total": 5,
        "cached_tokens_total": 1,
        "generation_tokens_total": 9,
        "num_requests_total": 1,
        "num_aborted_requests_total": 0,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 1,
        "queue_time_seconds_sum": 0.25,
        "redline:device_busy_seconds_total": 1.5,
        "redline:engine_active_seconds_total": 2,
    }
    assert {key: values[key] for key in expected} == expected
