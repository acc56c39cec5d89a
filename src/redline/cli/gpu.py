"""Opens the GPU for the commands that cannot do without one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from redline.engine.probe import probe_hardware
from redline.spec.errors import SettingError
from redline.spec.settings.validation import validate

if TYPE_CHECKING:
    from redline.kernels.gpu import GpuKernels


@contextmanager
def open_gpu(index: int) -> Iterator["GpuKernels"]:
    """Raises SettingError if the GPU cannot be used, or runs out of memory inside."""
    validate({"base_gpu_id": index})
    if obstacle := probe_hardware(gpus=True).gpu_obstacle(index):
        raise SettingError(obstacle)

    # These imports come late, so that a refusal neither waits for torch nor needs cuda-bindings.
    import torch

    from redline.kernels.cuda.runtime import Runtime
    from redline.kernels.gpu import GpuKernels

    try:
        yield GpuKernels(Runtime.open(torch.device("cuda", index)))
    except torch.OutOfMemoryError as error:
        raise SettingError(
            f"GPU {index} ran out of memory; free it, or pick another with --base-gpu-id"
        ) from error
