"""Sends probes to one server, with as many of chat, tools and logprobs as it accepts."""

import asyncio
import dataclasses
from collections.abc import Callable
from time import monotonic
from typing import Any

from msgspec.structs import replace

from redline.lab.client.connection import Endpoint, Exchange
from redline.lab.client.control import Control
from redline.lab.client.handshake import Handshake, run_handshake
from redline.lab.client.progress import Progress, Report
from redline.lab.client.server_facts import ServerFacts, ask_server
from redline.lab.client.target import BACKENDS, Api, Target
from redline.lab.client.vocabulary import Vocabulary, find_vocabulary
from redline.lab.client.workload import Workload
from redline.lab.verify.answer import STOPPED, TIMED_OUT, Answer, Transcript
from redline.lab.verify.options import Options
from redline.lab.verify.probes import Form, Probe, ProbeGenerator
from redline.spec.errors import SettingError

_TOP = 5
_LOGPROBS: dict[Api, dict[str, Any]] = {
    "chat": {"logprobs": True, "top_logprobs": _TOP},
    "completions": {"logprobs": _TOP},
    "generate": {"return_logprob": True, "top_logprobs_num": _TOP},
}
# Reasoning would use up a probe's few output tokens.
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
# A server may take penalties from the checkpoint's generation_config.json. They also move a greedy
# choice, so two builds with different defaults would look corrupt to each other.
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# The routes in order of preference. Agents use chat. /generate comes last, because each of its
# events repeats all earlier output.
_BACKENDS: dict[Api, str] = {"chat": "openai-chat", "completions": "openai", "generate": "sglang"}
_TRIES = 3
_STREAMED_SHARE = 0.2
_BUSY_SECONDS = 0.2


