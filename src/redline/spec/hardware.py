"""What resolving the settings needs to know about a machine. Sizes are in bytes."""

from dataclasses import dataclass

from redline.spec.errors import SettingError

Version = tuple[int, int]

_MIN_CAPABILITY = (9, 0)
_MIN_NVRTC = (12, 8)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Version
    free_memory: int  # measured before this server creates its CUDA context
    shares_host_memory: bool = False  # unified memory, as on a DGX Spark
    total_memory: int = 0  # 0 for a card that is only planned for, which is taken to be idle


@dataclass(frozen=True)
class CudaSoftware:
    """The CUDA version of each part, or None where it is missing."""

    driver: Version
    torch: Version | None
    nvrtc: Version | None  # the library that cuda-bindings loads
    targets: tuple[Version, ...]  # the capabilities that NVRTC compiles for


@dataclass(frozen=True)
class Hardware:
    """A machine as `engine/probe.py` finds it, or as `redline plan` and tests describe it."""

    free_memory: int  # host memory, within any container's limit
    gpus: tuple[Gpu, ...] = ()  # the visible ones, in CUDA's order
    software: CudaSoftware | None = None  # None if it was not probed; it is then assumed to work
    machine_gpus: int = 0  # counts those that CUDA_VISIBLE_DEVICES hides; 0 if unknown

    def gpu_obstacle(self, index: int) -> str | None:
        """Why the kernels cannot run on this GPU, if they cannot."""
        if not self.gpus:
            return "no GPU is visible; check the NVIDIA driver and CUDA_VISIBLE_DEVICES"
        if index >= len(self.gpus):
            last = len(self.gpus) - 1
            raise SettingError(
                f"--base-gpu-id is {index}, but the last visible GPU is number {last}"
            )
        gpu = self.gpus[index]
        if gpu.capability < _MIN_CAPABILITY:
            return (
                f"{gpu.name} has compute capability {_dotted(gpu.capability)}, and the kernels "
                f"need {_dotted(_MIN_CAPABILITY)} or later"
            )
        return None if self.software is None else _software_obstacle(self.software, gpu)


def _software_obstacle(software: CudaSoftware, gpu: Gpu) -> str | None:
    if software.torch is None:
        return f"torch was built without CUDA; install a CUDA build to use {gpu.name}"
    if software.nvrtc is None:
        return (
            "NVRTC cannot be loaded through cuda-bindings; to use "
            f"{gpu.name}, run `pip install 'cuda-bindings[all]=={software.torch[0]}.*'`"
        )
    if software.nvrtc < _MIN_NVRTC:
        return (
            f"NVRTC is version {_dotted(software.nvrtc)}, and the kernels need "
            f"{_dotted(_MIN_NVRTC)} or later; install a torch built for a newer CUDA"
        )
    if gpu.capability not in software.targets:
        return (
            f"NVRTC {_dotted(software.nvrtc)} cannot compile for {gpu.name} (compute capability "
            f"{_dotted(gpu.capability)}); install a torch built for a newer CUDA"
        )
    for name, (major, _) in ("torch", software.torch), ("cuda-bindings", software.nvrtc):
        if major > software.driver[0]:
            return (
                f"{name} is built for CUDA {major}, but the driver supports only "
                f"{_dotted(software.driver)}; update the driver, or install an older build"
            )
    return None


def _dotted(version: Version) -> str:
    return "{}.{}".format(*version)
