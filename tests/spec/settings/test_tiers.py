import dataclasses

import pytest

from redline.spec.cost.memory import GIB
from redline.spec.errors import SettingError
from redline.spec.settings.tiers import tier_sizes
from tests.spec.settings.test_resolve import LAPTOP, SMALL, machine, settle, spark


def with_gpus(visible, installed):
    one = machine()
    return dataclasses.replace(one, gpus=one.gpus * visible, machine_gpus=installed)


@pytest.mark.parametrize(
    ("visible", "installed", "ranks", "share"),
    [(1, 1, 1, 1 / 2), (1, 8, 1, 1 / 16), (4, 4, 1, 1 / 8), (4, 4, 2, 1 / 8), (2, 0, 2, 1 / 4)],
)
def test_each_rank_takes_its_gpus_share_of_half_the_memory(visible, installed, ranks, share):
    settings = settle(hardware=with_gpus(visible, installed), pp_size=ranks)
    assert settings.hicache_size == pytest.approx(share * 64 * GIB / 1e9, abs=1e-3)
    assert settings.enable_hierarchical_cache
    assert "half of the 68.7 GB available" in settings.origins["hicache_size"].reason


@pytest.mark.parametrize("hardware", [LAPTOP, spark(100 * GIB)], ids=["a CPU", "shared memory"])
def test_where_the_device_has_the_hosts_memory_it_is_off_until_asked_for(hardware):
    assert not settle(hardware=hardware).hicache_size
    asked = settle(hardware=hardware, enable_hierarchical_cache=True, max_total_tokens=6400)
    assert tier_sizes(asked, SMALL).host_pages == 200


@pytest.mark.parametrize(
    ("requested", "pages"),
    [
        ({"hicache_ratio": 3}, 300),
        ({"hicache_ratio": 3, "hicache_size": 0}, 300),
        ({"hicache_ratio": 3, "hicache_size": 0.032}, 10),
        ({"hicache_size": 0}, 0),
        ({"hicache_size": 0, "enable_hierarchical_cache": True}, 0),
        ({"hicache_size": 1e-6}, 0),
        ({"hicache_size": 5, "disable_radix_cache": True}, 0),
    ],
    ids=str,
)
def test_a_size_overrides_a_ratio_and_zero_turns_it_off(requested, pages):
    settings = settle(max_total_tokens=6400, **requested)  # a page takes 3.1 MB
    assert tier_sizes(settings, SMALL).host_pages == pages
    assert settings.enable_hierarchical_cache == bool(pages)


def test_a_size_beyond_the_hosts_memory_is_limited():
    settings = settle(hicache_size=500)
    assert 60 < settings.hicache_size < 64 and settings.origins["hicache_size"].source == "limited"


def test_the_disk_is_off_by_default_and_needs_a_host_cache():
    assert not tier_sizes(settle(), SMALL).disk_pages
    assert settle(hicache_storage_dir="/data").origins["hicache_storage_dir"].source == "ignored"
    assert not settle(hicache_storage_backend="mooncake").hicache_storage_dir
    on_cpu = settle(hardware=LAPTOP, hicache_storage_backend="file", hicache_storage_size=1)
    assert tier_sizes(on_cpu, SMALL).host_pages and tier_sizes(on_cpu, SMALL).disk_pages == 317
    with pytest.raises(SettingError, match="--hicache-size"):
        settle(hicache_storage_backend="file", hicache_size=0)


def test_the_priority_policy_turns_priorities_on():
    settings = settle(schedule_policy="priority")
    assert (settings.schedule_policy, settings.enable_priority_scheduling) == ("fcfs", True)
    unused = settle(schedule_low_priority_values_first=True)
    assert unused.origins["schedule_low_priority_values_first"].source == "ignored"
