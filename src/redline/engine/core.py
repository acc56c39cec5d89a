"""The step loop: messages in, steps to the worker, news out."""

import logging
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Literal, Protocol

import numpy as np

from redline.engine.guides import Guides, load_vocabulary
from redline.engine.launch import Launch
from redline.engine.link import Link, LinkClosed
from redline.engine.probe import probe_hardware
from redline.engine.step_log import StepLog
from redline.scheduler.plan import Plan
from redline.scheduler.scheduler import Scheduler, SchedulerConfig
from redline.spec.errors import CheckpointError, RedlineError, RequestError, SettingError
from redline.spec.memory import state_pages
from redline.spec.messages import (
    Abort,
    Failed,
    Finished,
    Flush,
    Flushed,
    Load,
    Ping,
    Profiled,
    Progress,
    Ready,
    StartProfile,
    StopProfile,
    Submit,
    ToCore,
)
from redline.spec.settings import Settings
from redline.spec.sparse_cache import pages_shared_together
from redline.spec.step import PAGE_TOKENS, Ints, Step, StepResult
from redline.worker.config import WorkerConfig
from redline.worker.profiler import Profiler

_log = logging.getLogger(__name__)


class StepRunner(Protocol):
    """What the core needs of a worker. Steps run in the order of their submission."""

    @property
    def weight_bytes(self) -> int: ...
    @property
    def cache_bytes(self) -> int: ...
    @property
    def graph_bytes(self) -> int: ...
    @property
    def graph_buckets(self) -> tuple[int, ...]: ...
    def submit(self, step: Step) -> None: ...
    def drafts(self) -> Ints: ...
    def draw(self, masks: Ints) -> None: ...
    def collect(self) -> StepResult: ...
    def close(self) -> None: ...


def load_worker(config: WorkerConfig) -> StepRunner:
    from redline.worker.worker import Worker  # torch stays out of the front end's process

    return Worker(config)


def run_core(
    launch: Launch, connection: socket.socket, make_worker: Callable[[WorkerConfig], StepRunner]
) -> bool:
    """Serves until the socket closes, and returns True; or sends `Failed`, and returns False."""
    with connection:
        link = Link(connection)
        try:
            with (
                closing(make_worker(_worker_config(launch))) as worker,
                closing(_Core(launch, link, worker)) as core,
            ):
                core.run()
        except LinkClosed:
            return True
        except Exception as error:
            failure = _failure(error)
            with suppress(LinkClosed):
                link.send(failure)
                link.drain()
    return False


