import openai
import pytest

from tests.api.agents.test_agents import KEY, TEMPLATE
from tests.api.scripted import ScriptedServer


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """It shows what it was given as JSON, and has GLM's marks."""
    path = tmp_path_factory.mktemp("responses") / "template.jinja"
    path.write_text(TEMPLATE)
    return path


@pytest.fixture(scope="module")
def server(tiny_model, template):
    server = ScriptedServer(tiny_model("llama"), chat_template=template, api_key=[KEY, "other"])
    server.http.headers["Authorization"] = f"Bearer {KEY}"
    url = f"{server.http.base_url}/v1"
    with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as server.openai:
        yield server
    server.close()
