"""The flags that describe a benchmark's traffic, under bench_serving's names."""

import argparse
import dataclasses
import math
import re
from collections.abc import Callable, Iterable
from itertools import filterfalse
from pathlib import Path
from typing import Any

from redline.cli.values import json_body, listed, seconds, user_path
from redline.lab.bench.sweep import SweepRequest
from redline.lab.client.target import BACKENDS, Target
from redline.lab.client.workload import DATASETS, MAX_PROCESSES, Workload, check_ranges
from redline.lab.io.tables import print_note
from redline.spec.cost.cards import parse_card
from redline.spec.errors import SettingError
from redline.spec.settings.declaration import flag

DEFAULT_RECORDS = Path("redline-runs.jsonl")
_SWEPT = ("max_concurrency", "request_rate", "num_prompts")
# These flags of bench_serving are accepted but do nothing here. Each entry says whether the flag
# takes a value, and why it has no effect.
_INERT = {
    "gsp_fast_prepare": (False, "prompts are always made quickly"),
    "pd_separated": (False, "a router's workers are found without it"),
    "print_requests": (False, "--output-details stores every reply"),
    "random_image_count": (False, "there is no image dataset"),
    **dict.fromkeys(
        ("image_count", "image_resolution", "image_format", "image_content"),
        (True, "there is no image dataset"),
    ),
    "use_trace_timestamps": (False, "--dataset-name agentic keeps a trace's times"),
    **dict.fromkeys(
        ("mooncake_slowdown_factor", "mooncake_num_rounds", "mooncake_workload"),
        (True, "--dataset-name agentic replays Mooncake's traces, with flags of its own"),
    ),
}


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    _add_client(parser.add_argument_group("client").add_argument)
    _add_load(parser.add_argument_group("load (a list, like 1,8,64, makes a sweep)").add_argument)
    _add_prompts(parser)
    _add_requests(parser.add_argument_group("requests").add_argument)
    for name, (valued, _) in _INERT.items():
        form: dict[str, Any] = {} if valued else {"action": "store_true", "default": None}
        parser.add_argument(flag(name), help=argparse.SUPPRESS, **form)


def add_server_flags(add: Callable[..., Any]) -> None:
    add("--model", metavar="NAME", help="default: the first of /v1/models")
    keys = "never stored; OPENAI_API_KEY and API_KEY are read too"
    add("--header", nargs="+", action="extend", metavar="NAME=VALUE", help=keys)


def add_launch_flags(add: Callable[..., Any]) -> None:
    add("--port", type=int, metavar="N", help="where launched servers listen, if they do not say")
    ready = "for a launched server to be ready (default: 30m)"
    add("--launch-timeout", type=seconds, metavar="SECONDS", help=ready)
    add("--server-log", type=user_path, metavar="FILE", help="launched servers append their output")
    add("--disable-tqdm", action="store_true", default=None, help="show no progress")


def add_records_flags(add: Callable[..., Any], default: Path | None = None) -> None:
    output = f"each run is appended to it (default: {DEFAULT_RECORDS})"
    add("--output-file", "-o", type=user_path, default=default, metavar="FILE", help=output)
    add("--tag", help="stored with each run")


def note_unused(args: argparse.Namespace, names: Iterable[str], why: str) -> None:
    """Tells the user that each of these flags, if it was given, has no effect."""
    for name in names:
        if getattr(args, name) is not None:
            print_note(f"{flag(name)} has no effect{why}.")


def read_target(args: argparse.Namespace, url: str) -> Target:
    headers = {}
    for header in args.header or ():
        if not (match := re.fullmatch(r"([^=:]+)[=:](.*)", header, re.DOTALL)):
            raise SettingError("--header takes NAME=VALUE")
        headers[match[1]] = match[2]
    if args.gpu:
        parse_card(args.gpu)
    return Target(
        url.strip(),
        args.backend,
        args.model,
        args.served_model_name,
        args.tokenizer,
        args.gpu,
        headers,
    )


def read_request(args: argparse.Namespace) -> SweepRequest:
    """Returns the workload flags. Raises for any bad value, before a server is contacted."""
    names = [field.name for field in dataclasses.fields(Workload) if field.name not in _SWEPT]
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    if "goodput" in given:
        given["goodput"] = dict(pair for pairs in given["goodput"] for pair in pairs)
    if "lora_name" in given:
        given["lora_name"] = tuple(given["lora_name"])
    if "dataset_name" not in given:
        if any(name.startswith("agentic_") for name in given):
            given["dataset_name"] = "agentic"
        elif given.get("dataset_path"):
            given["dataset_name"] = "sharegpt"
        elif any(name.startswith("gsp_") for name in given):
            given["dataset_name"] = "generated-shared-prefix"
    check_ranges(args, {"salt": (0, 2**53), "processes": (1, MAX_PROCESSES)})
    request = SweepRequest(
        given, args.max_concurrency or (), args.request_rate or (), args.num_prompts or ()
    )
    workload = request.workloads()[0]
    for name, (_, why) in _INERT.items():
        note_unused(args, [name], f": {why}")
    for name in filterfalse(workload.reads, given):
        dataset = f" on the {workload.dataset_name} dataset"
        note_unused(args, [name], " with these LoRA flags" if "lora" in name else dataset)
    return request


