"""Whatever a log, a launch line or a model's file holds, it is read or refused in one line."""

import contextlib
import io
import json
import shlex
import shutil

import pytest

from redline.checkpoint import hub
from redline.checkpoint.shards import list_tensors
from redline.cli.flags import parse_settings
from redline.cli.main import main
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.launch import prepare
from redline.lab.records import parse_records
from redline.spec.errors import CheckpointError, RedlineError
from tests.fuzz.damage import capped, cases, damaged_json, damaged_text, words_of
from tests.lab.conftest import CONFIGS
from tests.lab.explain.test_sources import DOCKER, SCRIPT, UNIT
from tests.lab.log_lines import QWEN, decode, stamp, start_up
from tests.lab.logs.test_reader import BUSY, CRASH, WRAPPED_BY

SGLANG_LOG = [
    *start_up(26, slots=130, **QWEN),
    f"{stamp(7)} KV Cache is allocated. #tokens: 900000, K size: 1.50 GB, V size: 1.50 GB",
    f"{stamp(9)} Prefill batch, #new-seq: 1, #new-token: 8, #cached-token: 64, token usage: 0.10, "
    "#running-req: 1, #queue-req: 2, cuda graph: False, input throughput (token/s): 5.00",
    decode(26, queued=4, usage=0.99, extra="accept len: 2.50, accept rate: 0.50, "),
    f"{stamp(11)} KV cache pool is full. Retract requests. #retracted_reqs: 1, "
    "#new_tokens_gained: 64, #new_token_ratio: 0.1000 -> 0.5000",
]
VLLM_LOG = """INFO 03-01 00:00:00 [utils.py:1] non-default args: {'model': 'a/b', 'max_num_seqs': 8}
INFO 03-01 00:00:01 [kv_cache_utils.py:1] GPU KV cache size: 12,800 tokens
INFO 03-01 00:00:09 [loggers.py:1] Engine 000: Avg prompt throughput: 1.0 tokens/s, \
Avg generation throughput: 9.5 tokens/s, Running: 8 reqs, Waiting: 2 reqs, \
GPU KV cache usage: 50.0%, Prefix cache hit rate: 10.0%
INFO 03-01 00:00:09 [metrics.py:1] SpecDecoding metrics: Mean acceptance length: 2.10
"""
LOGS = [VLLM_LOG, "\n".join(SGLANG_LOG), "\n".join([*BUSY, *CRASH, *BUSY[:2]])]
LOGS += ["\n".join(map(WRAPPED_BY[name], SGLANG_LOG[:5])) for name in ("docker", "journal json")]
VLLM_FLAGS = (
    "-tp 1 -ep --max-model-len 2K --max-num-seqs 8 --gpu-memory-utilization 0.5 -O3 "
    "--no-enable-prefix-caching --served-model-name a b --kv-offloading-size 0.1 "
    """-sc '{"method": "ngram", "num_speculative_tokens": 2}' -cc.pass_config.a+ 1,2 """
    "--override-generation-config.top_k=1 --max-cudagraph-capture-size 8 --master-addr a"
)
FLAGS = (
    "--tp 1 --mem-frac=0.8 --max-running-requests 8 --chunked-prefill-size 512 "
    "--context-length 900 --speculative-algo NEXTN --speculative-num-steps 2 --page-size 64 "
    "--watchdog-timeout 5 --cuda-graph-bs 1 2 --json-model-override-args '{\"vocab_size\": 512}'"
)
YAML = """port: 1
max-running-requests: &a 8
cuda_graph_bs: [1, *a]
enable-cache-report: yes
json-model-override-args: {rope_theta: 1.5, a: [2001-01-01, 0x10, !!int "3"]}
"""
RECORD = {"completed": 2, "duration": 1.5, "request_rate": "inf", "ttfts": [0.1], "itls": [[0.1]]}
RECORD |= {"output_throughput": 9.0, "max_concurrency": 2, "server_info": {"tp_size": 1}}
LAB_WORDS = words_of("lab/logs/*.py", "lab/explain/*.py", "lab/io/*.py", "lab/records.py")
SPEC_WORDS = words_of("spec/**/*.py", "text/tokenizer.py", "text/*template*.py")


