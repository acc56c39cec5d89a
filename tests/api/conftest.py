import pytest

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
def server(start):
    return start()
