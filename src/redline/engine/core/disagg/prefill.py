"""A prefill server's side of a pair: it holds cached prompts while decode servers read them."""

import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from redline.engine.core.disagg.messages import (
    KEEP_ALIVE_SECONDS,
    Claim,
    Expired,
    Greeting,
    KeepAlive,
    Offer,
    Release,
    Released,
    ToPrefill,
    pair_fingerprint,
)
from redline.engine.core.disagg.stalls import StallClock
from redline.engine.core.dp_rank import DpRank
from redline.engine.executor.base import Executor
from redline.engine.ipc.framing import Decoder
from redline.engine.ipc.link import Channel, Watched
from redline.engine.ipc.listener import Listener
from redline.engine.launch import Launch
from redline.scheduler.cache.lending import CachedPrefix
from redline.spec.messages import Submit

_log = logging.getLogger(__name__)

# How long a decode server may be silent, and how long held pages may keep every request waiting.
_GRACE_SECONDS = 10.0
_REMEMBERED_ROOMS = 65536  # a claim may come after its request has ended
_MAX_PEERS = 256
_MAX_CLAIMS = 65536
_MAX_WAITING_PAGES = 1 << 22  # named by all waiting claims together; each takes about 60 bytes
_MESSAGE_BYTES = 4 << 20  # fits the claim for a prompt of ten million tokens
_UNSENT_BYTES = 4 << 20  # a decode server that leaves more than this unread is disconnected

_ClaimId = tuple[Channel, int]


class _HeldPrefix(NamedTuple):
    dp_rank: DpRank
    prefix: CachedPrefix
    after_steps: int  # its pages are written once this many steps have been committed


