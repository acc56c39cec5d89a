"""How the benchmarks address a server: with SGLang's flags and routes, or with vLLM's.

Redline speaks SGLang's dialect. Every prompt is token ids, and every reply is greedy.
"""

import json
import re
import time
from typing import Any, Protocol

import httpx
from msgspec.structs import replace

from redline.lab.client.request_format import ROUTES, RequestFormat

_FLUSH_SECONDS = 30
_HOST_HITS = re.compile(
    r"^(?:sglang:cached_tokens|redline:cache_hit_tokens|vllm:prompt_tokens_cached_by_source)"
    r'_total\S*="host"\S* (\S+)',
    re.MULTILINE,
)


class Dialect(Protocol):
    model_flag: str
    ready_route: str

    def request_format(self, url: str) -> RequestFormat:
        """For the lab's client. Replies must carry their token ids, which the next turn repeats."""

    def replies(self, answer: Any) -> list[list[int]]:
        """Returns the generated ids in the answer to a request with several prompts."""

    def start_phases(self, client: httpx.Client) -> dict[str, float]:
        """Returns the seconds of each phase of the start, if the server tells them."""

    def flush(self, client: httpx.Client) -> None:
        """Empties the prefix cache, on the device and on the host."""


class SglangDialect:
    model_flag = "--model-path"
    ready_route = "/server_info"  # /health generates a token, and would add to the start's time

    def request_format(self, url: str) -> RequestFormat:
        return RequestFormat(base_url=url, api="generate")

    def replies(self, answer: Any) -> list[list[int]]:
        return [each["output_ids"][-each["meta_info"]["completion_tokens"] :] for each in answer]

    def start_phases(self, client: httpx.Client) -> dict[str, float]:
        return client.get("/server_info").json().get("startup_seconds", {})

    def flush(self, client: httpx.Client) -> None:
        client.post(f"/flush_cache?timeout={_FLUSH_SECONDS}").raise_for_status()


class VllmDialect:
    model_flag = "--model"
    ready_route = "/health"

    def request_format(self, url: str) -> RequestFormat:
        return RequestFormat(base_url=url, api="completions", fields={"return_token_ids": True})

    def replies(self, answer: Any) -> list[list[int]]:
        return [choice["token_ids"] for choice in answer["choices"]]

    def start_phases(self, client: httpx.Client) -> dict[str, float]:
        return {}

    def flush(self, client: httpx.Client) -> None:
        """vLLM declines while copies to the host are still running."""
        route, began = "/reset_prefix_cache?reset_external=true", time.monotonic()
        while not client.post(route).raise_for_status().json()["success"]:
            if time.monotonic() > began + _FLUSH_SECONDS:
                raise RuntimeError(f"vLLM did not empty its cache in {_FLUSH_SECONDS} s")
            time.sleep(0.1)


SGLANG: Dialect = SglangDialect()
VLLM: Dialect = VllmDialect()


def generate(
    client: httpx.Client, dialect: Dialect, prompts: list[list[int]], new: int
) -> tuple[float, list[list[int]]]:
    """Returns the seconds that a batch took, and its replies of `new` tokens each."""
    form = replace(dialect.request_format(str(client.base_url)), stream=False)
    route, content = ROUTES[form.api], json.dumps(form.body(prompts, new, {}))
    start = time.perf_counter()
    response = client.post(route, content=content, headers={"content-type": "application/json"})
    seconds = time.perf_counter() - start
    replies = dialect.replies(response.raise_for_status().json())
    if [len(reply) for reply in replies] != [new] * len(prompts):
        raise RuntimeError("a request ended early")
    return seconds, replies


def host_hits(client: httpx.Client) -> float:
    """Returns how many prompt tokens have come from the host's cache so far."""
    return sum(map(float, _HOST_HITS.findall(client.get("/metrics").text)))
