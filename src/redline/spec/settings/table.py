"""The table of settings. The flags, the docs page and `/server_info` all come from it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal

from redline.spec.parallel import MAX_GPUS
from redline.spec.settings.declaration import Declaration, declare
from redline.spec.settings.kinds import (
    Address,
    Amount,
    Choice,
    Integer,
    JsonObject,
    Seconds,
    Secrets,
    Share,
    Switch,
    Text,
    Texts,
)
from redline.spec.settings.origins import Explained
from redline.spec.step import MAX_DRAFTS, PAGE_TOKENS

# SGLang's speculative algorithms that need a separate draft model. They are accepted, and ignored.
DRAFT_MODELS = ("EAGLE3", "STANDALONE", "DFLASH")
# These only read the same safetensors files in another way. They too are accepted, and ignored.
OTHER_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer", "hf")


_MODEL, _DEVICE, _MEMORY = "Model", "Device", "Memory and capacity"
_SCHEDULING, _EXPERTS, _GRAPHS, _SERVER = "Scheduling", "Experts", "CUDA graphs", "Server"
_SPECULATION, _REPLIES = "Speculation", "Tool calls, reasoning and structured output"
_DEFAULTS, _TIERS = "Defaults for requests", "The cache in host memory and on disk"
_IMAGES = "Images"
_LAYOUT, _DISAGG, _RANKS = "Several devices", "Prefill/decode disaggregation", Integer(1, MAX_GPUS)


@dataclass(frozen=True, kw_only=True)
class Settings(Explained):
    """The settings in effect, with the origin of each.

    `resolve` makes them once at start-up, and every process then reads the same frozen copy. Each
    field is also a row of the table, so declaring one here adds its flag and its documentation.
    """

    model_path: str = declare(
        _MODEL,
        Text(),
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "The model to serve: a Hugging Face name or a local folder.",
        "model",
    )
    revision: str | None = declare(
        _MODEL, Text(), None, "The branch, tag or commit of a Hugging Face model."
    )
    tokenizer_path: str = declare(
        _MODEL,
        Text(),
        None,
        "The tokenizer to use: a Hugging Face name or a local folder. Default: the model's.",
        "tokenizer",
    )
    skip_tokenizer_init: bool = declare(
        _MODEL, Switch(), False, "Load no tokenizer: requests and replies hold token ids only."
    )
    chat_template: str | None = declare(
        _MODEL,
        Text(),
        None,
        "A Jinja file to use in place of the model's chat template.",
        "hf_chat_template_name",
    )
    dtype: Literal["bfloat16", "float32"] = declare(
        _MODEL,
        Choice(("auto", "bfloat16", "float32"), {"bf16": "bfloat16", "float": "float32"}),
        "auto",
        "The data type of activations; auto is bfloat16. float32 is a slow reference mode that "
        "runs on the CPU.",
    )
    quantization: str | None = declare(
        _MODEL,
        Choice(
            (
                *("fp8", "w8a8_fp8", "modelopt_fp4", "nvfp4", "modelopt", "compressed-tensors"),
                *("int4", "awq", "gptq", "auto-round"),
            ),
            {"modelopt_mixed": "modelopt", "modelopt_fp8": "fp8", "deepseek_v4_fp8": "fp8"}
            | {"awq_marlin": "awq", "gptq_marlin": "gptq", "moe_wna16": "int4"},
        ),
        None,
        "The checkpoint decides its own quantization, and the launch stops if this flag "
        "disagrees. With --load-format dummy, the flag sets the format of the random weights.",
    )
    dense_format: Literal["stored", "fp8"] = declare(
        _MODEL,
        Choice(("stored", "fp8")),
        "stored",
        "fp8 quantizes the unquantized weights of attention, dense MLPs, shared experts and the "
        "LM head to block FP8 as they load. That halves their size, and changes the answers a "
        "little.",
    )
    load_format: Literal["safetensors", "dummy"] = declare(
        _MODEL,
        Choice(("auto", "safetensors", "dummy"), {name: name for name in OTHER_LOADERS}),
        "auto",
        "dummy loads no weights, and makes random ones from the config files, for benchmarks.",
    )
    json_model_override_args: str = declare(
        _MODEL, JsonObject(), "{}", "Keys that replace those of the model's config.json."
    )
    trust_remote_code: bool = declare(
        _MODEL, Switch(), False, "No effect: a checkpoint's code is never run."
    )

    language_only: bool = declare(
        _IMAGES,
        Switch(),
        False,
        "Leave the vision tower out, and serve only text. It is also left out where it would take "
        "over half of the KV cache's memory, or cut a given --context-length.",
        "language_model_only",
    )
    enable_multimodal: bool = declare(
        _IMAGES, Switch(), False, "Load the vision tower however little memory that leaves."
    )
    allowed_media_domains: tuple[str, ...] | None = declare(
        _IMAGES,
        Texts(
            r"([A-Za-z0-9][\w.-]{0,252}|\[[0-9A-Fa-f:.]{2,45}\])(:[1-9]\d{0,4})?",
            "hosts such as example.com or example.com:8080, without schemes or wildcards",
        ),
        None,
        "The hosts that an image's URL may name or redirect to, each with a port or for all ports. "
        "Default: none, so no URL is fetched.",
    )
    limit_mm_data_per_request: str | None = declare(
        _IMAGES,
        JsonObject(),
        None,
        'The most images in one prompt, as {"image": N}. N is 256 by default, and at most 1024.',
    )
    mm_process_config: str | None = declare(
        _IMAGES,
        JsonObject(),
        None,
        'The sizes that images are scaled to, as {"image": {"min_pixels": N, "max_pixels": N}}. '
        "Default: those of the model's image processor.",
    )

    device: Literal["cpu", "cuda"] = declare(
        _DEVICE,
        Choice(("auto", "cpu", "cuda")),
        "auto",
        "auto uses a GPU of compute capability 9.0 or later if there is one, and otherwise the "
        "CPU.",
    )
    base_gpu_id: int = declare(
        _DEVICE,
        Integer(0),
        0,
        "The index of the visible GPU to use, or of the first one if there are several ranks.",
    )

    tp_size: int = declare(
        _LAYOUT,
        _RANKS,
        1,
        "Tensor parallelism: the number of ranks that each hold a shard of every layer.",
        "tensor_parallel_size",
    )
    pp_size: int = declare(
        _LAYOUT,
        _RANKS,
        1,
        "Pipeline parallelism: the number of stages that each hold some of the layers.",
        "pipeline_parallel_size",
    )
    ep_size: int = declare(
        _LAYOUT,
        _RANKS,
        1,
        "Expert parallelism: the --tp-size ranks form this many groups, each with different "
        "experts.",
        "ep",
        "expert_parallel_size",
    )
    dp_size: int = declare(
        _LAYOUT,
        _RANKS,
        1,
        "Data parallelism: the number of DP ranks, each with its own requests and KV cache. They "
        "are whole replicas, unless --enable-dp-attention is set.",
        "data_parallel_size",
    )
    enable_dp_attention: bool = declare(
        _LAYOUT,
        Switch(),
        False,
        "Divide the --tp-size ranks into --dp-size groups. Each group runs attention for its own "
        "requests, and all share the MLPs and experts.",
    )
    attn_dp_size: int = declare(
        _LAYOUT, _RANKS, None, "The same as --dp-size with --enable-dp-attention."
    )
    enable_dp_lm_head: bool = declare(
        _LAYOUT,
        Switch(),
        False,
        "Always on with --enable-dp-attention: each DP rank has its own LM head.",
    )
    gpu_id_step: int = declare(
        _LAYOUT,
        Integer(0),
        1,
        "The distance between the GPU indices of consecutive ranks. 0 puts all ranks on one GPU, "
        "for tests.",
    )
    collective_backend: Literal["symmetric", "host", "nccl", "gloo"] | None = declare(
        _LAYOUT,
        Choice(("auto", "symmetric", "host", "nccl", "gloo")),
        "auto",
        "What carries the all-reduces. With symmetric (peer memory) or host (pinned memory), a "
        "small one takes a single launch, and NCCL carries the rest. On CPUs, auto is gloo. On "
        "GPUs, auto checks and times each at start-up. Answers are the same with each.",
    )
    disable_custom_all_reduce: bool = declare(
        _LAYOUT, Switch(), False, "Use NCCL for the all-reduce, without trying another way."
    )
    enable_flashinfer_allreduce_fusion: bool = declare(
        _LAYOUT,
        Switch(),
        False,
        "Always on with --tp-size, on any card: one kernel does the all-reduce's sum in a fixed "
        "order, the residual add and the norm.",
    )
    enable_mscclpp: bool = declare(
        _LAYOUT, Switch(), False, "Always on with --tp-size: a small all-reduce takes one exchange."
    )
    nnodes: int = declare(
        _LAYOUT, _RANKS, 1, "The number of machines that the ranks are spread over."
    )
    node_rank: int = declare(
        _LAYOUT,
        Integer(0, MAX_GPUS - 1),
        0,
        "The index of this machine among the --nnodes. Node 0 serves HTTP.",
    )
    dist_init_addr: str | None = declare(
        _LAYOUT,
        Address(),
        None,
        "The address and port on which node 0 waits for the other nodes.",
        "nccl_init_addr",
    )
    dist_timeout: float = declare(
        _LAYOUT,
        Seconds(),
        1800.0,
        "How long the nodes wait for each other at start-up, and a rank that has loaded its "
        "weights for the others.",
    )

    disaggregation_mode: Literal["null", "prefill", "decode"] = declare(
        _DISAGG,
        Choice(("null", "prefill", "decode")),
        "null",
        "Makes this the prefill server or the decode server of a pair behind sglang-router. With "
        "null, one server does both.",
    )
    disaggregation_bootstrap_port: int = declare(
        _DISAGG,
        Integer(1, 65535),
        8998,
        "The port on which a prefill server listens for decode servers.",
    )
    disaggregation_transfer_backend: str | None = declare(
        _DISAGG, Text(), None, "Always nixl: the KV cache moves between servers through NIXL."
    )
    disaggregation_allowed_hosts: tuple[str, ...] | None = declare(
        _DISAGG,
        Texts(),
        None,
        "The prefill servers that a decode server may connect to, as names, addresses or networks. "
        "Default: its own machine.",
    )
    disaggregation_timeout: float = declare(
        _DISAGG,
        Seconds(),
        300.0,
        "How long a decode server waits for the prefill server to compute a prompt.",
    )

    kv_cache_dtype: Literal["float32", "bf16", "fp8_e4m3"] = declare(
        _MEMORY,
        Choice(
            ("auto", "bf16", "fp8_e4m3"),
            {"bfloat16": "bf16", "fp8": "fp8_e4m3", "fp8_ds_mla": "fp8_e4m3"},
        ),
        "auto",
        "The data type of the KV cache; auto follows --dtype.",
    )
    mem_fraction_static: float = declare(
        _MEMORY,
        Share(),
        None,
        "The share of free memory for the weights and the KV cache. Default: on a GPU, all that "
        "the largest step does not need, and the cache gets half as much if the GPU shares the "
        "host's memory; on a CPU, the weights and up to 4 GiB of cache.",
    )
    max_total_tokens: int = declare(
        _MEMORY,
        Integer(PAGE_TOKENS),
        None,
        "The capacity of the KV cache in tokens. Recurrent state counts against it too. Default: "
        "what memory allows.",
    )
    context_length: int = declare(
        _MEMORY,
        Integer(2),
        None,
        "The most tokens in a request, prompt and output together. Default: the model's limit, "
        "or the cache's capacity if that is less.",
    )
    max_running_requests: int = declare(
        _MEMORY,
        Integer(1, 65536),
        None,
        "The most requests that run at once; the rest wait. Default: 256 on a GPU, 128 on a CPU.",
    )
    max_queued_requests: int = declare(
        _MEMORY,
        Integer(0, 2**63 - 1),
        32768,
        "An HTTP request that finds this many waiting gets a 503 with Retry-After.",
    )
    page_size: int = declare(
        _MEMORY, Integer(), PAGE_TOKENS, f"Tokens in a cache page. Always {PAGE_TOKENS}."
    )
    disable_radix_cache: bool = declare(
        _MEMORY,
        Switch(),
        False,
        "Turn the prefix cache off, so that every prompt is computed in full.",
    )

    enable_hierarchical_cache: bool = declare(
        _TIERS,
        Switch(),
        False,
        "Keep prefixes in host memory when the device's cache is full. It is on by default with a "
        "GPU that has memory of its own, and changes no answer.",
    )
    hicache_size: float = declare(
        _TIERS,
        Amount(),
        None,
        "The host memory for each rank, in GB; 0 turns the host cache off. It is taken only as "
        "needed. Default: half of the available memory, times this server's share of the "
        "machine's GPUs, divided among its ranks.",
    )
    hicache_ratio: float = declare(
        _TIERS,
        Amount(),
        None,
        "The host cache's capacity as a multiple of the device's. A --hicache-size above 0 "
        "overrides it.",
    )
    hicache_storage_backend: str | None = declare(
        _TIERS,
        Text(),
        None,
        "file also keeps prefixes on disk, where they outlive a restart. The files hold the "
        "prompts' tokens, and only your user can read them.",
    )
    hicache_storage_dir: str | None = declare(
        _TIERS,
        Text(),
        None,
        "The folder of the disk cache. Default: SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR, or "
        "~/.cache/redline/kv.",
    )
    hicache_storage_size: float = declare(
        _TIERS,
        Amount(),
        None,
        "The most that the disk cache holds for all of this machine's ranks, in GB. Default: 100.",
    )

    schedule_policy: Literal["sjf", "fcfs", "lpm", "lof", "random"] = declare(
        _SCHEDULING,
        Choice(
            ("sjf", "fcfs", "lpm", "lof", "random", "priority"),
            dict.fromkeys(("shortest-prefill-first", "hrrn"), "sjf")
            | dict.fromkeys(("dfs-weight", "routing-key"), "lpm"),
        ),
        "sjf",
        "Which prompt goes first: the one with the fewest tokens left to compute (sjf), the oldest "
        "(fcfs), the one with the longest cached prefix (lpm), the one that may write most (lof), "
        "or any (random). None lets a request starve. priority is fcfs with "
        "--enable-priority-scheduling.",
    )
    enable_priority_scheduling: bool = declare(
        _SCHEDULING,
        Switch(),
        False,
        "Serve requests with a higher priority first, whatever --schedule-policy says.",
    )
    schedule_low_priority_values_first: bool = declare(
        _SCHEDULING, Switch(), False, "A lower value of priority is more urgent, as in vLLM."
    )
    priority_scheduling_preemption_threshold: int = declare(
        _SCHEDULING,
        Integer(0),
        10,
        "A request that finds no room preempts a running one whose priority is lower by more than "
        "this.",
    )
    chunked_prefill_size: int = declare(
        _SCHEDULING,
        Integer(special=-1),
        None,
        f"The most prompt tokens in a step, a multiple of {PAGE_TOKENS}; -1 leaves the limit to "
        "--max-prefill-tokens. Steps take fewer where more would hold up other requests. Default: "
        "8192 on a GPU, 256 on a CPU.",
    )
    max_prefill_tokens: int = declare(
        _SCHEDULING,
        Integer(PAGE_TOKENS),
        None,
        "An upper limit on --chunked-prefill-size. Default: 16384, or --chunked-prefill-size if "
        "that is larger.",
    )
    disable_overlap_schedule: bool = declare(
        _SCHEDULING, Switch(), False, "Plan each step only after the one before has finished."
    )
    enable_mixed_chunk: bool = declare(
        _SCHEDULING,
        Switch(),
        True,
        "Always on: running requests keep decoding in steps that also prefill prompts.",
    )
    enable_deterministic_inference: bool = declare(
        _SCHEDULING,
        Switch(),
        True,
        "On unless --oea-baseline is set: a request gets the same tokens and logprobs in any "
        "batch.",
    )
    random_seed: int | None = declare(
        _SCHEDULING,
        Integer(0, 2**63 - 1),
        None,
        "Seeds dummy weights, and the choice of a seed for each request that gives none.",
    )

    speculative_algorithm: Literal["NEXTN", "NGRAM"] | None = declare(
        _SPECULATION,
        Choice(
            ("NEXTN", "NGRAM", "NONE"),
            {"eagle": "NEXTN", "dspark": "NEXTN"} | {name.lower(): name for name in DRAFT_MODELS},
        ),
        None,
        "Speculative decoding, which changes no answer. NGRAM drafts the tokens that followed the "
        "same words earlier in the request. NEXTN (or EAGLE) does that after a long repeat, and "
        "drafts with the checkpoint's MTP head elsewhere. NONE turns it off. Default: NEXTN if the "
        "head can be loaded without shortening the context, and otherwise NGRAM. DSPARK is "
        "NEXTN too; a checkpoint whose head is DSpark's drafter uses it only when asked.",
    )
    speculative_num_steps: int = declare(
        _SPECULATION,
        Integer(1, MAX_DRAFTS),
        None,
        "The most draft tokens for a request in a step. Fewer are drafted where more would not be "
        "faster. Default: 8.",
    )
    speculative_num_draft_tokens: int = declare(
        _SPECULATION,
        Integer(2),
        None,
        "The most tokens verified for a request in a step, which is --speculative-num-steps plus "
        "one. Give either flag; if both are given, that one holds.",
    )

    sampling_defaults: Literal["model", "openai"] = declare(
        _DEFAULTS,
        Choice(("model", "openai")),
        "model",
        "With model, chat and /v1/messages take their default temperature, top_p, top_k, min_p and "
        "repetition_penalty from the checkpoint's generation_config.json. openai ignores it.",
    )
    preferred_sampling_params: str | None = declare(
        _DEFAULTS,
        JsonObject(),
        None,
        "Sampling parameters for requests that leave them out, on every route. They override "
        "generation_config.json.",
    )
    default_chat_template_kwargs: str | None = declare(
        _DEFAULTS,
        JsonObject(),
        None,
        "Chat template variables for requests that leave them out, such as enable_thinking or "
        "reasoning_effort. SGLANG_DEFAULT_THINKING sets the first, and on DeepSeek-V4 "
        "SGLANG_DSV4_REASONING_EFFORT sets the second.",
    )

    tool_call_parser: str | None = declare(
        _REPLIES,
        Choice(
            ("auto", "glm47", "qwen3_coder", "qwen", "deepseekv4", "granite", "llama3"),
            dict.fromkeys(("glm", "glm45"), "glm47")
            | dict.fromkeys(("qwen25", "hermes", "qwen3_json"), "qwen")
            | dict.fromkeys(("llama3_json", "llama4_json"), "llama3")
            # Qwen3 writes JSON and Qwen3.5 XML, so `qwen3` leaves the choice to the template.
            | {"qwen3_xml": "qwen3_coder", "deepseek_v4": "deepseekv4", "qwen3": "auto"},
        ),
        None,
        "The syntax of the model's tool calls. vLLM's hermes, qwen3_xml, deepseek_v4 and "
        "llama3_json work too. Default: the one that its chat template shows.",
    )
    reasoning_parser: str | None = declare(
        _REPLIES,
        Choice(
            ("auto", "think"),
            dict.fromkeys(("glm45", "glm47", "qwen3", "qwen3-thinking"), "think")
            | dict.fromkeys(("deepseek-r1", "deepseek-v3", "deepseek-v4"), "think"),
        ),
        None,
        "think separates the model's reasoning from the content of its reply. SGLang's and "
        "vLLM's glm45, qwen3, deepseek-r1 and deepseek-v4 mean the same. Default: on if the chat "
        "template has reasoning marks.",
    )
    constrained_json_whitespace_pattern: str | None = declare(
        _REPLIES,
        Text(),
        None,
        "A regular expression for the whitespace between JSON's tokens in structured output. "
        "Default: up to 20 characters of it.",
    )
    constrained_json_disable_any_whitespace: bool = declare(
        _REPLIES, Switch(), False, "Allow no whitespace between JSON's tokens in structured output."
    )

    oea_baseline: int = declare(
        _EXPERTS,
        Integer(0),
        0,
        "Opportunistic Expert Activation; 0 is off. A decode step runs only the experts that are "
        "among the top N of some token in the batch. This is faster, but gives up exactness: a "
        "request's output then depends on its batch.",
    )
    enable_fused_moe_sum_all_reduce: bool = declare(
        _EXPERTS,
        Switch(),
        True,
        "Always on: the weighted sum of a MoE layer's experts is fused with the next norm.",
    )

    cuda_graph_max_bs: int = declare(
        _GRAPHS,
        Integer(),
        None,
        "The largest decode batch that runs as a CUDA graph. Default: --max-running-requests.",
        "cuda_graph_max_bs_decode",
    )
    disable_cuda_graph: bool = declare(
        _GRAPHS, Switch(), False, "Use no CUDA graphs.", "disable_decode_cuda_graph"
    )
    disable_piecewise_cuda_graph: bool = declare(
        _GRAPHS,
        Switch(),
        False,
        "Use CUDA graphs only for steps that prefill nothing.",
        "disable_prefill_cuda_graph",
    )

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
        "Logs a line for each request, with its id, status, tokens and times, and never its text.",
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


TABLE: Mapping[str, Declaration] = {
    entry.name: entry.metadata["declaration"] for entry in fields(Settings) if entry.metadata
}