class PrefillSender:
    """Owns the connections from decode servers, and the pages that their claims hold.

    `EngineCore` passes it every request, and polls it in every turn of the step loop. A claim waits
    until its request has ended, and then holds the prompt's pages until it is released. It expires
    if its decode server falls silent, if it keeps other requests from starting, or after
    `--disaggregation-timeout` in either state. An expired claim is never answered with `Released`.
    """

    def __init__(
        self, launch: Launch, dp_ranks: Sequence[DpRank], executor: Executor, listener: Listener
    ) -> None:
        self._dp_ranks, self._listener = dp_ranks, listener
        self._timeout = launch.settings.disaggregation_timeout
        addresses = [executor.addresses(number) for number in range(len(dp_ranks))]
        self._greeting = Greeting(pair_fingerprint(launch), addresses)
        self._heard_at: dict[Channel, float] = {}  # for each connected decode server
        self._room_of: dict[int, int] = {}  # by request
        self._running: Counter[int] = Counter()  # by room
        self._ended: OrderedDict[int, None] = OrderedDict()  # rooms, oldest first
        self._deadlines: dict[_ClaimId, float] = {}  # every claim, whether it waits or holds pages
        self._waiting: dict[_ClaimId, Claim] = {}
        self._waiting_pages = 0
        self._held: dict[_ClaimId, _HeldPrefix] = {}  # oldest first
        self._unoffered: set[_ClaimId] = set()
        self._may_be_due = False  # a claim has come or a request has ended since the last poll
        self._checked_at = 0.0
        self._stalls = StallClock(lambda dp_rank: not dp_rank.scheduler.idle)

    @property
    def watched(self) -> list[Watched]:
        return [self._listener, *self._heard_at]

    @property
    def is_busy(self) -> bool:
        return bool(self._held)

    @property
    def stalled_seconds(self) -> float:
        return max(map(self._stalls.seconds, self._dp_ranks))

    def submit(self, dp_rank: DpRank, request: Submit) -> None:
        if request.bootstrap:
            self._room_of[request.request] = request.bootstrap.room
            self._running[request.bootstrap.room] += 1
        dp_rank.submit(request)

    def ended(self, request: int) -> None:
        """Called however a request ended. The decode server computes what it did not get to."""
        if (room := self._room_of.pop(request, None)) is None:
            return
        self._running[room] -= 1
        if not self._running[room]:
            del self._running[room]
        self._ended[room], self._may_be_due = None, True
        if len(self._ended) > _REMEMBERED_ROOMS:
            self._ended.popitem(last=False)

    def poll(self) -> int | None:
        """Returns the milliseconds until it must be called again.

        Call it before a step is planned, which could evict the pages of a request that just ended.
        """
        for connection, _ in self._listener.take():
            self._greet(Channel(connection, Decoder(ToPrefill, _MESSAGE_BYTES)))
        for peer in [peer for peer in self._heard_at if peer.has_input]:
            self._receive(peer)
        if self._may_be_due:
            self._may_be_due = False
            for claim_id, claim in list(self._waiting.items()):
                if claim.room in self._ended and claim.room not in self._running:
                    self._hold(claim_id, claim)
        for peer, number in list(self._unoffered):
            dp_rank, prefix, after_steps = self._held[peer, number]
            if dp_rank.scheduler.committed_steps >= after_steps:
                self._unoffered.remove((peer, number))
                peer.send(Offer(number, dp_rank.number, prefix.tokens, prefix.pages))
        self._expire_old_claims()
        unblocked = [self._unblock(dp_rank) for dp_rank in self._dp_ranks]
        if any(unblocked):
            return 0
        return int(1000 * KEEP_ALIVE_SECONDS) if self._deadlines else None

    def close(self) -> None:
        for peer in self._heard_at:
            peer.close()

    def _greet(self, peer: Channel) -> None:
        if len(self._heard_at) >= _MAX_PEERS:  # one with claims is never silent for long
            self._disconnect(min(self._heard_at, key=self._heard_at.__getitem__))
        self._heard_at[peer] = time.monotonic()
        peer.send(self._greeting)

    def _receive(self, peer: Channel) -> None:
        self._heard_at[peer] = now = time.monotonic()
        for message in peer.take():
            if isinstance(message, KeepAlive):
                peer.send(message)
                continue
            claim_id = peer, message.number
            was_held = claim_id in self._held
            self._drop(claim_id)
            if isinstance(message, Release):
                if was_held:
                    peer.send(Released(message.number))
            elif (
                len(self._deadlines) >= _MAX_CLAIMS
                or self._waiting_pages + len(message.keys) > _MAX_WAITING_PAGES
            ):
                peer.send(Expired(message.number))
            else:
                self._waiting[claim_id], self._may_be_due = message, True
                self._waiting_pages += len(message.keys)
                self._deadlines[claim_id] = now + self._timeout
        if peer.fault or peer.unsent_bytes > _UNSENT_BYTES:
            self._disconnect(peer)

    def _disconnect(self, peer: Channel) -> None:
        for claim_id in [each for each in self._deadlines if each[0] is peer]:
            self._drop(claim_id)
        del self._heard_at[peer]
        peer.close()

    def _hold(self, claim_id: _ClaimId, claim: Claim) -> None:
        self._drop(claim_id)
        dp_rank = max(
            self._dp_ranks, key=lambda each: each.scheduler.prefixes.cached_tokens(claim.keys)
        )
        scheduler = dp_rank.scheduler
        prefix = scheduler.prefixes.lend(claim.keys)
        written = min(scheduler.prefixes.written_after(prefix), scheduler.planned_steps)
        self._held[claim_id] = _HeldPrefix(dp_rank, prefix, written)
        self._deadlines[claim_id] = time.monotonic() + self._timeout
        self._unoffered.add(claim_id)

    def _expire_old_claims(self) -> None:
        if (now := time.monotonic()) - self._checked_at < KEEP_ALIVE_SECONDS:
            return
        self._checked_at = now
        silent = {peer for peer, at in self._heard_at.items() if now - at > _GRACE_SECONDS}
        self._expire(
            (each for each in self._deadlines if each[0] in silent), "the decode server is silent"
        )
        self._expire(
            (each for each, deadline in self._deadlines.items() if deadline < now),
            f"{self._timeout:g} s have passed (--disaggregation-timeout)",
        )

    def _unblock(self, dp_rank: DpRank) -> bool:
        """Expires the oldest held prefix of a stalled DP rank. Returns whether it did."""
        if self._stalls.seconds(dp_rank) < _GRACE_SECONDS:
            return False
        oldest = [each for each, held in self._held.items() if held.dp_rank is dp_rank][:1]
        self._expire(oldest, "other requests need the pages")
        return bool(oldest)

    def _expire(self, claim_ids: Iterable[_ClaimId], reason: str) -> None:
        if expired := list(claim_ids):
            _log.warning("%d claim(s) expired, because %s.", len(expired), reason)
        for peer, number in expired:
            self._drop((peer, number))
            peer.send(Expired(number))

    def _drop(self, claim_id: _ClaimId) -> None:
        self._deadlines.pop(claim_id, None)
        self._unoffered.discard(claim_id)
        if claim := self._waiting.pop(claim_id, None):
            self._waiting_pages -= len(claim.keys)
        if held := self._held.pop(claim_id, None):
            held.dp_rank.scheduler.prefixes.release(held.prefix)