class _Core:
    def __init__(self, launch: Launch, link: Link, worker: StepRunner) -> None:
        self._settings = launch.settings
        self._link = link
        self._worker = worker
        self._scheduler = Scheduler(_scheduler_config(launch))
        self._step_log = StepLog(launch.settings)
        self._depth = 1 if launch.settings.disable_overlap_schedule else 2
        self._plans: deque[Plan] = deque()
        self._reported = Load()
        vocabulary = load_vocabulary(launch)
        self._guides = Guides(vocabulary, self._scheduler, self._admit, self._fail)
        self._profiler = Profiler(launch.settings.device == "cuda")

    def close(self) -> None:
        self._guides.close()
        self._profiler.stop()

    def run(self) -> None:
        worker, scheduler, guides = self._worker, self._scheduler, self._guides
        self._step_log.started(worker.cache_bytes, _free_memory(self._settings))
        buckets = tuple(worker.graph_buckets)
        self._link.send(Ready(worker.weight_bytes, worker.cache_bytes, worker.graph_bytes, buckets))
        stuck = False  # every request waits for its grammar
        while True:
            idle = scheduler.idle
            if idle and self._load() != self._reported:
                self._report(Progress())
            messages = self._link.receive(wait=idle and not guides.working, milliseconds=stuck)
            if idle:
                self._step_log.woke()
            for message in messages:
                self._handle(message)
            if guides.working:
                guides.poll()
            stuck = False
            if len(self._plans) < self._depth and (plan := scheduler.plan()):
                worker.submit(plan.step)
                if plan.masked:
                    while self._plans:
                        self._commit(self._plans.popleft(), worker.collect())
                    worker.draw(guides.masks(plan.masked, worker.drafts()))
                self._plans.append(plan)
            elif self._plans:
                self._commit(self._plans.popleft(), worker.collect())
            else:
                stuck = bool(guides.working)

    def _handle(self, message: ToCore) -> None:
        match message:
            case Submit(sampling=sampling) if sampling.grammar:
                self._guides.start(message)
            case Submit():
                self._admit(message)
            case Abort(request=request):
                self._scheduler.abort(request)
                self._guides.forget(request)
            case Flush():
                self._link.send(Flushed(not self._guides.compiling and self._scheduler.flush()))
            case Ping():
                self._report(Progress())
            case StartProfile():
                self._link.send(Profiled(self._profiler.start(message)))
            case StopProfile():
                self._link.send(Profiled(self._profiler.stop()))

    def _admit(self, order: Submit) -> None:
        try:
            prompt = np.frombuffer(order.prompt, np.int32)
            self._scheduler.submit(order.request, prompt, order.sampling)
        except RequestError as error:
            self._fail(order.request, str(error), bad_grammar=False)

    def _fail(self, request: int, message: str, *, bad_grammar: bool = True) -> None:
        self._handle(Abort(request))
        self._report(Progress(finished=[Finished(request, "error", 0, message, bad_grammar)]))

    def _commit(self, plan: Plan, result: StepResult) -> None:
        load = self._scheduler.load()
        progress = self._scheduler.commit(result)
        self._step_log.committed(
            plan,
            result,
            load,
            generated=len(progress.tokens) // 4,
            verified=progress.verified,
            pending_tokens=self._scheduler.pending_tokens,
        )
        self._report(progress)
        if self._guides.requests:
            self._guides.advance(progress)
        if self._profiler.order:
            self._profiler.stepped()

    def _load(self) -> Load:
        load = self._scheduler.load()
        load.queued += self._guides.compiling
        load.tokens_per_s = self._step_log.tokens_per_s
        load.busy_seconds = self._step_log.busy_seconds
        load.active_seconds = self._step_log.active_seconds
        return load

    def _report(self, progress: Progress) -> None:
        progress.load = self._reported = self._load()
        progress.sent_at = time.monotonic()
        self._link.send(progress)


def _worker_config(launch: Launch) -> WorkerConfig:
    settings, cache_dtype = launch.settings, launch.settings.kv_cache_dtype
    decoded_tokens = settings.max_running_requests * (1 + launch.shape.drafts)
    return WorkerConfig(
        folder=launch.folder,
        shape=launch.shape,
        device=f"cuda:{settings.base_gpu_id}" if settings.device == "cuda" else "cpu",
        dtype=settings.dtype,
        cache_dtype="bfloat16" if cache_dtype == "bf16" else cache_dtype,
        rows=settings.max_running_requests,
        pages=settings.max_total_tokens // PAGE_TOKENS,
        context=settings.context_length,
        step_tokens=settings.chunked_prefill_size + decoded_tokens,
        graph_rows=settings.cuda_graph_max_bs,
        prefill_graphs=not settings.disable_piecewise_cuda_graph,
        dummy_weights=settings.load_format == "dummy",
        seed=settings.random_seed or 0,
        oea_baseline=settings.oea_baseline,
        state_pages=state_pages(launch.shape, cache_dtype),
    )


def _scheduler_config(launch: Launch) -> SchedulerConfig:
    settings = launch.settings
    # Only the CPU's kernels give a token the same bits in decode as in prefill.
    reuse: Literal["everything", "prompts"] = (
        "everything" if settings.device == "cpu" and not settings.oea_baseline else "prompts"
    )
    return SchedulerConfig(
        rows=settings.max_running_requests,
        pages=settings.max_total_tokens // PAGE_TOKENS,
        context=settings.context_length,
        vocab=launch.shape.vocab,
        chunk_tokens=settings.chunked_prefill_size,
        reuse="nothing" if settings.disable_radix_cache else reuse,
        state_pages=state_pages(launch.shape, settings.kv_cache_dtype),
        page_group=pages_shared_together(launch.shape),
        drafts=launch.shape.drafts,
    )


def _free_memory(settings: Settings) -> int:
    hardware = probe_hardware(gpus=settings.device == "cuda")
    return (hardware.gpus[settings.base_gpu_id] if hardware.gpus else hardware).free_memory


def _failure(error: Exception) -> Failed:
    if isinstance(error, RedlineError):
        return Failed(str(error), bad_input=isinstance(error, SettingError | CheckpointError))
    _log.error("The core failed.", exc_info=error)
    first_line = str(error).strip().partition("\n")[0]
    return Failed(f"{type(error).__name__}: {first_line}")