class Client:
    """The connection settings and deadline for one server under test.

    Call `negotiate` once, and then `prepare` and `complete` for each request. A failed request
    gives an `Answer` with an error, and never raises.
    """

    def __init__(
        self,
        control: Control,
        options: Options,
        report: Report,
        like: tuple[Api, Form] | None = None,
    ) -> None:
        """`like` forces the route and prompt form that another server or a saved file used."""
        target = self.target = control.target
        self.control, self.deadline = control, control.deadline
        self.facts = ask_server(control)
        self.timeout = options.timeout
        self.flushes = not options.keep_cache
        self.streams = False  # set once tokens are seen to arrive one after another
        self._report, self._like = report, like
        self._secrets = target.secrets
        self._flushed = self._hung = False
        self._scores_tools = True  # llama.cpp streams tool calls only without logprobs
        handshake = _agree(target, self.facts, options, report, like)
        self.request_format, self.scale = handshake.request_format, handshake.scale
        self._vocabulary = find_vocabulary(target, self.facts) if handshake.ids else Vocabulary()
        self.form: Form = "ids" if handshake.ids else "chat" if self.api == "chat" else "text"
        self._endpoint = Endpoint(self.request_format)

    @property
    def api(self) -> Api:
        return self.request_format.api

    @property
    def out_of_time(self) -> bool:
        return monotonic() >= self.deadline

    def generator(self, seed: int) -> ProbeGenerator:
        return ProbeGenerator(self.form, self._vocabulary, seed)

    async def negotiate(self) -> None:
        """Tries logprobs, no penalties, no reasoning and tools, and keeps each that is accepted."""
        sample = self.generator(0).write("filler").probes[0]
        for fields in _LOGPROBS[self.api], _NO_PENALTIES, *[_NO_THINKING] * (self.api == "chat"):
            before = self.request_format
            self.request_format = replace(before, fields=fields | before.fields)
            if await self._fails(sample):
                self.request_format = before
        if self.api == "chat" and (not self._like or self._like[1] == "tools"):
            self.form = "tools"
            call = self.generator(0).write("agent").probes[1]
            if problem := await self._fails(call):
                self._scores_tools = False
                note = "The server takes tools only without logprobs, so those probes have none."
                if "logprobs" not in self.request_format.fields or await self._fails(call):
                    self.form, self._scores_tools = "chat", True
                    note = f"The server takes no tools ({problem}); the agents call them in words."
                self._report(Progress("connecting", note=note))
        if self._like:
            self.form = self._like[1]

    def prepare(
        self,
        probe: Probe,
        filler: bool = False,
        tokens: int | None = None,
        on_tokens: Callable[[Transcript], None] | None = None,
    ) -> tuple[Exchange, Transcript]:
        """Builds a request. Fillers and prompts of random ids ignore EOS."""
        asked = tokens or probe.max_tokens
        request_format = replace(self.request_format, ignore_eos=filler or self.form == "ids")
        if "tools" in probe.fields and not self._scores_tools:
            kept = {k: v for k, v in request_format.fields.items() if k not in _LOGPROBS["chat"]}
            request_format = replace(request_format, fields=kept)
        transcript = Transcript(asked, on_tokens)
        body = request_format.body(probe.prompt, asked, probe.fields)
        return self._endpoint.prepare(body, None, transcript), transcript

    async def complete(
        self, exchange: Exchange, transcript: Transcript, endless: bool = False
    ) -> Answer:
        """Sends the request and waits for it.

        An `endless` one times out only if it falls silent.
        """
        loop, sent = asyncio.get_running_loop(), monotonic()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            now = monotonic()
            due = (exchange.last_read if endless else sent) + self.timeout
            if now >= due:
                exchange.abandon(f"{TIMED_OUT} after {self.timeout:g} s")
            elif now >= self.deadline:
                exchange.abandon(STOPPED if endless else f"{TIMED_OUT}: --duration was over")
            else:
                timer = loop.call_later(min(due, self.deadline) - now + 0.001, check)

        timer = loop.call_later(0, check)
        try:
            await self._endpoint.complete(exchange)
        finally:
            timer.cancel()
        if arrivals := transcript.arrivals:  # a buffering proxy sends all tokens at the end
            self.streams |= arrivals[-1] - arrivals[0] > _STREAMED_SHARE * (arrivals[-1] - sent)
        return transcript.answer(self._secrets)

    async def flush(self) -> None:
        """Flushes the prefix cache. If the very first flush fails, no more are tried."""
        for _ in range(_TRIES if self.flushes and not self.out_of_time else 0):
            status = await asyncio.to_thread(self.control.flush_cache)
            self._flushed |= status == 200
            if status != 400 or self.out_of_time:  # 400 means that requests are still running
                break
            await asyncio.sleep(_BUSY_SECONDS)
        self.flushes = self._flushed

    async def _fails(self, probe: Probe) -> str | None:
        """Returns the error if the server refuses the probe.

        Some servers refuse with a 500, so an error of such a status counts only if it repeats.
        """
        answer = Answer(asked=2)
        for _ in range(0 if self._hung else _TRIES):
            answer = await self.complete(*self.prepare(probe, tokens=2))
            self._hung = answer.timed_out
            if not answer.error or answer.timed_out or answer.nan:
                return None
            if is_refused(answer):
                break
        return answer.error


def is_refused(answer: Answer) -> bool:
    return (answer.error or "").startswith(("HTTP 400", "HTTP 413", "HTTP 422"))


def _agree(
    target: Target,
    facts: ServerFacts,
    options: Options,
    report: Report,
    like: tuple[Api, Form] | None,
) -> Handshake:
    """Finds a route that works. Token ids come last, for a server that has no tokenizer."""
    apis = [BACKENDS[target.backend]] if target.backend else list(_BACKENDS)
    if not target.backend and facts.info is None and facts.models:
        apis.remove("generate")
    candidates = [
        (api, ids) for ids in (False, True) for api in apis if not (ids and api == "chat")
    ]
    if like:
        candidates = [(like[0], like[1] == "ids")]
    elif facts.settings.get("skip_tokenizer_init") is True:
        candidates = [candidate for candidate in candidates if candidate[1]] or candidates
    refusal = None
    for api, ids in candidates:
        workload = Workload(
            tokenize_prompt=ids,
            request_timeout=min(options.timeout, options.duration / 4),
            extra_request_body=options.extra_request_body,
        )
        chosen = dataclasses.replace(target, backend=_BACKENDS[api])
        try:
            return run_handshake(chosen, facts, workload, Vocabulary(), report)
        except SettingError as error:
            refusal = refusal or error
    assert refusal is not None
    raise refusal
