"""Reads a server's Prometheus metrics before, during and after a run."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from redline.lab.client.control import Control

_MEANINGS = {
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "queued",
    "sglang:cached_tokens_total": "cached",
    "sglang:cuda_graph_passes_total": "steps",
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "queued",
    "vllm:prefix_cache_hits_total": "cached",
}
_TIMEOUT_SECONDS = 3


class ServerActivity(NamedTuple):
    """What the server's metrics say about one run. A figure that it lacks is None."""

    mean_queued: float | None = None
    cached_tokens: int | None = None
    decode_steps: int | None = None
    eager_steps: int | None = None


class ServerMonitor:
    """Follows /metrics over one run: create it before, `sample` during, and `finish` after."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._queued: list[float] = []
        self._before = read_metrics(self._control)

    def sample(self) -> None:
        if self._before is not None and (now := read_metrics(self._control)) and "queued" in now:
            self._queued.append(now["queued"])

    def finish(self) -> ServerActivity:
        before = self._before
        after = None if before is None else read_metrics(self._control)
        if before is None or after is None:
            return ServerActivity()
        added = {name: max(round(value - before[name]), 0) for name, value in after.items()}
        steps = added.get("steps")
        queued = fmean(self._queued) if self._queued else None
        return ServerActivity(queued, added.get("cached"), steps, steps and added.get("eager", 0))


def read_metrics(control: Control) -> defaultdict[str, float] | None:
    """Returns the metrics under names common to SGLang and vLLM, or None if there are none."""
    response = control.attempt("GET", "/metrics", seconds=_TIMEOUT_SECONDS)
    if response.status != 200:
        return None
    lines = response.body.decode(errors="replace").splitlines()
    wanted = "\n".join(line for line in lines if line.startswith(tuple(_MEANINGS)))
    totals: defaultdict[str, float] = defaultdict(float)
    try:
        families = list(text_string_to_metric_families(wanted))
    except (ValueError, IndexError):
        return None
    for sample in (sample for family in families for sample in family.samples):
        meaning, mode = _MEANINGS.get(sample.name), sample.labels.get("mode", "decode")
        if meaning and abs(sample.value) < 2**63 and mode.startswith("decode"):
            if meaning == "running":  # the ranks of one scheduler all report the same batch
                totals[meaning] = max(totals[meaning], sample.value)
                continue
            totals[meaning] += sample.value
            if mode == "decode_none":
                totals["eager"] += sample.value
    return totals
