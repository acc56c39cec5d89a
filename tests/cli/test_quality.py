import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.batched import Batched
from redline.cli.main import main
from redline.kernels.cpu import CpuKernels
from redline.lab.quality.scores import read_texts
from redline.models.load import load_model
from redline.spec.model_config import read_shape
from tests.api.served import Served


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def quality(capsys):
    def quality(*words, status=0):
        capsys.readouterr()
        assert main(["quality", *map(str, words), "--json"]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return quality


@pytest.fixture(scope="module")
def served(tiny_model):
    with Served(tiny_model("qwen3_moe"), "--device", "cpu") as served:
        yield served


@contextlib.contextmanager
def proxy(url, hidden=(), change=lambda body: body):
    """The server without its `hidden` routes, and with each reply passed through `change`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {"Content-Type": "application/json"}
            route = "/missing" if self.path in hidden else self.path
            reply = client.request(self.command, route, content=body, headers=headers)
            self.send_response(reply.status_code)
            self.end_headers()
            self.wfile.write(change(reply.content) if self.path == "/generate" else reply.content)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with (
        httpx.Client(base_url=url, trust_env=False, verify=False) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


SHORT = "--tokens", 100, "--passage-chars", 100


def test_a_server_gives_zero_against_itself_its_reference_and_by_vllms_route(quality, served):
    saved = quality(served.url, "--save-reference", "a.json", *SHORT)
    with proxy(served.url, ["/generate", "/server_info", "/get_server_info"]) as like_vllm:
        found = quality(served.url, served.url, "a.json", like_vllm)
    assert (saved["tokens"], found["tokens"], found["kl_from"]) == (100, 100, "top_logprobs")
    assert [(one["mean_kl"], one["same_top_token"]) for one in found["sides"]] == [(0, 1)] * 3
    assert quality("a.json", served.url, "--tokens", 30)["tokens"] == 30


def test_the_users_text_gets_the_perplexity_of_transformers(quality, served, tiny_model, tmp_path):
    text, folder = "The tide\ncame in at five, and left again.", tiny_model("qwen3_moe")
    (tmp_path / "text").write_bytes(f"{text}\n".replace("\n", "\r\n").encode("utf-16"))
    found = quality(served.url, served.url, "--text", "text")
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"]
    loss = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids, labels=ids).loss
    assert found["tokens"] == ids.numel() - 1
    assert found["sides"][0]["perplexity_b"] == pytest.approx(loss.exp().item(), rel=0.05)


def test_the_text_says_where_the_kl_comes_from_and_that_tokens_ran_out(served, tmp_path, capsys):
    (tmp_path / "text").write_text("One short line of text.")
    assert main(["quality", served.url, served.url, "--text", "text", "--tokens", "500"]) == 0
    out, err = capsys.readouterr()
    assert "0 (0 to 0)" in out and "from the top logprobs" in out and "The text has only" in err


@pytest.mark.parametrize("length", [16, 100, 1000])
def test_passages_hold_the_whole_text(tmp_path, length):
    text = "a few words\n" * 50 + "没有空格" * 500 + " end"
    (tmp_path / "text").write_text(text)
    passages = read_texts(tmp_path / "text", length)
    assert "".join(passages) == text
    assert all(length // 2 <= len(one) <= length for one in passages[:-1])


def edited(edit):
    def change(body):
        reply = json.loads(body)
        edit(reply["meta_info"])
        return json.dumps(reply).encode()

    return change


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda meta: meta.pop("input_top_logprobs"), "no top logprobs"),
        (lambda meta: meta["input_top_logprobs"][3][0].insert(0, float("nan")), "not numbers"),
        (lambda meta: meta["input_top_logprobs"][3][0].insert(0, None), "not numbers"),
        (lambda meta: meta["input_token_logprobs"][3].insert(1, 10**6), "one tokenizer"),
    ],
)
def test_scores_that_cannot_be_compared_give_no_figure(quality, served, edit, cause):
    with proxy(served.url, change=edited(edit)) as other:
        assert cause in quality(served.url, other, "--tokens", 20, *SHORT[2:], status=2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("URL", "name a second side"),
        ("URL nothing", "there is no file 'nothing'"),
        ("URL text", "text is not a reference"),
        ("URL --text text --save-reference ./text", "would be overwritten"),
        ("URL --save-reference nowhere/a.json", "no folder nowhere"),
        ("URL URL --text empty", "empty is empty"),
        ("URL URL --text text", "too short"),
        ("URL URL --text nothing", "nothing cannot be read"),
        ("URL URL --tokens 1", "--tokens must be"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(quality, served, tmp_path, words, cause):
    (tmp_path / "text").write_text("a")
    (tmp_path / "empty").write_text("\n")
    assert cause in quality(*words.replace("URL", served.url).split(), status=2)


def all_logprobs(folder, prompts):
    """The logprobs of the whole vocabulary, after each token of each prompt but the last."""
    shape = read_shape(folder)
    model = load_model(folder, shape, CpuKernels(), context=1024)
    batches = [Batched(model, shape, 1, 1024) for _ in prompts]
    hidden = [one.forward([ids[:-1]]) for one, ids in zip(batches, prompts, strict=True)]
    return torch.cat([batches[0].logprobs(batches[0].logits(each)).float() for each in hidden])


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_granites_formats_rank_in_order_and_near_the_whole_vocabulary(
    quality, granite, pytestconfig
):
    tokenizer, flags = AutoTokenizer.from_pretrained(granite), ("--max-total-tokens", 4096)
    prompts = [tokenizer(text)["input_ids"] for text in read_texts(None, 1000)[:3]]
    expected, found = all_logprobs(granite, prompts), []
    with Served(granite, *flags) as a:
        own = quality(a.url, a.url, "--tokens", len(expected), "--save-reference", "a.json")
    for form in "fp8", "nvfp4":
        folder = pytestconfig.cache.mkdir("real-weights") / f"granite-{form}"
        if not folder.exists():
            assert main(["quantize", str(granite), str(folder), "--format", form]) == 0
        with Served(folder, *flags) as b:
            found.append(quality("a.json", b.url)["sides"][0]["mean_kl"])
        whole = (expected.exp() * (expected - all_logprobs(folder, prompts))).sum(1).mean()
        assert found[-1] == pytest.approx(float(whole), rel=0.2)
    assert 0 == own["sides"][0]["mean_kl"] < found[0] < found[1]
