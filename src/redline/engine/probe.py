"""Finds this machine's memory and GPUs, without importing torch or creating a CUDA context.

The CUDA driver lists the GPUs, because NVML ignores CUDA_VISIBLE_DEVICES and has its own order. The
driver is called through ctypes, so that a missing cuda-bindings can be reported with its remedy.
"""

import ctypes
import importlib.util
import runpy
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from redline.spec.hardware import CudaSoftware, Gpu, Hardware, Version

# These are values of the driver's CUdevice_attribute enum.
_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 18, 75, 76
# For each cgroup version: its folder under /sys/fs/cgroup, the files that hold the limit and the
# usage, and the keys in memory.stat for the page cache, which the kernel can reclaim.
_CGROUP_V2 = ("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def probe_hardware(*, gpus: bool) -> Hardware:
    free = min([psutil.virtual_memory().available, *cgroup_headroom(Path("/"))])
    driver = _open_driver() if gpus else None
    count = ctypes.c_int()
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)):
        return Hardware(free)
    found = tuple(_describe_gpu(driver, index, free) for index in range(count.value))
    software = CudaSoftware(_driver_version(driver), _torch_cuda(), *_nvrtc())
    return Hardware(free, found, software, _machine_gpus())


def gpu_wiring(indices: Sequence[int]) -> Iterator[tuple[int, str, list[int]]]:
    """Yields each GPU's index, its PCI address, and those of the others that it can reach."""
    driver = _open_driver()
    assert driver is not None, "`probe_hardware` has found these GPUs"
    devices = {index: ctypes.c_int() for index in indices}
    for index, device in devices.items():
        driver.cuDeviceGet(ctypes.byref(device), index)
    for index, device in devices.items():
        address, peers = ctypes.create_string_buffer(32), []
        driver.cuDeviceGetPCIBusId(address, len(address), device)
        for other in sorted(devices.keys() - {index}):
            driver.cuDeviceCanAccessPeer(
                ctypes.byref(can := ctypes.c_int()), device, devices[other]
            )
            if can.value:
                peers.append(other)
        yield index, address.value.decode(), peers


def cgroup_headroom(root: Path) -> Iterator[int]:
    """The bytes left under each memory limit on this process's cgroups and their ancestors."""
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
            except (OSError, ValueError):  # the cgroup is not mounted here, or the limit is "max"
                continue
            yield max(left + sum(int(stats.get(key, 0)) for key in reclaimable), 0)


def _open_driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def _driver_version(driver: ctypes.CDLL) -> Version:
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _torch_cuda() -> Version | None:
    """The CUDA version that torch was built for, read without the slow import of torch."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda")
    if version is None:
        return None
    major, minor, *_ = map(int, version.split("."))
    return major, minor


def _nvrtc() -> tuple[Version | None, tuple[Version, ...]]:
    """NVRTC's version, and the compute capabilities that it compiles for."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
        _, targets = nvrtc.nvrtcGetSupportedArchs()
    except (ImportError, OSError, RuntimeError):  # cuda-bindings or NVRTC itself is missing
        return None, ()
    return (major, minor), tuple(divmod(target, 10) for target in targets)


def _describe_gpu(driver: ctypes.CDLL, index: int, host_free: int) -> Gpu:
    device, total = ctypes.c_int(), ctypes.c_size_t()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    # Only the _v2 call gives a MIG instance's own UUID. Drivers before CUDA 11.4 lack it.
    getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)(identity, device)

    def attribute(which: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), which, device)
        return value.value

    integrated = bool(attribute(_INTEGRATED))  # unified memory, for which NVML has no figures
    free = host_free if integrated else _free_memory(uuid.UUID(bytes=identity.raw))
    return Gpu(
        name.value.decode(),
        (attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)),
        total.value if free is None else min(free, total.value),
        integrated,
        total.value,
    )


def _machine_gpus() -> int:
    count = 0
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        pynvml.nvmlShutdown()
    return count


def _free_memory(identity: uuid.UUID) -> int | None:
    """Asks NVML, because the CUDA driver tells only a process that holds a context."""
    free = None
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for prefix in ("GPU", "MIG"):  # the UUID does not say which of the two it is
            with suppress(pynvml.NVMLError):
                device = pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{identity}")
                free = pynvml.nvmlDeviceGetMemoryInfo(device).free
                break
        pynvml.nvmlShutdown()
    return free
