"""The HTTP routes."""

import asyncio
import hmac
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from redline.api import anthropic, tokens
from redline.api.bodies import (
    MAX_BODY_BYTES,
    MAX_PROMPT_TOKENS,
    MAX_SEQUENCES,
    error_response,
    json_response,
    parse_json,
)
from redline.api.chat import ChatCall
from redline.api.completions import CompletionCall
from redline.api.event_stream import ANTHROPIC, OPENAI, Dialect, EventStream
from redline.api.metrics import EngineMetrics
from redline.api.profiles import read_profile_order
from redline.engine.client import CoreClient
from redline.engine.constraints import check_grammars
from redline.engine.fields import Fields
from redline.engine.generation import Call
from redline.engine.info import loads, model_info, server_info
from redline.engine.intake import Intake, request_id
from redline.engine.launch import Launch
from redline.engine.native import NativeCall
from redline.spec.errors import EngineError, RequestError
from redline.spec.messages import StartProfile, StopProfile

# Work beyond these sizes takes a few milliseconds, so it goes to a thread and stalls no stream.
_INLINE_BODY_BYTES = 4096
_INLINE_SCORES = 2048

_SILENCE_SECONDS = 20.0
_FLUSH_POLL_SECONDS = 0.05
_GOODBYE_SECONDS = 2.0  # at shutdown, for readers to take their last event
_GRAMMAR_THREADS = 32  # of their own, so that slow grammars keep no long prompt waiting
_KEYLESS = ("/health", "/health_generate", "/ready", "/metrics")


def build_runner(launch: Launch, intake: Intake, core: CoreClient) -> web.AppRunner:
    routes = _Routes(launch, intake, core)
    settings = launch.settings
    native = partial(
        NativeCall,
        intake=intake,
        incremental=settings.incremental_streaming_output,
        max_sequences=MAX_SEQUENCES,
    )
    chat = partial(ChatCall, intake=intake, settings=settings)
    completion = partial(CompletionCall, intake=intake, settings=settings)
    messages = partial(anthropic.MessagesCall, intake=intake, settings=settings)
    app = web.Application(middlewares=[routes.guard], client_max_size=MAX_BODY_BYTES)
    app.add_routes(
        [
            web.post("/generate", routes.generator(native)),
            web.put("/generate", routes.generator(native)),
            web.post("/v1/chat/completions", routes.generator(chat)),
            web.post("/v1/completions", routes.generator(completion)),
            web.post("/v1/messages", routes.generator(messages, ANTHROPIC)),
            web.post("/v1/messages/count_tokens", routes.textual(tokens.count_message_tokens)),
            *(web.post(f"{v}/tokenize", routes.textual(tokens.tokenize)) for v in ("/v1", "")),
            *(web.post(f"{v}/detokenize", routes.textual(tokens.detokenize)) for v in ("/v1", "")),
            web.get("/v1/loads", routes.loads),
            web.get("/get_load", routes.get_load),
            web.get("/start_profile", routes.start_profile, allow_head=False),
            web.post("/start_profile", routes.start_profile),
            web.get("/stop_profile", routes.stop_profile, allow_head=False),
            web.post("/stop_profile", routes.stop_profile),
            web.get("/ready", routes.health),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.get("/health", routes.health),
            web.get("/health_generate", routes.health_generate),
            web.get("/server_info", routes.server_info),
            web.get("/get_server_info", routes.server_info),
            web.get("/model_info", routes.model_info),
            web.get("/get_model_info", routes.model_info),
            web.get("/flush_cache", routes.flush_cache, allow_head=False),
            web.post("/flush_cache", routes.flush_cache),
            web.post("/abort_request", routes.abort_request),
            web.get("/metrics", routes.metrics),
        ]
    )
    return web.AppRunner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=_GOODBYE_SECONDS
    )


