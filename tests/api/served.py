"""A real `redline serve` in its own process."""

import contextlib
import functools
import os
import queue
import re
import signal
import subprocess
import sys
import threading

import httpx

READY = "The server is fired up and ready to roll!"
PATIENCE = 500  # seconds; a first start compiles the CPU kernels


class Served:
    def __init__(self, *arguments, program=(sys.executable, "-m", "redline", "serve")):
        command = [*program, *map(str, arguments), "--port", "0"]
        self.process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.log = ""
        self._closing = contextlib.ExitStack()
        self._lines = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        try:
            self.read_until("curl ")
        except BaseException:
            self.stop()
            raise
        self.url = re.search(r"Serving on (\S+)", self.log)[1]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        return self

    def __exit__(self, *exception):
        self.http.close()
        self._closing.close()
        self.stop()

    @functools.cached_property
    def openai(self):
        import openai

        return self._closing.enter_context(
            openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        )

    @functools.cached_property
    def anthropic(self):
        import anthropic

        return self._closing.enter_context(
            anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)
        )

    def read_until(self, text):
        while text not in self.log:
            line = self._lines.get(timeout=PATIENCE)
            assert line is not None, f"the server exited:\n{self.log}"
            self.log += line

    def wait(self):
        """The exit status, once every process that holds the log has gone."""
        self.log += "".join(iter(lambda: self._lines.get(timeout=PATIENCE), None))
        return self.process.wait()

    def stop(self):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def metric(self, name):
        return float(
            re.search(rf"^sglang:{name}{{.*}} (.+)", self.http.get("/metrics").text, re.M)[1]
        )

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put(None)
