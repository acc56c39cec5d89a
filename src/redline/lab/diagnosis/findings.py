"""Finds crashes, queueing and other problems in a parsed log, and gives each a remedy."""

from collections.abc import Iterator
from typing import NamedTuple

from redline.lab.explain.explanation import Finding, findings_of
from redline.lab.explain.from_log import explain_start
from redline.lab.io.tables import counted, figure
from redline.lab.logs.reader import LogReader
from redline.lab.logs.start import Start
from redline.lab.logs.traffic import FULL, TIERS, median
from redline.spec.settings.declaration import flag

_OFTEN = 0.1  # a problem counts once it shows in this share of the decode lines
_AMPLE_GB = 16  # with more free memory, a start did not stop for lack of it
_LOW_ACCEPT_LENGTH = 1.3
_LOW_ACCEPT_RATE = 0.25
_FEWEST_LINES = 3


class _Flags(NamedTuple):
    """The flags that a remedy names, as one engine spells them."""

    running: str
    memory: str
    fp8_cache: str
    drafts: str
    chunk: str
    context: str


_SGLANG = _Flags(
    "--max-running-requests",
    "--mem-fraction-static",
    "--kv-cache-dtype fp8_e4m3",
    "--speculative-num-steps or --speculative-num-draft-tokens",
    "--chunked-prefill-size",
    "--context-length",
)
_VLLM = _Flags(
    "--max-num-seqs",
    "--gpu-memory-utilization",
    "--kv-cache-dtype fp8",
    "num_speculative_tokens",
    "--max-num-batched-tokens",
    "--max-model-len",
)


def find_in_log(log: LogReader) -> list[Finding]:
    """Returns the findings, crashes first. One that several starts share is reported once."""
    latest: dict[tuple[str, str | None], tuple[Finding, list[int]]] = {}
    for start in log.starts:
        flags = _VLLM if start.engine == "vllm" else _SGLANG
        is_explained = start.arguments and start.engine != "vllm"
        settings = findings_of(explain_start(log.name, start)) if is_explained else []
        lowered = ("limited", "max_running_requests") in {(f.code, f.setting) for f in settings}
        traffic = _traffic(start, flags, lowered)
        found = [*_endings(log, start, flags), *traffic, *_graphs(start), *settings]
        for finding in found:
            _, numbers = latest.get(key := (finding.code, finding.setting), (finding, []))
            latest[key] = finding, [*numbers, start.number]
    findings = []
    for finding, numbers in latest.values():
        if log.start.number > 1:
            earlier = f" and {len(numbers) - 1} earlier" * (len(numbers) > 1)
            finding = finding._replace(message=f"Start {numbers[-1]}{earlier}: {finding.message}")
        findings.append(finding)
    if log.damage:
        findings.append(Finding("damaged-file", f"In this file, {log.damage}.", "Copy it again."))
    return sorted(findings, key=lambda finding: finding.code not in ("crash", "never-ready"))


def crash_of(start: Start) -> tuple[int, str] | None:
    """Returns the line and cause of a start's crash, if it had one.

    An exception also counts as a crash if start-up got no further after it.
    """
    if start.crash:
        return start.crash.line, start.crash.text
    if start.error and not (start.has_served or start.stopped or start.limits):
        return start.error.line, start.error.text
    return None


def over_ranks(each: int | None, ranks: int) -> str:
    """Formats the whole server's limit, given that of each DP rank."""
    if not each:
        return "-"
    return f"{each:,}" if ranks == 1 else f"{each * ranks:,} ({ranks} ranks of {each:,})"


