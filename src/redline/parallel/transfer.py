"""Copies KV pages from another server through NIXL. That server's step loop takes no part."""

import logging
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from torch import Tensor

from redline.spec.errors import SettingError
from redline.spec.step import Ints

_log = logging.getLogger(__name__)

_IDLE_MICROSECONDS = 100_000  # the longest sleep of NIXL's thread; traffic wakes it sooner


class _Pool(NamedTuple):
    start: int  # the address of its first byte
    chunks: int
    pages: int
    chunk_bytes: int  # the size of one page's part of a chunk


class _Address(msgspec.Struct):
    agent: bytes  # NIXL's metadata for the agent
    memory: str
    device: int
    pools: list[_Pool]

    def descriptors(self, pages: Ints) -> np.ndarray:
        """NIXL's descriptors for these pages: rows of address, length and device."""
        rows = []
        for start, chunks, count, size in self.pools:
            if not 0 <= pages.min() <= pages.max() < count:
                raise ValueError("a page is outside the cache")
            indices = np.arange(chunks, dtype=np.int64)[:, None] * count + pages
            rows.append(
                np.stack(np.broadcast_arrays(start + size * indices.ravel(), size, self.device), 1)
            )
        return np.concatenate(rows).astype(np.uint64)


def _open_agent(name: str) -> Any:
    """Builds the agent by hand, because with NIXL's defaults its thread spins while idle."""
    import nixl

    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
    agent.agent = nixl.nixlAgent(name, config)
    agent.create_backend("UCX")
    return agent


class KvTransfer:
    """One worker's NIXL agent. It exposes the worker's KV cache, and reads other workers'.

    `pools` are `DeviceState.page_pools`. Another `KvTransfer` can read them through `address`. No
    method blocks: `pull` starts a copy, and `ended` reports it.
    """

    def __init__(self, pools: Sequence[Tensor], *, loopback: bool) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        # Without NVLink, UCX would otherwise read another GPU's memory over TCP.
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        if loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        else:
            _log.warning(
                "NIXL opens ports that take no key, through which the KV cache can be read. Keep "
                "them on a private network, with UCX_NET_DEVICES or a firewall."
            )
        device = pools[0].device
        memory, index = ("VRAM", device.index) if device.type == "cuda" else ("DRAM", 0)
        try:
            self._agent = _open_agent(f"redline-{uuid.uuid4()}")
            regions = [(pool.data_ptr(), pool.nbytes, index, "") for pool in pools]
            self._registered = self._agent.register_memory(regions, memory)
        except Exception as error:  # NIXL's exceptions share no base class
            raise SettingError(
                f"NIXL cannot start: {error}; check UCX_TLS and UCX_NET_DEVICES"
            ) from None
        described = [_Pool(p.data_ptr(), len(p), p.shape[1], p[0, 0].nbytes) for p in pools]
        self._own = _Address(self._agent.get_agent_metadata(), memory, index, described)
        self.address = msgspec.msgpack.encode(self._own)
        self._peers: dict[bytes, tuple[str, _Address]] = {}
        self._reads: dict[int, tuple[bytes, Any]] = {}
        self._ended: dict[int, str] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._reads or self._ended)

    def pull(self, number: int, address: bytes, sources: Ints, targets: Ints) -> None:
        """Starts to copy the pages `sources` of the worker at `address` to our `targets`."""
        agent = self._agent
        try:
            if address not in self._peers:
                peer = msgspec.msgpack.decode(address, type=_Address)
                self._peers[address] = agent.add_remote_agent(peer.agent), peer
            name, peer = self._peers[address]
            ours, theirs = self._own.descriptors(targets), peer.descriptors(sources)
            if not np.array_equal(ours[:, 1], theirs[:, 1]):
                raise ValueError("its pages have another size")
            lists = (
                agent.get_xfer_descs(ours, self._own.memory),
                agent.get_xfer_descs(theirs, peer.memory),
            )
            self._reads[number] = address, agent.initialize_xfer("READ", *lists, name)
            if agent.transfer(self._reads[number][1]) == "ERR":
                self._end(number, "the read could not start")
        except Exception as error:
            self._end(number, str(error))

    def ended(self) -> dict[int, str]:
        """The pulls that have ended since the last call, each with its error or nothing."""
        for number, (_, handle) in list(self._reads.items()):
            try:
                if (state := self._agent.check_xfer_state(handle)) != "PROC":
                    self._end(number, "the read failed" * (state != "DONE"))
            except Exception as error:
                self._end(number, str(error))
        ended, self._ended = self._ended, {}
        return ended

    def forget(self, address: bytes) -> None:
        """Ends the pulls from this address and the connection, so nothing more is written."""
        for number in [number for number, read in self._reads.items() if read[0] == address]:
            self._end(number, "the read was given up")
        if peer := self._peers.pop(address, None):
            with suppress(Exception):  # NIXL may have dropped a lost peer already
                self._agent.remove_remote_agent(peer[0])

    def close(self) -> None:
        for address in list(self._peers):
            self.forget(address)
        self._agent.deregister_memory(self._registered)
        del self._agent

    def _end(self, number: int, error: str) -> None:
        if read := self._reads.pop(number, None):
            with suppress(Exception):
                read[1].release()
        self._ended[number] = error
