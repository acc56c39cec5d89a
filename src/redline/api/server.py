"""The life of a server: take the port, start the core, serve, and stop them together."""

import asyncio
import contextlib
import dataclasses
import errno
import gc
import json
import logging
import resource
import shlex
import signal
import socket
from collections.abc import Mapping

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from redline.api.routes import build_runner
from redline.engine.client import CoreClient
from redline.engine.info import server_args
from redline.engine.intake import Intake
from redline.engine.launch import Launch, prepare
from redline.engine.process import start_core
from redline.engine.step_log import configure_logging
from redline.spec.draft import Draft
from redline.spec.errors import EngineError, SettingError
from redline.spec.settings import Settings

logger = logging.getLogger(__name__)

_BACKLOG = 8192  # a load generator opens all its connections at once
_OPEN_FILES = 65536
# uvloop accepts one connection from a descriptor in each turn of its loop, and a turn that writes
# to thousands of streams takes tens of milliseconds. So it gets the listener many times over.
_ACCEPTS_PER_TURN = 32
# With Python's defaults, a burst of requests sets off full collections, which stall every stream.
_GC_THRESHOLDS = 2000, 10, 50


def serve(requested: Mapping[str, object]) -> None:
    """Returns after SIGINT or SIGTERM. Raises if the core fails, at start-up or later."""
    asked = Draft(requested)
    configure_logging(asked["log_level"])
    with _bind(asked["host"], asked["port"]) as listener:
        launch = prepare(requested)
        port = listener.getsockname()[1]  # differs where port 0 was asked for
        launch = dataclasses.replace(
            launch, settings=dataclasses.replace(launch.settings, port=port)
        )
        intake = Intake(launch)
        settings = launch.settings
        for name in ("tool_call_parser", "reasoning_parser"):
            settings = settings.derived(name, getattr(intake, name), "the chat template shows it")
        launch = dataclasses.replace(launch, settings=settings)
        logger.info("server_args=%r", server_args(settings))
        for line in settings.differences():
            logger.warning("%s", line)
        if intake.tokenizer is None:
            logger.warning("Serving token ids only, because %s.", intake.why_no_tokenizer)
        try:
            listener.listen(_BACKLOG)  # two servers that start together can both have bound
        except OSError as error:
            raise _cannot_listen(asked["host"], port, error) from None
        _allow_many_connections()
        uvloop.run(_run(launch, intake, listener))


async def _run(launch: Launch, intake: Intake, listener: socket.socket) -> None:
    core = CoreClient(launch.settings.stream_interval)
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = build_runner(launch, intake, core)
    await runner.setup()
    with contextlib.closing(start_core(launch, in_process=False)) as handle:
        await core.connect(handle.socket)
        life = asyncio.create_task(_live(core, launch.settings, intake))
        stop = asyncio.create_task(signalled.wait())
        try:
            for _ in range(_ACCEPTS_PER_TURN):
                await web.SockSite(runner, listener.dup(), backlog=_BACKLOG).start()
            await asyncio.wait([life, stop], return_when=asyncio.FIRST_COMPLETED)
        finally:
            life.cancel()
            stop.cancel()
            core.close(EngineError("the server is shutting down"))
            listener.close()
            await runner.cleanup()
    # A signal sent to the whole process group may reach the core first.
    if core.failure and not signalled.is_set():
        raise core.failure
    logger.info("The server has stopped.")


async def _live(core: CoreClient, settings: Settings, intake: Intake) -> None:
    """Lasts as long as the core does."""
    await core.settled.wait()
    if not core.failure:
        gc.freeze()  # a full collection would otherwise walk every module between two tokens
        gc.set_threshold(*_GC_THRESHOLDS)
        url = _url(settings)
        logger.info("Serving on %s", url)
        logger.info("The server is fired up and ready to roll!")
        logger.info("Try it:\n  %s", _example(url, intake, bool(settings.api_key)))
    while (limit := settings.watchdog_timeout) and not core.failure:
        if core.silent_seconds() > limit:
            core.close(EngineError(f"the engine made no step in {limit:g} s (--watchdog-timeout)"))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(core.stopped.wait(), min(limit, 1))
    await core.stopped.wait()


def _bind(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.socket(family)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> SettingError:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return SettingError(f"port {port} on {host} is already in use; choose another with --port")
    return SettingError(f"cannot listen on {host!r}, port {port}: {error}; check --host and --port")


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Malformed HTTP, such as a router's HTTP/2 preface, gets a 400 and needs no traceback."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


def _url(settings: Settings) -> str:
    host = settings.host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"


def _example(url: str, intake: Intake, keyed: bool) -> str:
    body: dict[str, object]
    if intake.template:
        message = {"role": "user", "content": "Why is the sky blue?"}
        route, body = "/v1/chat/completions", {"messages": [message], "max_tokens": 64}
    elif intake.tokenizer:
        route, body = "/v1/completions", {"prompt": "The sky is blue because"}
    else:
        route, body = "/generate", {"input_ids": [1, 2, 3]}
    headers = ["-H", "Content-Type: application/json", *["-H", "Authorization: Bearer KEY"] * keyed]
    return shlex.join(["curl", url + route, *headers, "-d", json.dumps(body)])
