"""Prometheus metrics under SGLang's names and our own, read from running totals when scraped."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from redline.engine.frontend.client import CoreClient
from redline.engine.frontend.stats import Histogram
from redline.engine.launch import Launch
from redline.spec.parallel import layout_of
from redline.spec.settings.capacity import state_pages
from redline.spec.settings.tiers import tier_sizes
from redline.spec.step import PAGE_TOKENS

_LABELS = ["model_name"]
_SingleValued = type[GaugeMetricFamily | CounterMetricFamily]


class EngineMetrics(Collector):
    """Reads `CoreClient`'s totals at each scrape, so that serving a token updates no metric."""

    def __init__(self, core: CoreClient, launch: Launch, refusals: Mapping[int, int]) -> None:
        settings = launch.settings
        self._core = core
        self._refusals = refusals
        self._capacity = settings.max_total_tokens * settings.dp_size
        self._state_tokens = PAGE_TOKENS * state_pages(
            launch.shape, layout_of(settings), settings.kv_cache_dtype
        )
        pages = tier_sizes(settings, launch.shape)[:2]
        self._tiers = self._capacity, *(each * PAGE_TOKENS * settings.dp_size for each in pages)
        self._labels = [settings.served_model_name]

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._counters()
        yield from self._histograms()
        yield from self._own_metrics()
        yield from self._cache_tiers()

    def _gauges(self) -> Iterator[Metric]:
        load, stats = self._core.load, self._core.stats
        state = load.running * self._state_tokens / self._capacity
        hit_rate = stats.cache_hit_rate
        for name, text, value in (
            ("num_running_reqs", "Requests in the batch.", load.running),
            ("num_queue_reqs", "Requests that wait.", load.queued),
            ("num_used_tokens", "Cache tokens that requests hold.", load.used_tokens),
            ("token_usage", "The share of the cache in use.", load.used_tokens / self._capacity),
            ("mamba_usage", "The share of the cache that holds running state.", state),
            ("max_total_num_tokens", "The cache's capacity.", self._capacity),
            ("gen_throughput", "Generated tokens a second.", load.tokens_per_s),
            ("cache_hit_rate", "The share of all prompt tokens found in the cache.", hit_rate),
            ("num_retracted_reqs", "Preemptions since the start.", load.preemptions),
            ("spec_accept_length", "Tokens a step, with drafts.", stats.acceptance.length),
            ("spec_accept_rate", "The share of drafts accepted.", stats.acceptance.rate),
        ):
            yield self._single(GaugeMetricFamily, f"sglang:{name}", text, value)

    def _counters(self) -> Iterator[Metric]:
        load, stats = self._core.load, self._core.stats
        for name, text, value in (
            ("prompt_tokens", "Prompt tokens admitted.", stats.prompt_tokens),
            ("generation_tokens", "Tokens generated.", stats.generated_tokens),
            ("cached_tokens", "Prompt tokens found in the cache.", stats.cached_tokens),
            ("num_requests", "Sequences that have ended, in any way.", stats.requests),
            ("num_aborted_requests", "Sequences aborted or abandoned.", stats.aborted),
            ("num_retracted_requests", "Preemptions.", load.preemptions),
        ):
            yield self._single(CounterMetricFamily, f"sglang:{name}", text, value)
        passes = CounterMetricFamily(
            "sglang:cuda_graph_passes", "Steps, with and without graphs.", labels=[*_LABELS, "mode"]
        )
        passes.add_metric([*self._labels, "decode_cuda_graph"], load.graphed_steps)
        passes.add_metric([*self._labels, "decode_none"], load.steps - load.graphed_steps)
        yield passes

    def _histograms(self) -> Iterator[Metric]:
        stats = self._core.stats
        for name, text, times in (
            ("time_to_first_token", "From submission to a first token.", stats.first_token_time),
            ("inter_token_latency", "Between two tokens.", stats.inter_token_time),
            ("e2e_request_latency", "From submission to the end.", stats.request_time),
            ("queue_time", "From submission to admission.", stats.queue_time),
        ):
            yield self._histogram(f"sglang:{name}_seconds", text, times)

    def _own_metrics(self) -> Iterator[Metric]:
        load, stats = self._core.load, self._core.stats
        for name, text, value in (
            ("device_busy_seconds", "Time that the device spent on steps.", load.busy_seconds),
            ("engine_active_seconds", "Time in which the scheduler had work.", load.active_seconds),
            ("failed_requests", "Sequences that the engine could not finish.", stats.failed),
        ):
            yield self._single(CounterMetricFamily, f"redline:{name}", text, value)
        text = "From the end of a step until its tokens have been passed on."
        yield self._histogram("redline:delivery_lag_seconds", text, stats.delivery_time)
        text, silence = "Time that requests have waited for a step.", self._core.silent_seconds()
        yield self._single(GaugeMetricFamily, "redline:engine_silent_seconds", text, silence)
        errors = CounterMetricFamily(
            "redline:http_errors", "Requests answered with an error.", labels=[*_LABELS, "status"]
        )
        for status, count in sorted(self._refusals.items()):
            errors.add_metric([*self._labels, str(status)], count)
        yield errors

    def _cache_tiers(self) -> Iterator[Metric]:
        cache = self._core.load.cache
        hits = cache.device_hits, cache.host_hits, cache.disk_hits
        evicted = cache.device_evicted, cache.host_evicted, cache.disk_evicted
        used = None, cache.host_used, cache.disk_used
        for kind, name, text, values in (
            (CounterMetricFamily, "hit", "Prompt tokens found in each tier.", hits),
            (CounterMetricFamily, "evicted", "Tokens evicted without a copy nearby.", evicted),
            (GaugeMetricFamily, "stored", "Tokens that each tier holds.", used),
            (GaugeMetricFamily, "capacity", "Tokens that each tier can hold.", self._tiers),
        ):
            metric = kind(f"redline:cache_{name}_tokens", text, labels=[*_LABELS, "tier"])
            for tier, value in zip(("device", "host", "disk"), values, strict=True):
                if value is not None:
                    metric.add_metric([*self._labels, tier], value)
            yield metric
        text = "Tokens computed again, after an eviction or a preemption."
        yield self._single(CounterMetricFamily, "redline:recomputed_tokens", text, cache.recomputed)

    def _single(self, kind: _SingleValued, name: str, text: str, value: float) -> Metric:
        metric = kind(name, text, labels=_LABELS)
        metric.add_metric(self._labels, value)
        return metric

    def _histogram(self, name: str, text: str, times: Histogram) -> Metric:
        histogram = HistogramMetricFamily(name, text, labels=_LABELS)
        bounds = [*map(str, times.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(times.counts), strict=True))
        histogram.add_metric(self._labels, buckets, times.total)
        return histogram