@pytest.fixture(scope="module", autouse=True)
def offline():
    def refuse(model, *_):
        raise CheckpointError(f"{model} cannot be downloaded")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub, "_download", refuse)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "config.json").write_text(json.dumps(CONFIGS["qwen"]))
    return folder


def saved(path, text):
    path.write_bytes(text.encode(errors="surrogatepass"))
    return str(path)


def run(*words):
    """A command prints strict JSON, or one line about bad input."""
    out, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8") for _ in range(2))
    with capped(), contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        status = main(list(words))
    out.seek(0), errors.seek(0)
    assert status in (0, 1) or (status, len(errors.readlines())) == (2, 1)
    if status != 2 and "--json" in words:
        json.load(out, parse_constant=pytest.fail)


FORMS = (), ("--json",)


def test_a_damaged_log(folder):
    for rng in cases(20):
        path = saved(folder / "log", damaged_text(rng, LOGS, LAB_WORDS))
        run("logs", path, *rng.choice(FORMS))
        run("explain", path, "--gpu", "h100", *rng.choice(FORMS))


def test_a_damaged_script(folder):
    starters = "redline serve", "python -m sglang.launch_server --model-path"
    texts = [text.format(mark="mark") for text in (SCRIPT, UNIT, DOCKER)]
    texts += 2 * [f"{starter} MODEL {FLAGS}" for starter in starters]
    for rng in cases(15):
        text = damaged_text(rng, texts, LAB_WORDS).replace("MODEL --", f"{folder} --")
        run("explain", saved(folder / "script", text), "--gpu", "h100", "--all", *rng.choice(FORMS))


def test_damaged_flags_and_their_file(folder):
    for rng in cases(6):
        yaml = damaged_text(rng, [YAML], [*SPEC_WORDS, "!!", "<<: ", "? "])
        lines = [["--config", saved(folder / "yaml", yaml)]]
        with contextlib.suppress(ValueError):
            lines.append(shlex.split(damaged_text(rng, [FLAGS, VLLM_FLAGS], SPEC_WORDS)))
        for words in lines:
            with capped(), contextlib.suppress(RedlineError, SystemExit):  # the last for --help
                settings = parse_settings(words, "redline serve")
                assert prepare(settings | {"model_path": folder, "load_format": "dummy"}).settings


def test_a_damaged_config(tmp_path):
    for rng in cases(6):
        config = damaged_json(rng, rng.choice(list(CONFIGS.values())), SPEC_WORDS)
        saved(tmp_path / "config.json", json.dumps(config))
        run("plan", str(tmp_path), "--gpu", "h200", "--json")


def test_a_damaged_tokenizer(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    for rng in cases(20):
        name = rng.choice(["tokenizer_config.json", "tokenizer.json", "chat_template.jinja"])
        text = (model / name).read_text()
        if name.endswith(".json"):
            extra = {"chat_template": [{"name": "a", "template": ""}]} if "config" in name else {}
            saved(model / name, json.dumps(damaged_json(rng, json.loads(text) | extra, SPEC_WORDS)))
        else:
            saved(model / name, damaged_text(rng, [text], SPEC_WORDS))
        with capped(), contextlib.suppress(RedlineError):
            assert InputProcessor(prepare({"model": model, "device": "cpu"})).text_prompt(
                "text", "a b"
            )
        saved(model / name, text)


def test_a_damaged_shard(tmp_path):
    header = {"a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]}}
    for rng in cases(50):
        text = json.dumps(damaged_json(rng, header, SPEC_WORDS)).encode()
        data = len(text).to_bytes(8, "little") + text + bytes(8)
        (tmp_path / "model.safetensors").write_bytes(data)
        with capped(), contextlib.suppress(CheckpointError):
            for tensor in list_tensors(tmp_path).values():
                assert 0 <= tensor.nbytes <= len(data) - tensor.offset


def test_damaged_records():
    for rng in cases(50):
        text = damaged_text(rng, [f"{json.dumps(RECORD)}\n" * 2], LAB_WORDS)
        with capped(), contextlib.suppress(RedlineError):
            records, _ = parse_records(text, "runs")
            assert all(isinstance(record.completed, int) for record in records)
