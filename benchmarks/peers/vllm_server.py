"""Launches `vllm serve` with the benchmarks' random weights.

The loader is replaced at import, because vLLM's worker processes may import this file again.
"""

import sys

from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from benchmarks.peers.random_weights import randomize

DummyModelLoader.load_weights = lambda loader, model, config: randomize(model)

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    sys.argv.insert(1, "serve")
    main()
