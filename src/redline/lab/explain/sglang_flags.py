"""SGLang's flags: their defaults, their aliases, and those that release 1.0 renamed.

The facts come from the source of 0.5.12, compared with 0.5.9 and 1.0.1.
"""

import re
from typing import Any

Version = tuple[int, ...]

CHECKED: tuple[Version, Version] = (0, 5, 9), (1, 0, 1)
UNREAD = {"num_continuous_decode_steps"}  # SGLang parses these, but never uses them

_SWITCHES = """
    trust_remote_code enable_dp_attention enable_mixed_chunk disable_radix_cache
    enable_hierarchical_cache disable_cuda_graph disable_decode_cuda_graph
    disable_prefill_cuda_graph disable_piecewise_cuda_graph enable_piecewise_cuda_graph
    enable_torch_compile disable_shared_experts_fusion disable_custom_all_reduce enable_mscclpp
    enable_flashinfer_allreduce_fusion enable_fused_moe_sum_all_reduce disable_overlap_schedule
    enable_deterministic_inference enable_metrics enable_cache_report sleep_on_idle
    skip_server_warmup skip_tokenizer_init incremental_streaming_output enable_p2p_check
"""
_UNSET = """
    model_path quantization context_length max_total_tokens speculative_algorithm
    speculative_draft_model_path max_mamba_cache_size reasoning_parser tool_call_parser
    chat_template api_key admin_api_key revision dist_init_addr lora_paths enable_lora
    flashinfer_allreduce_fusion_backend attn_dp_size
"""
# SGLang fills these in before it prints its arguments, so a log cannot show who chose the value.
_WORKED_OUT = """
    tokenizer_path served_model_name mem_fraction_static chunked_prefill_size page_size
    cuda_graph_max_bs cuda_graph_max_bs_decode cuda_graph_max_bs_prefill attention_backend
    sampling_backend grammar_backend device random_seed speculative_num_steps
    speculative_eagle_topk speculative_num_draft_tokens mamba_ssm_dtype nsa_prefill_backend
    nsa_decode_backend dsa_prefill_backend dsa_decode_backend mamba_scheduler_strategy
    mamba_radix_cache_strategy
"""
WORKED_OUT = frozenset(_WORKED_OUT.split())
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys([*_UNSET.split(), *_WORKED_OUT.split(), "max_running_requests"]),
    **dict.fromkeys(_SWITCHES.split(), False),
    **dict.fromkeys(("tp_size", "pp_size", "dp_size", "ep_size", "attn_cp_size", "nnodes"), 1),
    **dict.fromkeys(("dtype", "kv_cache_dtype", "load_format", "moe_runner_backend"), "auto"),
    **dict.fromkeys(("fp4_gemm_runner_backend", "fp8_gemm_runner_backend"), "auto"),
    **dict.fromkeys(("json_model_override_args", "model_loader_extra_config"), "{}"),
    **dict.fromkeys(("node_rank", "base_gpu_id", "cpu_offload_gb"), 0),
    "host": "127.0.0.1",
    "port": 30000,
    "max_prefill_tokens": 16384,
    "schedule_policy": "fcfs",
    "schedule_conservativeness": 1.0,
    "hicache_ratio": 2.0,
    "num_continuous_decode_steps": 1,
    "mamba_full_memory_ratio": 0.9,
    "moe_a2a_backend": "none",
    "disaggregation_mode": "null",
    "watchdog_timeout": 300,
    "log_level": "info",
    "decode_log_interval": 40,
    "stream_interval": 1,
}
ALIASES = {
    "model": "model_path",
    "tensor_parallel_size": "tp_size",
    "pipeline_parallel_size": "pp_size",
    "data_parallel_size": "dp_size",
    "expert_parallel_size": "ep_size",
    "ep": "ep_size",
    "fp4_gemm_backend": "fp4_gemm_runner_backend",
    "fp8_gemm_backend": "fp8_gemm_runner_backend",
}
# These flags are gone in 1.0.1, and map to their replacements. `NEW_IN_1` lists the new flags.
GONE_IN_1 = {
    "enable_dp_attention": "--attn-dp-size",
    "cuda_graph_max_bs": "--cuda-graph-max-bs-decode and --cuda-graph-max-bs-prefill",
    "disable_cuda_graph": "--disable-decode-cuda-graph and --disable-prefill-cuda-graph",
    "disable_piecewise_cuda_graph": "--disable-prefill-cuda-graph",
    "enable_piecewise_cuda_graph": "no flag at all",
    "enable_flashinfer_allreduce_fusion": "--flashinfer-allreduce-fusion-backend",
    "nsa_prefill_backend": "--dsa-prefill-backend",
    "nsa_decode_backend": "--dsa-decode-backend",
    "mamba_scheduler_strategy": "--mamba-radix-cache-strategy",
}
NEW_IN_1 = {
    "attn_dp_size",
    "cuda_graph_max_bs_decode",
    "cuda_graph_max_bs_prefill",
    "disable_decode_cuda_graph",
    "disable_prefill_cuda_graph",
    "dsa_prefill_backend",
    "dsa_decode_backend",
    "flashinfer_allreduce_fusion_backend",
    "mamba_radix_cache_strategy",
}


def full_name(name: str) -> str:
    """Expands an alias, or a prefix that fits only one flag, as SGLang's parser does."""
    if name in DEFAULTS or name in ALIASES:
        return ALIASES.get(name, name)
    fitting = {ALIASES.get(each, each) for each in (*DEFAULTS, *ALIASES) if each.startswith(name)}
    return fitting.pop() if len(fitting) == 1 else name


def parse_version(text: str | None) -> Version | None:
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", text or "")
    return tuple(int(part or 0) for part in match.groups()) if match else None
