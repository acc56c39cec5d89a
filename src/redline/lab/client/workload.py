"""The traffic of one benchmark run, and the `redline bench` command that would repeat it."""

import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from redline.lab.client.target import Target
from redline.lab.io.redaction import redact
from redline.spec.errors import SettingError
from redline.spec.settings.declaration import flag

_RANDOM = ("random_input_len", "random_output_len", "random_range_ratio", "tokenize_prompt")
_FILE = (
    "dataset_path",
    "sharegpt_output_len",
    "sharegpt_context_len",
    "prompt_suffix",
    "apply_chat_template",
)
_SHARED_PREFIX = (
    "gsp_num_groups",
    "gsp_prompts_per_group",
    "gsp_system_prompt_len",
    "gsp_question_len",
    "gsp_output_len",
    "gsp_range_ratio",
    "gsp_ordered",
    "gsp_send_routing_key",
    "tokenize_prompt",
)
_AGENTIC = (
    "dataset_path",
    "agentic_length_scale",
    "agentic_wait_scale",
    "agentic_max_context",
    "agentic_max_wait",
    "tokenize_prompt",
)
# For each dataset, these are the fields of `Workload` that it reads and some other dataset ignores.
DATASETS: dict[str, tuple[str, ...]] = {
    "random": _RANDOM,
    "random-ids": _RANDOM,
    "multi-turn": _RANDOM,
    "generated-shared-prefix": _SHARED_PREFIX,
    "agentic": _AGENTIC,
    "sharegpt": _FILE,
    "custom": _FILE,
    "openai": _FILE,
}

