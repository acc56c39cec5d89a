"""SGLang's own load generator, unchanged. REDLINE_SGLANG_PYTHON names a Python that has it."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.api.served import Served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def sglang_python(tmp_path_factory):
    if ready := os.environ.get("REDLINE_SGLANG_PYTHON"):
        return ready
    folder = tmp_path_factory.mktemp("sglang")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = folder / "bin" / "python"
    for packages in (
        f"torch=={version('torch').partition('+')[0]}",
        "aiohttp transformers pybase64 requests IPython pillow datasets",
        "--no-deps sglang==0.5.9",
    ):
        subprocess.run([python, "-m", "pip", "install", "-q", *packages.split()], check=True)
    return python


@pytest.fixture(scope="module")
def served(tiny_model):
    with Served(tiny_model("qwen3_moe")) as served:
        yield served


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_bench_serving_completes_every_request(sglang_python, served, tmp_path, backend):
    generated = served.metric("generation_tokens_total")
    flags = (
        f"--backend {backend} --base-url {served.url} --dataset-name random-ids --num-prompts 16 "
        "--random-input-len 64 --random-output-len 32 --random-range-ratio 1 --warmup-requests 0 "
        "--flush-cache --output-details --output-file result.jsonl"
    )
    command = [sglang_python, "-m", "sglang.bench_serving", *flags.split()]
    subprocess.run(command, check=True, cwd=tmp_path)
    result = json.loads((tmp_path / "result.jsonl").read_text())
    assert (result["completed"], result["errors"]) == (16, [""] * 16)
    assert all(result["generated_texts"])
    assert result["total_output_tokens"] == 16 * 32
    assert served.metric("generation_tokens_total") == generated + 16 * 32
    assert result["server_info"]["exact"]
