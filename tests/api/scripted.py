"""The real routes on a real port, in front of a core that says what the test tells it to."""

import asyncio
import json
import queue
import socket
import threading
from array import array

import httpx
import uvloop

from redline.api.limits.admission import Admission
from redline.api.limits.idle_connections import accept
from redline.api.routes import build_runner
from redline.engine.frontend.client import CoreClient
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.ipc.framing import Decoder, encode
from redline.engine.ipc.repeats import SubmitRepeats
from redline.engine.launch import prepare
from redline.spec import messages

PATIENCE = 60  # seconds


def logprob_of(token):
    return -token / 4


def scores_for(sampling):
    top = list(range(sampling.top_logprobs))
    probes = [*map(logprob_of, sampling.probe_ids)]
    return array("i", top).tobytes() + array("f", [*map(logprob_of, top), *probes]).tobytes()


def events(response):
    lines = [line for line in response.iter_lines() if line]
    assert lines.pop() == "data: [DONE]"
    return [*map(event, lines)]


def event(line):
    assert line.startswith("data: ")
    return json.loads(line.removeprefix("data: "), parse_constant=_refuse_constant)


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


class ScriptedServer:
    """With `steps` set, the core plays them to every request. Otherwise the test calls `send`."""

    def __init__(self, folder, ready=True, **settings):
        launch = prepare({"model": str(folder), "device": "cpu", **settings})
        self.processor = InputProcessor(launch)
        self.steps, self.ending = None, "length"
        self.submits, self.aborts = queue.Queue(), queue.Queue()
        self.pixels = queue.Queue()
        self.answers_pings = True
        self.flush_answers = []
        self._socket, self._theirs = socket.socketpair()
        self._sending = threading.Lock()
        self._loop = uvloop.new_event_loop()
        self._threads = [
            threading.Thread(target=self._loop.run_forever, daemon=True),
            threading.Thread(target=self._listen, daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        self.address = self._run(self._start(launch))
        self.http = httpx.Client(
            base_url="http://{}:{}".format(*self.address), timeout=PATIENCE, trust_env=False
        )
        if ready:
            self.become_ready()

    def become_ready(self):
        self.tell(messages.Ready(2**30, 2**29, 0, (1, 2, 4)))
        self._run(self.client.wait_ready())

    def ids(self, text):
        return self.processor.tokenizer.encode(text)

    def play(self, *steps, ending="length"):
        self.steps = [self.ids(step) if isinstance(step, str) else step for step in steps]
        self.ending = ending

    def post(self, route, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == 200, response.text
        return events(response) if body.get("stream") else response.json()

    def submitted(self):
        return self.submits.get(timeout=PATIENCE)

    def aborted(self):
        return self.aborts.get(timeout=PATIENCE).request

    def settle(self):
        """Returns once each side has handled all that the other sent before."""
        self._run(self.client.flush_cache())

    def send(self, submit, tokens, ending=None, logprobs=None, **news):
        sampling = submit.sampling
        wide = sampling.top_logprobs or sampling.probe_ids
        self.tell(
            messages.StepOutputs(
                requests=array("q", [submit.request] * len(tokens)).tobytes(),
                tokens=array("i", tokens).tobytes(),
                logprobs=array("f", logprobs or map(logprob_of, tokens)).tobytes(),
                scores=dict.fromkeys(range(len(tokens)), scores_for(sampling)) if wide else {},
                finished=[messages.Finished(submit.request, ending, 0, "why")] if ending else [],
                **news,
            )
        )

    def tell(self, *news):
        with self._sending:
            self._socket.sendall(b"".join(map(encode, news)))

    def die(self):
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.http.close()
        self._run(self._acceptor.close())
        self._listener.close()
        self._run(self._runner.cleanup())
        if not self.client.failure:
            self.die()
        self._run(self.client.stopped.wait())
        self._loop.call_soon_threadsafe(self._loop.stop)
        for thread in self._threads:
            thread.join()
        self._loop.close()
        self._socket.close()

    def begin(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self, work):
        return self.begin(work).result(PATIENCE)

    async def _start(self, launch):
        self.client = CoreClient(launch.settings.stream_interval)
        await self.client.connect(self._theirs)
        self._theirs.close()
        self.admission = Admission(launch.settings, self.client)
        self._runner = build_runner(launch, self.processor, self.client, self.admission)
        await self._runner.setup()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._acceptor = accept(self._listener, self._runner)
        return self._listener.getsockname()

    def _listen(self):
        decoder, repeats = Decoder(messages.ToCore), SubmitRepeats()
        while data := self._socket.recv(1 << 16):
            for message in decoder.feed(data):
                if isinstance(message, messages.Submit):
                    self.submits.put(repeats.restore(message))
                    if self.steps is not None:
                        self._answer(message)
                elif isinstance(message, messages.Abort):
                    self.aborts.put(message)
                elif isinstance(message, messages.Pixels):
                    self.pixels.put(message)
                elif isinstance(message, messages.Ping):
                    self.tell(*[messages.StepOutputs()] * self.answers_pings)
                else:
                    self.tell(messages.Flushed((self.flush_answers or [True]).pop(0)))

    def _answer(self, submit):
        sampling, request = submit.sampling, submit.request
        scored = []
        if sampling.prompt_logprobs_from is not None:
            prompt = array("i", submit.prompt)[sampling.prompt_logprobs_from :]
            logprobs = array("f", map(logprob_of, prompt)).tobytes()
            scores = scores_for(sampling) * len(prompt)
            scored = [messages.PromptLogprobs(request, logprobs, scores)]
        self.send(submit, [], started=[messages.Started(request, 1, 0.25)], prompt_logprobs=scored)
        *early, last = self.steps or [[]]
        for tokens in early:
            self.send(submit, tokens)
        self.send(submit, last, self.ending)
