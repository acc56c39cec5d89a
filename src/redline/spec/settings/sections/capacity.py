"""The settings of memory, of the cache's tiers, and of the scheduler that shares them out."""

from dataclasses import dataclass
from typing import Literal

from redline.spec.settings.declaration import declare
from redline.spec.settings.kinds import (
    Amount,
    Choice,
    Integer,
    Share,
    Switch,
    Text,
)
from redline.spec.step import PAGE_TOKENS

_MEMORY, _SCHEDULING = "Memory and capacity", "Scheduling"
_TIERS = "The cache in host memory and on disk"


@dataclass(frozen=True, kw_only=True)
class CapacitySettings:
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
