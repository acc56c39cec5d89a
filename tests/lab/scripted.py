"""A server of known speed that speaks both APIs, and writes down what it did.

Its tokenizer makes one token of each word. As a command:
`python -m tests.lab.scripted --port N --ttft-ms X --tpot-ms Y`; other flags show in /server_info.
"""

import argparse
import asyncio
import contextlib
import json
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

import uvloop
from aiohttp import web

MODEL = "scripted"
TEMPLATE = ["<system>", "be", "brief", "<user>"]  # what the chat route puts before the messages


@dataclass(frozen=True)
class Script:
    ttft: float = 0.005
    tpot: float = 0.001
    chunk: int = 1  # tokens in an event
    slots: int | None = None  # more requests wait
    most_tokens: int | None = None  # replies stop here, whatever was asked
    cold_seconds: float = 0.0  # added to the TTFT of the first `cold_requests`
    cold_requests: int = 0
    usage: str = "asked"  # "asked", or "final" or "never" whatever is asked
    incremental: bool = False
    prefix_cache: bool = False
    sglang: bool = True  # otherwise only OpenAI's routes are there
    routes: tuple[str, ...] = ("/generate", "/v1/completions", "/v1/chat/completions")
    refuses: tuple[str, ...] = ()  # fields that get a 422
    api_key: str | None = None
    context: int = 32768
    models: tuple[str, ...] = (MODEL,)
    info: dict = field(default_factory=dict)
    eager: bool = False  # what /metrics says of its steps
    # By a request's number: a status, or error, late error, cut, unfinished, stall or abort.
    fault: Callable[[int], str | int | None] = lambda number: None
    message: str = "x"  # of an error


@dataclass
class Served:
    route: str
    body: dict
    headers: dict
    prompt: list
    arrived: float
    cached: int = 0
    tokens: int = 0
    first: float | None = None
    ended: float | None = None


