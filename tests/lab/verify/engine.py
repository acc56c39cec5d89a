"""A server that decodes in real batches, over a made-up model, with faults to plant in it.

The model is a perfect agent that reads its request's pages anew in every step, so a fault in the
pages shows as it would in a real one. Its tokens are words. It shares no code with the verifier.
"""

import asyncio
import contextlib
import functools
import json
import math
import random
import re
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

from tests.lab.scripted import MODEL, Script, ScriptedServer

NOUNS = [f" {a}{b}" for a in ("ba", "ko", "mi", "su", "te") for b in ("len", "rod", "vik", "zam")]
CODE = r"[A-Z]{3}-\d+"
END = "<end>"


@dataclass(frozen=True)
class Design:
    info: dict = field(default_factory=dict)
    exact: bool = False  # what it declares
    logprobs: bool = True
    rounding: float = 0.0  # the most that a batch moves a logit
    slots: int = 10**6
    llama_cpp: bool = False  # it has /props, and streams no logprobs beside tools
    metrics: bool = True
    graphs_to: int = 10**6  # larger batches are eager
    step_seconds: float = 0.001
    lone_seconds: float = 0.0  # of a step with one request
    buffers: bool = False  # a reply is sent once it is whole
    log: object = None  # a file for a decode line every few steps
    # Faults. `token` may replace what a row has chosen.
    token: Callable = lambda engine, row, word: word
    swaps_pages_from: int = 10**6
    stale_prefix: bool = False
    nan_from: int = 10**6
    nan_as: object = math.nan  # or None, or "error"
    hangs: Callable = lambda engine: False
    fails: Callable = lambda engine: False
    forgets: Callable = lambda prompt: False  # the model's own mistakes
    shaky: bool = False  # its facts are near ties too


@dataclass(eq=False)
class Row:
    pages: str
    limit: int
    endless: bool
    tools: bool
    emit: Callable
    said: int = 0
    drift: int = 0  # what it has said so far, as a number
    calling: bool = False


@functools.lru_cache(maxsize=4096)
def intended(pages, tools):
    """The words of the right answer. None is a word of the model's free choice."""
    codes, last = re.findall(CODE, pages), pages.rsplit("\n>", 1)[-1]
    if line := re.search(r"nothing else:\n(.*)", pages):
        return re.findall(r" ?\S+", line[1])
    if "door code" in last:
        return ["The", " code", " is", f" {codes[-1]}", ".", None]
    if "List the" in last:
        return [None, *(f" {code}" for code in dict.fromkeys(codes))]
    if '"order"' in last or '"parcel"' in last:
        return [None, " It", " is", f" {codes[-1]}", "."]
    for asked, tool, name in (
        ("Look up", "find_order", "order"),
        ("Track", "track_parcel", "parcel"),
    ):
        if asked in last:
            return [f"@{tool}" if tools else tool, f'{{"{name}":', f' "{codes[-1]}"', "}"]
    return [*(f" {code}" for code in codes[:1]), *[None] * 40]


