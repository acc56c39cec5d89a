"""Times Redline on the CPU, beside transformers and the memory floor.

    python benchmarks/cpu.py [--model MODEL] [--also QUANTIZED_FOLDER ...]

Decode time is the difference between a long and a short generation, which cancels prefill. Each
time is the least of --repeats runs.
"""

import argparse
import gc
import json
import platform
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from rich.console import Console
from rich.table import Table

import redline
from redline.checkpoint.hub import locate
from redline.kernels.jit.threads import default_threads

Prompts = list[list[int]]
Generate = Callable[[Prompts, int], Any]

SHORT = 2  # new tokens in the short generation
QUESTIONS = (
    "Why is the sky blue during the day and red at sunset?",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for lentil soup that serves four.",
    "What were the main causes of the French Revolution?",
    "Compose a short poem about a lighthouse in winter.",
    "How does compound interest work? Show an example.",
    "Plan a three-day walking tour of Kyoto.",
    "Explique la différence entre un virus et une bactérie.",
    "Prove that the square root of two is irrational.",
    "Draft a polite email asking my landlord to fix the heating.",
    "Describe the offside rule to someone new to football.",
    "Which SQL query finds the five customers who spent the most?",
    "Tell a bedtime story about a fox who is afraid of snow.",
    "Wie funktioniert eine Wärmepumpe?",
    "What should I plant in a shady garden with clay soil?",
    "Compare the music of Bach with that of Debussy.",
)


def question_prompts(tokenizer: Any) -> Prompts:
    chats = [[{"role": "system", "content": ""}, {"role": "user", "content": q}] for q in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def read_bandwidth(threads: int) -> float:
    """Returns the bytes a second at which all threads together read 2 GiB."""
    shares = np.array_split(np.ones(2**29, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        return 2**31 / min(seconds(lambda: list(pool.map(np.max, shares))) for _ in range(10))


def measure(generate: Generate, prompts: Prompts, document: list[int], args: Any) -> dict[str, Any]:
    """Returns the tokens a second of prefill, and of decode at each number of streams."""

    def least(batch: Prompts, new_tokens: int) -> float:
        return min(seconds(lambda: generate(batch, new_tokens)) for _ in range(args.repeats))

    generate(prompts[:1], SHORT)
    decode = {}
    for streams in args.streams:
        steps = args.steps * (4 if streams == 1 else 1)
        short, long = (least(prompts[:streams], SHORT + extra) for extra in (0, steps))
        if long <= short:
            raise SystemExit("The longer run was no slower. Raise --steps, or use a quiet machine.")
        decode[streams] = streams * steps / (long - short)
    return {"prefill": len(document) / least([document], 1), "decode": decode}


def run_redline(model: str | Path, *workload: Any) -> dict[str, Any]:
    with redline.Engine(model, device="cpu", speculative_algorithm="NONE") as engine:

        def generate(prompts: Prompts, new_tokens: int) -> None:
            if not engine.flush_cache():
                raise RuntimeError("the prefix cache was not emptied")
            parameters = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
            replies = engine.generate(input_ids=prompts, sampling_params=parameters)
            if any(reply["meta_info"]["completion_tokens"] != new_tokens for reply in replies):
                raise RuntimeError("a stream ended early")

        return measure(generate, *workload)


def generate_with(model: Any, prompts: Prompts, new_tokens: int) -> None:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)


def step_bytes(model: Any, prompts: Prompts, steps: int) -> float:
    """Returns the bytes of bf16 weights that a decode step reads, for the experts really chosen."""
    sizes = {name: 2 * weight.numel() for name, weight in model.named_parameters()}
    dense = sum(size for name, size in sizes.items() if ".experts." not in name)
    if not model.config.tie_word_embeddings:
        dense -= 2 * model.get_input_embeddings().weight.numel()
    touched = []

    def note(module: Any, inputs: tuple[Any, ...]) -> None:
        tokens, ids = inputs[:2]
        if len(tokens) == len(prompts):
            per_expert = sum(2 * weight[0].numel() for weight in module.parameters())
            touched.append(len(ids.unique()) * per_expert)

    layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    generate_with(model, prompts, steps + 1)
    for hook in hooks:
        hook.remove()
    return dense + sum(touched) / steps


def run(args: Any) -> dict[str, Any]:
    torch.set_num_threads(args.threads)  # Redline's kernels take their count from torch
    transformers.logging.disable_progress_bar()
    folder = locate(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.encode(" ".join(QUESTIONS))
    document = (text * (args.prefill // len(text) + 1))[: args.prefill]
    prompts = question_prompts(tokenizer)
    workload = prompts, document, args

    engines, weight_bytes = {}, {}
    bandwidth = read_bandwidth(args.threads)
    for name, source in [("Redline", folder), *((f"Redline {p.name}", p) for p in args.also)]:
        print(f"Timing {name}", file=sys.stderr)
        engines[name] = run_redline(source, *workload)
    for dtype in ("float32", "bfloat16"):
        print(f"Timing transformers {dtype}", file=sys.stderr)
        gc.collect()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        engines[f"transformers {dtype}"] = measure(partial(generate_with, model), *workload)
        if not weight_bytes:
            weight_bytes = {n: step_bytes(model, prompts[:n], args.steps) for n in args.streams}
        del model
    bandwidth = max(bandwidth, read_bandwidth(args.threads))

    peers = [rates for name, rates in engines.items() if name.startswith("transformers")]
    ours = engines["Redline"]["decode"]
    floor = {n: n * bandwidth / weight_bytes[n] for n in args.streams}
    return {
        "model": args.model,
        "cpu": cpu_name(),
        "threads": args.threads,
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "read_bytes_per_s": bandwidth,
        "tokens_per_s": engines,
        "floor_tokens_per_s": floor,
        "share_of_floor": {n: ours[n] / floor[n] for n in ours},
        "speedup": {n: ours[n] / max(peer["decode"][n] for peer in peers) for n in ours},
    }


def show(result: dict[str, Any], args: Any) -> None:
    title = (
        f"{result['model']}, tokens a second\n{result['cpu']}, {result['threads']} threads, "
        f"reading {result['read_bytes_per_s'] / 1e9:.1f} GB/s"
    )
    columns = (f"Decode at {n}" for n in args.streams)
    table = Table("", f"Prefill of {args.prefill}", *columns, title=title)
    for name, rates in result["tokens_per_s"].items():
        table.add_row(name, *(f"{x:.1f}" for x in (rates["prefill"], *rates["decode"].values())))
    table.add_section()
    for label, key, style in (
        ("Memory floor, bf16", "floor_tokens_per_s", ".1f"),
        ("Redline / floor", "share_of_floor", ".0%"),
        ("Redline / peer", "speedup", ".2f"),
    ):
        table.add_row(label, "", *(format(x, style) for x in result[key].values()))
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--also", nargs="+", type=Path, default=[], help="for Redline only")
    parser.add_argument("--threads", type=int, default=default_threads())
    counts = range(1, len(QUESTIONS) + 1)
    parser.add_argument("--streams", nargs="+", type=int, choices=counts, default=[1, 16])
    parser.add_argument("--steps", type=int, default=16, help="timed; four times more at 1 stream")
    parser.add_argument("--prefill", type=int, default=256, help="prompt tokens")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    result = run(args)
    if args.json:
        print(json.dumps(result))
    else:
        show(result, args)


if __name__ == "__main__":
    main()
