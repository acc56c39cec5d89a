"""`redline.Engine`: the server's engine inside the caller's process, without HTTP."""

import asyncio
import atexit
import logging
import os
import queue
import sys
import threading
from collections.abc import Coroutine, Iterator
from typing import Any, Self, TypeVar

from redline.engine.frontend.cache_salt import apply_cache_salt
from redline.engine.frontend.client import CoreClient
from redline.engine.frontend.field_table import HARMLESS, REFUSED, check_fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.grammar_checker import GrammarChecker
from redline.engine.frontend.info import server_info
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.frontend.native import NativeCall
from redline.engine.frontend.request_state import Call, RequestState
from redline.engine.launch import prepare
from redline.engine.logs import configure_logging
from redline.engine.process.handle import start_core_thread
from redline.spec.errors import EngineError, RequestError
from redline.spec.phases import Phases
from redline.spec.settings.foreign import read_variables

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SHUT_DOWN = "the engine has been shut down"


class Engine:
    """Runs a model without HTTP. It takes the server's settings as keywords.

    It owns two threads: one for the engine core, and one for the front end's event loop. Its
    methods block, and calls from several threads share one batch.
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
        check_fields(Fields(fields), "generate")
        for name, value in fields.items():
            if value is not None and name not in REFUSED and name not in HARMLESS:
                raise RequestError(name, "is not an argument; does it belong in sampling_params?")
        body = {
            "prompt": prompt,
            "sampling_params": sampling_params,
            "input_ids": input_ids,
            "return_logprob": return_logprob,
            "logprob_start_len": logprob_start_len,
            "top_logprobs_num": top_logprobs_num,
            "token_ids_logprob": token_ids_logprob,
            "stream": stream,
            "rid": rid,
            "return_text_in_logprobs": return_text_in_logprobs,
        }
        incremental = self._launch.settings.incremental_streaming_output
        salts = Fields({"cache_salt": cache_salt, "extra_key": extra_key})
        call = NativeCall(
            body,
            self._processor.for_caller(salts),
            incremental=incremental,
            max_sequences=sys.maxsize,
            text="prompt",
            collect=list,
        )
        apply_cache_salt(salts, call.sequences)
        if any(each.sampling.grammar for each in call.sequences):
            self._run(self._grammars.check(call.sequences))
        if call.stream:
            return self._stream(call)
        self._run(self._core.complete(call.sequences))
        return call.reply()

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
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if not self._open:
                work.close()
                raise EngineError(_SHUT_DOWN)
            result = asyncio.run_coroutine_threadsafe(work, self._loop)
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
        updates: queue.SimpleQueue[tuple[Any, list[Any]]] = queue.SimpleQueue()

        def on_output(sequence: RequestState) -> None:
            updates.put((sequence.finish, call.events(sequence)))

        async def submit() -> None:
            self._core.submit(call.sequences, on_output)

        remaining = len(call.sequences)
        try:
            self._run(submit())
            while remaining:
                finish, events = updates.get()
                if finish and finish.reason == "error":
                    raise finish.error()
                remaining -= finish is not None
                yield from events
        finally:
            with self._lock:
                if self._open:
                    self._loop.call_soon_threadsafe(self._core.abort, call.sequences)
