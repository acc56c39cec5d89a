"""Runs a kernel's tasks on several threads.

A decode step is hundreds of kernels, some of which take only microseconds. So between kernels the
threads poll in compiled code, and they sleep only when a step is over. The caller takes tasks too,
and waits only for tasks that have begun, so a thread that is asleep or preempted costs little.
Numba's own pools are not used, because the portable one aborts when two threads call it.
"""

import functools
import math
import threading
import weakref
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from redline.kernels.jit.compiler import INT, Kernel, at, compile_function, primitive, subroutine
from redline.kernels.jit.simd import I32, I64

# Indices into the int64 array that the threads share. Each counter has its own cache line.
_UNCLAIMED, _FINISHED, _FUNCTION, _TASKS, _SCRATCH, _SCRATCH_STRIDE, _JOB = 0, 16, *range(32, 37)
_SHARED_WORDS = 128
_POLLS = 256  # polls between two calls of sched_yield
_IDLE_YIELDS = 1000  # yields before an idle thread sleeps: about a millisecond

_WORDS = types.CPointer(types.int64)

_read = primitive(INT, _WORDS)(lambda b, word: b.load_atomic(word, "acquire", 8))
_increase = primitive(INT, _WORDS, INT)(lambda b, word, n: b.atomic_rmw("add", word, n, "acq_rel"))


@primitive(types.boolean, _WORDS, INT, INT)
def _exchange(b: Any, word: Any, expected: Any, desired: Any) -> Any:
    return b.extract_value(b.cmpxchg(word, expected, desired, "acq_rel", "acquire"), 1)


@primitive(None)
def _yield_core(b: Any) -> None:
    b.call(cgutils.get_or_insert_function(b.module, ir.FunctionType(I32, []), "sched_yield"), [])


@primitive(None, INT, _WORDS, INT, INT)
def _call(b: Any, address: Any, job: Any, task: Any, scratch: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [job.type, I64, job.type])
    b.call(b.inttoptr(address, signature.as_pointer()), [job, task, b.inttoptr(scratch, job.type)])


@subroutine
def _take_task(shared: Any, thread: int) -> bool:
    unclaimed = _read(at(shared, _UNCLAIMED))
    if unclaimed == 0:
        return False
    if _exchange(at(shared, _UNCLAIMED), unclaimed, unclaimed - 1):
        # The job is read only after the claim, because the caller cannot replace it until this task
        # is done.
        scratch = shared[_SCRATCH] + thread * shared[_SCRATCH_STRIDE]
        _call(shared[_FUNCTION], at(shared, _JOB), shared[_TASKS] - unclaimed, scratch)
        _increase(at(shared, _FINISHED), 1)
    return True


def _work(shared: Any, thread: int) -> None:
    """Thread 0 publishes the job and returns when it is done. The others return once long idle."""
    if thread == 0:
        shared[_FINISHED] = 0
        _increase(at(shared, _UNCLAIMED), shared[_TASKS])
    polls = 0
    while thread == 0 or polls < _POLLS * _IDLE_YIELDS:
        polls = 0 if _take_task(shared, thread) else polls + 1
        if thread == 0 and _read(at(shared, _FINISHED)) == shared[_TASKS]:
            return
        if polls % _POLLS == _POLLS - 1:
            _yield_core()


@functools.cache
def _compiled_work() -> Any:
    return compile_function(_work, types.void(_WORDS, INT))


def _run_thread(work: Any, shared: Any, thread: int, wakeup: Any, asleep: list[Any]) -> None:
    while wakeup.get():
        work(shared.ctypes.data_as(work.argtypes[0]), thread)
        asleep.append(wakeup)


def _stop_threads(wakeups: list[Any], threads: list[threading.Thread]) -> None:
    for wakeup in wakeups:
        wakeup.put(False)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join()


def default_threads(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """torch's thread count, capped by a container's CPU quota, which polling would use up."""
    try:
        quota, period = map(int, quota_file.read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return torch.get_num_threads()
    return min(torch.get_num_threads(), math.ceil(quota / period))


class ThreadTeam:
    """A pool of `size` threads, counting the caller, that runs one kernel at a time.

    `CpuKernels` owns one, and any thread may call `run`. The threads end when the team is
    garbage-collected.
    """

    def __init__(self, size: int) -> None:
        if size < 1:
            raise ValueError(f"threads must be at least 1, not {size}")
        self.size = size
        self._work = _compiled_work().ctypes  # ctypes releases the GIL
        self._shared = np.zeros(_SHARED_WORDS, np.int64)
        self._address = self._shared.ctypes.data_as(self._work.argtypes[0])
        self._words, self._bytes = self._shared.data, self._shared.view(np.uint8).data
        self._scratch_floats = 0
        self._lock = threading.Lock()
        self._asleep: list[SimpleQueue[bool]] = [SimpleQueue() for _ in range(1, size)]
        threads = [
            threading.Thread(
                target=_run_thread,
                args=(self._work, self._shared, index, wakeup, self._asleep),
                name=f"redline-cpu-{index}",
                daemon=True,
            )
            for index, wakeup in enumerate(self._asleep, 1)
        ]
        for thread in threads:
            thread.start()
        weakref.finalize(self, _stop_threads, list(self._asleep), threads)

    def run(self, kernel: Kernel, job: Any, tasks: int, scratch_floats: int = 0) -> None:
        """Call the kernel once per task, in any order. Scratch starts with arbitrary contents."""
        if not kernel.address:
            raise RuntimeError("a CPU kernel was run before it was compiled")
        encoded = kernel.encode(job)
        with self._lock:
            if scratch_floats > self._scratch_floats:
                self._grow_scratch(scratch_floats)
            self._words[_FUNCTION], self._words[_TASKS] = kernel.address, tasks
            self._bytes[_JOB * 8 : _JOB * 8 + len(encoded)] = encoded
            for _ in range(min(tasks - 1, len(self._asleep))):
                self._asleep.pop().put(True)
            self._work(self._address, 0)

    def _grow_scratch(self, floats: int) -> None:
        self._scratch_floats = -(-floats // 1024) * 1024
        self._scratch = torch.empty(self.size, self._scratch_floats, dtype=torch.float32)
        self._words[_SCRATCH] = self._scratch.data_ptr()
        self._words[_SCRATCH_STRIDE] = self._scratch_floats * 4
