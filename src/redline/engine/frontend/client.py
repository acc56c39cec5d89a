"""The front end's side of the socket to the core. Everything here runs on one event loop."""

import asyncio
import itertools
import logging
import socket
import struct
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from redline.engine.errors import log_fault
from redline.engine.frontend.images.sources import BadImage
from redline.engine.frontend.request_state import Continuation, Finish, RequestState
from redline.engine.frontend.stats import RequestStats
from redline.engine.ipc.framing import Decoder, encode
from redline.engine.ipc.repeats import SubmitRepeats
from redline.spec.errors import CheckpointError, EngineError, RedlineError, SettingError
from redline.spec.images import image_key
from redline.spec.messages import (
    PROFILER_BUSY_SECONDS,
    Abort,
    Failed,
    Flush,
    Flushed,
    FromCore,
    Load,
    Ping,
    Pixels,
    Profiled,
    ProfilerBusy,
    Ready,
    StartProfile,
    StepOutputs,
    StopProfile,
    Submit,
    WantPixels,
)
from redline.spec.phases import Phases

logger = logging.getLogger(__name__)

Listener = Callable[[RequestState], None]

_BACKLOG_BYTES = 8192  # this much unread output, about 500 tokens, counts as piled up


class LaunchRefusedError(SettingError, CheckpointError):
    """The core blames a setting or the checkpoint, and only its message says which."""