def _endings(log: LogReader, start: Start, flags: _Flags) -> Iterator[Finding]:
    if crash := crash_of(start):
        line, cause = crash
        when = "crashed" if start.has_served else "failed to start"
        yield Finding(
            "crash", f"The server {when} at line {line:,}: {cause}", _crash_remedy(cause, flags)
        )
    elif start.never_ready:
        stage, free = start.facts.get("stage"), start.facts.get("free_gb")
        message = "The server never became ready: "
        message += "it was stopped" if start.stopped else "its log ends"
        message += f" in {stage or 'start-up'}" + (f", with {free:g} GB free" if free else "")
        remedy = "If it is not still starting, look in the kernel's log for the OOM killer."
        if free and free > _AMPLE_GB:
            remedy = "The GPU had room. If it is not still starting, see where `py-spy dump` stops."
        elif stage in ("graph capture", "warm-up"):
            remedy += f" To leave this stage more memory, lower {flags.memory} or {flags.running}."
        yield Finding("never-ready", f"{message}.", remedy)
    elif start is not log.start and not start.stopped:
        yield Finding(
            "restart",
            "The server was started again, and had logged neither a stop nor a crash.",
            "If nobody killed it, look in the kernel's log for the OOM killer or an NVIDIA Xid.",
        )
    if start.error and (not crash or start.error.text != crash[1]):
        yield Finding(
            "exceptions",
            f"The server outlived {counted(start.errors, 'exception')}; the last, at line "
            f"{start.error.line:,}: {start.error.text}",
            "Read the traceback above that line, and find the request that came just before it.",
        )


def _crash_remedy(cause: str, flags: _Flags) -> str:
    text = cause.lower()
    if "killed" in text or "status=9/" in text or "code -9" in text:
        return "Check the kernel's log for the OOM killer, and leave the host more memory."
    if "kv cache is needed" in text or "stored in kv cache" in text or "cache blocks" in text:
        return f"Lower {flags.context}, use {flags.fp8_cache}, raise {flags.memory}, or add GPUs."
    if "less than desired gpu memory" in text:
        return f"Stop the other programs on the GPU, or lower {flags.memory}."
    if "out of memory" in text or "outofmemory" in text:
        return f"Leave a step more room: lower {flags.memory} or {flags.chunk}."
    if "not enough memory" in text or "does not fit" in text:
        return "See what fits with `redline plan`."
    if "watchdog" in text or "nccl" in text:
        return "A rank hung or died: read the other ranks' last lines, and test the GPUs' links."
    if "illegal" in text or "device-side assert" in text:
        return "A kernel failed. Rerun with CUDA_LAUNCH_BLOCKING=1 and no graphs to name it."
    return "Read the lines above it; the first error is the cause, and the rest follow from it."


def _traffic(start: Start, flags: _Flags, lowered: bool) -> Iterator[Finding]:
    """`lowered` says that `explain` finds the limit on running requests lower than was asked."""
    traffic, lines = start.traffic, start.traffic.decode_lines
    more_cache = f"Raise {flags.memory}"
    if "fp8" not in str(start.arguments.get("kv_cache_dtype")):
        more_cache += f", use {flags.fp8_cache}"
    if traffic.retractions:
        yield Finding(
            "retractions",
            f"The cache filled {counted(traffic.retractions, 'time')}, and "
            f"{counted(traffic.retracted_requests, 'request')} had to be computed again.",
            f"{more_cache}, or lower {flags.running}.",
        )
    if (again := traffic.tier_totals["recomputed"]) > _OFTEN * traffic.prompt_tokens > 0:
        yield _recomputation(start, again, more_cache)
    if traffic.full_lines > _OFTEN * lines:
        yield Finding(
            "cache-pressure",
            f"The cache was at least {FULL:.0%} full in {traffic.full_lines:,} of {lines:,} lines.",
            f"{more_cache}, or add GPUs.",
        )
    if traffic.full_state_lines > _OFTEN * lines:
        yield Finding(
            "state-pressure",
            f"The state slots were at least {FULL:.0%} taken in {traffic.full_state_lines:,} of "
            f"{lines:,} lines.",
            "Raise --max-mamba-cache-size or --mamba-full-memory-ratio.",
        )
    if traffic.queued_lines > _OFTEN * lines:
        yield _queueing(start, flags, more_cache, lowered)
    elif not lines and traffic.queued_prefill_lines > max(_OFTEN * traffic.prefill_lines, 2):
        rate = median(traffic.input_rates.items())
        yield Finding(
            "queueing",
            f"Requests waited in {traffic.queued_prefill_lines:,} of {traffic.prefill_lines:,} "
            f"prefill lines, up to {traffic.peak_queue:,} at once"
            + (f", while it read {figure(rate)} input tok/s." if rate else "."),
            f"Check {flags.running}, raise {flags.chunk}, or add prefill servers.",
        )
    length, rate = traffic.accept_length, traffic.accept_rate
    # Redline drafts fewer tokens when few are accepted, so low acceptance costs it no speed.
    if length and traffic.accept_lines >= _FEWEST_LINES and start.engine != "redline":
        if length < _LOW_ACCEPT_LENGTH:
            message = f"Speculation gave only {length:.2f} tokens a step."
            yield Finding("low-acceptance", message, "Compare the speed with speculation off.")
        elif rate is not None and rate < _LOW_ACCEPT_RATE:
            message = (
                f"Only {rate:.0%} of the drafts were accepted, for {length:.2f} tokens a step."
            )
            yield Finding("low-acceptance", message, f"Draft fewer: lower {flags.drafts}.")


