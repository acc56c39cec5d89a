"""Runs one benchmark against one server."""

import secrets
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from redline import __version__
from redline.lab.bench.agents.contexts import read_contexts
from redline.lab.bench.agents.figures import agent_figures
from redline.lab.bench.floor_share import floor_figures
from redline.lab.bench.gpu_monitor import monitor_gpus
from redline.lab.bench.metrics import measure, request_details
from redline.lab.bench.profiling import Profile, profiled
from redline.lab.bench.run_warnings import BUSY_SHARE, Evidence, find_warnings
from redline.lab.bench.timeline import Timeline
from redline.lab.bench.traffic import Traffic, generate_traffic, generate_warmup
from redline.lab.client.control import Control
from redline.lab.client.handshake import Handshake, is_refusal, run_handshake
from redline.lab.client.load import Job, Outcome, Result
from redline.lab.client.progress import Progress, Report, ignore_progress
from redline.lab.client.senders import (
    choose_processes,
    repeating,
    run_here,
    run_in_processes,
    usable_cores,
)
from redline.lab.client.server_facts import ServerFacts, ask_server, read_server_info
from redline.lab.client.server_monitor import ServerActivity, ServerMonitor
from redline.lab.client.target import Target
from redline.lab.client.vocabulary import Vocabulary, find_vocabulary
from redline.lab.client.workload import Workload
from redline.lab.io.redaction import redact, redact_text
from redline.lab.records import GpuUse, RunRecord
from redline.spec.errors import SettingError

_GPU_SECONDS, _METRICS_SECONDS = 0.1, 0.5  # intervals between samples
_LEAST_BUSY_SECONDS = 1  # in a shorter run, the sender's CPU time is mostly for connecting


def new_salt() -> int:
    """Returns a random salt. It is never 0, which means "send a file's prompts unchanged"."""
    return 1 + secrets.randbelow(2**31 - 1)


def run_benchmark(
    target: Target,
    workload: Workload,
    *,
    salt: int | None = None,
    processes: int | None = None,
    tag: str | None = None,
    details: bool = False,
    profile: Profile | None = None,
    report: Report = ignore_progress,
) -> RunRecord:
    """Warms the server up, sends the workload, and returns the run's record.

    The same seed and salt give the same prompts. Another salt gives prompts of the same lengths
    that share no prefix with them, and by default each run gets a new salt. If a sender process
    saturates its core, the run is repeated with more processes, unless `processes` or `salt` is
    given.
    """
    count = choose_processes(workload.streams, processes)
    report(Progress("connecting"))
    with Control(target) as control:
        facts = ask_server(control)
        _refuse_too_long(workload, facts)
        vocabulary = find_vocabulary(target, facts)
        handshake = run_handshake(target, facts, workload, vocabulary, report)
        bench = _Bench(target, workload, control, facts, vocabulary, handshake, profile, report)
        while True:
            record, busy_share = bench.run(new_salt() if salt is None else salt, count, details)
            more = min(2 * count, usable_cores(), workload.streams)
            held_back = busy_share >= BUSY_SHARE and (record.duration or 0) >= _LEAST_BUSY_SECONDS
            if not held_back or more <= count or processes or salt is not None:
                return replace(record, tag=tag and redact_text(tag, target.secrets))
            count = more
            note = f"The client was the limit; running again in {count} processes."
            report(Progress("running", note=note))


