"""Derives a worker's host and disk cache from the launch on its own machine."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from redline.engine.launch import Launch
from redline.spec.parallel import Part
from redline.spec.settings.parallel import ranks_here
from redline.spec.settings.tiers import GB, tier_sizes
from redline.worker.config import DiskConfig, TierConfig


@contextmanager
def tier_configs(launch: Launch) -> Iterator[dict[int, TierConfig | None]]:
    """Yields one for each rank of this machine. Start the ranks before leaving the context."""
    settings, here = launch.settings, ranks_here(launch.settings)
    host_pages, disk_pages, sharers = tier_sizes(settings, launch.shape)
    configs: dict[int, TierConfig | None] = dict.fromkeys(here)
    with ExitStack() as stack:
        shared_file = None
        for rank in here if host_pages else ():
            sharer, disk = Part(rank % sharers, sharers), None
            if sharers > 1 and not sharer.number:
                shared_file = os.memfd_create("redline-host-cache")
                stack.callback(os.close, shared_file)
            if settings.hicache_storage_dir:
                disk = DiskConfig(
                    folder=settings.hicache_storage_dir,
                    identity=launch.cache_identity,
                    part=f"rank-{rank - sharer.number}",
                    parts=len(here) // sharers,
                    sharers=sharers,
                    limit=int(settings.hicache_storage_size * GB),
                    removes_obsolete=rank == here[0],
                )
            configs[rank] = TierConfig(host_pages, disk_pages, sharer, shared_file, disk)
        yield configs
