"""A web page cannot drive a server without a key, unless the operator lists it."""

import json
from unittest.mock import Mock

import pytest
from aiohttp.test_utils import make_mocked_request

from redline.api.web_pages import WebPagePolicy
from redline.cli.flags import parse_settings
from redline.spec.errors import SettingError

PAGE = "https://chat.example.com"
BROWSER = {"Accept-Language": "en-US,en;q=0.9"}
NODE = {"Accept-Language": "*", "Sec-Fetch-Mode": "cors"}
ACTIONS = {
    "/generate": {"text": "hi"},
    "/v1/messages": {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1},
    "/abort_request": {"abort_all": True},
    "/flush_cache": {},
    "/start_profile": {},
}


def post(server, route, **headers):
    body = json.dumps(ACTIONS[route])
    return server.http.post(route, content=body, headers={"Content-Type": "text/plain", **headers})


def test_foreign_pages_and_host_names_are_refused_with_the_flag_that_would_allow_them(server):
    cross_site = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}
    rebound = {"Host": "evil.example:30000", "Origin": "http://evil.example:30000"}
    for headers, flag in (
        ({"Origin": PAGE}, "--allowed-origins"),
        ({"Origin": "null"}, "--allowed-origins"),
        ({"Origin": "http://127.0.0.1:1"}, "--allowed-origins"),
        (cross_site, "--allowed-origins"),
        (cross_site | {"Sec-Fetch-Site": "same-site"}, "--allowed-origins"),
        (rebound, "--allowed-hosts"),
        (rebound | {"Sec-Fetch-Site": "same-origin"}, "--allowed-hosts"),
        ({"Host": "evil.example"}, "--allowed-hosts"),
        ({"Host": "localhost.evil.example"}, "--allowed-hosts"),
        ({"Host": "127.0.0.1.evil.example."}, "--allowed-hosts"),
    ):
        replies = [post(server, route, **headers) for route in ACTIONS]
        for route in ("/server_info", "/flush_cache", "/start_profile", "/metrics"):
            replies.append(server.http.get(route, headers=headers))
        for reply in replies:
            assert reply.status_code == 403 and flag in reply.json()["error"]["message"]
            assert "Access-Control-Allow-Origin" not in reply.headers
    assert server.submits.empty()


def test_programs_and_the_address_bar_need_no_flag(server):
    server.play("a")
    for host in ("localhost:1", "LOCALHOST", "[::1]:30000", "10.0.0.7", "host.docker.internal:80"):
        assert post(server, "/generate", Host=host, **NODE).status_code == 200
    typed = BROWSER | {"Sec-Fetch-Site": "none", "Sec-Fetch-Mode": "navigate"}
    assert server.http.get("/flush_cache", headers=typed).status_code == 200


@pytest.mark.parametrize("key", [None, "sesame"])
def test_a_listed_page_passes_the_preflight_and_can_read_replies_streams_and_errors(start, key):
    server = start(allowed_origins=f"http://other.example,{PAGE}/", api_key=key)
    server.play("a")
    asking = {"Access-Control-Request-Headers": "authorization,content-type"}
    allowed = server.http.options("/generate", headers=asking | {"Origin": PAGE})
    assert allowed.status_code == 204
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization,content-type"
    assert "DELETE" in allowed.headers["Access-Control-Allow-Methods"]  # of a stored response
    refused = server.http.options("/generate", headers=asking | {"Origin": PAGE + ".evil.example"})
    assert refused.is_client_error and "--allowed-origins" in refused.text
    assert "Access-Control-Allow-Origin" not in refused.headers
    headers = {"Origin": PAGE, "Sec-Fetch-Site": "cross-site", "x-api-key": "sesame"}
    for body, status in (({"text": "hi"}, 200), ({"text": "hi", "stream": True}, 200), ({}, 400)):
        reply = server.http.post("/generate", json=body, headers=headers)
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (status, PAGE)


def test_a_reverse_proxy_works_under_a_listed_name_or_with_a_key(start):
    server = start(allowed_hosts=["llm.example.com:443", "*.corp.example"])
    server.play("a")
    for host in ("llm.example.com", "gpu.corp.example:8000"):
        assert post(server, "/generate", Host=host, Origin=f"https://{host}").status_code == 200
        assert post(server, "/generate", Host=host, Origin=PAGE).status_code == 403
    assert post(server, "/generate", Host="example.com").status_code == 403
    keyed = start(api_key="sesame")
    assert keyed.http.get("/health", headers={"Host": "llm.example.com"}).status_code == 200


@pytest.mark.parametrize(
    ("method", "route", "host", "headers", "passes"),
    [
        ("POST", "/generate", "gpu.example.com:30000", {}, True),
        ("GET", "/server_info", "redline.default.svc.cluster.example", {}, True),
        ("GET", "/flush_cache", "gpu.example.com", NODE, True),
        ("POST", "/generate", "gpu.example.com", BROWSER, True),  # as Apple's URLSession sends it
        ("GET", "/v1/models", "gpu.local:30000", BROWSER, True),
        ("GET", "/metrics", "192.0.2.1:30000", BROWSER, True),
        ("GET", "/flush_cache", "192.0.2.1:30000", BROWSER, False),
        ("GET", "/server_info", "evil.example:30000", BROWSER, False),
        ("POST", "/generate", "evil.example", {"Origin": "http://evil.example"}, False),
        ("POST", "/generate", "192.0.2.1", {"Origin": "http://evil.example"}, False),
    ],
)
def test_beyond_loopback_only_browsers_are_held_to_known_names(
    method, route, host, headers, passes
):
    policy = WebPagePolicy(Mock(host="0.0.0.0", allowed_origins=None, allowed_hosts=None))
    transport = Mock(get_extra_info={"sockname": ("192.0.2.1", 30000)}.get)
    request = make_mocked_request(method, route, {"Host": host, **headers}, transport=transport)
    assert (policy.refusal(request) is None) == passes


def test_origins_are_given_with_commas_repeated_or_as_json():
    words = ["--allowed-origins", f'["{PAGE}", "*"]', "--allowed-origins", "http://a:1, app://b"]
    assert parse_settings(words, "serve")["allowed_origins"] == (PAGE, "*", "http://a:1", "app://b")
    with pytest.raises(SettingError, match="origins such as https://"):
        parse_settings(["--allowed-origins", "chat.example.com"], "serve")
