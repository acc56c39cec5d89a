"""Puts the results of aiperf and of vLLM's benchmark under the keys of a `RunRecord`."""

from typing import Any

# These settings of bench_serving or `vllm bench serve` shape the traffic, and have no field.
SHAPING = (
    *("num_prompts", "dataset_path", "burstiness", "random_prefix_len", "gsp_num_groups"),
    *("gsp_prompts_per_group", "gsp_system_prompt_len", "gsp_question_len", "gsp_output_len"),
)
_VLLM = {"model_id": "model", "label": "tag"}
_AIPERF_TOTALS = {
    "request_count": "completed",
    "error_request_count": "failed",
    "benchmark_duration": "duration",
    "total_isl": "total_input_tokens",
    "total_osl": "total_output_tokens",
    "request_throughput": "request_throughput",
    "output_token_throughput": "output_throughput",
    "goodput": "request_goodput",
}
_AIPERF_LATENCIES = {
    "request_latency": "e2e_latency",
    "time_to_first_token": "ttft",
    "inter_token_latency": "tpot",  # aiperf takes a request's mean, which is the others' TPOT
    "inter_chunk_latency": "itl",
}
_STATISTICS = {"avg": "mean", "p50": "median", "p90": "p90", "p95": "p95", "p99": "p99"}


def with_our_keys(document: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError if aiperf's export cannot be read as one whole run."""
    if "format_version" in document:
        return document
    if document.keys() & {"aiperf_version", "input_config"}:
        try:
            document = _from_aiperf(document)
        except (AttributeError, LookupError, TypeError):
            raise ValueError("not the summary of one run, profile_export_aiperf.json") from None
    found = {
        _VLLM.get(key, key).replace("_e2el_", "_e2e_latency_"): v for key, v in document.items()
    }
    shape = {name: found[name] for name in SHAPING if found.get(name) not in (None, "")}
    if not found.keys() & {"request_rate", "max_concurrency"}:
        shape["load"] = f"load not stated, {found.get('completed')} requests"
    stated = found.get("other_workload")
    return found | {"other_workload": shape | (stated if isinstance(stated, dict) else {})}


def _from_aiperf(export: dict[str, Any]) -> dict[str, Any]:
    """Reads the layout with `phases`, and the older one with `loadgen`."""
    config = export.get("input_config") or {}
    if export.get("was_cancelled") or export.get("is_complete") is False:
        raise ValueError("aiperf says that this run was cancelled or is incomplete")
    phases = [
        one for one in config.get("phases", ()) if "warmup" not in (one.get("kind"), one["name"])
    ]
    if len(phases) > 1:
        raise ValueError(f"its figures pool {len(phases)} phases of load; export one phase a run")
    load, endpoint = phases[0] if phases else config.get("loadgen", {}), config.get("endpoint", {})
    run = {ours: export[name]["avg"] for name, ours in _AIPERF_TOTALS.items() if export.get(name)}
    for name, ours in _AIPERF_LATENCIES.items():
        if (figures := export.get(name)) and figures["unit"] != "ms":
            raise ValueError(f"{name} is not in ms")
        run |= {f"{kind}_{ours}_ms": (figures or {}).get(key) for key, kind in _STATISTICS.items()}
    if limit := load.get("concurrency"):
        run["max_concurrency"] = limit
    if rate := load.get("rate") or load.get("request_rate"):
        run["request_rate"] = rate
    models = [one["name"] for one in config.get("models", {}).get("items", ())]
    datasets = config.get("datasets") or [config.get("input") or {}]
    shape = {  # a dataset's `entries` grow with the number of requests
        "datasets": [one | {"entries": None} for one in datasets if one],
        "num_prompts": load.get("requests") or load.get("request_count"),
        "endpoint": endpoint.get("type"),
    }
    return (
        {"completed": 0 if "failed" in run else run["completed"], "failed": 0}
        | run
        | {
            "model": ", ".join(models or endpoint.get("model_names", ())) or None,
            "started_at": export.get("start_time"),
            "other_workload": {name: value for name, value in shape.items() if value},
        }
    )
