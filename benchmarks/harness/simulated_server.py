"""`redline serve` with a simulated device, on which every step takes the same time.

All else is real: both processes, HTTP, the tokenizer, the scheduler and the grammars. So whatever
slows a stream here is the host's work, and not the model's.
"""

import sys
import time
from collections import deque
from typing import Any
from unittest.mock import patch

import numpy as np

from redline.spec.sampling import MAX_TOP_LOGPROBS
from redline.spec.step import SAMPLE, Ints, Step, StepResult

STEP_SECONDS = 0.01
_CORE = "--core"
_TOKEN = 1024  # is sampled wherever a grammar allows it; the lowest bit of its word in a mask


class SimulatedWorker:
    weight_bytes = cache_bytes = graph_bytes = 0
    graph_buckets = ()
    copier = None

    def __init__(self, config: Any = None) -> None:
        self.phases: dict[str, float] = {}
        self._steps: deque[tuple[Step, Ints, float]] = deque()
        self._busy_until = 0.0
        self._top_ids = np.arange(_TOKEN, _TOKEN + MAX_TOP_LOGPROBS, dtype=np.int32)
        self._top_logprobs = -np.linspace(0.1, 20, MAX_TOP_LOGPROBS, dtype=np.float32)

    def submit(self, step: Step) -> None:
        self._busy_until = max(self._busy_until, time.monotonic()) + STEP_SECONDS
        tokens = np.where(step.read_targets == SAMPLE, np.int32(_TOKEN), step.read_targets)
        self._steps.append((step, tokens, self._busy_until))

    def drafts(self) -> Ints:
        return np.empty((0, 0), np.int32)

    def sample(self, masks: Ints) -> None:
        """Where the usual token is not allowed, this takes the last one that is."""
        step, tokens, _ = self._steps[-1]
        for at in np.flatnonzero(masks[:, _TOKEN // 32] & 1 == 0):
            word = int(np.flatnonzero(masks[at])[-1])
            bit = (int(masks[at, word]) % 2**32).bit_length() - 1
            tokens[step.masked_reads[at]] = 32 * word + bit

    def collect(self) -> StepResult:
        _, tokens, done_at = self._steps.popleft()
        time.sleep(max(done_at - time.monotonic(), 0))
        shape = len(tokens), MAX_TOP_LOGPROBS
        ids, logprobs = (np.broadcast_to(row, shape) for row in (self._top_ids, self._top_logprobs))
        return StepResult(tokens, logprobs[:, 0].copy(), ids, logprobs, logprobs)

    def close(self) -> None:
        pass


def main() -> int:
    from redline.engine.ipc.spawn import start_module

    if _CORE in sys.argv:
        from redline.engine.process import child

        with patch.object(child, "load_worker", SimulatedWorker):
            child._main()
        return 0

    from redline.cli.main import main as redline

    def start_core(module: str, descriptor: int, flags: object) -> Any:
        return start_module("benchmarks.harness.simulated_server", descriptor, flags=[_CORE])

    with patch("redline.engine.process.prestart.start_module", start_core):
        return redline(["serve", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
