"""The probe against a stand-in for the driver, on machines without NVML."""

import ctypes
import sys

import pytest

from redline.engine import probe
from redline.spec.cost.memory import GIB


class Driver:
    def __init__(self, name, capability, integrated):
        self._name = name
        self._attributes = {18: integrated, 75: capability[0], 76: capability[1]}

    def cuInit(self, flags):
        return 0

    def cuDriverGetVersion(self, version):
        version._obj.value = 13010

    def cuDeviceGetCount(self, count):
        count._obj.value = 1

    def cuDeviceGet(self, device, index):
        device._obj.value = index

    def cuDeviceGetName(self, name, length, device):
        name.value = self._name.encode()

    def cuDeviceTotalMem_v2(self, total, device):
        total._obj.value = 4096 * GIB

    def cuDeviceGetUuid(self, identity, device):
        identity.raw = bytes(range(16))

    def cuDeviceGetAttribute(self, value, which, device):
        value._obj.value = self._attributes[which]


@pytest.fixture
def probe_with(monkeypatch):
    real = ctypes.CDLL

    def run(*card):
        def load(name, *arguments, **options):
            if name == "libnvidia-ml.so.1":
                raise OSError(name)
            return Driver(*card) if name == "libcuda.so.1" else real(name, *arguments, **options)

        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(probe, "_torch_cuda", lambda: (13, 0))
        return probe.probe_hardware(gpus=True)

    return run


def test_a_spark_has_only_what_the_host_has_free(probe_with):
    hardware = probe_with("NVIDIA GB10", (12, 1), 1)
    [gpu] = hardware.gpus
    assert gpu.shares_host_memory and gpu.free_memory == hardware.free_memory
    assert hardware.software.driver == (13, 1)
    assert hardware.gpu_obstacle(0) is None


def test_an_older_card_is_named_with_what_it_lacks(probe_with):
    hardware = probe_with("NVIDIA A100", (8, 0), 0)
    assert not hardware.gpus[0].shares_host_memory
    assert hardware.gpu_obstacle(0).startswith("NVIDIA A100 has compute capability 8.0")


def test_missing_bindings_are_named_with_the_remedy(probe_with, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    obstacle = probe_with("NVIDIA H100", (9, 0), 0).gpu_obstacle(0)
    assert "pip install 'cuda-bindings[all]==13.*'" in obstacle
