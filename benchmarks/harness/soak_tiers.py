"""Watches the cache's tiers during a soak: that each is used, and that none outgrows its size."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from redline.spec.cost.memory import cache_bytes_per_token
from redline.spec.model_config import read_shape
from redline.spec.settings.tiers import GB

_TIERS = "device", "host", "disk"
_METRIC = re.compile(r'^redline:cache_(\w+)_tokens(?:_total)?\{.*tier="(\w+)".*\} (\S+)$', re.M)
_HOST_RATIO, _DISK_RATIO = 2, 8  # to the device's cache, taken as bf16 for the disk
_FULL_SHARE = 0.9
_SLACK_MIB = 48  # for the buffers of a full batch, which no request needed alone


def tier_flags(model: Path, device_tokens: int, folder: Path) -> list[str]:
    disk = _DISK_RATIO * device_tokens * cache_bytes_per_token(read_shape(model), "bf16") / GB
    sizes = f"--hicache-ratio {_HOST_RATIO} --hicache-storage-size {disk:.4f}"
    return [
        *sizes.split(),
        "--hicache-storage-backend",
        "file",
        "--hicache-storage-dir",
        str(folder),
    ]


class TierWatch:
    """Keeps the peaks of the engine's memory, of the disk's files and of each tier's contents.

    The soak calls `sample` once a second. Create it after every job has run alone: the engine's
    memory is then the base that the host's cache may add to.
    """

    def __init__(self, server: psutil.Process, info: dict[str, Any]) -> None:
        self._engine = server.children(recursive=True)
        self._folder = info["hicache_storage_dir"]
        ranks = info["tp_size"] * info["pp_size"]
        ranks *= 1 if info["enable_dp_attention"] else info["dp_size"]
        self._host_bytes = info["hicache_size"] * GB * ranks
        self._disk_bytes = info["hicache_storage_size"] * GB
        self._base = self._peak = self._resident()
        self._peak_files = 0
        self._tiers: dict[str, dict[str, int]] = {tier: {} for tier in _TIERS}

    def sample(self, metrics: str) -> None:
        self._peak = max(self._peak, self._resident())
        self._peak_files = max(self._peak_files, self._file_bytes())
        for name, tier, value in _METRIC.findall(metrics):
            figures = self._tiers[tier]
            figures[name] = max(round(float(value)), figures.get(name, 0))

    def figures(self) -> dict[str, Any]:
        sizes = {
            "host_size": self._host_bytes,
            "engine_growth": self._peak - self._base,
            "disk_size": self._disk_bytes,
            "peak_files": self._peak_files,
        }
        return {"tokens": self._tiers} | {f"{k}_mib": round(v / 2**20, 1) for k, v in sizes.items()}

    def faults(self) -> Iterator[str]:
        for tier, each in self._tiers.items():
            if self._host_bytes and each["capacity"] and not each["hit"]:
                yield f"no hit came from the {tier}"
            if each.get("stored", 0) > each["capacity"]:
                yield f"the {tier} held {each['stored']} tokens, of {each['capacity']}"
        if self._tiers["host"]["stored"] < _FULL_SHARE * self._tiers["host"]["capacity"]:
            yield "the host's cache never filled, so its size was not tested"
        if (growth := self._peak - self._base) > self._host_bytes + (_SLACK_MIB << 20):
            yield f"the engine grew by {growth >> 20} MiB, more than the host's cache explains"
        if self._peak_files > self._disk_bytes:
            yield f"the disk's files took {self._peak_files} bytes, of {self._disk_bytes:.0f}"

    def _resident(self) -> int:
        """Memory that several ranks map counts for each of them, as it does in the budget."""
        return sum(process.memory_info().rss for process in self._engine)

    def _file_bytes(self) -> int:
        total = 0
        # Listing comes first, so that a file and the one that replaced it are never both counted.
        for path in list(Path(self._folder).glob("*/*/*")) if self._folder else ():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total


def describe_tiers(figures: dict[str, Any]) -> list[str]:
    names = "hit", "evicted", "stored", "capacity"
    lines = [
        f"{'Tokens':9}{''.join(f'{head:>13}' for head in ('Hit', 'Evicted', 'Most held', 'Size'))}"
    ]
    for tier, each in figures["tokens"].items():
        cells = (f"{each[name]:,}" if name in each else "-" for name in names)
        lines.append(f"{tier:9}{''.join(f'{cell:>13}' for cell in cells)}")
    return [
        *lines,
        f"Under load the engine grew by at most {figures['engine_growth_mib']} MiB, with a host "
        f"cache of {figures['host_size_mib']} MiB.",
        f"The files took at most {figures['peak_files_mib']} of {figures['disk_size_mib']} MiB.",
    ]
