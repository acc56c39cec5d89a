import pytest

from redline.kernels.cpu import CpuKernels


@pytest.fixture(scope="session")
def kernels():
    return CpuKernels()
