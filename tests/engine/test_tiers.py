"""A prefix gives the same bits from the device, the host, the disk and no cache at all."""

import os
import shutil
import stat
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

import redline
from redline.engine.launch import prepare
from redline.scheduler.cache import fetches
from redline.spec.errors import SettingError
from redline.spec.parallel import layout_of
from redline.spec.settings.capacity import state_pages
from redline.worker.config import DiskConfig
from redline.worker.cpu.worker import CpuWorker
from redline.worker.disk_cache import DiskCache
from redline.worker.host_cache import HostCache
from tests.checkpoint.folders import read_tensors, rewrite
from tests.engine.test_exactness import GREEDY, SEEDED, assert_same_bits, generate, request
from tests.engine.test_gpu_speculation import FEW

pytestmark = pytest.mark.usefixtures("full_depth")

FAMILIES = {
    "qwen3_moe": "NGRAM",
    "qwen3_5_moe": "NEXTN",
    "glm_moe_dsa": "NEXTN",
    "deepseek_v4": "NEXTN",
    "qwen3_5": "NGRAM",
    "qwen4_exp": "NEXTN",
    "glm5_next": "NEXTN",
    "granitemoe": None,
    "llama": None,
}
# Penalties and NGRAM read the token ids that are stored with the pages.
PROBES = [request(410, 10, (SEEDED, GREEDY)[n % 2] | FEW, n) for n in range(5)]
GROWING = [(prompt[:280], sampling | {"max_new_tokens": 150}) for prompt, sampling in PROBES[:3]]
CACHED = 384


def tiered(folder, disk, **settings):
    """Settings with a device cache of about two prompts."""
    settings = {"device": "cpu", "context_length": 640, "chunked_prefill_size": 256} | settings
    launch = prepare({"model_path": folder, **settings})
    state = state_pages(launch.shape, layout_of(launch.settings), launch.settings.kv_cache_dtype)
    sizes = {"max_total_tokens": 64 * (16 + 3 * state), "hicache_ratio": 12}
    on_disk = {"hicache_storage_backend": "file", "hicache_storage_dir": disk} if disk else {}
    return settings | sizes | on_disk


def one_by_one(engine, requests):
    return [generate(engine, [each], score_prompts=False)[0] for each in requests]


def cached(replies):
    return [reply["cached_tokens"] for reply in replies]


def from_tier(replies, tier):
    return sum((reply["cached_tokens_details"] or {}).get(tier, 0) for reply in replies)


def check_every_tier(folder, disk, *, grows=True, **settings):
    settings = tiered(folder, disk, **settings)
    has_dp_ranks = settings.get("dp_size", 1) > 1

    def together(engine, requests):
        """Several DP ranks would spread prompts that come together, whoever has them cached."""
        if has_dp_ranks:
            return one_by_one(engine, requests)
        return generate(engine, requests, score_prompts=False)

    with redline.Engine(
        folder, **settings | {"disable_radix_cache": True, "speculative_algorithm": "NONE"}
    ) as engine:
        expected = one_by_one(engine, PROBES + GROWING * grows)
    with redline.Engine(folder, **settings) as engine:
        replies = one_by_one(engine, [*PROBES, PROBES[-1]])
        assert cached(replies) == [0] * 5 + [CACHED] and not from_tier(replies, "host")
        assert_same_bits(replies, [*expected[:5], expected[4]], ["output"])
        replies = together(engine, PROBES + GROWING * grows)
        assert cached(replies)[:5] == [CACHED] * 5 and not from_tier(replies, "storage")
        assert_same_bits(replies, expected, ["output"])
        assert from_tier(replies, "host") or has_dp_ranks
    with redline.Engine(folder, **settings) as engine:
        replies = together(engine, PROBES)
        assert from_tier(replies, "storage") == sum(cached(replies)) == 5 * CACHED
        assert_same_bits(replies, expected[:5], ["output"])


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (n not in (0, 1, 3)))
        for n, name in enumerate(FAMILIES)
    ],
)
def test_every_tier_gives_the_same_bits(tiny_model, tmp_path, family):
    check_every_tier(tiny_model(family), tmp_path, speculative_algorithm=FAMILIES[family])


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_every_tier_gives_the_same_bits_on_a_gpu(tiny_model, tmp_path, family):
    settings = {"speculative_algorithm": FAMILIES[family], "max_running_requests": 4}
    check_every_tier(tiny_model(family), tmp_path, device="cuda", **settings)


