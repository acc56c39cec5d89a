"""Measures what batch invariance costs in one layer of Qwen3-30B-A3B.

    python -m benchmarks.exactness [--weights fp8] [--tokens 1 8 64] [--baselines 3 6]

The "free order" variant lets a block's warps split each sum between them. Tiles are tuned anew for
it and for the exact variant. The "OEA" variants use Opportunistic Expert Activation. The variants
are timed alternately. Neither splits a sum across blocks, so the full cost could be higher.
"""

import argparse
import json
import statistics
from functools import partial

import torch

from benchmarks.harness.shapes import FORMATS, random_shape
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.cuda.timing import GraphTimer
from redline.kernels.gpu import GpuKernels
from redline.kernels.tuning import compile_candidates, tune
from redline.worker.trial import TrialModel

_LAYERS, _ROUNDS = 6, 5


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--weights", choices=FORMATS, default="fp8")
    arguments.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64])
    arguments.add_argument("--baselines", nargs="*", type=int, default=[3, 6])
    arguments.add_argument("--json", action="store_true", help="print one JSON document instead")
    options = arguments.parse_args()
    runtime, timer = Runtime.open(torch.device("cuda:0")), GraphTimer()
    exact, free = GpuKernels(runtime), GpuKernels(runtime)
    free.gemms.free_order = True
    free.single_token_moe.enabled = False  # that kernel has no free-order variant
    model = partial(TrialModel, shape=random_shape(options.weights), layers=_LAYERS)
    trials = {"exact": model(exact), "free order": model(free)}
    trials |= {f"OEA {n}": model(exact, oea_baseline=n) for n in options.baselines}

    rows = []
    for tokens in options.tokens:
        forwards = {name: trial.forward(tokens) for name, trial in trials.items()}
        for kernels, name in (exact, "exact"), (free, "free order"):
            compile_candidates(kernels, [forwards[name]])
            list(tune(kernels, [forwards[name]]))
        with runtime.dry_run():
            for forward in forwards.values():
                forward()
        rounds = [list(map(timer.microseconds, forwards.values())) for _ in range(_ROUNDS)]
        times = (statistics.median(each) / _LAYERS for each in zip(*rounds, strict=True))
        rows.append({"tokens": tokens, "layer_us": dict(zip(forwards, times, strict=True))})

    if options.json:
        print(json.dumps({"card": runtime.card.name, "weights": options.weights, "rows": rows}))
        return
    print(f"{runtime.card.name}, random {options.weights} weights, us a layer (exact over it)")
    for row in rows:
        times = row["layer_us"]
        cells = (f"{name} {us:.1f} ({times['exact'] / us:.3f})" for name, us in times.items())
        print(f"{row['tokens']:4} tokens: {', '.join(cells)}")


if __name__ == "__main__":
    main()
