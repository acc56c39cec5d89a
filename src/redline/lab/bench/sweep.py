"""Expands the user's flags into a list of runs, and picks the sizes that the flags leave open."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

from redline.lab.client.progress import Progress, Report, ignore_progress
from redline.lab.client.target import Target
from redline.lab.client.workload import DEFAULT_AGENTS, Workload
from redline.spec.errors import SettingError

_MAX_RUNS = 256
_FAST_TOKEN_SECONDS = 1 / 80
_LENGTHS = {True: (1024, 256), False: (128, 32)}  # prompt and output, keyed by "is fast"
_CONCURRENCIES = {True: (1, 8, 64, 256), False: (1, 4, 16)}
_RUN_SECONDS = 3
# A run with --duration gets so many times the prompts that the probe's speed would need. A file's
# replies are taken to have so many tokens.
_SPARE_PROMPTS, _SHORT_REPLY = 2, 64
# Those prompts are made beforehand, so their total length is limited. A shorter prompt still counts
# as `_LEAST_TOKENS`.
_MOST_TOKENS, _LEAST_TOKENS = 2**27, 1024


@dataclass(frozen=True)
class SweepRequest:
    """The workload flags as the user gave them. A list of loads makes several runs."""

    given: dict[str, Any] = field(default_factory=dict)  # fields of a `Workload`
    concurrencies: tuple[int, ...] = ()
    rates: tuple[float | None, ...] = ()
    prompt_counts: tuple[int, ...] = ()  # one value for all runs, or one for each run

    def workloads(self) -> list[Workload]:
        """Returns one workload for each load, with the usual defaults. Raises if one is invalid."""
        runs = max(len(self.concurrencies), 1) * max(len(self.rates), 1)
        if runs > _MAX_RUNS:
            raise SettingError(f"a sweep may hold {_MAX_RUNS} runs, not {runs}")
        counts = self.prompt_counts or (None,)
        if len(counts) not in (1, runs):
            raise SettingError(f"--num-prompts has {len(counts)} values for {runs} runs")
        points = itertools.product(self.concurrencies or (None,), self.rates or (None,))
        return [
            Workload(**self.given, max_concurrency=limit, request_rate=rate, num_prompts=count)
            for (limit, rate), count in zip(points, itertools.cycle(counts), strict=False)
        ]


def plan_sweep(
    target: Target, request: SweepRequest, report: Report = ignore_progress
) -> list[Workload]:
    """Returns the runs to make. If lengths or loads are open, it times one request first."""
    workloads = request.workloads()
    first = workloads[0]
    if first.agentic:
        return _plan_agents(request, report)
    open_lengths = (
        not {"dataset_name", "random_input_len", "random_output_len"} & request.given.keys()
    )
    open_load = not (
        request.concurrencies or request.rates or request.prompt_counts or first.shares_prefixes
    )
    # Without a rate, only the server's speed tells how many prompts will last for --duration.
    open_count = first.duration and not (request.prompt_counts or any(request.rates))
    if not (open_lengths or open_load or open_count):
        return workloads

    from redline.lab.bench.speed_probe import probe_speed

    token_seconds, facts = probe_speed(target, first, report)
    fast = token_seconds <= _FAST_TOKEN_SECONDS
    picked = []
    if open_lengths:
        prompt, output = _LENGTHS[fast]
        while facts.context and (prompt + output) * first.turns >= facts.context and output > 1:
            prompt, output = prompt // 2, output // 2
        given = request.given | {"random_input_len": prompt, "random_output_len": output}
        request = replace(request, given=given)
        picked.append(f"--random-input-len {prompt} --random-output-len {output}")
    if open_load:
        most = facts.capacity or 64
        limits = tuple(sorted({min(limit, most) for limit in _CONCURRENCIES[fast]}))
        request = replace(request, concurrencies=limits)
        picked.append(f"--max-concurrency {','.join(map(str, limits))}")
    workloads, counts = request.workloads(), []
    if open_count and first.duration and all(each.max_concurrency for each in workloads):
        seconds = token_seconds * (workloads[0].longest[1] or _SHORT_REPLY) * first.turns
        waves = math.ceil(_SPARE_PROMPTS * first.duration / seconds) + 1
        tokens = max(sum(workloads[0].longest), _LEAST_TOKENS) * first.turns
        slots = [each.max_concurrency or 1 for each in workloads]
        counts = [max(min(waves * count, _MOST_TOKENS // tokens), count) for count in slots]
    elif open_load and first.longest[1]:
        seconds = token_seconds * workloads[0].longest[1] * first.turns
        waves = 2 ** math.ceil(math.log2(min(max(_RUN_SECONDS / seconds, 4), 64)))
        counts = [max(waves * (each.max_concurrency or 1), 8) for each in workloads]
    if counts:
        workloads = replace(request, prompt_counts=tuple(counts)).workloads()
        picked.append(f"--num-prompts {','.join(map(str, counts))}")
    _report_picks(picked, report)
    return workloads


def _plan_agents(request: SweepRequest, report: Report) -> list[Workload]:
    """A Mooncake trace is replayed whole. Other conversations go to a few agents at once."""
    from redline.lab.bench.agents.scripts import open_traces
    from redline.lab.bench.agents.trace_file import trace_paths

    first, picked = request.workloads()[0], []
    file = open_traces(first) if first.dataset_path else None
    if file and file.is_log:
        if not request.prompt_counts:
            request = replace(request, prompt_counts=(len(file.traces),))
            picked.append(f"--num-prompts {len(file.traces)}")
    elif not (request.concurrencies or request.rates or request.prompt_counts):
        known = len(file.traces) * len(trace_paths(first.dataset_path or "")) if file else math.inf
        request = replace(request, concurrencies=(int(min(known, DEFAULT_AGENTS)),))
        picked.append(f"--max-concurrency {request.concurrencies[0]}")
    if first.seconds and not first.duration:
        picked.append(f"--duration {first.seconds:g}")
    _report_picks(picked, report)
    return request.workloads()


def _report_picks(flags: list[str], report: Report) -> None:
    if flags:
        report(Progress("connecting", note=f"Picked {' '.join(flags)}."))
