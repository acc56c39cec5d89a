"""A model with random weights over HTTP: Redline, then SGLang, beside the floor.

    python -m benchmarks.server [--model Qwen3.5-122B-A10B] [--weights fp8] [--sglang-flags "..."]

One client drives both. Decode follows 1,024-token prompts, and is the difference between runs of
272 and 16 output tokens, which cancels prefill and HTTP.
"""

import argparse
import importlib.util
import json
import random
import shlex
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx
import torch

from benchmarks.ceilings import measure_ceilings
from benchmarks.contest import parser
from benchmarks.launch import serving
from benchmarks.model import DEEPSEEK, GLM, HYBRID, PREFILL, SMALL, add_model_options, write_config
from benchmarks.step import experts_touched
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu_sparse import GpuSparseKernels
from redline.spec.floor import step_costs
from redline.spec.memory import state_pages
from redline.spec.model_config import read_shape
from redline.spec.shape import ModelShape
from redline.spec.step import PAGE_TOKENS
from redline.worker.trial import TrialModel

BATCHES = 1, 8, 64
PROMPT, SHORT, LONG = 1024, 16, 272
_BOTH = """--disable-radix-cache --context-length 9000 --max-running-requests 64
    --chunked-prefill-size 8192"""
_TOKENS = 90_000  # of keys and values
_PEER = "benchmarks.peers.sglang_server"
_SGLANG = """--grammar-backend none --sampling-backend pytorch --cuda-graph-bs-decode 1 8 64
    --disable-prefill-cuda-graph --skip-server-warmup --mem-fraction-static 0.97
    --mm-feature-transport cpu"""
_SGLANG_BY_MODEL = {
    SMALL: "--attention-backend flashinfer",
    HYBRID: f"--attention-backend flashinfer --max-mamba-cache-size {max(BATCHES)}",
    GLM: "",  # its defaults: FlashAttention-3 and FlashMLA
    # Room for 64 requests: its pages hold 256 tokens, and by default the window's pool has a tenth.
    DEEPSEEK: "--max-total-tokens 131072 --swa-full-tokens-ratio 1",
}


def generate(client: httpx.Client, batch: int, prompt: int, new: int) -> tuple[float, int]:
    """The seconds taken, and how many different last tokens came back."""
    body = {
        "input_ids": [random.choices(range(1000, 100_000), k=prompt) for _ in range(batch)],
        "sampling_params": {"temperature": 0, "max_new_tokens": new, "ignore_eos": True},
    }
    content, start = json.dumps(body), time.perf_counter()
    response = client.post(
        "/generate", content=content, headers={"content-type": "application/json"}
    )
    seconds = time.perf_counter() - start
    replies = response.raise_for_status().json()
    if any(reply["meta_info"]["completion_tokens"] != new for reply in replies):
        raise RuntimeError("a request ended early")
    return seconds, len({reply["output_ids"][-1] for reply in replies})


def measure(client: httpx.Client) -> dict[str, dict]:
    random.seed(0)
    for batch, prompt in *((batch, PROMPT) for batch in BATCHES), (1, PREFILL):
        generate(client, batch, prompt, 8)  # SGLang compiles kernels at their first use
    results = {}
    for batch in BATCHES:
        short, _ = generate(client, batch, PROMPT, SHORT)
        long, distinct = generate(client, batch, PROMPT, LONG)
        rate = batch * (LONG - SHORT) / (long - short)
        # Far fewer distinct tokens than requests would mean that routing had collapsed.
        results[f"batch {batch}"] = {"tokens_per_s": rate, "distinct_last_tokens": distinct}
    seconds = statistics.median(generate(client, 1, PREFILL, 1)[0] for _ in range(3))
    return results | {"prefill": {"tokens_per_s": PREFILL / seconds}}


def floors(shape: ModelShape) -> dict[str, float]:
    """Tokens a second, with the experts that a few layers of these random weights really touch."""
    ceilings = measure_ceilings()
    kernels = GpuSparseKernels(Runtime.open(torch.device("cuda:0")))
    trial, rates = TrialModel(kernels, shape, 4), {}
    cases = {f"batch {batch}": (batch, 1, PROMPT + (SHORT + LONG) // 2) for batch in BATCHES}
    for name, (requests, tokens, context) in (cases | {"prefill": (1, PREFILL, PREFILL)}).items():
        touched = experts_touched(kernels, trial.forward(requests * tokens))
        costs = step_costs(shape, requests, tokens, context, touched).values()
        rates[name] = requests * tokens / sum(cost.seconds(ceilings) for cost in costs)
    return rates


def sglang_flags(options: argparse.Namespace) -> str:
    experts = "--moe-runner-backend marlin" if options.weights == "nvfp4" else ""
    own = _SGLANG_BY_MODEL[options.model]
    return f"{_BOTH} {_SGLANG} --max-total-tokens {_TOKENS} {experts} {own} {options.sglang_flags}"


def main() -> None:
    arguments = parser(__doc__)
    add_model_options(arguments)
    arguments.add_argument("--layers", type=int, help="default: all")
    arguments.add_argument("--flags", default="", help="more flags for Redline")
    arguments.add_argument("--sglang-flags", default="", help="more flags for SGLang")
    options = arguments.parse_args()

    results, failure = {}, {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        configure = partial(write_config, folder, options.weights, options.model, options.layers)
        configure()
        shape = read_shape(folder)
        # Our cache holds recurrent state too; SGLang has a pool for that.
        tokens = _TOKENS + max(BATCHES) * PAGE_TOKENS * state_pages(shape, "bf16")
        flags = f"{_BOTH} --max-total-tokens {tokens} {options.flags}"
        with serving("redline.launch_server", folder, shlex.split(flags)) as client:
            results["redline"] = measure(client)
        if not options.no_peers and importlib.util.find_spec("sglang"):
            configure(peer=True)
            try:
                with serving(_PEER, folder, shlex.split(sglang_flags(options))) as client:
                    results["sglang"] = measure(client)
            except (RuntimeError, httpx.HTTPError) as error:
                failure["sglang_error"] = (str(error) or type(error).__name__).splitlines()[0]
    limits = floors(shape)

    card = torch.cuda.get_device_name()
    if options.json:
        what = {"model": options.model, "layers": shape.layers, "weights": options.weights}
        print(json.dumps({"card": card, **what, "floors": limits, **results, **failure}))
        return
    print(f"{card}, {shape.layers} layers of {options.model}, random {options.weights} weights")
    for case, floor in limits.items():
        ours = results["redline"][case]["tokens_per_s"]
        line = f"{case:9}{ours:9,.0f} tokens/s  {ours / floor:4.0%} of the floor"
        if "sglang" in results:
            theirs = results["sglang"][case]["tokens_per_s"]
            line += f"  {ours / theirs:.2f} x SGLang's {theirs:,.0f}"
        distinct = [each[case].get("distinct_last_tokens") for each in results.values()]
        print(line + (f"  distinct last tokens {distinct}" if all(distinct) else ""))
    if failure:
        print(f"No figures for SGLang: {failure['sglang_error']}")


if __name__ == "__main__":
    main()
