"""Installed as a user would, with no checkout on the path."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.api.served import Served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parent.parent


def files_of(package):
    found = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in found if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    torch = f"torch=={version('torch').partition('+')[0]}"
    subprocess.run([folder / "bin" / "pip", "install", "-q", torch], check=True)
    return folder


@pytest.fixture(params=["wheel", "git"])
def requirement(request, tmp_path):
    if request.param == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("not a git checkout")
        return f"git+{ROOT.as_uri()}"
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    return next(tmp_path.glob("*.whl"))


def test_an_installed_copy_is_whole_and_serves(
    environment, requirement, tiny_model, tmp_path, monkeypatch
):
    pip = environment / "bin" / "pip"
    subprocess.run([pip, "uninstall", "-qy", "redline"], check=True)
    subprocess.run([pip, "install", "-q", requirement], check=True)
    [package] = environment.glob("lib/*/site-packages/redline")
    sources = files_of(ROOT / "src" / "redline")
    assert {path.suffix for path in sources} >= {".cu", ".cuh", ".json", ".jinja"}
    assert files_of(package) == sources

    model = tiny_model("qwen3_moe")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    with Served(model, program=[environment / "bin" / "redline", "serve"]) as served:
        messages = [{"role": "user", "content": "Hello"}]
        body = {"messages": messages, "max_tokens": 5, "ignore_eos": True}
        reply = served.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    assert reply["usage"]["completion_tokens"] == 5