class Engine(ScriptedServer):
    def __init__(self, design=None, **script):
        self.design = design = design or Design()
        info = {"exact": design.exact, "max_total_num_tokens": 10**6} | design.info
        super().__init__(Script(info=info, **script))
        self.rows, self.queue = [], deque()
        self.random = random.Random(0)
        self.tokens = self.flushes = self.requests = self.eager = 0
        self.bodies = deque(maxlen=200)
        self._cache = {}
        self._stepping = None

    @property
    def batch(self):
        return len(self.rows)

    async def _answer(self, request):
        if self.design.llama_cpp and request.path in ("/props", "/v1/models"):
            cards = [{"id": MODEL, "owned_by": "llamacpp"}]
            return web.json_response({"total_slots": self.design.slots, "data": cards})
        if self.script.sglang and request.path == "/metrics":
            if not self.design.metrics:
                raise web.HTTPNotFound
            passes = "sglang:cuda_graph_passes_total"
            return web.Response(
                text="".join(
                    f'sglang:num_running_reqs{{tp_rank="{r}"}} {self.batch}\n' for r in "01"
                )
                + f'{passes}{{mode="decode_cuda_graph"}} {self._steps - self.eager}\n'
                + f'{passes}{{mode="decode_none"}} {self.eager}\n'
            )
        if self.script.sglang and request.path == "/flush_cache":
            while self.rows:
                await asyncio.sleep(0.001)
            self._cache.clear()
            self.flushes += 1
            return web.Response()
        return await super()._answer(request)

    async def _generate(self, request):
        body, design = await request.json(), self.design
        self.bodies.append(body)
        self.requests += 1
        refused = [*self.script.refuses, *["logprobs"] * (not design.logprobs)]
        refused += ["logprobs"] * (design.llama_cpp and "tools" in body)
        if refused := [name for name in refused if name in body]:
            return web.json_response({"detail": f"Unexpected fields: {refused}"}, status=422)
        if design.fails(self):
            return web.json_response({"error": {"message": self.script.message}}, status=500)
        if design.hangs(self):
            await asyncio.Event().wait()
        sampling, events = body.get("sampling_params", body), asyncio.Queue()
        limit = sampling.get("max_tokens") or sampling["max_new_tokens"]
        endless, tools = sampling.get("ignore_eos", False), "tools" in body
        row = Row(self._pages(body), limit, endless, tools, events.put_nowait)
        self.queue.append(row)
        if not self._stepping or self._stepping.done():
            self._stepping = asyncio.create_task(self._run())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                await self._stream(response, request.path, body, events)
            return response
        finally:
            for place in self.rows, self.queue:
                if row in place:
                    place.remove(row)

    def _pages(self, body):
        prompt = body.get("text") or body.get("prompt") or body.get("input_ids")
        if "messages" in body:
            prompt = "\n>".join(f"{each['content']}" for each in body["messages"])
        prompt = re.sub(r"\n(User|Assistant): ", "\n>", str(prompt))
        if self.design.stale_prefix:  # its key leaves out all but the start
            return self._cache.setdefault((prompt[:256], len(prompt)), prompt)
        return prompt

    async def _run(self):
        design = self.design
        while self.rows or self.queue:
            await asyncio.sleep(design.step_seconds if self.batch > 1 else design.lone_seconds)
            while self.queue and self.batch < design.slots:
                self.rows.append(self.queue.popleft())
            self.peak = max(self.peak, self.batch)
            self._steps += 1
            self.eager += self.batch > design.graphs_to
            if design.log and self.rows and self._steps % 4 == 0:
                print(
                    f"[2026-03-01 00:00:00] Decode batch, #running-req: {self.batch}, #token: 5, "
                    f"cuda graph: {self.batch <= design.graphs_to}, #queue-req: 0",
                    file=design.log,
                    flush=True,
                )
            pages = [row.pages for row in self.rows]
            if self.batch >= design.swaps_pages_from:
                pages[0], pages[-1] = pages[-1], pages[0]
            self.rows = [
                row for row, own in zip(self.rows, pages, strict=True) if self._step(row, own)
            ]

    def _step(self, row, pages):
        design = self.design
        plan = intended(pages, row.tools)
        word = plan[row.said] if row.said < len(plan) else None if row.endless else END
        if word and re.search(CODE, word) and design.forgets(pages):
            word = re.sub(CODE, "something", word)
        key = zlib.crc32(pages[-300:].encode(), row.drift)
        alternatives = [NOUNS[(key + 7 * place) % len(NOUNS)] for place in range(5)]
        shaky = design.shaky and word and re.search(CODE, word)
        lead = (key >> 8) % 64 / 32 + 0.01 if word is None or shaky else 12.0
        rated = dict(
            zip(
                [word or alternatives[0], *alternatives[1:]], [0, -lead, -13, -14, -15], strict=True
            )
        )
        if shaky and key % 3 == 0:
            rated[word], rated[alternatives[1]] = -lead, 0
        if design.rounding and self.batch > 1:
            for name in rated:
                rated[name] += self.random.uniform(-design.rounding, design.rounding)
        total = math.log(sum(map(math.exp, rated.values())))
        top = {name: logit - total for name, logit in rated.items()}
        self.tokens += 1
        word = design.token(self, row, max(top, key=top.get))
        logprob = top.get(word, -20.0)
        if self.batch >= design.nan_from and row is self.rows[-1]:
            logprob = design.nan_as
        row.said, row.drift = row.said + 1, zlib.crc32(word.encode(), row.drift)
        finish = "stop" if word == END else "length" if row.said == row.limit else None
        row.emit((word, logprob, top, finish))
        return not finish

    async def _stream(self, response, route, body, events):
        said, frames, calling, finish = [], [], False, None
        while not finish:
            for word, logprob, top, finish in [await events.get(), *_drain(events)]:
                said.append((word, logprob, top))
                if logprob == "error":
                    frames, finish = [*frames, {"error": {"message": "logits held NaN"}}], "error"
                    break
                calling |= word.startswith("@")
                frames.append(_event(route, body, said, calling, finish))
            if finish or not self.design.buffers:
                text, frames = "".join(f"data: {json.dumps(each)}\n\n" for each in frames), []
                await response.write((text + "data: [DONE]\n\n" * bool(finish)).encode())


def _drain(queue):
    return [queue.get_nowait() for _ in range(queue.qsize())]


def _event(route, body, said, calling, finish):
    word, logprob, top = said[-1]
    text = "" if word == END else word
    if route == "/generate":  # as SGLang does, each event repeats all before
        meta = {"completion_tokens": len(said), "finish_reason": finish and {"type": finish}}
        if body.get("return_logprob"):
            meta["output_token_logprobs"] = [[p, _id(w), None] for w, p, _ in said]
            meta["output_top_logprobs"] = [
                [[p, _id(w), None] for w, p in t.items()] for *_, t in said
            ]
        text = "".join(w for w, *_ in said if w != END)
        return {"text": text, "output_ids": [_id(w) for w, *_ in said], "meta_info": meta}
    if route == "/v1/completions":
        choice = {"text": text}
        scores = {"tokens": [word], "token_logprobs": [logprob], "top_logprobs": [top]}
    else:
        function = {"name": word[1:]} if word.startswith("@") else {"arguments": text}
        call = {"tool_calls": [{"index": 0, "function": function}]}
        choice = {"delta": call if calling else {"content": text}}
        alternatives = [{"token": name, "logprob": value} for name, value in top.items()]
        scores = {"content": [{"token": word, "logprob": logprob, "top_logprobs": alternatives}]}
    choice |= {"finish_reason": finish, "logprobs": scores if body.get("logprobs") else None}
    return {"choices": [choice], "usage": {"completion_tokens": len(said)}}


def _id(word):
    return zlib.crc32(word.encode()) % 50000
