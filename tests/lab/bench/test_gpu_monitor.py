import os
import socket
from types import SimpleNamespace

import pynvml
import pytest

from redline.lab.bench.gpu_monitor import monitor_gpus
from redline.lab.records import GpuUse


@pytest.fixture
def cards(monkeypatch):
    """Stands in for the driver: an idle card, a busy one, and a busy one that gives no power."""
    cards = [
        SimpleNamespace(name=name, busy=busy, power=iter(power), pids=[])
        for name, busy, power in (("idle", 0, [7e4] * 2), ("A", 90, [4e5, 6e5]), ("B", 90, []))
    ]

    def power(card):
        if (milliwatts := next(card.power, None)) is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return milliwatts

    for name, answer in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetPowerUsage": power,
        "DeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=card.busy),
        "DeviceGetMemoryInfo": lambda card: SimpleNamespace(used=60, total=80),
        "DeviceGetComputeRunningProcesses": lambda c: [SimpleNamespace(pid=p) for p in c.pids],
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    return cards


def watched(host="127.0.0.1", device="cuda"):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        monitor_gpus(f"http://{host}:{server.getsockname()[1]}", device) as watch,
    ):
        watch.sample()
        watch.sample()
        return watch.finish()


def test_only_the_cards_of_the_servers_process_count(cards):
    cards[1].pids = [os.getpid()]
    memory = {"peak_memory_bytes": 60, "total_memory_bytes": 80}
    assert watched() == [GpuUse(index=1, name="A", mean_power_w=500, peak_power_w=600, **memory)]


def test_where_processes_are_hidden_the_busy_cards_count(cards):
    assert [(gpu.name, gpu.mean_power_w) for gpu in watched()] == [("A", 500), ("B", None)]


def test_a_server_elsewhere_or_on_the_cpu_has_no_cards(cards):
    assert watched("203.0.113.9") == watched(device="cpu") == []  # only looked up, never called
