"""The flags and variables of SGLang and vLLM that set nothing here, and what becomes of each.

One that can change an answer only by rounding, or not at all, is accepted, and reported as having
no effect. Any other stops the launch. SGLang's are listed here, and vLLM's in `vllm_foreign.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from redline.spec.settings import vllm_foreign

Takes = Literal["nothing", "value", "values"]
_ANY = "*"


@dataclass(frozen=True)
class Foreign:
    """One flag or environment variable of another engine that is not a setting here."""

    takes: Takes
    reason: str  # why it has no effect, or why it stops the launch
    stops: bool
    in_effect: tuple[str, ...] = ()  # the values that describe Redline anyway, and need no warning

    def holds(self, value: object) -> bool:
        """Whether Redline already does what this value asks for."""
        if self.takes == "nothing":
            return value is bool(self.in_effect)
        return value is False or not {str(value).lower(), _ANY}.isdisjoint(self.in_effect)


def _entries(names: str, reason: str, stops: bool = False) -> dict[str, Foreign]:
    """In `names`, `a` is a switch, `a=` takes a value, and `a+` takes several.

    `a=x|y` takes a value too, and says that x and y are in effect. `a!` is a switch that is on.
    """
    entries = {}
    for word in names.split():
        name, valued, values = word.rstrip("+!").partition("=")
        takes: Takes = "values" if word.endswith("+") else "value" if valued else "nothing"
        in_effect = ("on",) if word.endswith("!") else tuple(filter(None, values.split("|")))
        entries[name] = Foreign(takes, reason, stops, in_effect)
    return entries


_IGNORED = {
    "scheduling already overlaps the step, so it is not needed": "num_continuous_decode_steps=",
    "each operation has one kernel here": """
        attention_backend= prefill_attention_backend= decode_attention_backend= sampling_backend=
        nsa_prefill_backend= nsa_decode_backend= dsa_prefill_backend= dsa_decode_backend=
        moe_runner_backend= fp4_gemm_backend= fp8_gemm_backend= mamba_backend=
        linear_attn_backend= linear_attn_decode_backend= linear_attn_prefill_backend=
        speculative_attention_mode= speculative_draft_attention_backend=
        speculative_moe_runner_backend= disable_flashinfer_autotune flashinfer_mla_disable_ragged
        triton_attention_num_kv_splits= triton_attention_reduce_in_fp32 model_impl=auto""",
    "the kernels are compiled and fused already": """
        enable_torch_compile torch_compile_max_bs= piecewise_cuda_graph_compiler=
        enable_fused_qk_norm_rope""",
    "a request's reasoning budget needs no flag, and no other plugin of the sampler is run": """
        enable_strict_thinking enable_custom_logit_processor""",
    "a shared expert is always computed the same way": "disable_shared_experts_fusion",
    "grammars always go through llguidance": """
        grammar_backend=llguidance disable_outlines_disk_cache""",
    "graphs are captured in powers of two, with and without prompt tokens": """
        enable_piecewise_cuda_graph cuda_graph_max_bs_prefill= piecewise_cuda_graph_max_tokens=
        piecewise_cuda_graph_tokens+ cuda_graph_bs+ cuda_graph_bs_decode+ cuda_graph_bs_prefill+
        disable_cuda_graph_padding""",
    "--collective-backend chooses the collectives, and one kernel does every all-reduce's sum": """
        flashinfer_allreduce_fusion_backend= enable_nccl_nvls enable_symm_mem
        enable_torch_symm_mem moe_a2a_backend=none deepep_mode=
        enable_single_batch_overlap enable_pcie_oneshot_allreduce
        enable_pcie_oneshot_allreduce_fusion pcie_oneshot_allreduce_max_size=""",
    "large steps already overlap their all-reduces where that pays": "enable_two_batch_overlap",
    "peer-to-peer access is always checked before it is used": "enable_p2p_check",
    "experts and MLPs are divided evenly among the ranks, and never rebalanced": """
        moe_dense_tp_size= enable_eplb ep_num_redundant_experts=0""",
    "a turn goes to the DP rank that has its prefix, and others to the least busy": """
        load_balance_method=""",
    "the ranks of one machine find each other on a free port": "nccl_port=",
    "the scheduler reserves more for running requests by itself whenever the KV cache fills": """
        schedule_conservativeness=""",
    "the cache tiers have one layout, and one policy for copying and eviction": """
        hicache_write_policy= hicache_io_backend= hicache_mem_layout= enable_lmcache
        hicache_storage_prefetch_policy= hicache_storage_backend_extra_config=
        radix_eviction_policy=lru disable_chunked_prefix_cache""",
    "recurrent state and its snapshots share the KV cache's pages, in every mode": """
        mamba_scheduler_strategy= mamba_radix_cache_strategy= max_mamba_cache_size=
        mamba_full_memory_ratio= mamba_track_interval= swa_full_tokens_ratio=
        disable_hybrid_swa_memory""",
    "recurrent state is always float32": "mamba_ssm_dtype=float32",
    "drafts form one chain, not a tree": "speculative_eagle_topk=1",
    "drafts come from the checkpoint's own head, or from NGRAM": """
        speculative_draft_model_path= speculative_draft_model_quantization=
        speculative_token_map= enable_multi_layer_eagle""",
    "a draft is accepted only if the model samples that very token": """
        speculative_accept_threshold_single= speculative_accept_threshold_acc=""",
    "NGRAM searches the request itself, for repeats of fixed lengths": """
        speculative_ngram_min_match_window_size= speculative_ngram_max_match_window_size=
        speculative_ngram_min_bfs_breadth= speculative_ngram_max_bfs_breadth=
        speculative_ngram_branch_length= speculative_ngram_capacity=""",
    "there is one loader, which has no options": """
        model_loader_extra_config= weight_loader_disable_mmap""",
    "models are kept in Hugging Face's cache; set HF_HUB_CACHE": "download_dir=",
    "the weights always stay on the device": "cpu_offload_gb=0 enable_memory_saver",
    "one process tokenizes, from tokenizer.json": """
        tokenizer_worker_num=1 enable_tokenizer_batch_encode""",
    "an idle server always sleeps": "sleep_on_idle",
    "start-up compiles every kernel, and sends no warm-up request": "skip_server_warmup warmups=",
    "logits are always fp32, and always checked": "enable_fp32_lm_head enable_nan_detection",
    "the vision tower always uses torch's fused attention": "mm_attention_backend=",
    "--log-requests logs one fixed line for each request, and never its text": """
        log_requests_level= log_level_http= show_time_cost
        enable_request_time_stats_logging crash_dump_folder=""",
    "/metrics has fixed names and buckets": """
        enable_metrics_for_all_schedulers collect_tokens_histogram bucket_time_to_first_token+
        bucket_inter_token_latency+ bucket_e2e_request_latency+""",
    "UCX chooses the network; set UCX_NET_DEVICES": "disaggregation_ib_device=",
    "no adapter is loaded": """
        max_lora_rank= max_loras_per_batch= lora_backend= lora_target_modules+""",
}
_REFUSED = {
    "only tensor, expert, pipeline and data parallelism are built": "attn_cp_size=1 moe_dp_size=1",
    "LoRA adapters cannot be loaded; merge the adapter into the checkpoint": """
        enable_lora lora_paths+""",
    "only generation is served": "is_embedding",
    "the tokenizer is the checkpoint's tokenizer.json, and the prompt follows its family": """
        tokenizer_mode=auto|slow|hf|deepseek_v4""",
    "a prompt that is too long gets a 400, and is never cut": "allow_auto_truncate",
    "a request cannot bring code, or ask for hidden states or routes": """
        enable_return_hidden_states enable_return_routed_experts""",
    "weights and scales come from the checkpoint; see `redline quantize`": """
        torchao_config= quantization_param_path= modelopt_quant=""",
    "--api-key guards every route alike": "admin_api_key=",
}
_IGNORED_VARIABLES = {
    "a step's kernels overlap on one stream": "SGLANG_OPT_USE_MULTI_STREAM_OVERLAP=",
    "speculation overlaps unless --disable-overlap-schedule is set": "SGLANG_ENABLE_SPEC_V2=1",
    "each operation has one kernel here": "SGLANG_ENABLE_JIT_DEEPGEMM=0",
    "processes are not pinned; use taskset or numactl": "SGLANG_SET_CPU_AFFINITY=0",
    "/health answers at once; /health_generate makes a token": """
        SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION=0""",
}
_REFUSED_VARIABLES = {
    "acceptance is never forced": "SGLANG_SIMULATE_ACC_LEN=-1",
    "reasoning is cut short only by a request's own budget": "SGLANG_PREVENT_THOUGHT_LOOPS=0",
    "routing is never forced": """
        SGLANG_SIMULATE_UNIFORM_EXPERTS=0 SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS=0""",
    "a request's own limit holds; --preferred-sampling-params can give a default one": """
        SGLANG_MAX_NEW_TOKENS_LIMIT=0""",
    "--default-chat-template-kwargs can give a default thinking_budget": """
        SGLANG_MAX_THINK_TOKENS=-1""",
    "a tool is held to its schema if the request marks it strict": "SGLANG_TOOL_STRICT_LEVEL=0",
    "a call to a tool that was not offered is always passed on": "SGLANG_FORWARD_UNKNOWN_TOOLS=1",
    "logprobs are always the model's own, from before the temperature": """
        SGLANG_RETURN_ORIGINAL_LOGPROB=1""",
    "no outside code is loaded": "SGLANG_PLUGINS= SGLANG_EXTERNAL_MODEL_PACKAGE=",
    "--api-key guards every route alike": "SGLANG_ADMIN_API_KEY=",
}


def _table(ignored: Mapping[str, str], refused: Mapping[str, str]) -> dict[str, Foreign]:
    groups = [_entries(names, reason) for reason, names in ignored.items()]
    groups += [_entries(names, reason, stops=True) for reason, names in refused.items()]
    return {name: entry for group in groups for name, entry in group.items()}


_VLLM = _table(vllm_foreign.IGNORED, vllm_foreign.REFUSED)
VLLM_ONLY = _VLLM.keys() - vllm_foreign.ALSO_SGLANG.split()
FLAGS: Mapping[str, Foreign] = {**_table(_IGNORED, _REFUSED), **_VLLM}
VARIABLES: Mapping[str, Foreign] = {
    **_table(_IGNORED_VARIABLES, _REFUSED_VARIABLES),
    **_table(vllm_foreign.IGNORED_VARIABLES, vllm_foreign.REFUSED_VARIABLES),
}
ALIASES = {
    "attention_context_parallel_size": "attn_cp_size",
    "dcp_size": "decode_context_parallel_size",
    "moe_data_parallel_size": "moe_dp_size",
    "fp4_gemm_runner_backend": "fp4_gemm_backend",
    "fp8_gemm_runner_backend": "fp8_gemm_backend",
}
_OTHER_VARIABLES = {
    f"{engine.upper()}_": Foreign("nothing", f"only {engine} reads it", False)
    for engine in ("SGLang", "vLLM")
}
VARIABLE_PREFIXES = tuple(_OTHER_VARIABLES)
# Each of these gives a setting its value, unless a flag does.
SETTING_VARIABLES = {
    "SGLANG_TORCH_PROFILER_DIR": "profile_dir",
    "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": "hicache_storage_dir",
    "VLLM_API_KEY": "api_key",
    "VLLM_LOGGING_LEVEL": "log_level",
    "VLLM_TORCH_PROFILER_DIR": "profile_dir",
}
# `resolve` turns these two into --default-chat-template-kwargs.
THINKING_VARIABLE, EFFORT_VARIABLE = "SGLANG_DEFAULT_THINKING", "SGLANG_DSV4_REASONING_EFFORT"
_TEMPLATE_VARIABLES = _entries(f"{THINKING_VARIABLE}={_ANY} {EFFORT_VARIABLE}={_ANY}", "")
_BOOLEANS = dict.fromkeys(("true", "yes", "y"), "1") | dict.fromkeys(("false", "no", "n"), "0")


def foreign(name: str) -> Foreign | None:
    if name.startswith(VARIABLE_PREFIXES):
        other = _OTHER_VARIABLES[name[: name.index("_") + 1]]
        return VARIABLES.get(name) or _TEMPLATE_VARIABLES.get(name, other)
    return FLAGS.get(name)


def read_variables(environment: Mapping[str, str]) -> dict[str, object]:
    """Returns the SGLANG_* and VLLM_* variables as requested settings.

    An unknown variable's value is left out, because it may be a key and would reach the log.
    """
    found: dict[str, object] = {}
    for name, value in sorted(environment.items()):
        if name in SETTING_VARIABLES and value:
            found.setdefault(SETTING_VARIABLES[name], value)
        elif value and (name in VARIABLES or name in _TEMPLATE_VARIABLES):
            found[name] = _BOOLEANS.get(value.lower(), value)
        elif name.startswith(VARIABLE_PREFIXES) and value:
            found[name] = True
    return found
