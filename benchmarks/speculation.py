"""Measures the default speculation on a real model, on repeated text and on new text.

    python -m benchmarks.speculation [--model MODEL]

An engine with speculation and one without run alternately, and must give the same tokens. Rates are
timed from the first token to the last.
"""

import argparse
import json
import time
from typing import Any

import transformers

import redline
from redline.checkpoint.hub import locate

_CODE = '''def summarize(orders):
    """Total the orders of each customer, largest first."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["quantity"] * order["unit_price"]
        if order["quantity"] >= 10:
            amount = amount * 0.95
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [{"customer": name, "total": round(total, 2)} for name, total in ranked]'''
_FILE = f'''import csv
import sys
from datetime import date


def read_orders(path):
    """Read the orders from a CSV file with a header line."""
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row["quantity"] = int(row["quantity"])
        row["unit_price"] = float(row["unit_price"])
        row["placed"] = date.fromisoformat(row["placed"])
    return rows


{_CODE}


def refunds(orders, since):
    """List what we owe for the orders that were cancelled after a date."""
    owed = []
    for order in orders:
        if order["status"] == "cancelled" and order["placed"] >= since:
            amount = order["quantity"] * order["unit_price"]
            owed.append((order["customer"], round(amount, 2)))
    return owed


if __name__ == "__main__":
    for line in summarize(read_orders(sys.argv[1])):
        print(line["customer"], line["total"])'''
_RENAME = "Rename the variable `amount` to `cost`. Reply with the whole"
TASKS = {
    "file": f"{_FILE}\n\n{_RENAME} file.",
    "function": f"{_RENAME} function.\n\n{_CODE}",
    "story": "Tell a bedtime story about a fox who is afraid of snow.",
}


def timed(engine: Any, prompt: list[int], tokens: int) -> tuple[float, dict]:
    parameters = {"temperature": 0, "max_new_tokens": tokens}
    chunks = engine.generate(input_ids=prompt, sampling_params=parameters, stream=True)
    first, start = next(chunks), time.perf_counter()
    *_, last = chunks
    new = len(last["output_ids"]) - len(first["output_ids"])
    return new / (time.perf_counter() - start), last


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    arguments.add_argument("--tokens", type=int, default=600, help="the most in an answer")
    arguments.add_argument("--repeats", type=int, default=3, help="the best of these counts")
    arguments.add_argument("--json", action="store_true", help="print one JSON document instead")
    options = arguments.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(options.model))
    settings = {"device": "cpu", "context_length": 2048, "max_total_tokens": 4096}
    rows = []
    with (
        redline.Engine(options.model, speculative_algorithm="NONE", **settings) as plain,
        redline.Engine(options.model, **settings) as drafting,
    ):
        for task, text in TASKS.items():
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            turns = [
                [timed(engine, prompt, options.tokens) for engine in (plain, drafting)]
                for _ in range(options.repeats)
            ]
            if len({tuple(reply["output_ids"]) for turn in turns for _, reply in turn}) > 1:
                raise RuntimeError("speculation changed the answer")
            off, on = (max(side, key=lambda run: run[0]) for side in zip(*turns, strict=True))
            if _RENAME in text and "cost = " not in on[1]["text"]:
                raise RuntimeError(f"the model did not edit the {task}, so this would time a copy")
            length = on[1]["meta_info"]["spec_accept_length"]
            rows.append({"task": task, "off": off[0], "on": on[0], "accept_length": length})

    if options.json:
        print(json.dumps({"model": options.model, "tokens_per_s": rows}))
        return
    for row in rows:
        print(
            "{task:9}{off:6.1f} tokens a second without, {on:.1f} with: {ratio:.2f} times, at "
            "{accept_length:.2f} tokens a step".format(**row, ratio=row["on"] / row["off"])
        )


if __name__ == "__main__":
    main()
