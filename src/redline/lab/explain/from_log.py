"""Explains the settings of one start of a server, from its log."""

from redline.lab.explain.explanation import Explanation, Setting
from redline.lab.explain.launch import typed
from redline.lab.explain.sglang_rules import Context, apply_rules, take_printed
from redline.lab.logs.start import Start
from redline.spec.hardware import Gpu
from redline.spec.settings.table import TABLE

_LIMITS = {
    "max_total_num_tokens": "max_total_tokens",
    "context_len": "context_length",
    "chunked_prefill_size": "chunked_prefill_size",
    "max_prefill_tokens": "max_prefill_tokens",
}
# Redline's log prints a value, but not who chose it. In general, Redline derives the settings that
# have no default. These have a default, but the device, the model or other settings can change it.
_SET_BY_OTHERS = [
    "disable_cuda_graph",
    "disable_piecewise_cuda_graph",
    "disable_tile_tuning",
    "disable_two_batch_overlap",
    "enable_deterministic_inference",
    "enable_dp_attention",
    "enable_dp_lm_head",
    "enable_flashinfer_allreduce_fusion",
    "enable_hierarchical_cache",
    "enable_mscclpp",
    "enable_multimodal",
    "enable_priority_scheduling",
    "language_only",
]
# These have no default, and Redline never derives them.
_ONLY_GIVEN = [
    "allowed_hosts",
    "allowed_media_domains",
    "allowed_origins",
    "chat_template",
    "constrained_json_whitespace_pattern",
    "disaggregation_allowed_hosts",
    "dist_init_addr",
    "hicache_storage_backend",
    "limit_mm_data_per_request",
    "preferred_sampling_params",
    "profile_dir",
    "random_seed",
    "revision",
    "served_model_aliases",
]


def explain_start(
    label: str, start: Start, gpu: Gpu | None = None, sglang_version: str | None = None
) -> Explanation:
    explanation = Explanation(label, "log", start.engine or "sglang", start.version)
    if not start.arguments or start.facts.get("only_model"):
        explanation.unread.append("The log has no line of arguments, so they are not known.")
    if start.facts.get("cut_arguments"):
        explanation.unread.append("The log's line of arguments is cut short.")
    if start.never_ready:
        explanation.unread.append("This start never became ready, so its limits may be missing.")
    if start.engine == "redline":
        _take_ours(explanation, start)
    elif start.engine == "vllm":
        explanation.settings = {n: Setting(v, v, "user") for n, v in start.arguments.items()}
        take_limits(explanation, start.limits, "the log")
        explanation.notes.append("vLLM's overrides are not known; these are its arguments.")
        explanation.only_given = start.arguments_as_dict
    else:
        explanation.version = sglang_version
        take_printed(explanation, start.arguments)
        take_limits(explanation, start.limits, "the scheduler's line")
        facts = start.facts | {"hybrid": start.traffic.peak_state_usage > 0}
        running = start.limits.get("max_running_requests")
        apply_rules(explanation, Context(gpu, start.arguments_as_dict, running, facts=facts))
    return explanation


def take_limits(explanation: Explanation, limits: dict[str, int], seen_in: str) -> None:
    """Applies the limits that the scheduler chose after the arguments were printed."""
    for key, name in _LIMITS.items():
        if key not in limits or (asked := explanation.value(name)) == (value := limits[key]):
            continue
        seen = (f"{seen_in} says {value}",)
        reason = "the model's limit" if name == "context_length" else "what memory allows"
        if name not in ("context_length", "max_total_tokens"):
            reason = "the scheduler's choice"
        if name == "max_total_tokens" and explanation.count("dp_size", 1) > 1:
            reason += ", for each DP rank"
        source = "derived" if asked is None else "limited"
        explanation.settings[name] = Setting(value, asked, source, reason, seen, inferred=True)


def _take_ours(explanation: Explanation, start: Start) -> None:
    """Reads Redline's log: it prints the values in effect, then a line for each override."""
    # With DP attention, --attn-dp-size may have set dp_size.
    grouped = start.arguments.get("enable_dp_attention")
    set_by_others = (*_SET_BY_OTHERS, "dp_size") if grouped else _SET_BY_OTHERS
    for name, value in (dict.fromkeys(start.changes) | start.arguments).items():
        default = TABLE[name].default if name in TABLE else None
        if name in start.changes:
            source, asked, reason = start.changes[name]
            requested = typed(asked) if asked else True if source == "ignored" else None
            explanation.settings[name] = Setting(value, requested, source, reason)
        elif value in (None, default):
            explanation.settings[name] = Setting(value, None, "default")
        elif name in set_by_others or (default in (None, "auto") and name not in _ONLY_GIVEN):
            explanation.settings[name] = Setting(value, None, "unknown")
        else:
            explanation.settings[name] = Setting(value, value, "user")