MAX_STREAMS = 60_000  # one client has about so many ports for one server address
MAX_PROCESSES = 256
MAX_REQUESTS = 1_000_000
_MAX_LENGTH = 2**24
_MAX_TOKENS = 2**30
_RANGES: dict[str, tuple[float, float]] = {
    "num_prompts": (1, MAX_REQUESTS),
    "max_concurrency": (1, MAX_STREAMS),
    "request_rate": (1e-4, 1e9),
    "num_turns": (1, 1000),
    "seed": (0, 2**53),
    "random_input_len": (1, _MAX_LENGTH),
    "random_output_len": (1, _MAX_LENGTH),
    "random_range_ratio": (0, 1),
    "gsp_num_groups": (1, MAX_REQUESTS),
    "gsp_prompts_per_group": (1, MAX_REQUESTS),
    "gsp_system_prompt_len": (1, _MAX_LENGTH),
    "gsp_question_len": (1, _MAX_LENGTH),
    "gsp_output_len": (1, _MAX_LENGTH),
    "gsp_range_ratio": (0, 1),
    "sharegpt_output_len": (1, _MAX_LENGTH),
    "sharegpt_context_len": (2, _MAX_LENGTH),
    "agentic_length_scale": (0.001, 10),
    "agentic_wait_scale": (0, 1000),
    "agentic_max_context": (2, _MAX_LENGTH),
    "agentic_max_wait": (0, 10**6),
    "duration": (0.1, 10**6),
    "lora_zipf_alpha": (1, 1000),
    "warmup_requests": (0, 10_000),
    "request_timeout": (0.001, 1e6),
}
_LATENCIES = ("ttft", "tpot", "e2el")
_WAVES, _FEWEST_PROMPTS, _ARRIVAL_SECONDS = 4, 16, 30
DEFAULT_AGENTS, _AGENT_SECONDS = 8, 120


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The validated settings of one run. Each field is the flag of the same name.

    The record stores them, so that `redline compare` can send the same traffic again.
    """

    dataset_name: str = "random"
    num_prompts: int | None = None  # counts conversations; `conversations` gives the default
    max_concurrency: int | None = None
    request_rate: float | None = None  # arrivals a second; None sends without pauses
    num_turns: int | None = None  # `turns` gives the default
    duration: float | None = None  # `seconds` gives the default
    seed: int = 1  # fixes the lengths, the order and the arrival times

    random_input_len: int = 1024
    random_output_len: int = 1024
    random_range_ratio: float = 1.0
    tokenize_prompt: bool = False

    gsp_num_groups: int = 64
    gsp_prompts_per_group: int = 16
    gsp_system_prompt_len: int = 2048
    gsp_question_len: int = 128
    gsp_output_len: int = 256
    gsp_range_ratio: float = 1.0
    gsp_ordered: bool = False
    gsp_send_routing_key: bool = False

    agentic_length_scale: float = 1.0
    agentic_wait_scale: float = 1.0
    agentic_max_context: int | None = None
    agentic_max_wait: float = 300.0  # seconds

    dataset_path: str | None = None
    sharegpt_output_len: int | None = None
    sharegpt_context_len: int | None = None
    prompt_suffix: str = ""
    apply_chat_template: bool = False

    disable_stream: bool = False
    disable_ignore_eos: bool = False
    return_logprob: bool = False
    return_routed_experts: bool = False
    extra_request_body: dict[str, Any] = field(default_factory=dict)
    lora_name: tuple[str, ...] = ()
    lora_request_distribution: str = "uniform"
    lora_zipf_alpha: float = 1.5

    warmup_requests: int | None = None  # None means one for each stream, up to 32
    flush_cache: bool = False
    request_timeout: float | None = None  # seconds
    goodput: dict[str, float] = field(default_factory=dict)  # latency limits in milliseconds

    def __post_init__(self) -> None:
        if self.dataset_name not in DATASETS:
            raise SettingError(
                f"--dataset-name {self.dataset_name} is not supported; "
                f"use one of {', '.join(DATASETS)}"
            )
        check_ranges(self, _RANGES)
        for name, limit in self.goodput.items():
            if name not in _LATENCIES or not 0 < limit < math.inf:
                raise SettingError(
                    f"--goodput takes {', '.join(_LATENCIES)} with a limit in milliseconds, "
                    f"like ttft:500, not {name}:{limit:g}"
                )
        if self.disable_stream and self.goodput.keys() - {"e2el"}:
            raise SettingError("with --disable-stream, --goodput can only limit e2el")
        if self.from_file and not self.dataset_path:
            raise SettingError(
                f"--dataset-name {self.dataset_name} needs --dataset-path; nothing is downloaded"
            )
        requests = self.conversations * self.turns
        if requests > MAX_REQUESTS or requests * sum(self.longest) > _MAX_TOKENS:
            raise SettingError(
                f"a run may hold {MAX_REQUESTS:,} requests and {_MAX_TOKENS:,} tokens; "
                "lower --num-prompts or the lengths"
            )

    @property
    def from_file(self) -> bool:
        """Whether the prompts are a file's text. A trace has none."""
        return DATASETS[self.dataset_name] is _FILE

    @property
    def agentic(self) -> bool:
        return DATASETS[self.dataset_name] is _AGENTIC

    @property
    def seconds(self) -> float | None:
        """For how long turns are sent. Drawn agents never finish, so they need some limit."""
        endless = self.agentic and not (self.dataset_path or self.num_turns)
        return self.duration or (_AGENT_SECONDS if endless else None)

    @property
    def shares_prefixes(self) -> bool:
        return DATASETS[self.dataset_name] is _SHARED_PREFIX

    @property
    def turns(self) -> int:
        return self.num_turns or (4 if self.dataset_name == "multi-turn" else 1)

    @property
    def conversations(self) -> int:
        if self.num_prompts:
            return self.num_prompts
        if self.shares_prefixes:
            return self.gsp_num_groups * self.gsp_prompts_per_group
        if self.request_rate and self.seconds:  # a Poisson process seldom brings more than these
            expected = self.request_rate * self.seconds
            return math.ceil(expected + 4 * math.sqrt(expected) + 4)
        if self.agentic and not self.request_rate:
            return self.max_concurrency or DEFAULT_AGENTS
        if self.request_rate:
            return max(
                _FEWEST_PROMPTS, min(math.ceil(self.request_rate * _ARRIVAL_SECONDS), 10_000)
            )
        return max(_FEWEST_PROMPTS, _WAVES * (self.max_concurrency or 0))

    @property
    def streams(self) -> int:
        """The most requests that can be in flight."""
        return min(self.max_concurrency or self.conversations, self.conversations)

    @property
    def longest(self) -> tuple[int, int]:
        """The most prompt tokens and output tokens of a first turn, or 0 where they are open."""
        if self.from_file:
            return 0, self.sharegpt_output_len or 0
        if self.agentic:
            return 0, 0
        if self.shares_prefixes:
            return self.gsp_system_prompt_len + self.gsp_question_len, self.gsp_output_len
        return self.random_input_len, self.random_output_len

    def reads(self, name: str) -> bool:
        """Whether the field of this name has any effect on this workload."""
        if name in ("lora_request_distribution", "lora_zipf_alpha"):
            skewed = self.lora_request_distribution == "skewed"
            return bool(self.lora_name) and (skewed or name == "lora_request_distribution")
        particular = any(name in names for names in DATASETS.values())
        return name in DATASETS[self.dataset_name] or not particular

    def describe(self) -> dict[str, Any]:
        """The fields in effect, for a record. The seed is left out, since it has its own key."""
        values = asdict(self) | {"num_prompts": self.conversations, "duration": self.seconds}
        if not self.agentic:
            values["num_turns"] = self.turns
        if not self.seconds:  # stored records lack this key, and must still count as repeats
            del values["duration"]
        return redact({k: v for k, v in values.items() if self.reads(k) and k != "seed"})


def check_ranges(values: object, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Raises for the first attribute outside its range, under its flag's name. None passes."""
    for name, (low, high) in ranges.items():
        if (value := getattr(values, name)) is not None and not low <= value <= high:
            raise SettingError(f"{flag(name)} must be from {low:,} to {high:,}, not {value}")


def bench_command(target: Target, workload: Workload, **options: object) -> str:
    """Returns the shell command for this run, without secrets. `options` adds more flags."""
    defaults = asdict(Workload())
    always = ("dataset_name", "random_input_len", "random_output_len")
    values: dict[str, Any] = {"base_url": target.base_url}
    for name in ("backend", "model", "served_model_name", "tokenizer", "gpu"):
        values[name] = getattr(target, name)
    for name, value in (asdict(workload) | {"num_prompts": workload.conversations}).items():
        if workload.reads(name) and (name in always or value != defaults[name]):
            values[name] = value
    words = ["redline", "bench"]
    for name, value in redact(values | options, target.secrets).items():
        if value is not None:
            words += [flag(name), *_arguments(name, value)]
    return shlex.join(words)


def _arguments(name: str, value: Any) -> list[str]:
    if name == "goodput":
        return [f"{latency}:{limit:g}" for latency, limit in value.items()]
    if isinstance(value, dict):
        return [json.dumps(value)]
    if isinstance(value, list):
        return value
    return [] if value is True else [str(value)]