def _add_client(add: Callable[..., Any]) -> None:
    add("--backend", metavar="NAME", help=f"{', '.join(BACKENDS)} (default: one that works)")
    add_server_flags(add)
    add("--served-model-name", metavar="NAME", help="the name to send, if it is not --model")
    add(
        "--tokenizer",
        metavar="NAME",
        help="a folder or hub name (default: the server's if it is here; none is needed)",
    )
    add(
        "--gpu",
        metavar="CARD",
        help="for the floor: a name, or GB/s,BF16_TFLOPS,FP8_TFLOPS (default: ask NVML)",
    )
    add(
        "--processes", type=int, metavar="N", help="that send requests (default: as many as needed)"
    )


def _add_load(add: Callable[..., Any]) -> None:
    add(
        "--max-concurrency",
        type=listed(int),
        metavar="N",
        help="the most requests in flight, or agents",
    )
    add(
        "--request-rate",
        type=listed(_rate),
        metavar="R",
        help="Poisson arrivals a second (default: inf)",
    )
    add(
        "--num-prompts",
        type=listed(int),
        metavar="N",
        help="default: 4 for each slot, or 30 s of arrivals, and at least 16",
    )
    add(
        "--duration",
        type=seconds,
        metavar="SECONDS",
        help="send nothing after this time, like 90 or 10m (default: none; 120 for drawn agents)",
    )
    _add_field(add, "warmup_requests", "default: one for each slot, up to 32")
    _add_field(add, "flush_cache", "after the warm-up")
    add("--request-timeout", type=seconds, metavar="SECONDS", help="fail a slower request")
    add(
        "--goodput",
        nargs="+",
        action="extend",
        type=listed(_limit, "ttft:500"),
        metavar="NAME:MS",
        help="latency limits on ttft, tpot and e2el, like ttft:500 tpot:50",
    )


def _add_prompts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompts").add_argument
    add("--dataset-name", metavar="NAME", help=f"{', '.join(DATASETS)} (default: random)")
    add(
        "--num-turns",
        "--gsp-num-turns",
        type=int,
        metavar="N",
        help="in each conversation (default: 1; 4 for multi-turn)",
    )
    _add_field(add, "seed", "of lengths, order and arrival times")
    add(
        "--salt",
        type=int,
        metavar="N",
        help="of the words (default: new for each run, so that no cache holds them)",
    )

    add = parser.add_argument_group("random and multi-turn prompts").add_argument
    _add_field(add, "random_input_len", "tokens in each prompt or turn")
    _add_field(add, "random_output_len", "tokens in each reply")
    _add_field(
        add, "random_range_ratio", "lengths are drawn from this share of their value, up to it"
    )
    _add_field(add, "tokenize_prompt", "send token ids, not text")

    add = parser.add_argument_group("generated-shared-prefix prompts").add_argument
    _add_field(add, "gsp_num_groups", "distinct prefixes")
    _add_field(add, "gsp_prompts_per_group", "prompts with each prefix")
    _add_field(add, "gsp_system_prompt_len", "tokens in a prefix")
    _add_field(add, "gsp_question_len", "tokens after it")
    _add_field(add, "gsp_output_len", "tokens in each reply")
    _add_field(add, "gsp_range_ratio", "as --random-range-ratio")
    _add_field(add, "gsp_ordered", "send each group's prompts together")
    _add_field(add, "gsp_send_routing_key", "name the group in X-SMG-Routing-Key")

    add = parser.add_argument_group("agentic conversations").add_argument
    _add_field(add, "agentic_length_scale", "multiplies every length")
    _add_field(add, "agentic_wait_scale", "multiplies every wait, and a log's timestamps")
    _add_field(
        add,
        "agentic_max_context",
        "tokens in a turn with its reply (default and limit: 90%% of the server's context)",
    )
    _add_field(add, "agentic_max_wait", "seconds between two turns")

    add = parser.add_argument_group("prompts from a file").add_argument
    add(
        "--dataset-path",
        metavar="FILE",
        help="ShareGPT's JSON, or JSON Lines; for agentic, a WEKA or Mooncake trace, or a folder",
    )
    _add_field(add, "sharegpt_output_len", "default: the length of the file's reply")
    _add_field(add, "sharegpt_context_len", "leave out longer rows")
    add("--prompt-suffix", metavar="TEXT", help="added to each prompt")
    _add_field(add, "apply_chat_template", "render messages here, for a back end without chat")


def _add_requests(add: Callable[..., Any]) -> None:
    _add_field(add, "disable_stream", "measure whole replies only")
    _add_field(add, "disable_ignore_eos", "let replies stop early")
    _add_field(add, "return_logprob", "ask for logprobs")
    _add_field(add, "return_routed_experts", "ask for the routed experts")
    add("--extra-request-body", type=json_body, metavar="JSON", help="added to each request")
    add("--lora-name", nargs="*", metavar="NAME", help="adapters to spread the requests over")
    add("--lora-request-distribution", choices=["uniform", "distinct", "skewed"])
    _add_field(
        add,
        "lora_zipf_alpha",
        "when skewed, each adapter gets this many times the next one's requests",
    )


def _add_field(add: Callable[..., Any], name: str, text: str) -> None:
    """Adds a `Workload` field as a flag. Its default is None, to show whether it was given."""
    default = getattr(Workload, name)
    if isinstance(default, bool):
        add(flag(name), action="store_true", default=None, help=text)
    elif default is None:
        add(flag(name), type=int, metavar="N", help=text)
    else:
        metavar = "N" if isinstance(default, int) else "X"
        add(flag(name), type=type(default), metavar=metavar, help=f"{text} (default: {default:g})")


def _rate(text: str) -> float | None:
    return None if float(text) == math.inf else float(text)


def _limit(text: str) -> tuple[str, float]:
    name, limit = re.split("[:=]", text.lower())
    return "e2el" if name == "e2e" else name, float(limit.removesuffix("ms"))
