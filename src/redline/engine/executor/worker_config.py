"""Derives a worker's config from the launch."""

import ipaddress
from contextlib import suppress
from typing import Literal

from redline.engine.launch import Launch
from redline.spec.parallel import RankInfo
from redline.spec.settings.capacity import state_pages
from redline.spec.settings.table import Settings
from redline.spec.step import PAGE_TOKENS, most_decoded_tokens
from redline.worker.config import WorkerConfig


def worker_config(launch: Launch, rank: RankInfo | None = None) -> WorkerConfig:
    rank = rank or RankInfo()
    settings, cache_dtype = launch.settings, launch.settings.kv_cache_dtype
    decoded_tokens = most_decoded_tokens(settings.max_running_requests, launch.shape.drafts)
    return WorkerConfig(
        folder=launch.folder,
        shape=launch.shape,
        device=f"cuda:{settings.base_gpu_id}" if settings.device == "cuda" else "cpu",
        cache_dtype="bfloat16" if cache_dtype == "bf16" else cache_dtype,
        rows=settings.max_running_requests,
        pages=settings.max_total_tokens // PAGE_TOKENS,
        context=settings.context_length,
        step_tokens=settings.chunked_prefill_size + decoded_tokens,
        graph_rows=settings.cuda_graph_max_bs,
        prefill_graphs=not settings.disable_piecewise_cuda_graph,
        two_batch_overlap=not settings.disable_two_batch_overlap,
        tile_tuning=not settings.disable_tile_tuning,
        dummy_weights=settings.load_format == "dummy",
        seed=settings.random_seed or 0,
        oea_baseline=settings.oea_baseline,
        state_pages=state_pages(launch.shape, rank.layout, cache_dtype),
        transfers=_transfers(settings),
        rank=rank,
    )


def _transfers(settings: Settings) -> Literal["loopback", "network"] | None:
    if settings.disaggregation_mode == "null":
        return None
    local = settings.host == "localhost"
    with suppress(ValueError):
        local = ipaddress.ip_address(settings.host.strip("[]")).is_loopback
    return "loopback" if local and settings.nnodes == 1 else "network"
