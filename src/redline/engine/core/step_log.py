"""The core's log lines, in SGLang's formats so that tools written for those read ours."""

import logging
import time

import numpy as np

from redline.engine.acceptance import Acceptance
from redline.scheduler.plan import Plan
from redline.spec.cost.memory import GIB
from redline.spec.messages import CacheStats, Load
from redline.spec.settings.table import Settings
from redline.spec.step import StepResult

_log = logging.getLogger(__name__)
_BUSY_CACHE_SECONDS = 10.0  # between two lines about the cache's tiers, while steps run
_TORCH_NAMES = {"float32": "float32", "bf16": "bfloat16", "fp8_e4m3": "float8_e4m3fn"}


class StepLog:
    """Logs one DP rank's steps, and keeps its throughput and busy time for the metrics.

    The rates and totals leave out the time in which the core had nothing to do.
    """

    def __init__(self, settings: Settings, rank: str = "") -> None:
        self._log = logging.LoggerAdapter(_log, {"rank": f" {rank}"} if rank else {})
        self.tokens_per_s = 0.0
        self.busy_seconds = 0.0
        self.active_seconds = 0.0
        self._settings = settings
        self._decode_steps = 0
        self._generated = 0  # tokens and seconds since the last decode line
        self._seconds = 0.0
        self._acceptance = Acceptance()
        self._cache, self._cache_logged_at = CacheStats(), -_BUSY_CACHE_SECONDS
        self._clock = time.perf_counter()

    def started(self, cache_bytes: int, free_bytes: int) -> None:
        settings, half = self._settings, cache_bytes / 2 / GIB
        self._log.info(
            f"KV Cache is allocated. dtype: torch.{_TORCH_NAMES[settings.kv_cache_dtype]}, "
            f"#tokens: {settings.max_total_tokens}, K size: {half:.2f} GB, V size: {half:.2f} GB"
        )
        self._log.info(
            f"max_total_num_tokens={settings.max_total_tokens}, "
            f"chunked_prefill_size={settings.chunked_prefill_size}, "
            f"max_prefill_tokens={settings.max_prefill_tokens}, "
            f"max_running_requests={settings.max_running_requests}, "
            f"context_len={settings.context_length}, "
            f"available_{'gpu' if settings.device == 'cuda' else 'cpu'}_mem="
            f"{free_bytes / GIB:.2f} GB"
        )

    def cache(self, stats: CacheStats, seconds: float) -> bool:
        """Logs changed totals, at most once in `seconds`. Returns whether a change is unlogged."""
        if time.perf_counter() - self._cache_logged_at >= seconds and stats != self._cache:
            self._cache, self._cache_logged_at = stats, time.perf_counter()
            self._log.info(
                f"Cache tiers, #device-hit: {stats.device_hits}, #host-hit: {stats.host_hits}, "
                f"#disk-hit: {stats.disk_hits}, #recomputed: {stats.recomputed}, "
                f"#device-evicted: {stats.device_evicted}, #host-evicted: {stats.host_evicted}, "
                f"#disk-evicted: {stats.disk_evicted}, #host-token: {stats.host_used}, "
                f"#disk-token: {stats.disk_used}"
            )
        return stats != self._cache

    def woke(self) -> None:
        self._clock = time.perf_counter()

    def committed(
        self,
        plan: Plan,
        result: StepResult,
        load: Load,
        *,
        generated: int,
        verified: bytes,
        pending_tokens: int,
    ) -> None:
        """`load` is from before the commit, so it still counts the requests that the step ended."""
        before, self._clock = self._clock, time.perf_counter()
        seconds = max(self._clock - before, 1e-9)
        self._generated += generated
        self._seconds += seconds
        self.active_seconds += seconds
        self.busy_seconds += result.busy_seconds
        usage = load.used_tokens / self._settings.max_total_tokens
        if retraction := plan.retraction:
            self._log.warning(
                f"KV cache pool is full. Retract requests. #retracted_reqs: {retraction.requests}, "
                f"#new_tokens_gained: {retraction.tokens_gained}, "
                f"#new_token_ratio: {retraction.old_ratio:.4f} -> {retraction.new_ratio:.4f}"
            )
        self.cache(load.cache, _BUSY_CACHE_SECONDS)
        if plan.chunks:
            tokens = len(plan.step.token_ids) - plan.decoded_tokens
            self._log.info(
                f"Prefill batch, #new-seq: {len(plan.chunks)}, #new-token: {tokens}, "
                f"#cached-token: {plan.cached_tokens}, token usage: {usage:.2f}, "
                f"#running-req: {len(plan.decoded)}, #queue-req: {load.queued}, "
                f"#pending-token: {pending_tokens}, cuda graph: {result.graphed}, "
                f"input throughput (token/s): {tokens / seconds:.2f}"
            )
        if not len(plan.decoded):
            return
        self._decode_steps += 1
        if verified:
            counts = np.frombuffer(verified, np.int64).reshape(-1, 3)
            _, drafted, accepted = counts.sum(0).tolist()
            self._acceptance.add(drafted, accepted, len(counts))
        if self._decode_steps % self._settings.decode_log_interval == 0:
            self.tokens_per_s = self._generated / self._seconds
            seen, self._acceptance = self._acceptance, Acceptance()
            drafts = f"accept len: {seen.length:.2f}, accept rate: {seen.rate:.2f}, "
            self._generated, self._seconds = 0, 0.0
            self._log.info(
                f"Decode batch, #running-req: {len(plan.decoded)}, #token: {load.used_tokens}, "
                f"token usage: {usage:.2f}, {drafts if seen.steps else ''}"
                f"cuda graph: {result.graphed}, "
                f"gen throughput (token/s): {self.tokens_per_s:.2f}, #queue-req: {load.queued}"
            )