def _recomputation(start: Start, tokens: int, more_cache: str) -> Finding:
    """The remedy is more room in the lowest tier, if that is where the tokens were lost."""
    traffic = start.traffic
    if not any(traffic.tier_totals[f"{tier}-evicted"] for tier in TIERS):
        remedy = "Nothing was evicted. Look for prompts that change an earlier turn's text."
        remedy = f"{more_cache}." if traffic.retractions else remedy
    elif traffic.peak_disk_tokens:
        remedy = "Raise --hicache-storage-size or --hicache-size."
    elif traffic.peak_host_tokens:
        remedy = "Raise --hicache-size, or add a disk with --hicache-storage-backend file."
    else:
        remedy = "Keep evicted pages in host memory: set --hicache-size."
    message = (
        f"{tokens:,} tokens were computed again, and the prefill lines show "
        f"{traffic.prompt_tokens:,} in all."
    )
    return Finding("recomputation", message, remedy)


def _queueing(start: Start, flags: _Flags, more_cache: str, lowered: bool) -> Finding:
    traffic, limit = start.traffic, start.running_limit
    message = (
        f"Requests waited in {traffic.queued_lines:,} of {traffic.decode_lines:,} lines, "
        f"up to {traffic.peak_queue:,} at once"
    )
    at_limit = sum(
        n for batch, n in traffic.queued_batches.items() if limit and batch >= 0.9 * limit
    )
    if 2 * at_limit >= traffic.queued_lines:
        remedy = f"Raise {flags.running}, if `redline plan` shows room for more."
        if lowered:
            remedy = f"That is not what {flags.running} asked for; `redline explain` says why."
        most = over_ranks(limit, start.dp_ranks)
        return Finding("queueing", f"{message}, with the batch at its limit of {most}.", remedy)
    if 2 * max(traffic.full_lines, traffic.full_state_lines) >= traffic.queued_lines:
        return Finding(
            "queueing", f"{message}, with the cache full.", f"{more_cache}, or add GPUs."
        )
    remedy = f"Check {flags.running}; if prompts are long, raise {flags.chunk}."
    return Finding("queueing", f"{message}.", remedy)


def _graphs(start: Start) -> Iterator[Finding]:
    traffic, arguments = start.traffic, start.arguments
    if start.facts.get("on_cpu") or arguments.get("device") == "cpu":
        return
    if start.facts.get("eager"):
        yield Finding("eager-steps", "Graphs are turned off.", "Leave out --enforce-eager.")
    if not traffic.eager_lines:
        return
    message = (
        f"{traffic.eager_lines:,} of {traffic.decode_lines:,} decode lines ran without a graph"
    )
    largest = max(traffic.eager_batches)
    names = "cuda_graph_max_bs_decode", "cuda_graph_max_bs"
    limit = max(start.buckets, default=None) or start.number_of(*names)
    name = "--cuda-graph-max-bs" + "-decode" * (names[0] in arguments)
    if off := [n for n in ("disable_cuda_graph", "disable_decode_cuda_graph") if arguments.get(n)]:
        remedy = f"Leave out {flag(off[0])}."
    elif limit and largest > limit:
        message += f": batches reached {largest:,}, and graphs stop at {limit:,}"
        remedy = f"Set {name} to at least {largest}."
    elif start.engine == "redline":
        remedy = (
            "Steps that also hold prompts need graphs: leave out --disable-piecewise-cuda-graph."
        )
    else:
        remedy = f"Check that graphs are on, and that {name} is at least {largest}."
    yield Finding("eager-steps", f"{message}.", remedy)
