import sys
from contextlib import closing

import pytest

from redline.engine.executor import nodes
from tests.engine.conftest import full_depth  # noqa: F401
from tests.parallel.zygote import Zygote


@pytest.fixture(scope="session")
def shared_zygote():
    if sys.platform != "linux":
        pytest.skip("ranks run only on Linux")
    with closing(Zygote()) as zygote:
        yield zygote


@pytest.fixture
def zygote(shared_zygote, monkeypatch):
    """Engines then fork their ranks."""
    monkeypatch.setattr(nodes, "spawn", shared_zygote.spawn)
    shared_zygote.prepare, shared_zygote.ranks = None, []
    return shared_zygote


@pytest.fixture(scope="session")
def divisible(tiny_model):
    def folder_of(family, ranks=2):
        changed = family in ("qwen3_5_moe", "qwen4_exp") or (family == "deepseek_v4" and ranks > 2)
        return tiny_model(family, *["--divisible"] * changed)

    return folder_of
