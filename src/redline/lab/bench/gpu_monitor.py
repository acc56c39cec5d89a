"""Samples the power and memory use of a local server's GPUs through NVML."""

import contextlib
import ipaddress
import socket
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil
import pynvml

from redline.lab.records import GpuUse

_BUSY_PERCENT = 10


class _Reading(NamedTuple):
    watts: float | None
    memory: Any
    busy_percent: float


class GpuMonitor:
    """Collects readings during a run, and sums them up for each card."""

    def __init__(self, devices: dict[int, Any], certain: bool) -> None:
        """Unless the devices are `certain` to be the server's, `finish` leaves out idle ones."""
        self._devices = devices
        self._certain = certain
        self._readings: dict[int, list[_Reading]] = {index: [] for index in devices}

    def sample(self) -> None:
        for index, device in self._devices.items():
            milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, device)
            rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, device)
            memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, device)
            reading = _Reading(milliwatts and milliwatts / 1000, memory, rates.gpu if rates else 0)
            self._readings[index].append(reading)

    def finish(self) -> list[GpuUse]:
        return [
            self._use(index, readings)
            for index, readings in self._readings.items()
            if readings
            if self._certain or fmean(each.busy_percent for each in readings) >= _BUSY_PERCENT
        ]

    def _use(self, index: int, readings: list[_Reading]) -> GpuUse:
        watts = [each.watts for each in readings if each.watts]
        memory = [each.memory for each in readings if each.memory]
        return GpuUse(
            index=index,
            name=_ask(pynvml.nvmlDeviceGetName, self._devices[index]) or "unknown",
            mean_power_w=fmean(watts) if watts else None,
            peak_power_w=max(watts, default=None),
            peak_memory_bytes=max((each.used for each in memory), default=None),
            total_memory_bytes=max((each.total for each in memory), default=None),
        )


@contextlib.contextmanager
def monitor_gpus(base_url: str, device: object) -> Iterator[GpuMonitor]:
    """Yields a monitor of the server's cards.

    It has no cards if the server is on another machine or uses the CPU, or if NVML is missing.
    """
    url = urlsplit(base_url)
    if device == "cpu" or not _is_local(url.hostname):
        yield GpuMonitor({}, True)
        return
    _ask(pynvml.nvmlInit)  # if this fails, so does every later call
    try:
        count = _ask(pynvml.nvmlDeviceGetCount) or 0
        handles = {k: _ask(pynvml.nvmlDeviceGetHandleByIndex, k) for k in range(count)}
        devices = {index: handle for index, handle in handles.items() if handle is not None}
        pids = (
            _server_pids(url.port or (443 if url.scheme == "https" else 80)) if devices else set()
        )
        own = {index: handle for index, handle in devices.items() if _pids_on(handle) & pids}
        # In a container NVML reports the host's process ids, so none may match. Then every card is
        # a candidate.
        yield GpuMonitor(own or devices, certain=bool(own))
    finally:
        _ask(pynvml.nvmlShutdown)


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls NVML, and returns None if the card does not support the query."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _is_local(host: str | None) -> bool:
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except OSError:
        return False
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    addresses = map(ipaddress.ip_address, found)
    return bool(found & own) or any(each.is_loopback or each.is_unspecified for each in addresses)


def _server_pids(port: int) -> set[int]:
    """Returns the ids of the process that listens on the port, and of its descendants."""
    pids: set[int] = set()
    with contextlib.suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if (
                each.status == psutil.CONN_LISTEN
                and each.laddr
                and each.laddr.port == port
                and each.pid
            ):
                children = psutil.Process(each.pid).children(recursive=True)
                pids |= {each.pid, *(child.pid for child in children)}
    return pids


def _pids_on(device: Any) -> set[int]:
    return {each.pid for each in _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or ()}
