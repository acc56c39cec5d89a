"""Forks real rank processes from one that has imported torch, which spares each some seconds."""

import dataclasses
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import get_args

import psutil


class Forked:
    """As much of `Popen` as the core uses."""

    def __init__(self, pid):
        self.pid, self._process = pid, psutil.Process(pid)

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self._process.kill()

    def wait(self, timeout=None):
        """The zygote never reaps, so the status stays readable."""
        deadline = time.monotonic() + (timeout or 600)
        while self._process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("rank", timeout)
            time.sleep(0.002)
        with open(f"/proc/{self.pid}/stat") as stat:
            return os.waitstatus_to_exitcode(int(stat.read().split()[-1]))


class Zygote:
    """`prepare` is None, or a function that each new rank calls first."""

    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            )
        self.prepare, self.ranks = None, []
        self._asking = threading.Lock()  # or a test and its core could get each other's ranks

    def spawn(self, module, local, *descriptors, inherited=()):
        order = pickle.dumps((local, self.prepare, len(inherited)))
        with self._asking:
            socket.send_fds(self._socket, [order], [*inherited, *descriptors])
            self.ranks.append(Forked(int(self._socket.recv(32))))
            return self.ranks[-1]

    def close(self):
        self._socket.close()
        self._process.wait()


def serve(control):
    from redline.engine.executor.worker_process import run_rank
    from redline.kernels.cpu import CpuKernels
    from redline.kernels.interface import Operation
    from redline.kernels.ops.gemm.cpu import gemm_kernel

    CpuKernels(1).prepare(*get_args(Operation))
    gemm_kernel("bf16").compile()
    while True:
        order, descriptors, _, _ = socket.recv_fds(control, 1 << 20, 3)
        if not order:  # the tests have ended
            return
        if pid := os.fork():
            for descriptor in descriptors:
                os.close(descriptor)
            control.send(b"%d" % pid)
            continue
        control.close()
        local, prepare, inherited = pickle.loads(order)
        connection, *listener = descriptors[inherited:]
        if inherited:  # it has another number here
            local.tiers = dataclasses.replace(local.tiers, shared_file=descriptors[0])
        if prepare:
            prepare()
        run_rank(local, socket.socket(fileno=connection), next(iter(listener), None))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    serve(socket.socket(fileno=int(sys.argv[1])))
