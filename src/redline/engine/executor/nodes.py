"""Starts a machine's ranks, and brings those of other machines to node 0."""

import logging
import os
import select
import socket
import subprocess
import time
from contextlib import ExitStack
from typing import NoReturn

import psutil

from redline import __version__
from redline.engine.executor.messages import FromRank, Join, Seat
from redline.engine.ipc.framing import Decoder, encode
from redline.engine.ipc.link import Channel, Link, exchange, keep_alive
from redline.engine.ipc.listener import Listener, listen
from redline.engine.ipc.spawn import describe_end, spawn
from redline.engine.launch import Launch
from redline.spec.errors import EngineError, SettingError
from redline.spec.messages import Failed
from redline.spec.parallel import RankInfo, layout_of
from redline.spec.settings.kinds import Address
from redline.spec.settings.parallel import gpus_here, ranks_here
from redline.spec.settings.table import Settings, flag

_log = logging.getLogger(__name__)

_JOIN_BYTES = 1 << 20
_RETRY_SECONDS = 0.5
_MEMORY_SLACK = 0.02  # the share by which a node's cache may exceed what it would have chosen
# What a node uses to start its ranks. For the rest, node 0's settings hold.
_AGREED = ("tp_size", "pp_size", "dp_size", "ep_size", "enable_dp_attention", "nnodes", "device")
_AGREED_ON_FILES = ("load_format", "dtype", "dense_format", "kv_cache_dtype")


def start_rank(
    launch: Launch, rank: int, address: str, *descriptors: int
) -> subprocess.Popen[bytes]:
    """`address` is this machine's, on the network that the ranks share."""
    settings, here = launch.settings, ranks_here(launch.settings)
    device = f"cuda:{gpus_here(settings)[here.index(rank)]}" if settings.device == "cuda" else "cpu"
    folder = os.fsencode(launch.folder)
    seat = Seat(folder, device, len(here), interface_of(address), settings.log_level)
    return spawn("redline.engine.executor.worker_process", seat, *descriptors)


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return name
    raise SettingError(
        f"{address} is not the address of one of this machine's interfaces; give --dist-init-addr "
        "one that the other nodes reach"
    )


def await_nodes(launch: Launch, listener: Listener, front: Link) -> dict[int, Channel]:
    """On node 0. Returns once every other node's ranks have joined; strangers are turned away."""
    settings, joined = launch.settings, dict[int, Channel]()
    missing = set(range(layout_of(settings).gpus)) - set(ranks_here(settings))
    deadline, strangers = time.monotonic() + settings.dist_timeout, list[Channel]()
    _log.info("Waiting for %d more nodes on %s.", settings.nnodes - 1, settings.dist_init_addr)
    with ExitStack() as on_failure:
        while missing:
            if (seconds := deadline - time.monotonic()) <= 0:
                nodes = sorted({rank // len(ranks_here(settings)) for rank in missing})
                raise EngineError(
                    f"node {', '.join(map(str, nodes))} did not join {settings.dist_init_addr} in "
                    f"{settings.dist_timeout:g} s (--dist-timeout)"
                )
            exchange([front, listener, *strangers], min(int(1000 * seconds) + 1, 1000))
            front.check()
            for connection in listener.take():
                strangers.append(Channel(connection, Decoder(FromRank, _JOIN_BYTES)))
                on_failure.callback(strangers[-1].close)
            for channel in [each for each in strangers if each.has_input]:
                strangers.remove(channel)
                hello, *_ = *channel.take(), None
                if not isinstance(hello, Join):
                    channel.close()
                elif objection := _objection(launch, hello, missing):
                    channel.send(Failed(objection, bad_input=True))
                    raise SettingError(objection)
                else:
                    channel.decoder.most_bytes = 2**32
                    joined[hello.rank] = channel
                    missing.remove(hello.rank)
        on_failure.pop_all()
    for channel in strangers:
        channel.close()
    return joined


def open_door(settings: Settings) -> Listener:
    assert settings.dist_init_addr is not None
    return listen(*Address.parts(settings.dist_init_addr), "--dist-init-addr")


def serve_node(launch: Launch) -> NoReturn:
    """Runs the ranks of a node other than node 0, and raises when the group stops."""
    settings, ranks = launch.settings, {}
    with ExitStack() as stack:
        for rank in ranks_here(settings):
            with _reach_node_zero(settings) as connection:
                connection.sendall(encode(_join(launch, rank)))
                process = start_rank(launch, rank, connection.getsockname()[0], connection.fileno())
            stack.callback(process.wait)
            stack.callback(process.kill)
            ranks[os.pidfd_open(process.pid)] = RankInfo(layout_of(settings), rank), process
        _log.info("Joined %s as node %d.", settings.dist_init_addr, settings.node_rank)
        ended, _, _ = select.select(ranks, [], [])
        place, process = ranks[ended[0]]
        if process.wait() == 2:
            raise SettingError("node 0 refused the launch, for the reason above")
        cause = f"{place} {describe_end(process.returncode)}"
        raise EngineError(cause if process.returncode < 0 else "node 0 has stopped the group")


def _reach_node_zero(settings: Settings) -> socket.socket:
    assert settings.dist_init_addr is not None
    deadline = time.monotonic() + settings.dist_timeout
    while True:
        try:
            address = Address.parts(settings.dist_init_addr)
            return keep_alive(socket.create_connection(address, min(settings.dist_timeout, 10)))
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline or not isinstance(error, OSError):
                raise EngineError(
                    f"node 0 could not be reached at {settings.dist_init_addr} in "
                    f"{settings.dist_timeout:g} s (--dist-timeout): {error}"
                ) from None
        time.sleep(_RETRY_SECONDS)


def _join(launch: Launch, rank: int) -> Join:
    settings = launch.settings
    agreed = {name: str(getattr(settings, name)) for name in _AGREED + _AGREED_ON_FILES}
    return Join(rank, settings.max_total_tokens, __version__, launch.shape, agreed)


def _objection(launch: Launch, theirs: Join, missing: set[int]) -> str | None:
    ours = _join(launch, 0)
    node = f"node {theirs.rank // len(ranks_here(launch.settings))}"
    if theirs.version != ours.version:
        return f"{node} runs Redline {theirs.version!r}, and node 0 runs {ours.version!r}"
    for name, value in ours.settings.items():
        if (other := theirs.settings.get(name)) != value:
            return f"{flag(name)} is {other!r} on {node}, and {value!r} on node 0"
    if theirs.shape != ours.shape:
        return f"{node} has another model than node 0, or other flags for speculation"
    if theirs.rank not in missing:
        return f"two machines say that they are {node}; check --node-rank"
    if theirs.cache_tokens * (1 + _MEMORY_SLACK) < ours.cache_tokens:
        return (
            f"{node} has room for {theirs.cache_tokens} tokens, and node 0 would take "
            f"{ours.cache_tokens}; give every node --max-total-tokens {theirs.cache_tokens}"
        )
    return None