@dataclass(frozen=True)
class _Bench:
    """One server and workload after the handshake, which can be run more than once."""

    target: Target
    workload: Workload
    control: Control
    facts: ServerFacts
    vocabulary: Vocabulary
    handshake: Handshake
    profile: Profile | None
    report: Report

    def run(self, salt: int, processes: int, details: bool) -> tuple[RunRecord, float]:
        """Returns the record, and the share of a core that the busiest sender used."""
        workload, handshake = self.workload, self.handshake
        self.report(Progress("preparing prompts"))
        traffic = generate_traffic(workload, handshake, self.vocabulary, salt, self.facts.context)
        self._warm_up(salt)
        flushed = self._flush() if workload.flush_cache else None
        job, earlier = self._start_conversations(traffic)
        started = datetime.now(UTC)
        results, activity, gpus = self._send(job, processes)

        self.report(Progress("summing up"))
        facts, timeline = self._facts_now(), self._timeline(results)
        figures = measure(timeline, workload.goodput, not workload.disable_stream)
        if figures.get("total_cached_tokens") is None:
            figures["total_cached_tokens"] = activity.cached_tokens
        if (cached := figures["total_cached_tokens"]) is not None and timeline.successes:
            figures["cache_hit_rate"] = cached / figures["total_input_tokens"]
        if workload.agentic:
            figures |= agent_figures(job, results, timeline, workload.goodput, earlier)
        record = RunRecord(
            run_id=uuid.uuid4().hex,
            started_at=started.isoformat(timespec="seconds"),
            salt=salt,
            cache_flushed=flushed,
            client_processes=processes,
            client_cpu_seconds=sum(result.cpu_seconds for result in results),
            **self._settings(facts),
            **figures,
            **_gpu_figures(gpus, figures["output_throughput"]),
            **floor_figures(timeline, self.target, facts, gpus),
            **(request_details(timeline) if details else {}),
        )
        if self.target.gpu and record.floor_share is None:
            note = "--gpu has no effect: a floor needs a streamed run and a known model's config."
            self.report(Progress("summing up", note=note))
        evidence = Evidence(
            self.target,
            workload,
            timeline,
            facts,
            activity,
            busy_share=max(result.cpu_seconds / result.seconds for result in results),
            lag=max(result.lag for result in results),
            shared_tokens=traffic.shared_tokens,
            overhead=handshake.overhead,
            eos_ignored="ignore_eos" not in handshake.request_format.refused,
            skipped=tuple(traffic.skipped),
            seconds=max(result.seconds for result in results),
        )
        return replace(record, warnings=find_warnings(record, evidence)), evidence.busy_share

    def _warm_up(self, salt: int) -> None:
        workload, request_format = self.workload, self.handshake.request_format
        warmup = generate_warmup(
            workload, self.handshake, self.vocabulary, salt, self.facts.context
        )
        if not warmup:
            return
        slots = min(workload.streams, len(warmup))
        job = Job(request_format, dict(enumerate(warmup)), slots, workload.request_timeout)
        result = run_here(job, lambda progress: self.report(progress._replace(stage="warming up")))
        self._check_accepted(result.outcomes)

    def _check_accepted(self, outcomes: list[Outcome]) -> None:
        if outcomes and all(map(is_refusal, outcomes)):
            problem = redact_text(outcomes[0].error or "", self.target.secrets)
            raise SettingError(f"{self.target.base_url} refuses this workload: {problem}")

    def _start_conversations(self, traffic: Traffic) -> tuple[Job, list[Outcome]]:
        """Returns the job to measure, and the turns of it that were sent before the clock."""
        workload = self.workload
        job = Job(
            self.handshake.request_format,
            dict(enumerate(traffic.conversations)),
            workload.max_concurrency and workload.streams,
            workload.request_timeout,
            workload.seconds,
            traffic.speller,
        )
        if not traffic.started:
            return job, []
        job, outcomes = read_contexts(job, traffic.started, self.facts.replicas, self.report)
        self._check_accepted(outcomes)
        return job, outcomes

    def _flush(self) -> bool:
        status = self.control.flush_cache()
        if status != 200:
            note = f"--flush-cache has no effect: the server gives {status or 'no answer'}."
            self.report(Progress("warming up", note=note))
        return status == 200

    def _send(self, job: Job, processes: int) -> tuple[list[Result], ServerActivity, list[GpuUse]]:
        server = ServerMonitor(self.control)
        with (
            profiled(self.target, self.profile, self.report),
            monitor_gpus(self.target.base_url, self.facts.settings.get("device")) as gpus,
        ):
            samplers = (
                repeating(server.sample, _METRICS_SECONDS),
                repeating(gpus.sample, _GPU_SECONDS),
            )
            results = run_in_processes(job, processes, self.report, samplers)
            return results, server.finish(), gpus.finish()

    def _timeline(self, results: list[Result]) -> Timeline:
        outcomes, hidden = [each for r in results for each in r.outcomes], self.target.secrets
        if not outcomes:
            raise SettingError("no turn was due before the run's end; raise --duration")
        for outcome in outcomes:
            outcome.error = outcome.error and redact_text(outcome.error, hidden)
        return Timeline(outcomes, self.vocabulary.count if self.vocabulary.has_tokenizer else None)

    def _facts_now(self) -> ServerFacts:
        """Reads /server_info again for its running averages. A dead server keeps the old one."""
        info = self.facts.info and read_server_info(self.control)
        return self.facts._replace(info=info or self.facts.info)

    def _settings(self, facts: ServerFacts) -> dict[str, Any]:
        described = redact(self.workload.describe(), self.target.secrets)
        shown = ("dataset_name", "request_rate", "max_concurrency", "sharegpt_output_len")
        lengths = ("random_input_len", "random_output_len", "random_range_ratio")
        return {name: described.get(name) for name in shown + lengths} | {
            "client_version": __version__,
            "backend": self.handshake.backend,
            "workload": described,
            "seed": self.workload.seed,
            "base_url": self.target.base_url,
            "model": redact(self.handshake.request_format.model, self.target.secrets),
            "server_version": facts.version,
            "server_settings": facts.settings,
            "server_info": facts.info,
            "accept_length": facts.accept_length,
        }


def _refuse_too_long(workload: Workload, facts: ServerFacts) -> None:
    prompt, output = workload.longest
    prefix = workload.gsp_system_prompt_len if workload.shares_prefixes else 0
    needed = prefix + (prompt - prefix + output) * workload.turns
    if facts.context and needed > facts.context and not workload.from_file:
        turns = " or --num-turns" if workload.turns > 1 else ""
        raise SettingError(
            f"a request may need {needed:,} tokens, but the server's context holds "
            f"{facts.context:,}; lower the input and output lengths{turns}"
        )


def _gpu_figures(gpus: list[GpuUse], throughput: float) -> dict[str, Any]:
    watts = sum(gpu.mean_power_w or 0 for gpu in gpus)
    return {
        "gpus": gpus,
        "gpu_power_w": watts or None,
        "gpu_memory_bytes": sum(gpu.peak_memory_bytes or 0 for gpu in gpus) or None,
        "output_tokens_per_joule": throughput / watts if watts else None,
    }
