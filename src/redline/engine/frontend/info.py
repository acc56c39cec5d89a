"""What a running engine says about itself, under SGLang's keys."""

from datetime import UTC, datetime
from typing import Any

from redline import __version__
from redline.engine.frontend.client import CoreClient
from redline.engine.launch import Launch
from redline.spec.cost.memory import GIB
from redline.spec.messages import Load
from redline.spec.settings.table import TABLE, Settings

WEIGHT_VERSION = "default"  # SGLang's name for weights that were never updated


def server_args(settings: Settings) -> dict[str, Any]:
    return {name: settings.shown(name) for name in TABLE}


def server_info(launch: Launch, core: CoreClient) -> dict[str, Any]:
    settings, ready = launch.settings, core.ready
    assert ready is not None
    if chosen := ready.collective_backend:
        settings = settings.probed("collective_backend", chosen, ready.collective_reason)
    state = {
        "effective_max_running_requests_per_dp": settings.max_running_requests,
        "memory_usage": {
            "weight": round(ready.weight_bytes / GIB, 3),
            "kvcache": round(ready.cache_bytes / GIB, 3),
            "token_capacity": settings.max_total_tokens,
            "graph": round(ready.graph_bytes / GIB, 3),
        },
    }
    if core.stats.acceptance.steps:
        state["avg_spec_accept_length"] = core.stats.acceptance.length
    values = server_args(settings)
    return values | {
        "version": __version__,
        "status": "ready",
        "max_total_num_tokens": settings.max_total_tokens,
        "max_req_input_len": min(settings.context_length, settings.max_total_tokens) - 1,
        "internal_states": [
            values | state | {"last_gen_throughput": load.tokens_per_s}
            for load in _by_cache(settings, core)
        ],
        "settings": settings.explain(),
        "graph_buckets": list(ready.graph_buckets),
        "exact": settings.enable_deterministic_inference,
        "startup_seconds": _startup_seconds(core),
    }


def startup_line(core: CoreClient) -> str:
    phases = _startup_seconds(core)
    total = phases.pop("total")
    return f"Started in {total:.1f} s: " + ", ".join(f"{n} {s:.1f}" for n, s in phases.items())


def _startup_seconds(core: CoreClient) -> dict[str, float]:
    phases = core.phases.seconds
    return {name: round(s, 3) for name, s in (*phases.items(), ("total", sum(phases.values())))}


def loads(settings: Settings, core: CoreClient) -> dict[str, Any]:
    load, stats = core.load, core.stats
    tokens = load.used_tokens + load.queued_tokens
    usage = load.used_tokens / settings.max_total_tokens / settings.dp_size
    ranks = [
        {
            "dp_rank": number,
            "num_running_reqs": own.running,
            "num_waiting_reqs": own.queued,
            "num_total_reqs": own.running + own.queued,
            "num_used_tokens": own.used_tokens,
            "num_total_tokens": own.used_tokens + own.queued_tokens,
            "max_total_num_tokens": settings.max_total_tokens,
            "max_running_requests": settings.max_running_requests,
            "token_usage": own.used_tokens / settings.max_total_tokens,
            "gen_throughput": own.tokens_per_s,
            "cache_hit_rate": stats.cache_hit_rate,
        }
        for number, own in enumerate(_by_cache(settings, core))
    ]
    aggregate = {
        "total_running_reqs": load.running,
        "total_waiting_reqs": load.queued,
        "total_reqs": load.running + load.queued,
        "total_used_tokens": load.used_tokens,
        "total_tokens": tokens,
        "avg_token_usage": usage,
        "avg_throughput": load.tokens_per_s / settings.dp_size,
    }
    stamp = {"timestamp": datetime.now(UTC).isoformat(), "version": __version__}
    return {**stamp, "dp_rank_count": len(ranks), "loads": ranks, "aggregate": aggregate}


def _by_cache(settings: Settings, core: CoreClient) -> list[Load]:
    return core.load.dp_ranks or [core.load] * settings.dp_size  # all zero before the first step


def model_info(launch: Launch) -> dict[str, Any]:
    return {
        "model_path": launch.settings.model_path,
        "tokenizer_path": launch.settings.tokenizer_path,
        "is_generation": True,
        "model_type": launch.shape.family,
        "architectures": [launch.shape.architecture],
        "weight_version": WEIGHT_VERSION,
        "has_image_understanding": launch.shape.uses_vision,
        "has_audio_understanding": False,
    }
