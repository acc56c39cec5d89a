"""Other people's clients, unchanged. REDLINE_<CLIENT>_PYTHON names a Python that has one."""

import json
import os
import socket
import subprocess
import time

import httpx
import pytest

from tests.api.served import Served

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "Hi"}]
TASK = """
task: {kind}
dataset_path: json
dataset_kwargs: {{data_files: {{test: rows.jsonl}}}}
test_split: test
output_type: {kind}
doc_to_text: question
doc_to_target: answer
"""


def python_with(client):
    name = f"REDLINE_{client}_PYTHON"
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


def run(python, line, folder):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder)}
    subprocess.run([python, "-m", *line.split()], check=True, cwd=folder, env=os.environ | offline)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@pytest.fixture(scope="module")
def served(tiny_model):
    with Served(tiny_model("qwen3_moe")) as served:
        yield served


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_sglang_1_completes_every_request(served, tmp_path, backend):
    line = (
        f"sglang.benchmark.server_traffic --backend {backend} --base-url {served.url} "
        "--dataset-name random-ids --num-prompts 8 --random-input-len 64 --random-output-len 32 "
        "--random-range-ratio 1 --flush-cache --output-file result.jsonl"
    )
    run(python_with("SGLANG_1"), line, tmp_path)
    result = json.loads((tmp_path / "result.jsonl").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (8, 8 * 32)


def test_the_router_shares_requests_between_two_replicas(served, tiny_model):
    python, port = python_with("ROUTER"), free_port()
    chat = {"model": str(tiny_model("qwen3_moe")), "messages": HI, "temperature": 0}
    chat |= {"max_tokens": 20, "regex": "[a-z]{5}"}
    native = {"text": "Hi", "sampling_params": {"temperature": 0, "max_new_tokens": 5}}
    with (
        Served(tiny_model("qwen3_moe")) as other,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        line = (
            f"sglang_router.launch_router --host 127.0.0.1 --port {port} --policy round_robin "
            f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()} "
            f"--worker-urls {served.url} {other.url}"
        )
        router = subprocess.Popen([python, "-m", *line.split()])
        try:
            while healthy_workers(http) < 2:
                assert router.poll() is None
                time.sleep(0.5)
            before = [each.metric("num_requests_total") for each in (served, other)]
            replies = [http.post("/v1/chat/completions", json=chat).json() for _ in range(4)]
            texts = [http.post("/generate", json=native).json()["text"] for _ in range(2)]
            streams = [
                http.post("/v1/chat/completions", json=chat | {"stream": True}) for _ in "ab"
            ]
        finally:
            router.kill()
            router.wait()
        after = [each.metric("num_requests_total") for each in (served, other)]
    assert [b - a for a, b in zip(before, after, strict=True)] == [4, 4]
    direct = served.http.post("/v1/chat/completions", json=chat).json()
    assert all(reply["choices"] == direct["choices"] for reply in replies) and texts[0] == texts[1]
    assert all(stream.text.endswith("data: [DONE]\n\n") for stream in streams)


def healthy_workers(http):
    try:
        return sum(worker["is_healthy"] for worker in http.get("/workers").json()["workers"])
    except httpx.TransportError:
        return 0


def test_guidellm_completes_every_request(served, tmp_path):
    line = (
        f"guidellm run --backend kind=openai_http,target={served.url} "
        "--profile kind=concurrent,streams=4 --constraint kind=max_requests,count=8 "
        "--data kind=synthetic_text,prompt_tokens=32,output_tokens=32"
    )
    run(python_with("GUIDELLM"), line, tmp_path)
    [result] = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    totals = result["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (8, 0)


def test_lm_eval_scores_as_it_does_with_transformers(served, tiny_model, tmp_path):
    python, folder = python_with("LM_EVAL"), tiny_model("qwen3_moe")
    rows = [{"question": f"{n} and {n} make", "answer": f" {2 * n}"} for n in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "a.yaml").write_text(TASK.format(kind="loglikelihood"))
    (tmp_path / "b.yaml").write_text(
        TASK.format(kind="generate_until") + "generation_kwargs: {until: [x], max_gen_toks: 4}"
    )
    models = {
        "local-completions": f"model={folder},base_url={served.url}/v1/completions --batch_size 2",
        "hf": f"pretrained={folder},dtype=float32 --device cpu",
    }
    perplexities = []
    for model, arguments in models.items():
        line = f"lm_eval --model {model} --model_args {arguments} --output_path {model}"
        run(python, f"{line} --include_path . --tasks loglikelihood,generate_until", tmp_path)
        [path] = (tmp_path / model).rglob("results*.json")
        results = json.loads(path.read_text())["results"]
        assert "exact_match,none" in results["generate_until"]
        perplexities.append(results["loglikelihood"]["perplexity,none"])
    assert perplexities[0] == pytest.approx(perplexities[1], rel=0.05)