class ScriptedServer:
    def __init__(self, script=None, port=0, tls=None):
        self.script = script or Script()
        self.served = []
        self.calls = []  # of other routes that change something: (route, body)
        self.peak = 0
        self._running = self._queued = self._steps = self._cached = 0
        self._prompts = []
        self._tls = tls
        self._socket = socket.create_server(("127.0.0.1", port), backlog=4096)
        self.port = self._socket.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=uvloop.run, args=[self._serve(started)], daemon=True)
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *exception):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()

    async def _serve(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self._freed = asyncio.Condition()
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{route:.*}", self._answer)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )
        await runner.setup()
        await web.SockSite(runner, self._socket, backlog=4096, ssl_context=self._tls).start()
        started.set()
        await self._stop.wait()
        await runner.cleanup()

    async def _answer(self, request):
        script, route = self.script, request.path
        key = request.headers.get("Authorization")
        if script.api_key and key != f"Bearer {script.api_key}":
            return web.json_response({"error": {"message": f"bad key {key}"}}, status=401)
        if route in script.routes and (script.sglang or route != "/generate"):
            return await self._generate(request)
        if route == "/v1/models":
            cards = [{"id": name, "max_model_len": script.context} for name in script.models]
            return web.json_response({"data": cards})
        if route == "/health":
            return web.Response()
        if not script.sglang:
            raise web.HTTPNotFound
        if route in ("/server_info", "/get_server_info"):
            return web.json_response({"version": "1.2.3", "model_path": MODEL, **script.info})
        if route == "/metrics":
            mode = "decode_none" if script.eager else "decode_cuda_graph"
            return web.Response(
                text=f"sglang:num_queue_reqs {self._queued}\n"
                f"sglang:cached_tokens_total {self._cached}\n"
                f'sglang:cuda_graph_passes_total{{mode="{mode}"}} {self._steps}\n'
            )
        if route in ("/flush_cache", "/start_profile", "/stop_profile"):
            self.calls.append((route, await request.text()))
            if route == "/flush_cache":
                self._prompts.clear()
            return web.Response()
        raise web.HTTPNotFound

    async def _generate(self, request):
        arrived, script, body = monotonic(), self.script, await request.json()
        if refused := [name for name in script.refuses if name in body]:
            return web.json_response({"detail": f"Unexpected fields: {refused}"}, status=422)
        number = len(self.served)
        served = Served(request.path, body, dict(request.headers), _tokens(body), arrived)
        self.served.append(served)
        fault = script.fault(number)
        if isinstance(fault, int):
            return web.json_response({"error": {"message": script.message}}, status=fault)
        if script.prefix_cache:
            shared = (_common_length(served.prompt, old) for old in self._prompts)
            served.cached = max(shared, default=0)
            self._cached += served.cached
            self._prompts.append(served.prompt)
        async with self._slot() as waited:
            cold = script.cold_seconds * (number < script.cold_requests)
            first = (monotonic() if waited else arrived) + script.ttft + cold
            with contextlib.suppress(ConnectionError):
                return await self._reply(request, served, first, fault)
        return web.Response()

    @contextlib.asynccontextmanager
    async def _slot(self):
        def free():
            return self._running < (self.script.slots or 10**9)

        if waited := not free() or self._queued > 0:
            self._queued += 1
            try:
                async with self._freed:
                    await self._freed.wait_for(free)
            finally:
                self._queued -= 1
        self._running += 1
        self.peak = max(self.peak, self._running)
        try:
            yield waited
        finally:
            self._running -= 1
            if self._queued:
                async with self._freed:
                    self._freed.notify_all()

    async def _reply(self, request, served, first, fault):
        script, body = self.script, served.body
        asked = body.get("sampling_params", {}).get("max_new_tokens") or body.get("max_tokens")
        total = min(asked or body["max_completion_tokens"], script.most_tokens or 10**9)
        if not body.get("stream"):
            await asyncio.sleep(first + (total - 1) * script.tpot - monotonic())
            served.tokens, served.ended = total, monotonic()
            return web.json_response(self._event(served, total, "length") | _usage(served))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while served.tokens < total and fault != "error" and not (fault and served.tokens >= 2):
            # Each event is due at a fixed time, so one that is late delays no other.
            await asyncio.sleep(first + served.tokens * script.tpot - monotonic())
            new = min(script.chunk, total - served.tokens)
            served.tokens += new
            self._steps += 1
            served.first = served.first or monotonic()
            finish = "length" if served.tokens == total and not fault else None
            await response.write(_frame(self._event(served, new, finish)))
        served.ended = monotonic()
        asks = body.get("stream_options", {}).get("include_usage")
        wanted = script.usage == "final" or (script.usage == "asked" and asks)
        last = [_usage(served) | {"choices": []}] if wanted and served.route != "/generate" else []
        if fault == "stall":
            await asyncio.Event().wait()
        if fault == "cut":
            request.transport.close()
        if fault in ("cut", "unfinished"):
            return response
        if fault:
            error = {"error": {"message": script.message}}
            last = [self._event(served, 0, "abort") if fault == "abort" else error]
        await response.write_eof(b"".join(map(_frame, last)) + b"data: [DONE]\n\n")
        return response

    def _event(self, served, new, finish):
        if served.route == "/generate":
            shown = new if self.script.incremental else served.tokens
            meta = _usage(served)["usage"] | {"cached_tokens": served.cached}
            meta["finish_reason"] = finish and {"type": finish}
            return {"text": " word" * shown, "output_ids": [7] * shown, "meta_info": meta}
        if served.route == "/v1/completions":
            choice = {"text": " word" * new}
        else:
            choice = {
                "delta" if served.body.get("stream") else "message": {"content": " word" * new}
            }
        each = served.body.get("stream_options", {}).get("continuous_usage_stats")
        usage = _usage(served) if each and self.script.usage == "asked" else {}
        return {"choices": [choice | {"index": 0, "finish_reason": finish}], **usage}


def _tokens(body):
    if "messages" in body:
        return TEMPLATE + " ".join(str(each["content"]) for each in body["messages"]).split()
    prompt = body.get("text") or body.get("input_ids") or body["prompt"]
    return prompt.split() if isinstance(prompt, str) else prompt


def _common_length(a, b):
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (x, y) in pairs if x != y), min(len(a), len(b)))


def _usage(served):
    return {"usage": {"prompt_tokens": len(served.prompt), "completion_tokens": served.tokens}}


def _frame(event):
    return b"data: %b\n\n" % json.dumps(event).encode()


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--ttft-ms", type=float, default=5)
    parser.add_argument("--tpot-ms", type=float, default=1)
    parser.add_argument("--chunk", type=int, default=1)
    args, rest = parser.parse_known_args()
    info = {"ttft_ms": args.ttft_ms, "tpot_ms": args.tpot_ms}
    for word, following in zip(rest, [*rest[1:], "--"], strict=False):
        if word.startswith("--"):
            info[word[2:].replace("-", "_")] = following.startswith("--") or following
    script = Script(args.ttft_ms / 1000, args.tpot_ms / 1000, args.chunk, info=info)
    with ScriptedServer(script, args.port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Serving on {server.url}", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
