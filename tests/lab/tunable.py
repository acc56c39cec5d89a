"""A scripted server with three flags of three values each, and a known best setting.

`python -m tests.lab.tunable --seed N --starts FILE --a 0 --b 0 --c 0 --port N` adds a line to the
file at each start.
"""

import argparse
import itertools
import math
import random
import sys
import threading
from pathlib import Path

from tests.lab.scripted import Script, ScriptedServer

VARY = ["a=0,1,2", "b=0,1,2", "c=0,1,2"]
NOISE = 0.02  # of each start


def speeds(seed):
    """Each flag moves the speed by about 12%, and each pair of flags by 6% more.

    The best setting leads by at least 5%. Three settings do not start, and have a speed of 0.
    """
    rng = random.Random(seed)
    pairs = list(itertools.combinations(range(3), 2))
    alone = {key: rng.gauss(0, 0.12) for key in itertools.product(range(3), repeat=2)}
    joint = {key: rng.gauss(0, 0.06) for key in itertools.product(pairs, range(3), range(3))}
    found = {
        values: (values[:2] != (2, 2))
        * math.exp(
            sum(alone[key] for key in enumerate(values))
            + sum(joint[(i, j), values[i], values[j]] for i, j in pairs)
        )
        for values in itertools.product(range(3), repeat=3)
    }
    *_, second, best = sorted(found, key=found.get)
    return found | {best: max(found[best], 1.05 * found[second])}


def best_label(seed):
    found = speeds(seed)
    return "--a={} --b={} --c={}".format(*max(found, key=found.get))


def main():
    parser = argparse.ArgumentParser()
    for name in "seed", "a", "b", "c", "port":
        parser.add_argument(f"--{name}", type=int, default=0)
    parser.add_argument("--starts", type=Path, required=True)
    parser.add_argument("--openai", action="store_true", help="only OpenAI's routes, like vLLM")
    args = parser.parse_args()
    with args.starts.open("a") as file:
        print(args.a, args.b, args.c, file=file)
    if not (speed := speeds(args.seed)[args.a, args.b, args.c]):
        sys.exit("out of memory")
    noise = random.Random(f"{args.seed} {args.starts.stat().st_size}").lognormvariate(0, NOISE)
    script = Script(tpot=0.02 / speed / noise, sglang=not args.openai)
    with ScriptedServer(script, args.port):
        threading.Event().wait()


if __name__ == "__main__":
    main()
