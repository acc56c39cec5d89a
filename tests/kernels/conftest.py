import pytest

from tests.kernels.cases import cpu_kernels


@pytest.fixture(scope="session")
def kernels():
    return cpu_kernels()
