"""The table of settings. The flags, the docs page and `/server_info` all come from it."""

import difflib
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from redline.spec.errors import SettingError
from redline.spec.parallel import MAX_GPUS
from redline.spec.settings.foreign import ALIASES, FLAGS, VARIABLE_PREFIX, foreign
from redline.spec.settings.kinds import (
    Address,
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
)
from redline.spec.step import MAX_DRAFTS, PAGE_TOKENS

Source = Literal["default", "user", "derived", "limited", "ignored"]

_HIDDEN = "[hidden]"
# SGLang's algorithms that need a second model.
DRAFT_MODELS = ("EAGLE3", "STANDALONE", "DFLASH")


@dataclass(frozen=True)
class Declaration:
    section: str
    kind: Kind
    default: Any  # None: unset, or derived as `help` says
    help: str
    aliases: tuple[str, ...]


@dataclass(frozen=True)
class Origin:
    requested: Any  # None where the user gave nothing
    source: Source
    reason: str = ""


def _declare(section: str, kind: Kind, default: object, help: str, *aliases: str) -> Any:
    declaration = Declaration(section, kind, default, help, aliases)
    return field(repr=not isinstance(kind, Secrets), metadata={"declaration": declaration})


_MODEL, _DEVICE, _MEMORY = "Model", "Device", "Memory and capacity"
_SCHEDULING, _EXPERTS, _GRAPHS, _SERVER = "Scheduling", "Experts", "CUDA graphs", "Server"
_SPECULATION, _REPLIES = "Speculation", "Tool calls, reasoning and structured output"
_DEFAULTS = "Defaults for requests"
_LAYOUT, _SPLIT, _RANKS = "Several devices", "Prefill and decode apart", Integer(1, MAX_GPUS)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The values in effect. `resolve` makes them."""

    model_path: str = _declare(
        _MODEL,
        Text(),
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "A Hugging Face name or a folder.",
        "model",
    )
    revision: str | None = _declare(
        _MODEL, Text(), None, "The branch, tag or commit of a Hugging Face model."
    )
    tokenizer_path: str = _declare(
        _MODEL, Text(), None, "A Hugging Face name or a folder. Default: the model."
    )
    skip_tokenizer_init: bool = _declare(
        _MODEL, Switch(), False, "Load no tokenizer: requests and replies hold token ids only."
    )
    chat_template: str | None = _declare(
        _MODEL,
        Text(),
        None,
        "A Jinja file to use in place of the model's chat template.",
        "hf_chat_template_name",
    )
    dtype: Literal["bfloat16", "float32"] = _declare(
        _MODEL,
        Choice(("auto", "bfloat16", "float32"), {"bf16": "bfloat16", "float": "float32"}),
        "auto",
        "The type of activations; auto is bfloat16. float32 is the reference mode, on the CPU.",
    )
    quantization: str | None = _declare(
        _MODEL,
        Choice(("fp8", "modelopt_fp4", "nvfp4", "modelopt", "compressed-tensors")),
        None,
        "Checked against the checkpoint, which decides. With dummy weights, it sets their format.",
    )
    dense_format: Literal["stored", "fp8"] = _declare(
        _MODEL,
        Choice(("stored", "fp8")),
        "stored",
        "fp8 rounds unquantized attention, MLPs, shared experts and the head to block FP8 as they "
        "load. It halves their bytes, and changes the answers a little.",
    )
    load_format: Literal["safetensors", "dummy"] = _declare(
        _MODEL,
        Choice(("auto", "safetensors", "dummy")),
        "auto",
        "dummy makes random weights from the config files alone.",
    )
    json_model_override_args: str = _declare(
        _MODEL, JsonObject(), "{}", "Keys that replace those of the model's config.json."
    )
    trust_remote_code: bool = _declare(
        _MODEL, Switch(), False, "No effect: a checkpoint's code is never run."
    )

    device: Literal["cpu", "cuda"] = _declare(
        _DEVICE,
        Choice(("auto", "cpu", "cuda")),
        "auto",
        "auto takes a GPU of compute capability 9.0 or later, or else the CPU.",
    )
    base_gpu_id: int = _declare(
        _DEVICE, Integer(0), 0, "Which of the visible GPUs to use, or the first of several."
    )

    tp_size: int = _declare(
        _LAYOUT, _RANKS, 1, "Ranks that each hold a slice of every layer.", "tensor_parallel_size"
    )
    pp_size: int = _declare(
        _LAYOUT, _RANKS, 1, "Stages that each hold some of the layers.", "pipeline_parallel_size"
    )
    ep_size: int = _declare(
        _LAYOUT,
        _RANKS,
        1,
        "Groups of the --tp-size ranks that each hold different experts.",
        "ep",
        "expert_parallel_size",
    )
    dp_size: int = _declare(
        _LAYOUT,
        _RANKS,
        1,
        "Caches, each with its own requests: replicas, unless --enable-dp-attention is set.",
        "data_parallel_size",
    )
    enable_dp_attention: bool = _declare(
        _LAYOUT,
        Switch(),
        False,
        "--dp-size divides the --tp-size ranks into groups that share only MLPs and experts.",
    )
    attn_dp_size: int = _declare(
        _LAYOUT, _RANKS, None, "--dp-size and --enable-dp-attention in one."
    )
    enable_dp_lm_head: bool = _declare(
        _LAYOUT, Switch(), False, "Always on with --enable-dp-attention: each group has a head."
    )
    gpu_id_step: int = _declare(
        _LAYOUT, Integer(0), 1, "From one rank's GPU to the next's. 0 puts all on one, to test."
    )
    collective_backend: Literal["symmetric", "nccl", "gloo"] | None = _declare(
        _LAYOUT,
        Choice(("auto", "symmetric", "nccl", "gloo")),
        "auto",
        "What carries the ranks' exchanges. auto is gloo on CPUs; on GPUs, a probe at start-up "
        "takes the quicker of symmetric memory and NCCL. The bits are the same with each.",
    )
    disable_custom_all_reduce: bool = _declare(
        _LAYOUT, Switch(), False, "Do not try symmetric memory."
    )
    enable_flashinfer_allreduce_fusion: bool = _declare(
        _LAYOUT,
        Switch(),
        False,
        "Always on with --tp-size, on any card: one kernel adds the ranks' parts in a fixed "
        "order, adds the residual and takes the norm.",
    )
    enable_mscclpp: bool = _declare(
        _LAYOUT, Switch(), False, "Always on with --tp-size: a small sum takes one exchange."
    )
    nnodes: int = _declare(_LAYOUT, _RANKS, 1, "Machines that the ranks are spread over.")
    node_rank: int = _declare(
        _LAYOUT, Integer(0, MAX_GPUS - 1), 0, "Which of those this is. Node 0 serves HTTP."
    )
    dist_init_addr: str | None = _declare(
        _LAYOUT, Address(), None, "Where node 0 waits for the others.", "nccl_init_addr"
    )
    dist_timeout: float = _declare(
        _LAYOUT, Seconds(), 1800.0, "How long the nodes wait for each other at start-up."
    )

    disaggregation_mode: Literal["null", "prefill", "decode"] = _declare(
        _SPLIT,
        Choice(("null", "prefill", "decode")),
        "null",
        "Which half of a pair this is, behind sglang-router.",
    )
    disaggregation_bootstrap_port: int = _declare(
        _SPLIT, Integer(1, 65535), 8998, "Where a prefill server listens for decode servers."
    )
    disaggregation_transfer_backend: str | None = _declare(
        _SPLIT, Text(), None, "Always nixl, which is what moves the caches."
    )
    disaggregation_allowed_hosts: tuple[str, ...] | None = _declare(
        _SPLIT,
        Texts(),
        None,
        "The prefill servers that a decode server may connect to, as names, addresses or networks. "
        "Default: its own machine.",
    )
    disaggregation_timeout: float = _declare(
        _SPLIT,
        Seconds(),
        300.0,
        "How long a decode server waits for a prompt to be computed, and how long a prefill server "
        "keeps a claim on it.",
    )

    kv_cache_dtype: Literal["float32", "bf16", "fp8_e4m3"] = _declare(
        _MEMORY,
        Choice(("auto", "bf16", "fp8_e4m3"), {"bfloat16": "bf16", "fp8": "fp8_e4m3"}),
        "auto",
        "The type of cached keys and values; auto follows --dtype.",
    )
    mem_fraction_static: float = _declare(
        _MEMORY,
        Share(),
        None,
        "The share of free memory for weights and cache. Default: on a GPU, what the largest "
        "step leaves, or half of that for the cache if the GPU shares the host's memory; on a CPU, "
        "the weights and up to 4 GiB of cache.",
    )
    max_total_tokens: int = _declare(
        _MEMORY,
        Integer(PAGE_TOKENS),
        None,
        "The cache's capacity, recurrent state included. Default: what memory allows.",
    )
    context_length: int = _declare(
        _MEMORY,
        Integer(2),
        None,
        "The most tokens in a request, prompt and output together. Default: the model's limit, "
        "or the cache's capacity if that is less.",
    )
    max_running_requests: int = _declare(
        _MEMORY,
        Integer(1, 65536),
        None,
        "Requests served at once; the rest wait. Default: 256 on a GPU, 128 on a CPU.",
    )
    max_queued_requests: int = _declare(
        _MEMORY,
        Integer(0, 2**63 - 1),
        32768,
        "An HTTP request that finds this many waiting gets a 503 with Retry-After.",
    )
    page_size: int = _declare(
        _MEMORY, Integer(), PAGE_TOKENS, f"Tokens in a cache page. Always {PAGE_TOKENS}."
    )
    disable_radix_cache: bool = _declare(
        _MEMORY, Switch(), False, "Reuse no prefixes between requests."
    )

    chunked_prefill_size: int = _declare(
        _SCHEDULING,
        Integer(special=-1),
        None,
        f"The most prompt tokens in a step, a multiple of {PAGE_TOKENS}; -1 leaves the limit to "
        "--max-prefill-tokens. Default: 8192 on a GPU, 256 on a CPU.",
    )
    max_prefill_tokens: int = _declare(
        _SCHEDULING,
        Integer(PAGE_TOKENS),
        None,
        "A ceiling on --chunked-prefill-size. Default: 16384, or the chunk if that is larger.",
    )
    disable_overlap_schedule: bool = _declare(
        _SCHEDULING, Switch(), False, "Plan each step only after the one before has finished."
    )
    enable_mixed_chunk: bool = _declare(
        _SCHEDULING, Switch(), True, "Always on: decoding goes on in steps that hold prompts."
    )
    enable_deterministic_inference: bool = _declare(
        _SCHEDULING,
        Switch(),
        True,
        "On unless --oea-baseline is set: a request's bits do not depend on its batch.",
    )
    random_seed: int | None = _declare(
        _SCHEDULING,
        Integer(0, 2**63 - 1),
        None,
        "Seeds dummy weights, and the seeds drawn for requests that give none.",
    )

    speculative_algorithm: Literal["NEXTN", "NGRAM"] | None = _declare(
        _SPECULATION,
        Choice(
            ("NEXTN", "NGRAM"), {"eagle": "NEXTN"} | {name.lower(): name for name in DRAFT_MODELS}
        ),
        None,
        "Drafts tokens and verifies them in one step, which changes no bit. NEXTN (or EAGLE) uses "
        "the checkpoint's MTP head; NGRAM repeats what followed the same words earlier in the "
        "request.",
    )
    speculative_num_steps: int = _declare(
        _SPECULATION,
        Integer(1, MAX_DRAFTS),
        None,
        "The most drafts for a request in a step; fewer are made where they do not pay. "
        "Default: 3 for NEXTN, 8 for NGRAM.",
    )
    speculative_num_draft_tokens: int = _declare(
        _SPECULATION,
        Integer(2),
        None,
        "The most tokens verified for a request in a step: one more than --speculative-num-steps, "
        "which it sets unless that is given.",
    )

    sampling_defaults: Literal["model", "openai"] = _declare(
        _DEFAULTS,
        Choice(("model", "openai")),
        "model",
        "With model, chat and /v1/messages take their default temperature, top_p, top_k, min_p and "
        "repetition_penalty from the checkpoint's generation_config.json. openai ignores it.",
    )
    preferred_sampling_params: str | None = _declare(
        _DEFAULTS,
        JsonObject(),
        None,
        "Sampling parameters for requests that leave them out, on every route. They override "
        "generation_config.json.",
    )
    default_chat_template_kwargs: str | None = _declare(
        _DEFAULTS,
        JsonObject(),
        None,
        "Chat template variables for requests that leave them out, such as enable_thinking or "
        "reasoning_effort. SGLANG_DEFAULT_THINKING sets the first, and on DeepSeek-V4 "
        "SGLANG_DSV4_REASONING_EFFORT sets the second.",
    )

    tool_call_parser: str | None = _declare(
        _REPLIES,
        Choice(
            ("auto", "glm47", "qwen3_coder", "qwen", "deepseekv4", "granite", "llama3"),
            {"glm": "glm47", "glm45": "glm47", "qwen25": "qwen", "hermes": "qwen"},
        ),
        None,
        "The syntax of the model's tool calls. Default: the one that its chat template shows.",
    )
    reasoning_parser: str | None = _declare(
        _REPLIES,
        Choice(
            ("auto", "think"),
            dict.fromkeys(
                ("glm45", "qwen3", "qwen3-thinking", "deepseek-r1", "deepseek-v3", "deepseek-v4"),
                "think",
            ),
        ),
        None,
        "think takes reasoning out of the content, and SGLang's glm45, qwen3, deepseek-r1 and "
        "deepseek-v4 mean the same. Default: on if the chat template has reasoning marks.",
    )
    constrained_json_whitespace_pattern: str | None = _declare(
        _REPLIES,
        Text(),
        None,
        "A regular expression for the whitespace between JSON's tokens in structured output. "
        "Default: up to 20 characters of it.",
    )
    constrained_json_disable_any_whitespace: bool = _declare(
        _REPLIES, Switch(), False, "Allow no whitespace between JSON's tokens in structured output."
    )

    oea_baseline: int = _declare(
        _EXPERTS,
        Integer(0),
        0,
        "Opportunistic Expert Activation; 0 is off. A step without prompt tokens runs only the "
        "experts that are among some token's N best. Faster, but it gives up exactness: a "
        "request's output then depends on its batch.",
    )
    enable_fused_moe_sum_all_reduce: bool = _declare(
        _EXPERTS,
        Switch(),
        True,
        "Always on: the experts' weighted sum is fused with the next norm.",
    )

    cuda_graph_max_bs: int = _declare(
        _GRAPHS,
        Integer(),
        None,
        "The largest decode batch that runs as a graph. Default: --max-running-requests.",
        "cuda_graph_max_bs_decode",
    )
    disable_cuda_graph: bool = _declare(
        _GRAPHS, Switch(), False, "Run no step as a graph.", "disable_decode_cuda_graph"
    )
    disable_piecewise_cuda_graph: bool = _declare(
        _GRAPHS,
        Switch(),
        False,
        "Run no step that holds prompt tokens as a graph.",
        "disable_prefill_cuda_graph",
    )

    host: str = _declare(_SERVER, Text(), "127.0.0.1", "The address to listen on.")
    port: int = _declare(_SERVER, Integer(0, 65535), 30000, "The port to listen on.")
    api_key: tuple[str, ...] | None = _declare(
        _SERVER,
        Secrets(),
        None,
        "The key that every route but the health checks needs. Repeat the flag to give each caller "
        "its own: callers with different keys share no cached prefix, and cannot abort each "
        "other's requests.",
    )
    allowed_origins: tuple[str, ...] | None = _declare(
        _SERVER,
        Texts(
            r"\*|[A-Za-z][\w+.-]*://[^/*\s]+/?", "origins such as https://chat.example.com, or *"
        ),
        None,
        "The web pages that may call the server from a browser, such as https://chat.example.com, "
        "or * for all. Default: none.",
    )
    allowed_hosts: tuple[str, ...] | None = _declare(
        _SERVER,
        Texts(r"\*|(\*\.)?[\w.-]+(:\d+)?", "host names such as llm.example.com or *.example.com"),
        None,
        "More names under which a server without --api-key may be reached, such as a reverse "
        "proxy's llm.example.com; *.example.com and * work too. This machine's own names and all "
        "IP addresses always work.",
    )
    public_metrics: bool = _declare(
        _SERVER, Switch(), False, "Serve /metrics without the key, as SGLang does."
    )
    served_model_name: str = _declare(
        _SERVER, Text(), None, "The name that clients see. Default: --model-path."
    )
    stream_interval: int = _declare(_SERVER, Integer(), 1, "Tokens in each streamed event.")
    incremental_streaming_output: bool = _declare(
        _SERVER,
        Switch(),
        False,
        "/generate streams only what is new, not all output so far.",
        "stream_output",
    )
    enable_cache_report: bool = _declare(
        _SERVER, Switch(), False, "Report cached prompt tokens in the usage of /v1 replies."
    )
    enable_metrics: bool = _declare(_SERVER, Switch(), True, "Always on: /metrics is served.")
    log_level: str = _declare(
        _SERVER,
        Choice(("debug", "info", "warning", "error", "critical"), {"warn": "warning"}),
        "info",
        "The least severe messages to log.",
    )
    decode_log_interval: int = _declare(
        _SERVER, Integer(), 40, "Decode steps between two log lines."
    )
    watchdog_timeout: float = _declare(
        _SERVER, Seconds(), 300.0, "Exit with status 1 if requests wait this long and no step ends."
    )
    drain_timeout: int = _declare(
        _SERVER,
        Integer(0),
        60,
        "Seconds that accepted requests get to finish after SIGTERM. Ctrl-C or a second signal "
        "ends them at once.",
    )
    profile_dir: str | None = _declare(
        _SERVER,
        Text(),
        None,
        "The only folder under which /start_profile writes. Default: SGLANG_TORCH_PROFILER_DIR, or "
        "~/.cache/redline/profiles.",
    )

    # Of every setting, and of those of SGLang's other flags and variables that were given.
    origins: Mapping[str, Origin] = field(repr=False)

    def shown(self, name: str) -> Any:
        """The value in effect, unless it is a secret."""
        if name in TABLE:
            return shown(name, getattr(self, name))
        return self.origins[name].requested if self.origins[name].source == "user" else None

    def derived(self, name: str, value: Any, reason: str) -> "Settings":
        """With a value for a setting that `resolve` had to leave open."""
        if value is None or getattr(self, name) is not None:
            return self
        origin = Origin(self.origins[name].requested, "derived", reason)
        return replace(self, **{name: value}, origins={**self.origins, name: origin})

    def probed(self, name: str, value: Any, reason: str) -> "Settings":
        """With what was found out at start-up, which overrules a request."""
        asked = self.origins[name].requested
        source: Source = (
            "user" if asked == value else "derived" if asked in (None, "auto") else "limited"
        )
        origins = {**self.origins, name: Origin(asked, source, reason)}
        return replace(self, **{name: value}, origins=origins)

    def explain(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "value": self.shown(name),
                "requested": origin.requested,
                "source": origin.source,
                "reason": origin.reason,
            }
            for name, origin in self.origins.items()
        }

    def differences(self) -> list[str]:
        """One line for each setting that was limited or has no effect."""
        lines = []
        for name, origin in self.origins.items():
            if origin.source == "ignored":
                asked = "" if origin.requested is True else f" {origin.requested}"
                asked = asked if asked.isprintable() else ascii(asked)[1:-1]
                lines.append(f"{flag(name)}{asked} has no effect: {origin.reason}")
            elif origin.source == "limited":
                asked = "" if origin.requested is None else f", not {origin.requested}"
                lines.append(f"{flag(name)} is {getattr(self, name)}{asked}: {origin.reason}")
        return lines


TABLE: Mapping[str, Declaration] = {
    entry.name: entry.metadata["declaration"] for entry in fields(Settings) if entry.metadata
}
# Every spelling of a setting, or of another of SGLang's flags, and its main name.
NAMES: Mapping[str, str] = {
    **{alias: name for name, entry in TABLE.items() for alias in (name, *entry.aliases)},
    **{name: name for name in FLAGS},
    **ALIASES,
}


def flag(name: str) -> str:
    return name if name.startswith(VARIABLE_PREFIX) else "--" + name.replace("_", "-")


def shown(name: str, value: Any) -> Any:
    secret = name in TABLE and isinstance(TABLE[name].kind, Secrets)
    return _HIDDEN if secret and value is not None else value


def nearest_name(unknown: str) -> str | None:
    return next(iter(difflib.get_close_matches(unknown, NAMES, n=1, cutoff=0.7)), None)


def validate(requested: Mapping[str, object]) -> dict[str, Any]:
    """The requested values under their main names. None counts as not given."""
    checked: dict[str, Any] = {}
    for alias, value in requested.items():
        name = NAMES.get(alias, alias)
        if name not in TABLE and not foreign(name):
            nearest = nearest_name(alias)
            hint = f"; did you mean {nearest}?" if nearest else ""
            raise SettingError(f"unknown setting {alias!r}{hint}")
        if value is None:
            continue
        value = _checked(name, value)
        if checked.setdefault(name, value) != value:
            first, second = shown(name, checked[name]), shown(name, value)
            raise SettingError(f"{flag(name)} is given twice: {first!r} and {second!r}")
    return checked


def _checked(name: str, value: object) -> object:
    if entry := foreign(name):
        if entry.takes == "nothing" and not isinstance(value, bool):
            raise SettingError(f"{flag(name)} must be True or False")
        if entry.stops and not entry.holds(value):
            other = f" other than {entry.in_effect}" if entry.in_effect else ""
            raise SettingError(f"{flag(name)}{other} is not supported: {entry.reason}")
        if isinstance(value, list | tuple):
            return " ".join(map(str, value))
        return value if isinstance(value, bool) else str(value)
    try:
        return TABLE[name].kind.check(value)
    except ValueError as wanted:
        given = reprlib.repr(shown(name, value))
        raise SettingError(f"{flag(name)} must be {wanted}, not {given}") from None
