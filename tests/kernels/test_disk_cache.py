"""A start survives any state of its caches: CPU kernels, GPU kernels and the self-test's pass."""

import ctypes
import functools
import os
import random
import resource
import types
from contextlib import contextmanager

import numba
import pytest

from benchmarks.harness.shapes import random_shape
from redline.kernels.cuda import compiler
from redline.kernels.jit.compiler import INT, compile_function
from redline.kernels.ops.gemm.table import SHIPPED, file_name, load_tiles, user_table
from redline.kernels.selftest import first_start
from tests.kernels.cards import H100, SPARK

SHAPE = random_shape("fp8")


@pytest.fixture(autouse=True)
def obey_permissions():
    """Even as root: the thread gives up CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH for one test."""
    libc, words = ctypes.CDLL(None), ctypes.c_uint32
    header, held = (words * 2)(0x20080522, 0), (words * 6)()
    assert libc.capget(header, held) == 0
    assert libc.capset(header, (words * 6)(held[0] & ~0b110, *held[1:])) == 0
    yield
    libc.capset(header, held)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[random.Random(0).randrange(len(data) // 4, len(data) // 2)] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "one bit": flip_a_bit,
    "folder": lambda path: (path.unlink(), (path / "inner").mkdir(parents=True)),
    "pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "link loop": lambda path: (path.unlink(), path.symlink_to(path)),
    "unreadable": lambda path: path.chmod(0),
}
each_damage = pytest.mark.parametrize("damage", DAMAGE)


compile_once = functools.cache(compiler.compile_kernel)


def triple(x):
    return 3 * x + 1


def start_cpu(monkeypatch):
    compiled = compile_function(triple, INT(INT))
    assert compiled.ctypes(14) == 43
    return not compiled.cache_hits


def start_gpu(monkeypatch):
    kernel, compiles = compiler.kernel("ops/embedding/gather.cu", 128), []
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compile_kernel", lambda *a: compiles.append(a) or compile_once(*a))
        cubin = compiler.compile_cached(kernel, H100.capability)
    assert cubin == compile_once(kernel, H100.capability)[0]
    return bool(compiles)


def start_new_card(monkeypatch):
    runs = []
    monkeypatch.setattr(first_start, "compile_checks", lambda *_: None)
    monkeypatch.setattr(first_start, "run_checks", lambda *a: runs.append(a) or [])
    kernels = types.SimpleNamespace(runtime=types.SimpleNamespace(card=SPARK))
    first_start.check_new_card(kernels, SHAPE)
    return bool(runs)


# Each checks its own result, and returns whether it had to do the work again.
STARTS = {"*.nbi": start_cpu, "*.nbc": start_cpu, "*.cubin": start_gpu, "passed-*": start_new_card}
each_cache = pytest.mark.parametrize("start", [start_cpu, start_gpu, start_new_card])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator", False)
    return tmp_path


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


@contextmanager
def full_disk():
    """Files can still be created, but writing fails after a few bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@each_damage
@pytest.mark.parametrize("pattern", STARTS)
def test_a_damaged_file_is_made_again_and_repaired(cache, monkeypatch, pattern, damage):
    start = STARTS[pattern]
    assert start(monkeypatch)
    sound, (path,) = files_in(cache), cache.rglob(pattern)
    DAMAGE[damage](path)
    assert [start(monkeypatch), start(monkeypatch)] == [True, False]
    assert files_in(cache) == sound


@each_cache
def test_a_full_disk_leaves_no_file_and_is_named_once(cache, monkeypatch, caplog, start):
    with full_disk():
        worked = [start(monkeypatch), start(monkeypatch)]
    assert worked == [True, True] and not files_in(cache)
    assert caplog.text.count(f"Cannot write to the cache in {cache}") == 1
    assert [start(monkeypatch), start(monkeypatch)] == [True, False]


@each_cache
def test_a_read_only_cache_with_a_damaged_file_is_left_as_it_is(cache, monkeypatch, start):
    start(monkeypatch)
    files = files_in(cache)
    DAMAGE["cut"](files[0])
    files[0].parent.chmod(0o555)
    try:
        start(monkeypatch)
    finally:
        files[0].parent.chmod(0o755)
    assert files_in(cache) == files


@each_cache
def test_a_file_in_place_of_the_caches_folder_is_left_as_it_is(cache, monkeypatch, start):
    cache.rmdir()
    cache.write_text("mine")
    start(monkeypatch)
    assert cache.read_text() == "mine"


def test_machine_code_of_another_function_is_never_run(cache, monkeypatch):
    def other(x):
        return 0

    start_cpu(monkeypatch)
    compile_function(other, numba.types.int32(INT))
    (own,), (foreign,) = cache.rglob("*triple*.nbc"), cache.rglob("*other*.nbc")
    foreign.replace(own)
    assert start_cpu(monkeypatch)


@each_damage
def test_a_damaged_tuned_table_leaves_the_shipped_tiles(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    shipped, path = load_tiles(H100), user_table(H100)
    path.parent.mkdir(parents=True)
    path.write_bytes((SHIPPED / file_name(H100)).read_bytes())
    DAMAGE[damage](path)
    assert shipped and load_tiles(H100).keys() >= shipped.keys()