@pytest.fixture
def stored(tiny_model, tmp_path):
    """A hybrid model whose first probe is on disk: its folder, settings, reply and files."""
    folder = tiny_model("qwen3_5_moe")
    settings = tiered(folder, tmp_path / "kv")
    with redline.Engine(folder, **settings) as engine:
        expected = one_by_one(engine, PROBES[:1])
    return folder, settings, expected, sorted((tmp_path / "kv").glob("*/*/*"))


def test_the_files_are_private(stored, tmp_path):
    paths = [tmp_path / "kv", *(tmp_path / "kv").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}


def flip_a_bit(files):
    for path in files:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)


def rotate_names(files):
    contents = [path.read_bytes() for path in files]
    for path, data in zip(files, contents[1:] + contents[:1], strict=True):
        path.write_bytes(data)


def make_pipes(files):
    for path in files:
        path.unlink()
        os.mkfifo(path)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        rotate_names,
        make_pipes,
        lambda files: [os.truncate(path, 100) for path in files],
    ],
    ids=["a flipped bit", "another key's file", "a named pipe", "a cut file"],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(stored, damage):
    folder, settings, expected, files = stored
    damage(files)
    for tokens in 0, CACHED:
        with redline.Engine(folder, **settings) as engine:
            replies = one_by_one(engine, PROBES[:1])
        assert cached(replies) == [tokens]
        assert_same_bits(replies, expected, ["output"])


@pytest.mark.parametrize("change", ["weights", {"kv_cache_dtype": "fp8_e4m3"}], ids=str)
def test_other_bits_find_nothing_and_take_the_old_files_room(stored, tmp_path, change):
    folder, settings, _, files = stored
    if change == "weights":
        tensors, change = read_tensors(folder), {}
        next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)[5, 5] += 1
        folder = rewrite(folder, tmp_path / "edited", tensors)
    limit = 1.2 * sum(path.stat().st_size for path in files)
    settings = tiered(folder, tmp_path / "kv", hicache_storage_size=limit / 1e9, **change)
    with redline.Engine(folder, **settings) as engine:
        assert cached(one_by_one(engine, PROBES[:2])) == [0, 0]
    left = list((tmp_path / "kv").glob("*/*/*"))
    assert 0 < sum(path.stat().st_size for path in left) <= limit and set(left) - set(files)


def disk_cache(folder, identity="0" * 32, limit=10**9):
    config = DiskConfig(
        folder=str(folder),
        identity=identity,
        part="rank-0",
        parts=1,
        sharers=1,
        limit=limit,
        removes_obsolete=True,
    )
    cache = DiskCache(config)
    cache.scan()
    return cache


KEYS, PAGE = [bytes([n]) * 20 for n in range(30)], memoryview(bytes(968))


def test_a_folder_that_is_deleted_is_made_again(tmp_path):
    with closing(disk_cache(tmp_path / "kv")) as cache:
        shutil.rmtree(tmp_path / "kv")
        assert cache.write(KEYS[0], PAGE) and cache.read(KEYS[0], memoryview(bytearray(PAGE)))
        with closing(disk_cache(tmp_path / "kv", "1" * 32, limit=1000)) as other:
            assert other.write(KEYS[0], PAGE)
    assert len(list(tmp_path.glob("kv/*/*/*"))) == 2  # the new folder was locked too


