"""Starts a node's ranks, and connects the ranks of other nodes to the core on node 0."""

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
from redline.checkpoint.fingerprint import WEIGHTS
from redline.engine.executor.messages import FromRank, Join, LocalRankConfig
from redline.engine.executor.tier_config import tier_configs
from redline.engine.ipc.framing import Decoder, encode
from redline.engine.ipc.handshake import Handshake, KeyMismatchError
from redline.engine.ipc.link import Channel, Link, exchange, keep_alive
from redline.engine.ipc.listener import Listener, listen
from redline.engine.ipc.spawn import describe_end, spawn
from redline.engine.launch import Launch
from redline.spec.errors import EngineError, SettingError
from redline.spec.messages import Failed
from redline.spec.parallel import RankInfo, layout_of
from redline.spec.settings.declaration import flag
from redline.spec.settings.kinds import Address
from redline.spec.settings.parallel import gpus_here, ranks_here
from redline.spec.settings.table import Settings
from redline.worker.config import TierConfig

_log = logging.getLogger(__name__)

RANK_MODULE = "redline.engine.executor.worker_process"

_ATTEMPT_SECONDS = 10.0  # to connect to node 0, and again for the handshake
_RETRY_SECONDS = 0.5
_MEMORY_SLACK = 0.02  # the share by which a node's cache may exceed what it would have chosen
# A node starts its ranks from these settings, so they must equal node 0's. For all other settings,
# node 0's values hold, except that each node sizes its own host and disk cache.
_AGREED = ("tp_size", "pp_size", "dp_size", "ep_size", "enable_dp_attention", "nnodes", "device")
_AGREED_ON_FILES = ("load_format", "dtype", "dense_format", "prompt_activations", "kv_cache_dtype")


def start_rank(
    launch: Launch, rank: int, tiers: TierConfig | None, address: str, *descriptors: int
) -> subprocess.Popen[bytes]:
    """Starts a rank's process. `address` is this machine's on the network between the ranks."""
    settings, here = launch.settings, ranks_here(launch.settings)
    device = f"cuda:{gpus_here(settings)[here.index(rank)]}" if settings.device == "cuda" else "cpu"
    folder = os.fsencode(launch.folder)
    interface = interface_of(address)
    local = LocalRankConfig(folder, device, len(here), interface, settings.log_level, tiers)
    shared = [tiers.shared_file] if tiers and tiers.shared_file is not None else []
    return spawn(RANK_MODULE, local, *descriptors, inherited=shared)


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return name
    raise SettingError(
        f"{address} is not the address of one of this machine's interfaces; give --dist-init-addr "
        "one that the other nodes reach"
    )


def open_rendezvous(settings: Settings) -> Listener:
    """Node 0's port for the other nodes."""
    assert settings.dist_init_addr is not None
    bound = listen(*Address.parts(settings.dist_init_addr), "--dist-init-addr")
    return Listener(bound, _handshake(settings))


def await_nodes(launch: Launch, listener: Listener, front: Link) -> dict[int, Channel]:
    """Runs on node 0. Returns a channel for each rank of the other nodes, once all have joined."""
    settings, joined = launch.settings, dict[int, Channel]()
    missing = set(range(layout_of(settings).gpus)) - set(ranks_here(settings))
    deadline = time.monotonic() + settings.dist_timeout
    _log.info("Waiting for %d more nodes on %s.", settings.nnodes - 1, settings.dist_init_addr)
    with ExitStack() as on_failure:
        while missing:
            if (seconds := deadline - time.monotonic()) <= 0:
                nodes = sorted({rank // len(ranks_here(settings)) for rank in missing})
                raise EngineError(
                    f"node {', '.join(map(str, nodes))} did not join {settings.dist_init_addr} in "
                    f"{settings.dist_timeout:g} s (--dist-timeout)"
                )
            exchange([front, listener], min(int(1000 * seconds) + 1, 1000))
            front.check()
            for connection, first_message in listener.take():
                try:
                    [join] = Decoder(Join).feed(first_message)
                except ValueError:
                    _log.warning("A node was turned away; does it run Redline %s?", __version__)
                    connection.close()
                    continue
                channel = Channel(connection, Decoder(FromRank))
                on_failure.callback(channel.close)
                if mismatch := _mismatch(launch, join, missing):
                    channel.send(Failed(mismatch, bad_input=True))
                    raise SettingError(mismatch)
                joined[join.rank] = channel
                missing.remove(join.rank)
        on_failure.pop_all()
    return joined


def serve_node(launch: Launch) -> NoReturn:
    """Runs the ranks of a node other than node 0, and raises when the group stops."""
    settings, ranks = launch.settings, {}
    with ExitStack() as stack:
        for rank, tiers in stack.enter_context(tier_configs(launch)).items():
            with _reach_node_zero(settings, _join(launch, rank)) as connection:
                address = connection.getsockname()[0]
                process = start_rank(launch, rank, tiers, address, connection.fileno())
            stack.callback(process.wait)
            stack.callback(process.kill)
            ranks[os.pidfd_open(process.pid)] = RankInfo(layout_of(settings), rank), process
        _log.info("Joined %s as node %d.", settings.dist_init_addr, settings.node_rank)
        ended, _, _ = select.select(ranks, [], [])
        info, process = ranks[ended[0]]
        if process.wait() == 2:
            raise SettingError("node 0 refused the launch, for the reason above")
        cause = f"{info} {describe_end(process.returncode)}"
        raise EngineError(cause if process.returncode < 0 else "node 0 has stopped the group")


def _handshake(settings: Settings) -> Handshake:
    return Handshake("rendezvous", settings.api_key)


def _reach_node_zero(settings: Settings, join: Join) -> socket.socket:
    assert settings.dist_init_addr is not None
    deadline = time.monotonic() + settings.dist_timeout
    address = Address.parts(settings.dist_init_addr)
    seconds = min(settings.dist_timeout, _ATTEMPT_SECONDS)
    while True:
        try:
            with keep_alive(socket.create_connection(address, seconds)) as connection:
                _handshake(settings).call(connection, time.monotonic() + seconds, encode(join))
                return connection.dup()
        except KeyMismatchError:
            raise SettingError(
                "give this node the --api-key of node 0, or none if it has none"
            ) from None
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
    weights = "" if settings.load_format == "dummy" else launch.fingerprint[WEIGHTS]
    return Join(rank, settings.max_total_tokens, __version__, launch.shape, agreed, weights)


def _mismatch(launch: Launch, theirs: Join, missing: set[int]) -> str | None:
    """Why node 0 refuses this rank, or None. `missing` are the ranks that have not joined."""
    ours = _join(launch, 0)
    node = f"node {theirs.rank // len(ranks_here(launch.settings))}"
    if theirs.version != ours.version:
        return f"{node} runs Redline {theirs.version!r}, and node 0 runs {ours.version!r}"
    for name, value in ours.settings.items():
        if (other := theirs.settings.get(name)) != value:
            return f"{flag(name)} is {other!r} on {node}, and {value!r} on node 0"
    if theirs.shape != ours.shape:
        return f"{node} has another model than node 0, or other flags for speculation"
    if theirs.weights != ours.weights:
        return f"{node} has other weights than node 0; copy the checkpoint again"
    if theirs.rank not in missing:
        return f"two machines say that they are {node}; check --node-rank"
    if theirs.cache_tokens * (1 + _MEMORY_SLACK) < ours.cache_tokens:
        return (
            f"{node} has room for {theirs.cache_tokens} tokens, and node 0 would take "
            f"{ours.cache_tokens}; give every node --max-total-tokens {theirs.cache_tokens}"
        )
    return None