class _Routes:
    def __init__(self, launch: Launch, intake: Intake, core: CoreClient) -> None:
        self._launch = launch
        self._intake = intake
        self._core = core
        self._registry = CollectorRegistry(auto_describe=True)
        self._registry.register(EngineMetrics(core, launch))
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS, "redline-grammar")
        self._card = {
            "id": launch.settings.served_model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "redline",
            "root": launch.settings.served_model_name,
            "parent": None,
            "max_model_len": intake.max_length,
        }

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key, answers 503 unless the engine runs, and gives each error its shape."""
        refuse = _anthropic_error if request.path.startswith("/v1/messages") else error_response
        if not self._admits(request):
            response = refuse(401, "the API key is missing or wrong; send it as a Bearer token")
            response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
            return response
        if self._core.failure or not self._core.ready:
            return refuse(503, str(self._core.failure or "the model is still loading"))
        try:
            return await handler(request)
        except RequestError as error:
            return refuse(400, str(error), error.field)
        except EngineError as error:
            return refuse(503 if self._core.failure else 500, str(error))
        except web.HTTPRequestEntityTooLarge:
            return refuse(413, f"body: the limit is {MAX_BODY_BYTES} bytes", "body")
        except web.RequestPayloadError:
            return refuse(400, "body: does not match its headers", "body")
        except web.HTTPClientError as error:
            message = f"{request.method} {request.path}: {error.reason}"
            response = refuse(error.status, message)
            if hdrs.ALLOW in error.headers:
                response.headers[hdrs.ALLOW] = error.headers[hdrs.ALLOW]
            return response

    def _admits(self, request: web.Request) -> bool:
        key = self._launch.settings.api_key
        if key is None or request.path in _KEYLESS:
            return True
        scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        offered = token.strip() * (scheme.lower() == "bearer"), request.headers.get("x-api-key", "")
        return any(each.isascii() and hmac.compare_digest(each, key) for each in offered)

    def textual(self, answer: Callable[[Any, Intake], Any]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            data = await request.read()
            return json_response(
                await asyncio.to_thread(lambda: answer(parse_json(data), self._intake))
            )

        return handle

    def generator(self, read_call: Callable[[Any], Call], dialect: Dialect = OPENAI) -> Handler:
        """aiohttp cancels the handler when its client disconnects, which aborts the call."""

        def read(data: bytes) -> Call:
            call = read_call(parse_json(data))
            if sum(len(each.prompt) for each in call.generations) > MAX_PROMPT_TOKENS:
                raise RequestError("n", f"a request may hold {MAX_PROMPT_TOKENS} prompt tokens")
            return call

        async def generate(request: web.Request) -> web.StreamResponse:
            data = await request.read()
            small = len(data) <= _INLINE_BODY_BYTES
            call = read(data) if small else await asyncio.to_thread(read, data)
            if any(each.sampling.grammar for each in call.generations):
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(self._grammar_threads, check_grammars, call.generations)
            if call.stream:
                return await EventStream(request, call, self._core, dialect).run()
            await self._core.complete(call.generations)
            small = _scores_in(call) <= _INLINE_SCORES
            return json_response(call.reply() if small else await asyncio.to_thread(call.reply))

        return generate

    async def models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: web.Request) -> web.Response:
        if request.match_info["name"] != self._card["id"]:
            return error_response(404, f"model: this server has only {self._card['id']}", "model")
        return json_response(self._card)

    async def health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def health_generate(self, request: web.Request) -> web.Response:
        """A busy engine is healthy too, even if this token is still in its queue."""
        params = self._intake.params(Fields({"temperature": 0, "seed": 0}), default_limit=1)
        probe = self._intake.generations(["health"], 0, "input_ids", [0], params)
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                await self._core.complete(probe)
        except TimeoutError:
            if time.monotonic() - self._core.heard_at >= _SILENCE_SECONDS:
                return error_response(503, f"the engine made no step in {_SILENCE_SECONDS:g} s")
        return web.Response()

    async def server_info(self, request: web.Request) -> web.Response:
        return json_response(server_info(self._launch, self._core))

    async def model_info(self, request: web.Request) -> web.Response:
        return json_response(model_info(self._launch))

    async def loads(self, request: web.Request) -> web.Response:
        return json_response(loads(self._launch.settings, self._core))

    async def get_load(self, request: web.Request) -> web.Response:
        [rank] = loads(self._launch.settings, self._core)["loads"]
        older = {"num_reqs": rank["num_total_reqs"], "num_tokens": rank["num_total_tokens"]}
        return json_response(
            [{"dp_rank": 0, "num_waiting_reqs": rank["num_waiting_reqs"], **older}]
        )

    async def start_profile(self, request: web.Request) -> web.Response:
        given = Fields(parse_json(await request.read() or b"{}"))
        order = read_profile_order(given, self._launch.settings)
        return await self._profile(order, f"Profiling into {order.path}\n")

    async def stop_profile(self, request: web.Request) -> web.Response:
        return await self._profile(StopProfile(), "The profile is written.\n")

    async def _profile(self, order: StartProfile | StopProfile, done: str) -> web.Response:
        refusal = await self._core.profile(order)
        return error_response(400, refusal) if refusal else web.Response(text=done)

    async def flush_cache(self, request: web.Request) -> web.Response:
        try:
            patience = float(request.query.get("timeout", 0))
        except ValueError:
            raise RequestError("timeout", "must be a number of seconds") from None
        deadline = time.monotonic() + Fields({"timeout": patience}).number("timeout", 0, 0, 86400)
        while not await self._core.flush_cache():
            if time.monotonic() >= deadline:
                return web.Response(status=400, text="Cache not flushed: requests remain.\n")
            await asyncio.sleep(_FLUSH_POLL_SECONDS)
        return web.Response(text="Cache flushed.\n")

    async def abort_request(self, request: web.Request) -> web.Response:
        given = Fields(parse_json(await request.read()))
        everything = given.flag("abort_all")
        self._core.abort_by_rid("" if everything else request_id("rid", given.get("rid")))
        return web.Response()

    async def metrics(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get(hdrs.ACCEPT, ""))
        names = request.query.getall("name[]", [])
        registry = self._registry.restricted_registry(names) if names else self._registry
        return web.Response(body=encode(registry), headers={hdrs.CONTENT_TYPE: content_type})


def _anthropic_error(status: int, message: str, field: str | None = None) -> web.Response:
    return json_response(anthropic.error_document(status, message), status)


def _scores_in(call: Call) -> int:
    return sum(
        (len(each.logprobs) + len(each.prompt_logprobs))
        * (1 + each.sampling.top_logprobs + len(each.sampling.probe_ids))
        for each in call.generations
    )
