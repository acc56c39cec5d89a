"""The settings of the HTTP server: its address, access, streams, logs and timeouts."""

from dataclasses import dataclass

from redline.spec.settings.declaration import declare
from redline.spec.settings.kinds import (
    Choice,
    Integer,
    Seconds,
    Secrets,
    Switch,
    Text,
    Texts,
)

_SERVER = "Server"


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = declare(_SERVER, Text(), "127.0.0.1", "The address to listen on.")
    port: int = declare(
        _SERVER,
        Integer(0, 65535),
        30000,
        "The port to listen on. A launch line with one of vLLM's own flags has its default, 8000.",
    )
    api_key: tuple[str, ...] | None = declare(
        _SERVER,
        Secrets(),
        None,
        "The key that every route but the health checks needs. Repeat the flag to give each caller "
        "its own: callers with different keys share no cached prefix, and cannot abort each "
        "other's requests. Default: VLLM_API_KEY.",
    )
    allowed_origins: tuple[str, ...] | None = declare(
        _SERVER,
        Texts(
            r"\*|[A-Za-z][\w+.-]*://[^/*\s]+/?", "origins such as https://chat.example.com, or *"
        ),
        None,
        "The web pages that may call the server from a browser, such as https://chat.example.com, "
        "or * for all. Default: none.",
    )
    allowed_hosts: tuple[str, ...] | None = declare(
        _SERVER,
        Texts(r"\*|(\*\.)?[\w.-]+(:\d+)?", "host names such as llm.example.com or *.example.com"),
        None,
        "More names under which a server without --api-key may be reached, such as a reverse "
        "proxy's llm.example.com; *.example.com and * work too. This machine's own names and all "
        "IP addresses always work.",
    )
    public_metrics: bool = declare(
        _SERVER, Switch(), False, "Serve /metrics without the key, as SGLang does."
    )
    served_model_name: str = declare(
        _SERVER,
        Text(),
        None,
        "The model's name in replies and in /v1/models. Default: --model-path.",
    )
    served_model_aliases: tuple[str, ...] | None = declare(
        _SERVER,
        Texts(r"(?s).+", "names that are not empty", whole=True),
        None,
        "More names for /v1/models to list. As in vLLM, they may follow the first name of "
        "--served-model-name.",
    )
    stream_interval: int = declare(
        _SERVER,
        Integer(),
        1,
        "The number of tokens between two events of a stream. Accepted drafts may add more.",
    )
    incremental_streaming_output: bool = declare(
        _SERVER,
        Switch(),
        False,
        "Each event of a /generate stream holds only the new output, rather than all output so "
        "far.",
        "stream_output",
    )
    enable_cache_report: bool = declare(
        _SERVER, Switch(), False, "Report cached prompt tokens in the usage of /v1 replies."
    )
    enable_metrics: bool = declare(_SERVER, Switch(), True, "Always on: /metrics is served.")
    log_level: str = declare(
        _SERVER,
        Choice(("debug", "info", "warning", "error", "critical"), {"warn": "warning"}),
        "info",
        "The least severe messages to log.",
    )
    log_requests: bool = declare(
        _SERVER,
        Switch(),
        False,
        "Log a line for each request, with its id, status, tokens and times, and never its text.",
    )
    decode_log_interval: int = declare(
        _SERVER, Integer(), 40, "The number of decode steps between two log lines."
    )
    watchdog_timeout: float = declare(
        _SERVER, Seconds(), 300.0, "Exit with status 1 if requests wait this long and no step ends."
    )
    drain_timeout: int = declare(
        _SERVER,
        Integer(0),
        60,
        "Seconds that accepted requests get to finish after SIGTERM. Ctrl-C or a second signal "
        "ends them at once.",
    )
    profile_dir: str | None = declare(
        _SERVER,
        Text(),
        None,
        "The only folder under which /start_profile writes. Default: SGLANG_TORCH_PROFILER_DIR, or "
        "~/.cache/redline/profiles.",
    )