def test_an_old_builds_files_make_room_on_a_file_system_smaller_than_the_limit(
    tmp_path, monkeypatch
):
    def space(_):
        free = 20 - len(list(tmp_path.glob("*/*/*")))
        return SimpleNamespace(f_frsize=1000, f_blocks=20, f_bavail=free)

    monkeypatch.setattr(os, "fstatvfs", space)
    for identity in "0" * 32, "1" * 32:
        with closing(disk_cache(tmp_path, identity)) as cache:
            assert sum(cache.write(key, PAGE) for key in KEYS) == 19


def test_the_files_of_a_server_that_started_later_are_not_deleted(tmp_path):
    with closing(disk_cache(tmp_path)) as cache:
        cache.write(KEYS[0], PAGE)
    with closing(disk_cache(tmp_path, "1" * 32, 1000)) as first, closing(disk_cache(tmp_path)):
        assert first.write(KEYS[0], PAGE)
    assert len(list(tmp_path.glob("*/*/*"))) == 2


def test_a_slow_step_is_not_taken_for_a_stuck_disk(stored, monkeypatch):
    folder, settings, _, _ = stored
    collect, read, may_read, now = CpuWorker.collect, DiskCache.read, threading.Event(), [0]

    def slow_collect(worker):
        """The reads end during a step of a minute."""
        while worker.copier._ended.qsize() < worker.copier._running:
            may_read.set()
            time.sleep(0.001)
        now[0] += 60
        return collect(worker)

    monkeypatch.setattr(CpuWorker, "collect", slow_collect)
    monkeypatch.setattr(DiskCache, "read", lambda *given: may_read.wait(30) and read(*given))
    monkeypatch.setattr(fetches, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with redline.Engine(folder, **settings) as engine:
        replies = generate(engine, [request(20, 30, GREEDY, 50), PROBES[0]], score_prompts=False)
    assert cached(replies) == [0, CACHED]


def test_a_folder_that_cannot_be_made_stops_the_launch(tiny_model, tmp_path):
    (tmp_path / "file").touch()
    settings = tiered(tiny_model("llama"), tmp_path / "file" / "kv")
    with pytest.raises(SettingError, match=r"--hicache-storage-dir .* Not a directory"):
        redline.Engine(tiny_model("llama"), **settings)


def test_a_stuck_disk_holds_up_no_other_request_and_only_costs_the_hit(stored, monkeypatch):
    folder, settings, expected, _ = stored
    is_reading, may_read = threading.Event(), threading.Event()
    monkeypatch.setattr(DiskCache, "read", lambda *_: is_reading.set() or not may_read.wait(60))
    with redline.Engine(folder, **settings) as engine:
        replies = []
        waiting = threading.Thread(target=lambda: replies.extend(one_by_one(engine, PROBES[:1])))
        waiting.start()
        assert is_reading.wait(30)
        one_by_one(engine, [request(20, 2, GREEDY, 50)])
        waiting.join()
        may_read.set()
    assert cached(replies) == [0]
    assert_same_bits(replies, expected, ["output"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_abort_during_a_copy_changes_no_bit(tiny_model, monkeypatch, device):
    folder, load = tiny_model("qwen3_5_moe"), HostCache.load
    is_loading, may_load = threading.Event(), threading.Event()

    def held_load(*arguments):
        is_loading.set()
        assert may_load.wait(60)
        load(*arguments)

    monkeypatch.setattr(HostCache, "load", held_load)
    with redline.Engine(folder, **tiered(folder, None, device=device)) as engine:
        expected = one_by_one(engine, PROBES)
        prompt, sampling = PROBES[0]
        core = engine._core
        stream = engine.generate(input_ids=prompt, sampling_params=sampling, stream=True)
        reader = threading.Thread(target=list, args=(stream,))
        reader.start()
        assert is_loading.wait(30)
        core._loop.call_soon_threadsafe(lambda: core.abort(list(core._live.values())))
        reader.join()
        while core.load.queued:
            time.sleep(0.01)
        # It runs while the aborted request's pages are still being written.
        one_by_one(engine, [request(100, 5, GREEDY, 50)])
        may_load.set()
        assert_same_bits(one_by_one(engine, PROBES), expected, ["output"])
