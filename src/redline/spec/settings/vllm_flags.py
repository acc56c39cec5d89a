"""vLLM's flags that work here, and the settings that each one stands for.

`validate` translates a flag at once where its value is enough. Where the layout or the hardware
matters too, the flag has no `translate`, and the step of `resolve` that knows them reads it.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from redline.spec.settings.kinds import (
    Amount,
    Choice,
    Integer,
    JsonObject,
    Kind,
    Seconds,
    Secrets,
    Share,
    Switch,
    Text,
    Texts,
    from_text,
)
from redline.spec.step import MAX_DRAFTS


class Unsupported(NamedTuple):
    """Why a flag, or one key of its JSON, has no effect or stops the launch."""

    reason: str
    stops: bool = False


# Maps a setting to its value, and a key of the flag's JSON to `Unsupported`. "" is the flag itself.
Meaning = dict[str, object]


@dataclass(frozen=True)
class VllmFlag:
    """One of vLLM's flags: what it takes, and what it means. The help and the docs show `help`."""

    kind: Kind
    help: str
    translate: Callable[[Any], Meaning] | None = None
    decides: str | None = None  # a setting that it leaves `resolve` to work out


class Translated(NamedTuple):
    """A vLLM flag's entry in validated settings: its value, and the settings that it gave."""

    given: Any
    settings: Mapping[str, object] = {}
    # By the flag's name or its dotted key: the value as it may be shown, and the reason.
    ignored: Mapping[str, tuple[object, str]] = {}


# A launch line that has one of vLLM's own flags gets this entry, which holds that flag.
VLLM_LINE = "vllm_line"
VLLM_PORT, VLLM_MASTER_PORT = 8000, 29501

_GENERATION_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_OTHER_METHODS = (
    *("eagle", "eagle3", "draft_model", "dflash", "dfly", "suffix", "medusa"),
    *("mlp_speculator", "single_forward", "double_forward"),
)
_CACHE_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCache")
_REASONING_MARKS = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
_GRAPH_SWITCHES = {"NONE": "disable_cuda_graph", "FULL_DECODE_ONLY": "disable_piecewise_cuda_graph"}


def _same(setting: str, kind: Kind, remark: str = "") -> VllmFlag:
    help = f"--{setting.replace('_', '-')}{remark}."
    return VllmFlag(kind, help, lambda value: {setting: value})


def _opposite(setting: str) -> VllmFlag:
    help = f"The opposite of --{setting.replace('_', '-')}."
    return VllmFlag(Switch(), help, lambda on: {setting: not on})


def _keyed(help: str, translate: Callable[[dict[str, Any]], Meaning]) -> VllmFlag:
    """A flag that takes JSON. As in vLLM, a key whose value is null counts as not given."""

    def read(text: str) -> Meaning:
        given = json.loads(text)
        return translate({key: value for key, value in given.items() if value is not None})

    return VllmFlag(JsonObject(), help, read)


def _generation_config(source: str) -> Meaning:
    if source in ("auto", "vllm"):
        return {"sampling_defaults": "model" if source == "auto" else "openai"}
    return {
        "": Unsupported("give auto or vllm, and the values in --override-generation-config", True)
    }


def _generation_overrides(keys: dict[str, Any]) -> Meaning:
    preferred = {key: keys.pop(key) for key in _GENERATION_KEYS if key in keys}
    meaning: Meaning = dict.fromkeys(keys, Unsupported("vLLM does not read that key either"))
    if "max_new_tokens" in keys:  # vLLM makes it a ceiling for every request, not only a default
        reason = "a request's own limit holds; --preferred-sampling-params can give a default one"
        meaning["max_new_tokens"] = Unsupported(reason, stops=True)
    return meaning | ({"preferred_sampling_params": preferred} if preferred else {})


