"""Finds what this machine has, without importing torch or creating a CUDA context."""

import ctypes
import importlib.util
import runpy
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

from redline.spec.hardware import Gpu, Hardware

# From the driver's CUdevice_attribute.
_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 18, 75, 76
# By cgroup version: the mount, the limit, the usage, and the usage that the kernel can reclaim.
_CGROUP_V2 = ("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def probe_hardware(*, gpus: bool) -> Hardware:
    free = min([psutil.virtual_memory().available, *cgroup_headroom(Path("/"))])
    found = _visible_gpus(free) if gpus else ()
    return Hardware(free, found, _torch_has_cuda())


def cgroup_headroom(root: Path) -> Iterator[int]:
    """The bytes left under each memory limit on this process's groups and their ancestors."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            try:
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # not mounted here, or the limit is "max"
                continue
            yield max(left + sum(int(stats.get(key, 0)) for key in reclaimable), 0)


def _torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda") is not None


def _visible_gpus(host_free: int) -> tuple[Gpu, ...]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(_describe_gpu(driver, index, host_free) for index in range(count.value))


def _describe_gpu(driver: ctypes.CDLL, index: int, host_free: int) -> Gpu:
    device, total = ctypes.c_int(), ctypes.c_size_t()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    driver.cuDeviceGetUuid_v2(identity, device)

    def attribute(which: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), which, device)
        return value.value

    free = host_free if attribute(_INTEGRATED) else _free_memory(uuid.UUID(bytes=identity.raw))
    return Gpu(
        name.value.decode(),
        (attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)),
        total.value if free is None else min(free, total.value),
    )


def _free_memory(identity: uuid.UUID) -> int | None:
    """Asks NVML, because the driver tells only a process that holds a context."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    try:
        handle, total_free_used = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
        for prefix in ("GPU", "MIG"):
            if not (
                nvml.nvmlDeviceGetHandleByUUID(
                    f"{prefix}-{identity}".encode(), ctypes.byref(handle)
                )
                or nvml.nvmlDeviceGetMemoryInfo(handle, total_free_used)
            ):
                return total_free_used[1]
        return None
    finally:
        nvml.nvmlShutdown()
