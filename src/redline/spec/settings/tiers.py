"""Settles the cache tiers below the device: host memory, and then disk."""

import dataclasses
import math
from typing import NamedTuple

from redline.spec.cost.memory import size_text, stored_page_bytes
from redline.spec.errors import SettingError
from redline.spec.hardware import Gpu, Hardware
from redline.spec.parallel import SettingValues, layout_of
from redline.spec.settings.parallel import gpus_here, ranks_here
from redline.spec.settings.pending import PendingSettings
from redline.spec.shape import ModelShape
from redline.spec.sharding import stage_shares
from redline.spec.step import PAGE_TOKENS

GB = 10**9  # SGLang's unit for these flags

_DEFAULT_SHARE, _LARGEST_SHARE = 0.5, 0.9  # of the host's available memory
_CPU_RATIO = 2.0
_DISK_GB = 100.0
_DISK_FOLDER = "~/.cache/redline/kv"
_SUM_BYTES, _BLOCK_BYTES = 32, 4096
_MOST_PAGES = 1 << 22  # in a tier; the scheduler's index takes about 300 bytes for each


class TierSizes(NamedTuple):
    """What each DP rank has below its device."""

    host_pages: int
    disk_pages: int
    sharers: int  # this many ranks hold the same pages, and so keep one copy between them


def tier_sizes(settings: SettingValues, shape: ModelShape) -> TierSizes:
    sharers, cost = _sharers(settings, shape), _page_cost(settings, shape)
    # A file has a checksum, and takes whole blocks.
    file_bytes = -(-(cost * sharers + _SUM_BYTES) // _BLOCK_BYTES) * _BLOCK_BYTES
    files = len(ranks_here(settings)) // sharers  # for each page
    host_pages = int(settings["hicache_size"] * GB / cost + 1e-6)
    disk_pages = int(settings["hicache_storage_size"] * GB / files / file_bytes)
    return TierSizes(min(host_pages, _MOST_PAGES), min(disk_pages, _MOST_PAGES), sharers)


def table_obstacle(shape: ModelShape, host_bytes: int) -> str | None:
    """Why a GPU, which needs the n-gram tables pinned, cannot have them in this much memory."""
    if shape.table_bytes <= host_bytes:
        return None
    return (
        f"the n-gram table takes {size_text(shape.table_bytes)} of host memory, but "
        f"{size_text(host_bytes)} is available"
    )


def settle_tiers(
    pending: PendingSettings, shape: ModelShape, hardware: Hardware, device: Gpu | Hardware
) -> None:
    """Runs once the size of the device's cache is settled."""
    backend = "hicache_storage_backend"
    if pending[backend] not in (None, "file"):
        pending.fix(backend, None, "the only back end is file")
    if pending["disable_radix_cache"]:
        pending.fix(backend, None, "--disable-radix-cache is set")
    for name, default in ("hicache_storage_dir", _DISK_FOLDER), ("hicache_storage_size", _DISK_GB):
        if pending[backend]:
            pending.derive(name, default, "the default with --hicache-storage-backend file")
        else:
            unused = None if name == "hicache_storage_dir" else 0.0
            pending.fix(name, unused, "--hicache-storage-backend is not file")

    device_gb = pending["max_total_tokens"] // PAGE_TOKENS * _page_cost(pending, shape) / GB
    if pending["load_format"] != "dummy" and shape.table_bytes < hardware.free_memory:
        left = hardware.free_memory - shape.table_bytes
        hardware = dataclasses.replace(hardware, free_memory=left)
    _settle_host_size(pending, hardware, device, device_gb)
    sizes = tier_sizes(pending, shape)
    if not sizes.host_pages:
        pending.limit("hicache_size", 0.0, "that is less than one page")
    if pending[backend] and not (sizes.host_pages and sizes.disk_pages):
        raise SettingError(
            "--hicache-storage-backend file needs room for pages on disk and in host memory, "
            "which they pass through; raise --hicache-storage-size or --hicache-size"
        )
    ratio = pending["hicache_size"] / device_gb
    if not math.isclose(pending["hicache_ratio"] or -1, ratio, rel_tol=1e-6):
        pending.fix(
            "hicache_ratio", round(ratio, 3), f"--hicache-size is {pending['hicache_size']:g}"
        )
    held = f"host memory holds {sizes.host_pages * PAGE_TOKENS} tokens"
    if sizes.sharers > 1:
        held += f", which {sizes.sharers} ranks share"
    pending.fix(
        "enable_hierarchical_cache",
        bool(sizes.host_pages),
        held if sizes.host_pages else "--hicache-size is 0",
    )


def _settle_host_size(
    pending: PendingSettings, hardware: Hardware, device: Gpu | Hardware, device_gb: float
) -> None:
    name, ranks = "hicache_size", len(ranks_here(pending))
    is_separate = isinstance(device, Gpu) and not device.shares_host_memory
    available = hardware.free_memory / GB
    if not is_separate:  # the weights and the device's cache come out of the same memory
        available *= 1 - pending["mem_fraction_static"]
    switch, ratio = pending.requested.get("enable_hierarchical_cache"), pending["hicache_ratio"]
    if pending["disable_radix_cache"]:
        pending.fix(name, 0.0, "--disable-radix-cache is set")
    elif switch is False:
        pending.fix(name, 0.0, "--enable-hierarchical-cache is off")
    elif ratio is not None and not pending[name]:
        # SGLang's launch lines give a size of 0 to mean that the ratio decides.
        pending.restate(name, ratio * device_gb, f"--hicache-ratio {ratio:g} of the device's cache")
    elif is_separate:
        ours = len(set(gpus_here(pending)))
        gpus = max(hardware.machine_gpus, len(hardware.gpus), ours)
        size = math.floor(1000 * _DEFAULT_SHARE * available * ours / gpus / ranks) / 1000
        reason = f"half of the {available:.1f} GB available, for {ours} of {gpus} GPUs"
        pending.derive(name, size, reason + f" and {ranks} ranks" * (ranks > 1))
    elif switch or pending["hicache_storage_backend"]:
        size = min(_CPU_RATIO * device_gb, _DEFAULT_SHARE * available / ranks)
        pending.derive(name, size, "twice the device's cache, or half of the memory that is left")
    else:
        pending.derive(name, 0.0, "the device's cache is in host memory already")
    if pending[name] > (most := math.floor(1000 * _LARGEST_SHARE * available / ranks) / 1000):
        among = f" for {ranks} ranks" * (ranks > 1)
        pending.limit(name, most, f"the host has {available:.1f} GB available{among}")


def _page_cost(settings: SettingValues, shape: ModelShape) -> float:
    """The bytes of a rank's budget that one page takes, on the stage whose pages are largest."""
    shares, dtype = stage_shares(shape, layout_of(settings)), settings["kv_cache_dtype"]
    return max(stored_page_bytes(share, dtype) for share in shares) / _sharers(settings, shape)


def _sharers(settings: SettingValues, shape: ModelShape) -> int:
    """How many ranks hold identical pages. With MLA's latents, all ranks of a DP rank do."""
    layout, dtype = layout_of(settings), settings["kv_cache_dtype"]
    ranks = layout.attention_ranks
    if ranks == 1 or len(ranks_here(settings)) % ranks:  # ranks on two machines share no memory
        return 1
    unsharded = dataclasses.replace(layout, tp=1, ep=1, dp=1, dp_attention=False)
    pairs = zip(stage_shares(shape, layout), stage_shares(shape, unsharded), strict=True)
    return ranks if all(a.cache_layout(dtype) == b.cache_layout(dtype) for a, b in pairs) else 1