def _speculation(keys: dict[str, Any]) -> Meaning:
    if not keys:
        return {}
    if keys.get("model") in ("ngram", "[ngram]"):
        keys.setdefault("method", keys.pop("model"))
    # Without a method, vLLM drafts with the named model, or else with the checkpoint's own head.
    method = str(keys.get("method", "draft_model" if "model" in keys else "mtp")).strip().lower()
    meaning: Meaning = {}
    if method in ("mtp", "dspark") or method.endswith("_mtp"):
        meaning["speculative_algorithm"] = "NEXTN"
    elif method in ("ngram", "ngram_gpu", "[ngram]"):
        meaning["speculative_algorithm"] = "NGRAM"
    else:
        reason = "drafts come only from the methods mtp, dspark and ngram"
        is_unknown = method not in _OTHER_METHODS
        meaning["method" if "method" in keys else "model"] = Unsupported(reason, stops=is_unknown)
    if "speculative_algorithm" in meaning:
        for key in keys.keys() - {"method", "num_speculative_tokens"}:
            meaning[key] = Unsupported("only the method and the number of tokens can be chosen")
        if (drafts := keys.get("num_speculative_tokens")) is not None:
            drafts = from_text(Integer(), drafts) if isinstance(drafts, str) else drafts
            if isinstance(drafts, int) and drafts > MAX_DRAFTS:
                meaning["num_speculative_tokens"] = Unsupported(f"the most is {MAX_DRAFTS} drafts")
                drafts = MAX_DRAFTS
            meaning["speculative_num_steps"] = drafts
    if keys.get("rejection_sample_method") in ("synthetic", "fly"):
        reason = "a draft is accepted only if the model samples that very token"
        meaning["rejection_sample_method"] = Unsupported(reason, stops=True)
    return meaning


def _compilation(keys: dict[str, Any]) -> Meaning:
    meaning: Meaning = {}
    mode = str(keys.get("cudagraph_mode")).upper() if "cudagraph_mode" in keys else None
    if mode in (*_GRAPH_SWITCHES, "FULL", "FULL_AND_PIECEWISE"):
        del keys["cudagraph_mode"]
        meaning = {_GRAPH_SWITCHES[mode]: True} if mode in _GRAPH_SWITCHES else {}
    reason = "the kernels are compiled and fused already, and a graph holds a whole step"
    return dict.fromkeys(keys, Unsupported(reason)) | meaning


def _structured_outputs(keys: dict[str, Any]) -> Meaning:
    meaning: Meaning = {}
    for key, value in keys.items():
        if key == "disable_any_whitespace":
            meaning["constrained_json_disable_any_whitespace"] = value
        elif key == "reasoning_parser" and value:
            meaning["reasoning_parser"] = value
        elif key == "backend" and value not in ("auto", "guidance"):
            meaning[key] = Unsupported("grammars always go through llguidance")
        elif key != "backend" and value:
            reason = "a grammar follows its schema as written, and starts after the reasoning"
            meaning[key] = Unsupported(reason, stops=True)
    return meaning


def _reasoning(keys: dict[str, Any]) -> Meaning:
    parser = keys.pop("reasoning_parser", None)
    refusal = Unsupported("reasoning always stands between <think> and </think>", stops=True)
    others = [key for key, value in keys.items() if value and value != _REASONING_MARKS.get(key)]
    return dict.fromkeys(others, refusal) | ({"reasoning_parser": parser} if parser else {})


def _kv_transfer(keys: dict[str, Any]) -> Meaning:
    is_cache = str(keys.get("kv_connector")).startswith(_CACHE_CONNECTORS)
    if is_cache and keys.get("kv_role", "kv_both") == "kv_both":
        reason = "--kv-offloading-size and --hicache-storage-backend set up the cache tiers"
        return {"kv_connector": Unsupported(reason)}
    return {"": Unsupported("a prefill/decode pair is set up with --disaggregation-mode", True)}


