"""The life of a server: take the port, start the core, serve, and stop them together."""

import asyncio
import contextlib
import dataclasses
import errno
import gc
import json
import logging
import shlex
import signal
import socket
import sys
from collections.abc import Coroutine, Mapping
from typing import Any

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from redline.api import systemd
from redline.api.limits.admission import Admission
from redline.api.limits.idle_connections import accept
from redline.api.routes import build_runner
from redline.api.web_pages import is_loopback
from redline.engine import garbage
from redline.engine.frontend.client import CoreClient
from redline.engine.frontend.info import server_args, startup_line
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.ipc.listener import address_to_bind
from redline.engine.launch import Launch, prepare
from redline.engine.logs import configure_logging
from redline.engine.process.handle import launch_prestarted
from redline.engine.process.prestart import PrestartedCore
from redline.spec.errors import EngineError, SettingError
from redline.spec.phases import Phases
from redline.spec.settings.pending import PendingSettings
from redline.spec.settings.table import Settings

logger = logging.getLogger(__name__)

_BACKLOG = 8192  # a load generator opens all its connections at once
# After each wait, the event loop waits this long for a thread that reads a body to yield the GIL.
_SWITCH_SECONDS = 0.0005
# The kernel drops a connection whose peer takes no byte for this long, or answers no probe.
_STALLED_SECONDS = 600
_PROBE_SECONDS = 60


def serve(requested: Mapping[str, object], prestarted: PrestartedCore, phases: Phases) -> None:
    """Returns after SIGINT, or SIGTERM and a drain. Raises if the core fails, at any time."""
    asked = PendingSettings(requested)
    configure_logging(asked["log_level"])
    with _bind(asked["host"], asked["port"]) as listener:
        launch = prepare(requested)
        port = listener.getsockname()[1]  # differs where port 0 was asked for
        processor = InputProcessor(launch)
        settings = dataclasses.replace(launch.settings, port=port)
        for name in ("tool_call_parser", "reasoning_parser"):
            settings = settings.derived(
                name, getattr(processor, name), "the chat template shows it"
            )
        launch = dataclasses.replace(launch, settings=settings)
        logger.info("server_args=%r", server_args(settings))
        for line in settings.differences():
            logger.warning("%s", line)
        if warning := exposure_warning(listener.getsockname()[0], bool(settings.api_key)):
            logger.warning("%s", warning)
        if processor.tokenizer is None:
            logger.warning("Serving token ids only, because %s.", processor.why_no_tokenizer)
        try:
            listener.listen(_BACKLOG)  # two servers that start together can both have bound
        except OSError as error:
            raise _cannot_listen(asked["host"], port, error) from None
        drop_stalled_peers(listener, _STALLED_SECONDS)
        uvloop.run(_run(launch, processor, listener, prestarted, phases))


async def _run(
    launch: Launch,
    processor: InputProcessor,
    listener: socket.socket,
    prestarted: PrestartedCore,
    phases: Phases,
) -> None:
    settings = launch.settings
    core = CoreClient(settings.stream_interval, phases)
    admission = Admission(settings, core)
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = build_runner(launch, processor, core, admission)
    await runner.setup()
    handle = launch_prestarted(prestarted, launch)
    phases.end("prepare")
    with contextlib.closing(handle):
        await core.connect(handle.socket)
        heartbeat = asyncio.create_task(systemd.feed_watchdog())
        acceptor = accept(listener, runner)
        try:
            await _first_of(
                _log_readiness(core, settings, processor),
                watch(core, settings.watchdog_timeout),
                _wait_for_stop(signals, admission, settings.drain_timeout),
            )
        finally:
            failure = core.failure
            core.close(EngineError("the server is shutting down"))
            await acceptor.close()
            listener.close()
            await runner.cleanup()
            heartbeat.cancel()
    if failure and not admission.draining and signals.empty():
        raise failure
    if failure:  # it was asked to stop, so a restart would be wrong
        logger.error("The drain was cut short: %s.", failure)
    logger.info("The server has stopped.")


async def _first_of(*works: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


async def _log_readiness(core: CoreClient, settings: Settings, processor: InputProcessor) -> None:
    """Logs that the server is ready, and then waits until the core stops."""
    await core.settled.wait()
    if not core.failure:
        gc.freeze()  # a full collection would otherwise walk every module between two tokens
        gc.set_threshold(*garbage.THRESHOLDS)
        sys.setswitchinterval(_SWITCH_SECONDS)
        url = _url(settings)
        systemd.notify("READY=1", f"STATUS=Serving on {url}")
        logger.info("%s", startup_line(core))
        logger.info("Serving on %s", url)
        logger.info("The server is fired up and ready to roll!")
        logger.info("Try it:\n  %s", _example(url, processor, bool(settings.api_key)))
    await core.stopped.wait()


async def watch(core: CoreClient, limit: float) -> None:
    """The watchdog: it closes the core and returns after `limit` seconds without a step."""
    while True:
        await asyncio.sleep(limit - core.silent_seconds())
        if core.silent_seconds() >= limit:
            await asyncio.sleep(min(limit, 1))  # this process may have been paused as well
            if core.silent_seconds() >= limit:
                break
    core.close(EngineError(f"the engine made no step in {limit:g} s (--watchdog-timeout)"))


async def _wait_for_stop(signals: asyncio.Queue[int], admission: Admission, seconds: int) -> None:
    """Returns when a signal has come, and the server may stop."""
    number = await signals.get()
    admission.draining = True
    systemd.notify("STOPPING=1")
    if number == signal.SIGTERM and admission.calls and seconds:
        logger.info("Draining %d request(s), for at most %d s.", admission.calls, seconds)
        await _first_of(admission.drain(), asyncio.sleep(seconds), signals.get())
    if admission.calls:
        logger.warning("Ending %d request(s) that have not finished.", admission.calls)


def exposure_warning(bound_address: str, keyed: bool) -> str | None:
    if keyed or is_loopback(bound_address):
        return None
    return f"Listening on {bound_address} with no --api-key: whoever can connect can use it."


def drop_stalled_peers(listener: socket.socket, seconds: int) -> None:
    """Has the kernel drop a client that stops reading, or whose machine has gone."""
    for name, value in (
        ("TCP_USER_TIMEOUT", seconds * 1000),
        ("TCP_KEEPIDLE", _PROBE_SECONDS),
        ("TCP_KEEPINTVL", _PROBE_SECONDS),
    ):
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, address = address_to_bind(host, port)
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


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Malformed HTTP, such as a router's HTTP/2 preface, gets a 400 and needs no traceback."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


def _url(settings: Settings) -> str:
    host = settings.host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"


def _example(url: str, processor: InputProcessor, keyed: bool) -> str:
    body: dict[str, object]
    if processor.template:
        message = {"role": "user", "content": "Why is the sky blue?"}
        route, body = "/v1/chat/completions", {"messages": [message], "max_tokens": 64}
    elif processor.tokenizer:
        route, body = "/v1/completions", {"prompt": "The sky is blue because"}
    else:
        route, body = "/generate", {"input_ids": [1, 2, 3]}
    headers = ["-H", "Content-Type: application/json"]
    if keyed:
        headers += ["-H", "Authorization: Bearer KEY"]
    return shlex.join(["curl", url + route, *headers, "-d", json.dumps(body)])
