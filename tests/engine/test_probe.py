"""The probe against stand-ins for the CUDA driver and for NVML's shared library."""

import ctypes
import sys

import pynvml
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


class Nvml:
    """Answers for one device. The real `pynvml` calls it in place of the C library."""

    def __init__(self, prefix, memory_status=pynvml.NVML_SUCCESS):
        self._uuid = f"{prefix}-00010203-0405-0607-0809-0a0b0c0d0e0f".encode()
        self._memory_status = memory_status
        self.sessions = 0

    def nvmlInitWithFlags(self, flags):
        self.sessions += 1
        return pynvml.NVML_SUCCESS

    def nvmlShutdown(self):
        self.sessions -= 1
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = 8
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetHandleByUUID(self, uuid, device):
        return pynvml.NVML_SUCCESS if uuid.value == self._uuid else pynvml.NVML_ERROR_NOT_FOUND

    def nvmlDeviceGetMemoryInfo(self, device, memory):
        memory._obj.free = 7 * GIB
        return self._memory_status


@pytest.fixture
def probe_with(monkeypatch):
    real = ctypes.CDLL

    def run(*card, nvml=None):
        def load(name, *arguments, **options):
            if name == "libnvidia-ml.so.1":
                if nvml is None:
                    raise OSError(name)
                return nvml
            return Driver(*card) if name == "libcuda.so.1" else real(name, *arguments, **options)

        monkeypatch.setattr(pynvml, "CDLL", load)
        monkeypatch.setattr(pynvml, "nvmlLib", None)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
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


@pytest.mark.parametrize("prefix", ["GPU", "MIG"])
def test_nvml_gives_the_free_memory_of_a_card_or_a_mig_instance(probe_with, prefix):
    found = probe_with("NVIDIA H100", (9, 0), 0, nvml=(nvml := Nvml(prefix)))
    [gpu] = found.gpus
    assert (gpu.free_memory, found.machine_gpus, nvml.sessions) == (7 * GIB, 8, 0)


@pytest.mark.parametrize(
    "nvml", [None, Nvml("other"), Nvml("GPU", pynvml.NVML_ERROR_NO_PERMISSION)]
)
def test_without_an_answer_from_nvml_all_memory_counts_as_free(probe_with, nvml):
    assert probe_with("NVIDIA H100", (9, 0), 0, nvml=nvml).gpus[0].free_memory == 4096 * GIB


def test_an_older_card_is_named_with_what_it_lacks(probe_with):
    hardware = probe_with("NVIDIA A100", (8, 0), 0)
    assert not hardware.gpus[0].shares_host_memory
    assert hardware.gpu_obstacle(0).startswith("NVIDIA A100 has compute capability 8.0")


def test_missing_bindings_are_named_with_the_remedy(probe_with, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    obstacle = probe_with("NVIDIA H100", (9, 0), 0).gpu_obstacle(0)
    assert "pip install 'cuda-bindings[all]==13.*'" in obstacle