def _profiler(keys: dict[str, Any]) -> Meaning:
    folder = keys.pop("torch_profiler_dir", None)
    if keys.get("profiler") == "torch":
        del keys["profiler"]
    meaning: Meaning = dict.fromkeys(keys, Unsupported("/start_profile takes a profile's options"))
    return meaning | ({"profile_dir": folder} if folder else {})


def _media_counts(keys: dict[str, Any]) -> Meaning:
    count = keys.pop("image", None)
    count = count.get("count") if isinstance(count, dict) else count
    others = [key for key, value in keys.items() if value]
    meaning: Meaning = dict.fromkeys(others, Unsupported("only images are served"))
    return meaning | ({} if count is None else {"limit_mm_data_per_request": {"image": count}})


def _image_sizes(keys: dict[str, Any]) -> Meaning:
    names = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    sizes = {key: keys.pop(key) for key in names if key in keys}
    if isinstance(edges := keys.get("size"), dict):
        sizes = {ours: edges[theirs] for ours, theirs in names.items() if theirs in edges} | sizes
        del keys["size"]
    meaning: Meaning = dict.fromkeys(keys, Unsupported("only an image's size can be chosen"))
    return meaning | ({"mm_process_config": {"image": sizes}} if sizes else {})


def _scheduling(policy: str) -> Meaning:
    lowest_first = {"schedule_low_priority_values_first": True} if policy == "priority" else {}
    return {"schedule_policy": policy, **lowest_first}


def _devices(ids: tuple[str, ...]) -> Meaning:
    if all(each.isdecimal() and len(each) < 9 for each in ids):
        steps = {int(b) - int(a) for a, b in pairwise(ids)} or {1}
        if len(steps) == 1 and min(steps) > 0:
            return {"base_gpu_id": int(ids[0]), "gpu_id_step": min(steps)}
    reason = "the indices must rise in even steps; CUDA_VISIBLE_DEVICES can choose any GPUs"
    return {"": Unsupported(reason, stops=True)}


