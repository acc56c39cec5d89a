"""`redline.Engine`: the server's engine inside the caller's process, without HTTP."""

import asyncio
import atexit
import logging
import os
import queue
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar

from redline.engine.frontend.client import CoreClient
from redline.engine.frontend.grammar_checker import GrammarChecker
from redline.engine.frontend.info import server_info
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.frontend.python_calls import PythonChat, generate_call
from redline.engine.frontend.request_state import Call, RequestState
from redline.engine.garbage import rare_collections
from redline.engine.launch import prepare
from redline.engine.logs import configure_logging
from redline.engine.process.handle import start_core_thread
from redline.spec.errors import EngineError, RedlineError
from redline.spec.phases import Phases
from redline.spec.settings.foreign import read_variables

logger = logging.getLogger(__name__)

T = TypeVar("T")

_Update = list[Any] | RedlineError | None  # a stream's events, its error, or its end

_SHUT_DOWN = "the engine has been shut down"


class Engine:
    """Runs a model without HTTP. It takes the server's settings as keywords.

    It owns two threads: one for the engine core, and one for the front end's event loop. A third
    tokenizes for the asynchronous methods. Calls from any threads and tasks share one batch.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        phases = Phases()
        self._launch = prepare(
            {**read_variables(os.environ), "model": model and os.fspath(model), **settings}
        )
        if settings.get("log_level"):  # otherwise logging is the calling program's business
            configure_logging(self._launch.settings.log_level)
        for line in self._launch.settings.differences():
            logger.warning("%s", line)
        self._processor = InputProcessor(self._launch)
        if self._processor.images:
            self._processor.images.wait = self._run
        self._readers = self._processor, self._launch.settings
        # One thread keeps the calls in order, and with them the seeds that `random_seed` gives.
        self._input_thread = ThreadPoolExecutor(1, "redline-input")
        phases.end("prepare")
        self._handle = start_core_thread(self._launch)
        self._core = CoreClient(self._launch.settings.stream_interval, phases)
        self._grammars = GrammarChecker()
        # A loop of its own, so that callers may block from a thread that already runs one.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="redline-front-end", daemon=True
        )
        self._thread.start()
        self._lock = threading.RLock()
        self._open = True
        self._until_shutdown = ExitStack()
        self._until_shutdown.enter_context(rare_collections())
        atexit.register(self.shutdown)
        try:
            self._run(self._core.connect(self._handle.socket))
            self._run(self._core.wait_ready())
        except BaseException:
            self.shutdown()
            raise

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: dict[str, Any] | list[dict[str, Any]] | None = None,
        input_ids: list[int] | list[list[int]] | None = None,
        return_logprob: bool | list[bool] = False,
        logprob_start_len: int | list[int] | None = None,
        top_logprobs_num: int | list[int] | None = None,
        token_ids_logprob: list[int] | list[list[int]] | None = None,
        stream: bool = False,
        *,
        image_data: Any = None,
        rid: str | list[str] | None = None,
        return_text_in_logprobs: bool = False,
        cache_salt: str | list[str] | None = None,
        extra_key: str | list[str] | None = None,
        **fields: Any,
    ) -> Any:
        """A dict for one sequence, a list for several, or with `stream` an iterator of dicts.

        SGLang's other keywords are taken only where they change no answer. Raises RequestError
        before anything runs or for a grammar that proves too complex, or EngineError.
        """
        keywords = {
            "sampling_params": sampling_params,
            "input_ids": input_ids,
            "return_logprob": return_logprob,
            "logprob_start_len": logprob_start_len,
            "top_logprobs_num": top_logprobs_num,
            "token_ids_logprob": token_ids_logprob,
            "stream": stream,
            "image_data": image_data,
            "rid": rid,
            "return_text_in_logprobs": return_text_in_logprobs,
            "cache_salt": cache_salt,
            "extra_key": extra_key,
        }
        return self._answer(generate_call(prompt, keywords | fields, *self._readers))

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: dict[str, Any] | list[dict[str, Any]] | None = None,
        input_ids: list[int] | list[list[int]] | None = None,
        **fields: Any,
    ) -> Any:
        """Takes the keywords of `generate`. With `stream` it returns an asynchronous iterator.

        It never blocks the caller's event loop, and cancelling it aborts the request.
        """
        keywords = {"sampling_params": sampling_params, "input_ids": input_ids, **fields}
        return await self._async_answer(partial(generate_call, prompt, keywords, *self._readers))

    def chat(
        self, messages: Sequence[Any], sampling_params: dict[str, Any] | None = None, **fields: Any
    ) -> Any:
        """Takes the fields of /v1/chat/completions, and returns its reply as a dict.

        With `stream` it returns an iterator of that route's chunks. A list of conversations runs
        as one batch, and gives a list of replies. It raises as `generate` does.
        """
        return self._answer(PythonChat(messages, sampling_params, fields, *self._readers))

    async def async_chat(
        self, messages: Sequence[Any], sampling_params: dict[str, Any] | None = None, **fields: Any
    ) -> Any:
        """Is to `chat` what `async_generate` is to `generate`."""
        read = partial(PythonChat, messages, sampling_params, fields, *self._readers)
        return await self._async_answer(read)

    def flush_cache(self) -> bool:
        """Empties the prefix cache. Returns False, and leaves it alone, while requests remain."""
        if flushed := self._run(self._core.flush_cache()):
            self._processor.forget_prompts()
        return flushed

    def get_server_info(self) -> dict[str, Any]:
        return server_info(self._launch, self._core) | self._processor.defaults.shown()

    def shutdown(self) -> None:
        """Frees the model. Calls in progress raise EngineError."""
        with self._lock:
            if not self._open:
                return
            self._open = False
        atexit.unregister(self.shutdown)
        self._until_shutdown.close()
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._input_thread.shutdown()
        if self._processor.images:
            self._processor.images.close()
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _answer(self, call: Call) -> Any:
        if call.has_grammar:
            self._run(self._grammars.check(call.sequences))
        if call.stream:
            return self._stream(call)
        self._run(self._core.complete(call.sequences))
        return call.reply()

    async def _async_answer(self, read: Callable[[], Call]) -> Any:
        call = await self._off_the_loop(read)
        if call.has_grammar:
            await asyncio.wrap_future(self._begin(self._grammars.check(call.sequences)))
        if call.stream:
            return self._async_stream(call)
        await asyncio.wrap_future(self._begin(self._core.complete(call.sequences)))
        return await asyncio.to_thread(call.reply)

    def _off_the_loop(self, work: Callable[[], T]) -> asyncio.Future[T]:
        with self._lock:
            if not self._open:
                raise EngineError(_SHUT_DOWN)
            return asyncio.wrap_future(self._input_thread.submit(work))

    def _begin(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if not self._open:
                work.close()
                raise EngineError(_SHUT_DOWN)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        result = self._begin(work)
        try:
            return result.result()
        except KeyboardInterrupt:
            result.cancel()
            raise

    async def _close(self) -> None:
        self._core.close(EngineError(_SHUT_DOWN))
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )

    def _stream(self, call: Call) -> Iterator[Any]:
        """Starts at the first `next`. Closing the iterator aborts what still runs."""
        updates: queue.SimpleQueue[_Update] = queue.SimpleQueue()
        with self._streaming(call, updates.put):
            while (events := _events_in(updates.get())) is not None:
                yield from events

    async def _async_stream(self, call: Call) -> AsyncIterator[Any]:
        updates: asyncio.Queue[_Update] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(update: _Update) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed, and reads no more
                loop.call_soon_threadsafe(updates.put_nowait, update)

        with self._streaming(call, put):
            while (events := _events_in(await updates.get())) is not None:
                for event in events:
                    yield event

    @contextmanager
    def _streaming(self, call: Call, put: Callable[[_Update], None]) -> Iterator[None]:
        """Runs the call until the block ends. The front end's thread calls `put`."""
        remaining = len(call.sequences)

        def on_output(sequence: RequestState) -> None:
            nonlocal remaining
            finish = sequence.finish
            if finish and finish.reason == "error":
                put(finish.error())
                return
            put(call.events(sequence))
            remaining -= finish is not None
            if not remaining:
                put(call.closing_events())
                put(None)

        async def submit() -> None:
            try:
                self._core.submit(call.sequences, on_output)
            except RedlineError as error:
                put(error)

        try:
            self._begin(submit())
            yield
        finally:
            with self._lock:
                if self._open:  # a task, like the submission, so that it cannot overtake that
                    self._begin(self._abort(call))

    async def _abort(self, call: Call) -> None:
        self._core.abort(call.sequences)


def _events_in(update: _Update) -> list[Any] | None:
    if isinstance(update, RedlineError):
        raise update
    return update
