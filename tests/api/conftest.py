import functools

import pytest

from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.launch import prepare
from tests.api.prompts import ALSO_PUBLISHED, FAMILIES, PUBLISHED, Prompts
from tests.api.scripted import ScriptedServer


@pytest.fixture
def start(tiny_model):
    servers = []

    def start(folder=None, **settings):
        servers.append(ScriptedServer(folder or tiny_model("llama"), **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def log(caplog):
    caplog.set_level("DEBUG", "redline")
    return caplog


@pytest.fixture
def server(start):
    return start()


@pytest.fixture(scope="session")
def prompts_of(request, tiny_model):
    """Gives a family's `Prompts`, or skips if its template is absent."""
    processor = InputProcessor(prepare({"model": str(tiny_model("llama")), "device": "cpu"}))

    @functools.cache
    def prompts_of(family):
        is_published = family in PUBLISHED + ALSO_PUBLISHED
        folder = request.getfixturevalue("shared_configs") if is_published else None
        return Prompts(processor, family, folder)

    return prompts_of


@pytest.fixture(params=FAMILIES)
def prompts(request, prompts_of):
    return prompts_of(request.param)