VLLM_FLAGS: Mapping[str, VllmFlag] = {
    "max_model_len": VllmFlag(
        Integer(2, special=-1),
        "--context-length. With -1 or auto, it is the longest that fits.",
        lambda length: {} if length == -1 else {"context_length": length},
        decides="context_length",
    ),
    "max_num_seqs": _same("max_running_requests", Integer(1, 65536), ", for each DP rank"),
    "max_num_batched_tokens": _same(
        "chunked_prefill_size", Integer(), ", for each DP rank. Decoded tokens come on top"
    ),
    "max_num_queued_reqs": VllmFlag(
        Integer(0),
        "--max-queued-requests, after the running requests are taken off.",
        decides="max_queued_requests",
    ),
    "gpu_memory_utilization": VllmFlag(
        Share(),
        "The share of the GPU's total memory for the weights, the largest step and the KV cache "
        "together. --mem-fraction-static is derived from it.",
        decides="mem_fraction_static",
    ),
    "kv_cache_memory_bytes": VllmFlag(
        Integer(1, 2**63 - 1),
        "The KV cache of each rank. It overrides --gpu-memory-utilization.",
        decides="mem_fraction_static",
    ),
    "kv_offloading_size": VllmFlag(
        Amount(),
        "--hicache-size, but in GiB, and summed over the ranks that share a KV cache.",
        decides="hicache_size",
    ),
    "limit_mm_per_prompt": _keyed(
        "--limit-mm-data-per-request, for images. Other keys have no effect.", _media_counts
    ),
    "mm_processor_kwargs": _keyed(
        "min_pixels, max_pixels and size are --mm-process-config. Other keys have no effect.",
        _image_sizes,
    ),
    "block_size": _same("page_size", Integer()),
    "enable_prefix_caching": _opposite("disable_radix_cache"),
    "async_scheduling": _opposite("disable_overlap_schedule"),
    "scheduling_policy": VllmFlag(
        Choice(("fcfs", "priority")),
        "--schedule-policy. With priority, lower values go first.",
        _scheduling,
    ),
    "enforce_eager": _same("disable_cuda_graph", Switch()),
    "max_cudagraph_capture_size": VllmFlag(
        Integer(),
        "--cuda-graph-max-bs, but in tokens, so drafts count too if the line asks for them.",
        decides="cuda_graph_max_bs",
    ),
    "compilation_config": _keyed(
        "A cudagraph_mode of NONE is --disable-cuda-graph, and FULL_DECODE_ONLY is "
        "--disable-piecewise-cuda-graph. Other keys have no effect.",
        _compilation,
    ),
    "speculative_config": _keyed(
        "The methods mtp and dspark are --speculative-algorithm NEXTN, and ngram is NGRAM; vLLM's "
        "others have no effect. num_speculative_tokens is --speculative-num-steps.",
        _speculation,
    ),
    "enable_expert_parallel": VllmFlag(
        Switch(),
        "Divides the experts among all of a stage's ranks. So -tp 2 -dp 4 with it is --tp-size 8 "
        "--dp-size 4 --enable-dp-attention --ep-size 8.",
        decides="ep_size",
    ),
    "master_addr": VllmFlag(Text(), "The host of --dist-init-addr.", decides="dist_init_addr"),
    "master_port": VllmFlag(
        Integer(1, 65535), f"The port of --dist-init-addr. Default: {VLLM_MASTER_PORT}."
    ),
    "headless": VllmFlag(Switch(), "Always on with a --node-rank above 0, and refused on node 0."),
    "distributed_timeout_seconds": _same("dist_timeout", Seconds()),
    "device_ids": VllmFlag(
        Texts(), "--base-gpu-id and --gpu-id-step, for indices in even steps.", _devices
    ),
    "hf_overrides": _same("json_model_override_args", JsonObject()),
    "tokenizer_revision": VllmFlag(Text(), "Must be the same as --revision."),
    "hf_token": VllmFlag(
        Secrets(),
        "No effect: set HF_TOKEN.",
        lambda _: {"": Unsupported("the token comes from HF_TOKEN, or from `hf auth login`")},
    ),
    "generation_config": VllmFlag(
        Text(), "auto is --sampling-defaults model, and vllm is openai.", _generation_config
    ),
    "override_generation_config": _keyed(
        "--preferred-sampling-params. max_new_tokens stops the launch, since vLLM makes it a "
        "limit on every request.",
        _generation_overrides,
    ),
    "structured_outputs_config": _keyed(
        "Its reasoning_parser and disable_any_whitespace work.", _structured_outputs
    ),
    "reasoning_config": _keyed(
        "Its reasoning_parser works. Marks other than <think> and </think> stop the launch.",
        _reasoning,
    ),
    "kv_transfer_config": _keyed(
        "A connector that only caches has no effect, and any other stops the launch.", _kv_transfer
    ),
    "profiler_config": _keyed("Its torch_profiler_dir is --profile-dir.", _profiler),
    "seed": _same("random_seed", Integer(0, 2**63 - 1)),
    "enable_prompt_tokens_details": _same("enable_cache_report", Switch()),
    "enable_log_requests": _same("log_requests", Switch()),
    "shutdown_timeout": _same("drain_timeout", Integer(0)),
}
# Other names of these flags, and of the keys of their JSON.
VLLM_ALIASES = {
    "device_memory_utilization": "gpu_memory_utilization",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
}
# The flags that vLLM also takes with one dash.
SHORT_FLAGS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "n": "nnodes",
    "r": "node_rank",
    "q": "quantization",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "O": "optimization_level",
    "asc": "api_server_count",
    "dpl": "data_parallel_size_local",
    "dpr": "data_parallel_start_rank",
    "dpn": "data_parallel_rank",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "dph": "data_parallel_hybrid_lb",
    "dpe": "data_parallel_external_lb",
    "dpm": "data_parallel_multi_port_external_lb",
    "dc": "diffusion_config",
}
