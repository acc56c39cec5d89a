import gc
import hashlib
import logging
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest

# By default torch's idle threads spin. Beside another test process, that makes small operations ten
# times slower. This must be set before torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

MAKE_TINY = Path(__file__).with_name("make_tiny.py")
# These take most of a tiny model's time, so one process imports them, and forks for each model.
PRELOADED = ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"]


@cache
def has_cuda():
    import torch

    return torch.cuda.is_available()


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and its children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_cuda():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_itemcollected(item):
    if {"granite", "smollm"} & set(getattr(item, "fixturenames", ())):
        item.add_marker(pytest.mark.hub)


@pytest.fixture(autouse=True)
def leave_the_card_free(request):
    """The next test may start a server, or another worker may share the card."""
    yield
    if request.node.get_closest_marker("gpu"):
        import torch

        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def unconfigured_log():
    """An engine configures the package's logger for its process, and so for later tests."""
    logger = logging.getLogger("redline")
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def run_make_tiny(*arguments):
    sys.argv[1:] = arguments
    runpy.run_path(str(MAKE_TINY), run_name="__main__")


def make_tiny(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=run_make_tiny, args=arguments, daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0, f"make_tiny.py {' '.join(arguments)} failed"


@pytest.fixture(scope="session")
def tiny_model(pytestconfig, tmp_path_factory):
    """Gives a family's tiny checkpoint. It outlives the run, so copy it before changing it."""
    key = hashlib.sha256(MAKE_TINY.read_bytes() + version("transformers").encode()).hexdigest()
    if hasattr(pytestconfig, "cache"):
        root = pytestconfig.cache.mkdir(f"tiny-{key[:12]}")
    else:
        root = tmp_path_factory.mktemp("tiny")

    def folder_of(family, *flags):
        folder = root / "".join([family, *flags])
        if not folder.exists():
            draft = tempfile.mkdtemp(dir=root)
            try:
                make_tiny(family, draft, *flags)
                os.rename(draft, folder)
            except OSError:
                if not folder.exists():  # otherwise a parallel run finished first
                    raise
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def granite():
    from redline.checkpoint.hub import locate

    return locate("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.fixture(scope="session")
def smollm():
    from redline.checkpoint.hub import locate

    return locate("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def shared_configs(pytestconfig):
    folder = pytestconfig.rootpath.parent / "shared" / "configs"
    if not folder.is_dir():
        pytest.skip("the published configs are not in ../shared/configs")
    return folder