class CoreClient(asyncio.Protocol):
    """Owns the socket to the core, and every sequence that waits or runs there.

    The routes and `Engine` submit sequences. It adds each step's tokens to them, and calls their
    listeners at once. A listener's call costs several times what a token does. So when steps have
    piled up, it applies them all and calls each listener once, which lets it catch up.
    """

    def __init__(self, stream_interval: int, phases: Phases | None = None) -> None:
        self.phases = phases or Phases()  # the times of start-up, to which the core adds its own
        self.ready: Ready | None = None
        self.failure: RedlineError | None = None
        self.load = Load()
        self.stalled_seconds = 0.0  # as last reported; see `StepOutputs`
        self.stats = RequestStats()
        self.heard_at = time.monotonic()  # when the last `StepOutputs` came
        # The memory of the tokens that have not been released, and who is told after each step.
        self.output_bytes = 0
        self.on_growth: Callable[[], None] = lambda: None
        self.stopped = asyncio.Event()
        self.settled = asyncio.Event()  # the core is ready, or has failed
        self._stream_interval = stream_interval
        self._decoder = Decoder(FromCore)
        self._repeats = SubmitRepeats()
        self._numbers = itertools.count()
        self._live: dict[int, RequestState] = {}
        # The core's silence with work to do: `_silence` seconds so far, plus those from `_busy_at`.
        self._silence, self._busy_at = 0.0, self.heard_at
        self._pinged = False
        self._excused_until = 0.0  # while the profiler keeps the core from answering
        # The sequences and the steps that have been applied, and whose listeners are yet to hear.
        self._touched: dict[int, RequestState] = {}
        self._sent_at: list[float] = []
        self._answers: deque[asyncio.Future[Any]] = deque()  # the core gives them in order
        self._decoding: set[asyncio.Task[None]] = set()  # the images that the core has asked for

    @property
    def live(self) -> int:
        """How many sequences wait or run."""
        return len(self._live)

    async def connect(self, core: socket.socket) -> None:
        """Uses a duplicate of the socket, which `CoreHandle` still owns and closes."""
        self._loop = asyncio.get_running_loop()
        await self._loop.create_unix_connection(lambda: self, sock=core.dup())

    async def wait_ready(self) -> None:
        await self.settled.wait()
        self.check()

    def check(self) -> None:
        """Raises once the core has stopped."""
        if self.failure:
            raise type(self.failure)(str(self.failure))

    def submit(self, sequences: Sequence[RequestState], listener: Listener) -> None:
        """`listener` hears of a sequence's new tokens, and exactly once that it has ended."""
        self.check()
        now = time.monotonic()
        if not self._owes_output:
            self._busy_at = now
        messages: list[bytes] = []
        prompt, packed = None, b""
        for sequence in sequences:
            sequence.number = next(self._numbers)
            sequence.listener = listener
            sequence.submitted_at = sequence.updated_at = now
            self._live[sequence.number] = sequence
            if sequence.prompt is not prompt:  # a prompt's choices share it
                prompt, packed = sequence.prompt, array("i", sequence.prompt).tobytes()
                messages += _fresh_pixels(sequence)
            submit = Submit(
                sequence.number, packed, sequence.sampling, sequence.bootstrap, sequences[0].number
            )
            messages.append(encode(self._repeats.omit(submit)))
        self._transport.write(b"".join(messages))

    async def complete(self, sequences: Sequence[RequestState]) -> None:
        """Runs the sequences to their ends. If one fails or the caller is cancelled, all end."""
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        remaining = len(sequences)

        def on_output(sequence: RequestState) -> None:
            nonlocal remaining
            if sequence.finish is None or ended.done():
                return
            remaining -= 1
            if sequence.finish.reason == "error":
                ended.set_exception(sequence.finish.error())
            elif not remaining:
                ended.set_result(None)

        try:
            self.submit(sequences, on_output)
            await ended
        finally:
            self.abort(sequences)

    def abort(self, sequences: Iterable[RequestState]) -> None:
        """Ends the sequences that are still live."""
        for sequence in sequences:
            if sequence.number in self._live:
                self.stats.aborted += 1
                self._end(sequence, Finish("abort", message="Aborted"))

    def fail(self, sequences: Iterable[RequestState], message: str) -> None:
        """Ends the live sequences with an error, which their listeners report."""
        for sequence in sequences:
            if sequence.number in self._live:
                self._end(sequence, Finish("error", message=message))

    def release(self, sequences: Iterable[RequestState]) -> None:
        """Stops counting their tokens in `output_bytes`, also any that arrive later."""
        for sequence in sequences:
            self.output_bytes -= sequence.counted * sequence.bytes_per_token
            sequence.bytes_per_token = 0

    def silent_seconds(self) -> float:
        """For how long the core has had work, and has said nothing.

        This carries over from one request to the next, or clients that give up and try again would
        hide a core that hangs.
        """
        if time.monotonic() < self._excused_until:
            return 0.0
        return self._silence + (time.monotonic() - self._busy_at if self._owes_output else 0.0)

    def ping(self) -> None:
        """Gives an idle core something to answer, so that a hang shows in `silent_seconds`."""
        if not (self._owes_output or self.failure):
            self._pinged, self._busy_at = True, time.monotonic()
            self._transport.write(encode(Ping()))

    def abort_by_rid(self, prefix: str, api_key: str) -> None:
        """Ends the sequences that were sent with this key, and whose rid has this prefix."""
        own = (each for each in self._live.values() if each.api_key == api_key)
        self.abort([each for each in own if each.rid.startswith(prefix)])

    async def flush_cache(self) -> bool:
        """Empties the prefix cache. Returns False, and leaves it alone, if requests remain."""
        return await self._ask(Flush())

    async def profile(self, command: StartProfile | StopProfile) -> str:
        """Returns the reason for a refusal, or an empty string."""
        return await self._ask(command)

    def close(self, failure: RedlineError) -> None:
        """Ends every sequence with this error, and refuses new ones with it."""
        if self.failure:
            return
        self.failure = failure
        self._transport.abort()
        while self._live:
            self._end(next(reversed(self._live.values())), Finish("error", message=str(failure)))
        for answer in self._answers:
            if not answer.done():
                answer.set_exception(failure)
        self.settled.set()
        self.stopped.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def connection_lost(self, exc: Exception | None) -> None:
        cause = f": {exc}" if exc and not isinstance(exc, OSError) else "; was it out of memory?"
        self.close(EngineError(f"the engine stopped unexpectedly{cause}"))

    def data_received(self, data: bytes) -> None:
        backlog = len(data) > _BACKLOG_BYTES
        for message in self._decoder.feed(data):
            match message:
                case StepOutputs():
                    self._apply(message)
                    if not backlog:
                        self._notify()
                case WantPixels():
                    task = self._loop.create_task(self._send_pixels(message))
                    self._decoding.add(task)
                    task.add_done_callback(self._decoding.discard)
                case Ready():
                    self.ready = message
                    self.phases.end("imports", message.phases)
                    self.settled.set()
                case Flushed(done=outcome) | Profiled(refusal=outcome):
                    if not (answer := self._answers.popleft()).done():
                        answer.set_result(outcome)
                case ProfilerBusy(is_busy=is_busy):
                    self._silence, self._busy_at = 0.0, time.monotonic()
                    self._excused_until = self._busy_at + (PROFILER_BUSY_SECONDS if is_busy else 0)
                case Failed(message=text, bad_input=bad_input):
                    self.close(LaunchRefusedError(text) if bad_input else EngineError(text))
        if self._sent_at:  # the loop first reads whatever else the socket holds
            self._loop.call_soon(self._notify)

    @property
    def _owes_output(self) -> bool:
        return bool(self._live) or self._pinged

    async def _ask(self, question: Flush | StartProfile | StopProfile) -> Any:
        self.check()
        answer = asyncio.get_running_loop().create_future()
        self._answers.append(answer)
        self._transport.write(encode(question))
        return await answer

    async def _send_pixels(self, wanted: WantPixels) -> None:
        """Always answers, since another request may be waiting for the same image."""
        pixels = b""
        if sequence := self._live.get(wanted.request):
            try:
                pixels = await sequence.pictures[wanted.number].pixels()
            except BadImage as error:
                self.fail([sequence], f"an image could not be read again, because {error}")
        if not self._transport.is_closing():
            self._transport.write(encode(Pixels(wanted.key, pixels)))

    def _apply(self, outputs: StepOutputs) -> None:
        live, touched, stats = self._live, self._touched, self.stats
        self.load, self.stalled_seconds = outputs.load, outputs.stalled_seconds
        self.heard_at = self._busy_at = time.monotonic()
        self._silence, self._pinged = 0.0, False
        self._sent_at.append(outputs.sent_at or self.heard_at)
        for start in outputs.started:
            if (sequence := live.get(start.request)) and not sequence.resubmitted:
                sequence.cached_tokens = start.cached_tokens
                sequence.fetched_tokens = start.host_tokens, start.disk_tokens
                sequence.queue_seconds = start.queue_seconds
                stats.prompt_tokens += len(sequence.prompt)
                stats.cached_tokens += start.cached_tokens
                stats.queue_time.add(start.queue_seconds)
        for scored in outputs.prompt_logprobs:
            if sequence := live.get(scored.request):
                sequence.add_prompt_scores(scored.logprobs, scored.scores)

        scores = outputs.scores
        columns = zip(
            array("q", outputs.requests),
            array("i", outputs.tokens),
            array("f", outputs.logprobs),
            strict=True,
        )
        for at, (number, token, logprob) in enumerate(columns):
            if sequence := live.get(number):
                try:
                    if continuation := sequence.add(token, logprob, scores.get(at)):
                        self._resubmit(sequence, continuation)
                except Exception as error:
                    _fail_sequence(sequence, error)
                touched[number] = sequence
        for number, drafted, accepted in struct.iter_unpack("3q", outputs.verified):
            stats.acceptance.add(drafted, accepted)
            if sequence := live.get(number):
                sequence.acceptance.add(drafted, accepted)
        for finished in outputs.finished:
            if sequence := self._forget(finished.request):
                sequence.preemptions = finished.preemptions
                field = sequence.rules.grammar_field if finished.bad_grammar else ""
                _finish(sequence, Finish(finished.reason, message=finished.message, field=field))
                touched[finished.request] = sequence

    def _resubmit(self, sequence: RequestState, continuation: Continuation) -> None:
        """Gives the sequence a new number, so that its old request's later tokens are ignored."""
        old, sequence.number = sequence.number, next(self._numbers)
        self._live[sequence.number] = self._live.pop(old)
        submit = self._repeats.omit(Submit(sequence.number, *continuation))
        self._transport.write(encode(Abort(old)) + encode(submit))

    def _notify(self) -> None:
        now, stats = self.heard_at, self.stats
        touched, self._touched = self._touched, {}
        sent_at, self._sent_at = self._sent_at, []
        for sequence in touched.values():
            count = len(sequence.tokens)
            if new := count - sequence.counted:
                stats.generated_tokens += new
                self.output_bytes += new * sequence.bytes_per_token
                if sequence.counted:
                    stats.inter_token_time.add(now - sequence.updated_at, new)
                else:
                    sequence.first_token_at = now
                    stats.first_token_time.add(now - sequence.submitted_at)
                sequence.counted, sequence.updated_at = count, now
            if sequence.finish:
                self._end(sequence, sequence.finish)
            elif count >= sequence.due and sequence.listener:
                sequence.due = count + self._stream_interval
                sequence.listener(sequence)
        self.on_growth()
        # uvloop may hold the listeners' writes back until this turn of the loop ends.
        self._loop.call_soon(self._record_lag, sent_at)

    def _record_lag(self, sent_at: list[float]) -> None:
        now = time.monotonic()
        for moment in sent_at:
            self.stats.delivery_time.add(now - moment)

    def _end(self, sequence: RequestState, finish: Finish) -> None:
        # A sequence that is still live ended here, by a stop string or an abort, so tell the core.
        if self._forget(sequence.number) and not self._transport.is_closing():
            self._transport.write(encode(Abort(sequence.number)))
        listener, sequence.listener = sequence.listener, None
        if listener:
            _finish(sequence, finish)
            if finish.reason == "error" and not (finish.field or self.failure):
                self.stats.failed += 1
                logger.warning("A request failed: %s.", finish.message)
            sequence.updated_at = time.monotonic()
            self.stats.requests += 1
            self.stats.request_time.add(sequence.updated_at - sequence.submitted_at)
            listener(sequence)

    def _forget(self, number: int) -> RequestState | None:
        sequence = self._live.pop(number, None)
        if sequence and not self._owes_output:
            self._silence += time.monotonic() - self._busy_at
        return sequence


def _fresh_pixels(sequence: RequestState) -> Iterator[bytes]:
    """The messages for the images that were decoded as the request was read."""
    for picture, image in zip(sequence.pictures, sequence.sampling.images, strict=True):
        pixels, picture.fresh_pixels = picture.fresh_pixels, b""
        if pixels:
            yield encode(Pixels(image_key(sequence.sampling.cache_salt, image), pixels))


def _finish(sequence: RequestState, finish: Finish) -> None:
    try:
        sequence.end(finish)
    except Exception as error:
        _fail_sequence(sequence, error)


def _fail_sequence(sequence: RequestState, error: Exception) -> None:
    """Ends one sequence. If its exception escaped, asyncio would close the socket and end all."""
    log_fault(logger, "A reply could not be read", error)
    sequence.finish = Finish("error", message="the server could not read the model's reply")
