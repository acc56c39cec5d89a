"""`transformers serve` with SmolLM2, as a server that we did not write."""

import contextlib
import os
import socket
import subprocess
import time

import httpx
import pytest


@contextlib.contextmanager
def transformers_serving(dtype):
    if not (python := os.environ.get("REDLINE_TRANSFORMERS_PYTHON")):
        pytest.skip("REDLINE_TRANSFORMERS_PYTHON must name a Python with transformers[serving]")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"serve HuggingFaceTB/SmolLM2-135M-Instruct --continuous-batching --dtype {dtype} "
        "--device cpu --cb-block-size 32 --cb-num-blocks 128 --cb-max-batch-tokens 256 "
        f"--host 127.0.0.1 --port {port}"
    )
    command = [python, "-m", "transformers.cli.transformers", *flags.split()]
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
