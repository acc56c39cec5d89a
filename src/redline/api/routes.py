"""The HTTP routes."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from redline.api import tokens
from redline.api.anthropic.messages import MessagesCall
from redline.api.anthropic.wire import ANTHROPIC
from redline.api.bodies import json_response
from redline.api.bootstrap import pair_up
from redline.api.event_stream import EventStream
from redline.api.guard import Guard
from redline.api.limits.admission import Admission, BusyError
from redline.api.limits.body_reader import BodyReader
from redline.api.limits.footprint import Footprint, check_size, footprint, grammar_footprint
from redline.api.limits.idle_connections import IDLE, IdleConnections
from redline.api.metrics import EngineMetrics
from redline.api.openai.completions import CompletionCall
from redline.api.openai.wire import OPENAI
from redline.api.profiles import read_profile_request
from redline.api.replies import ReplyPacer, json_pieces, slices
from redline.api.request_log import RECORD, RequestLog
from redline.api.responses.call import ResponsesCall
from redline.api.responses.items import stored_bytes
from redline.api.responses.store import ResponseStore
from redline.api.responses.stored_routes import StoredRoutes
from redline.api.responses.wire import RESPONSES
from redline.api.wire_format import WireFormat
from redline.engine.frontend.cache_salt import apply_cache_salt
from redline.engine.frontend.client import CoreClient
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.grammar_checker import GrammarChecker
from redline.engine.frontend.images.loader import RequestImages
from redline.engine.frontend.info import loads, model_info, server_info
from redline.engine.frontend.input_processor import MAX_SEQUENCES, InputProcessor, request_id
from redline.engine.frontend.native import NativeCall
from redline.engine.frontend.openai.chat import ChatCall
from redline.engine.frontend.request_state import Call
from redline.engine.launch import Launch
from redline.spec.errors import RequestError
from redline.spec.messages import StartProfile, StopProfile

T = TypeVar("T")

SILENCE_SECONDS = 20.0
_POLL_SECONDS = 0.05
_SHUTDOWN_SECONDS = 2.0  # at shutdown, for readers to take their last event

# Takes a body and its API key, and says how many bytes of stored text the body names.
_AddedBytes = Callable[[Any, str], int]


def build_runner(
    launch: Launch, processor: InputProcessor, core: CoreClient, admission: Admission
) -> web.AppRunner:
    settings = launch.settings
    guard = Guard(settings, core, admission, _wire_for)
    routes = _Routes(launch, processor, core, admission, guard)
    native = partial(
        NativeCall,
        incremental=settings.incremental_streaming_output,
        max_sequences=MAX_SEQUENCES,
    )
    chat = partial(ChatCall, settings=settings)
    completion = partial(CompletionCall, settings=settings)
    messages = partial(MessagesCall, settings=settings)
    store = ResponseStore(admission)
    responses = partial(ResponsesCall, settings=settings, store=store)
    count_input = partial(tokens.count_response_tokens, store=store)
    from_store = partial(stored_bytes, store=store)
    stored = StoredRoutes(store, guard.key_in, routes.send)
    idle, log = IdleConnections(), RequestLog(settings.log_requests)
    app = web.Application(middlewares=[idle.track, log.track, guard.handle])
    app.on_response_prepare.append(log.add_id)
    app[IDLE] = idle
    if settings.allowed_origins:
        app.on_response_prepare.append(guard.web_pages.add_cors_headers)
    for methods, paths, handler in (
        ("POST PUT", "/generate", routes.generator(native)),
        ("POST", "/v1/chat/completions", routes.generator(chat)),
        ("POST", "/v1/completions", routes.generator(completion)),
        ("POST", "/v1/messages", routes.generator(messages)),
        ("POST", "/v1/messages/count_tokens", routes.textual(tokens.count_message_tokens)),
        ("POST", "/v1/responses", routes.generator(responses, from_store)),
        ("POST", "/v1/responses/input_tokens", routes.textual(count_input, from_store)),
        ("GET", "/v1/responses/{id}", stored.retrieve),
        ("DELETE", "/v1/responses/{id}", stored.delete),
        ("GET", "/v1/responses/{id}/input_items", stored.input_items),
        ("POST", "/v1/tokenize /tokenize", routes.textual(tokens.tokenize)),
        ("POST", "/v1/detokenize /detokenize", routes.textual(tokens.detokenize)),
        ("POST", "/abort_request", routes.abort_request),
        ("GET POST", "/flush_cache", routes.flush_cache),
        ("GET POST", "/start_profile", routes.start_profile),
        ("GET POST", "/stop_profile", routes.stop_profile),
        ("GET HEAD", "/health /ready", routes.health),
        ("GET HEAD", "/health_generate", routes.health_generate),
        ("GET HEAD", "/v1/models", routes.models),
        ("GET HEAD", "/v1/models/{name:.+}", routes.model),
        ("GET HEAD", "/v1/loads", routes.loads),
        ("GET HEAD", "/get_load", routes.get_load),
        ("GET HEAD", "/server_info /get_server_info", routes.server_info),
        ("GET HEAD", "/model_info /get_model_info", routes.model_info),
        ("GET HEAD", "/metrics", routes.metrics),
    ):
        for path, method in itertools.product(paths.split(), methods.split()):
            app.router.add_route(method, path, handler)
    return web.AppRunner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS
    )


def _wire_for(path: str) -> WireFormat:
    """A prefix decides, so that a wrong path or method also gets an error that its client reads."""
    if path.startswith("/v1/responses"):
        return RESPONSES
    return ANTHROPIC if path.startswith("/v1/messages") else OPENAI


class _Routes:
    """The handlers. They raise errors, which `Guard` turns into replies."""

    def __init__(
        self,
        launch: Launch,
        processor: InputProcessor,
        core: CoreClient,
        admission: Admission,
        guard: Guard,
    ) -> None:
        self._launch = launch
        self._processor = processor
        self._core = core
        self._admission = admission
        self._guard = guard
        self._registry = CollectorRegistry(auto_describe=True)
        self._registry.register(EngineMetrics(core, launch, guard.refusals))
        self._read = BodyReader(admission).read
        self._grammars = GrammarChecker()
        self._pacer = ReplyPacer(core)
        card = {
            "id": launch.settings.served_model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "redline",
            "root": launch.settings.served_model_name,
            "parent": None,
            "max_model_len": processor.max_length,
        }
        names = launch.settings.served_model_name, *(launch.settings.served_model_aliases or ())
        self._cards = {name: card | {"id": name} for name in names}

    def textual(
        self, answer: Callable[[Any, InputProcessor], Any], added: _AddedBytes | None = None
    ) -> Handler:
        """Makes the handler of a route that only needs the tokenizer."""

        def read(body: Any, processor: InputProcessor) -> bytes:
            return msgspec.json.encode(answer(body, processor))

        async def handle(request: web.Request) -> web.StreamResponse:
            return await self.send(request, await self._read_for_key(request, read, added))

        return handle

    async def send(self, request: web.Request, data: bytes) -> web.StreamResponse:
        """Replies with JSON that is already encoded, and may be large."""
        with self._admission.reserved(len(data)):
            return await self._pacer.reply(request, slices(data))

    async def _read_for_key(
        self,
        request: web.Request,
        read: Callable[[Any, InputProcessor], T],
        added: _AddedBytes | None,
    ) -> T:
        key = self._guard.key_in(request)
        weigh = (lambda body: added(body, key)) if added else None
        found: RequestImages = {}

        def read_for_caller(body: Any) -> T:
            return read(body, self._processor.for_caller(Fields(body), key, found))

        return await self._read(request, read_for_caller, added_bytes=weigh)

    def generator(
        self, read_call: Callable[[Any, InputProcessor], Call], added: _AddedBytes | None = None
    ) -> Handler:
        """Makes the handler of a route that generates.

        aiohttp cancels the handler when its client disconnects, which ends the call at any stage.
        """
        admission, core = self._admission, self._core

        def read(body: Any, processor: InputProcessor) -> tuple[Call, Footprint]:
            call = read_call(body, processor)
            apply_cache_salt(Fields(body), call.sequences, processor.api_key)
            check_size(call.sequences)
            pair_up(call, body, self._launch.settings)
            return call, footprint(call.sequences)

        async def generate(request: web.Request) -> web.StreamResponse:
            with admission.call(request), ExitStack() as held:
                call, size = await self._read_for_key(request, read, added)
                request[RECORD].sequences = call.sequences
                held.enter_context(admission.holding(size))
                if call.has_grammar:
                    with admission.holding(grammar_footprint(call.sequences)):
                        await self._grammars.check(call.sequences)
                    held.enter_context(admission.holding(grammar_footprint(call.sequences)))
                admission.check_queue()  # again: others have come while this one was read
                held.enter_context(admission.generating(call.sequences))
                if call.stream:
                    wire = _wire_for(request.path)
                    return await EventStream(request, call, core, self._pacer, wire).run()
                await core.complete(call.sequences)
                return await self._pacer.reply(request, json_pieces(call.reply()))

        return generate

    async def models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(self._cards.values())})

    async def model(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._cards:
            problem = f"model: this server has only {', '.join(self._cards)}"
            return self._guard.refuse(request, 404, problem, "model")
        return json_response(self._cards[name])

    async def health(self, request: web.Request) -> web.Response:
        self._admission.check_open()
        self._core.ping()
        if (silence := self._core.silent_seconds()) >= SILENCE_SECONDS:
            raise BusyError(f"the engine has made no step in {silence:.0f} s")
        if (stalled := self._core.stalled_seconds) >= SILENCE_SECONDS:
            raise BusyError(
                f"pages held for transfers have let no request start in {stalled:.0f} s"
            )
        return web.Response()

    async def health_generate(self, request: web.Request) -> web.Response:
        """Waits for any request's step, so that a long queue does not look like a dead engine."""
        await self.health(request)
        core, asked_at = self._core, time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(SILENCE_SECONDS + _POLL_SECONDS):
                while core.live and core.heard_at < asked_at:
                    await asyncio.sleep(_POLL_SECONDS)
                if core.heard_at < asked_at:
                    params = self._processor.params(Fields({"max_tokens": 1, "seed": 0}), 1)
                    probe = self._processor.sequences(["health"], 0, "input_ids", [0], params)
                    await core.complete(probe)
        core.check()
        return await self.health(request)

    async def server_info(self, request: web.Request) -> web.Response:
        return json_response(
            server_info(self._launch, self._core) | self._processor.defaults.shown()
        )

    async def model_info(self, request: web.Request) -> web.Response:
        return json_response(model_info(self._launch) | self._processor.defaults.shown())

    async def loads(self, request: web.Request) -> web.Response:
        return json_response(loads(self._launch.settings, self._core))

    async def get_load(self, request: web.Request) -> web.Response:
        """SGLang's older form of /v1/loads."""
        older = {"dp_rank": "dp_rank", "num_waiting_reqs": "num_waiting_reqs"}
        older |= {"num_reqs": "num_total_reqs", "num_tokens": "num_total_tokens"}
        ranks = loads(self._launch.settings, self._core)["loads"]
        return json_response([{old: rank[new] for old, new in older.items()} for rank in ranks])

    async def start_profile(self, request: web.Request) -> web.Response:
        given = await self._read(request, Fields, empty=b"{}")
        start = read_profile_request(given, self._launch.settings)
        done = f"Profiling at most {start.steps} steps into {start.path}\n"
        return await self._profile(request, start, done)

    async def stop_profile(self, request: web.Request) -> web.Response:
        return await self._profile(request, StopProfile(), "The profile is written.\n")

    async def _profile(
        self, request: web.Request, command: StartProfile | StopProfile, done: str
    ) -> web.Response:
        refusal = await self._core.profile(command)
        if refusal:
            return self._guard.refuse(request, 400, refusal)
        return web.Response(text=done)

    async def flush_cache(self, request: web.Request) -> web.Response:
        try:
            seconds = float(request.query.get("timeout", 0))
        except ValueError:
            raise RequestError("timeout", "must be a number of seconds") from None
        deadline = time.monotonic() + Fields({"timeout": seconds}).number("timeout", 0, 0, 86400)
        while not await self._core.flush_cache():
            if time.monotonic() >= deadline:
                request[RECORD].problem = "requests remain"
                return web.Response(status=400, text="Cache not flushed: requests remain.\n")
            await asyncio.sleep(_POLL_SECONDS)
        self._processor.forget_prompts()
        return web.Response(text="Cache flushed.\n")

    async def abort_request(self, request: web.Request) -> web.Response:
        given = await self._read(request, Fields)
        everything = given.flag("abort_all")
        prefix = "" if everything else request_id("rid", given.get("rid"))
        self._core.abort_by_rid(prefix, self._guard.key_in(request))
        return web.Response()

    async def metrics(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get(hdrs.ACCEPT, ""))
        names = request.query.getall("name[]", [])
        registry = self._registry.restricted_registry(names) if names else self._registry
        return web.Response(body=encode(registry), headers={hdrs.CONTENT_TYPE: content_type})
