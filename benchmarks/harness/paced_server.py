"""A mock server that writes one token to every stream at each step, as cheaply as it can.

Its /server_info reports the throughput and latencies that it really achieved, as the truth to check
a client against. Requests of up to 32 tokens are warm-ups, and are left out.
"""

import asyncio
import json
import socket
from statistics import fmean
from time import monotonic
from typing import Any

import httptools
import uvloop

from redline.spec.files import raise_open_file_limit

_WARMUP_TOKENS = 32
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n"
    b"Connection: close\r\n\r\n"
)
_NATIVE = (
    b'data: {"text":"%b","output_ids":[%b],"meta_info":{"id":"0123456789abcdef0123456789abcdef",'
    b'"finish_reason":%b,"prompt_tokens":%d,"completion_tokens":%d,"cached_tokens":0}}\n\n'
)
_CHOICE = (
    b'data: {"id":"cmpl-0123456789abcdef0123456789abcdef","object":"chunk","created":1700000000,'
    b'"model":"paced","choices":[{"index":0,%b,"logprobs":null,"finish_reason":%b}],"usage":%b}\n\n'
)
_USAGE = b'{"prompt_tokens":%d,"completion_tokens":%d}'


def serve(listener: socket.socket, ttft: float, step: float) -> None:
    raise_open_file_limit()
    uvloop.run(_Batch(ttft, step).run(listener))


class _Batch:
    def __init__(self, ttft: float, step: float) -> None:
        self._ttft, self._step = ttft, step
        self.running: list[_Stream] = []
        self.finished: list[_Stream] = []

    async def run(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_server(lambda: _Stream(self), sock=listener, backlog=8192)
        due = monotonic()
        while True:
            due = max(due + self._step, monotonic())
            await asyncio.sleep(due - monotonic())
            ready = monotonic() - self._ttft
            self.running = [each for each in self.running if each.arrived > ready or each.advance()]

    def kept_times(self) -> dict[str, float]:
        done = self.finished
        if not done:
            return {}
        span = max(each.ended for each in done) - min(each.arrived for each in done)
        return {
            "output_throughput": sum(each.made for each in done) / span,
            "mean_ttft_ms": 1000 * fmean(each.first - each.arrived for each in done),
            "mean_tpot_ms": 1000 * fmean((e.ended - e.first) / (e.made - 1) for e in done),
        }


class _Stream(asyncio.Protocol):
    def __init__(self, batch: _Batch) -> None:
        self._batch = batch
        self._parser = httptools.HttpRequestParser(self)
        self._body = b""
        self.made = 0
        self.arrived = self.first = self.ended = 0.0

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._route = url

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        if not self._body:
            self._describe()
            return
        self.arrived, body = monotonic(), json.loads(self._body)
        lengths = body.get("sampling_params", body)
        names = ("max_new_tokens", "max_tokens", "max_completion_tokens")
        self._total = next(lengths[name] for name in names if name in lengths)
        prompt = body.get("text") or body.get("prompt") or body["messages"][0]["content"]
        self._prompt = len(prompt.split())
        self._counts = body.get("stream_options", {}).get("continuous_usage_stats")
        self._transport.write(_STREAM_HEAD)
        self._batch.running.append(self)

    def advance(self) -> bool:
        """Writes the next token, and returns whether the stream goes on."""
        if self._transport.is_closing():
            return False
        self.made += 1
        last = self.made == self._total
        data = self._event(last) + b"data: [DONE]\n\n" * last
        self._transport.write(b"%x\r\n%b\r\n%b" % (len(data), data, b"0\r\n\r\n" * last))
        if self.made == 1:
            self.first = monotonic()
        if last:
            self.ended = monotonic()
            self._transport.close()
            if self.made > _WARMUP_TOKENS:
                self._batch.finished.append(self)
        return not last

    def _event(self, last: bool) -> bytes:
        if self._route == b"/generate":
            finish = b'{"type":"length"}' if last else b"null"
            ids = (b"12345," * self.made)[:-1]
            return _NATIVE % (b" word" * self.made, ids, finish, self._prompt, self.made)
        text = b'"delta":{"content":" word"}' if b"chat" in self._route else b'"text":" word"'
        usage = _USAGE % (self._prompt, self.made) if self._counts or last else b"null"
        return _CHOICE % (text, b'"length"' if last else b"null", usage)

    def _describe(self) -> None:
        pages = {b"/v1/models": {"data": [{"id": "paced"}]}}
        if self._route.endswith(b"server_info"):
            pages[self._route] = {"version": "paced", "kept": self._batch.kept_times()}
        body = json.dumps(pages.get(self._route)).encode()
        status = b"200 OK" if self._route in pages else b"404 Not Found"
        head = b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nConnection: close\r\n" % status
        self._transport.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        self._transport.close()
