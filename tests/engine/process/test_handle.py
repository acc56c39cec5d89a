"""The core as a child process, with the real worker."""

import signal
import subprocess
import sys
from contextlib import closing, suppress

import msgspec
import psutil
import pytest

from redline.engine.launch import Launch, prepare
from redline.engine.process.handle import launch_prestarted
from redline.engine.process.prestart import PrestartedCore
from redline.spec.messages import Failed, Ping, Ready
from tests.engine.front import Front, submit

# No `if __name__` guard: the child must not import it again.
PARENT = """
import sys
from redline.engine.launch import prepare
from redline.engine.process.handle import launch_prestarted
from redline.engine.process.prestart import PrestartedCore

handle = launch_prestarted(
    PrestartedCore(with_worker=False), prepare({"model": sys.argv[1], "device": "cpu"})
)
print("torch" in sys.modules, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def launch(tiny_model):
    return prepare({"model": tiny_model("llama"), "device": "cpu", "max_total_tokens": 1024})


def start_child(launch):
    before = set(psutil.Process().children())
    handle = launch_prestarted(PrestartedCore(with_worker=False), launch)
    [child] = set(psutil.Process().children()) - before
    return handle, child


def test_a_child_serves_through_signals_and_ends_with_its_socket(launch):
    handle, child = start_child(launch)
    with closing(handle):
        front = Front(handle)
        child.send_signal(signal.SIGINT)
        assert isinstance(front.receive(), Ready)
        child.send_signal(signal.SIGINT)
        child.send_signal(signal.SIGTERM)
        front.send(Ping())
        assert front.receive().load.running == 0
        front.send(submit(0, [1, 2, 3], max_new_tokens=5))
        front.finish(1)
        assert len(front.answers[0].tokens) == 5
        handle.socket.close()
        assert child.wait(60) == 0


def test_a_child_that_cannot_load_says_why(launch):
    deeper = msgspec.structs.replace(
        launch.shape, layers=(*launch.shape.layers, launch.shape.layers[0])
    )
    handle, child = start_child(Launch(launch.folder, deeper, launch.settings))
    with closing(handle):
        front = Front(handle)
        failure = front.receive()
        assert isinstance(failure, Failed) and failure.bad_input and "layers.2" in failure.message
        assert child.wait(60) == 1 and front.receive() is None


def test_a_killed_parent_leaves_no_child_and_never_imported_torch(tiny_model, tmp_path):
    script = tmp_path / "parent.py"
    script.write_text(PARENT)
    command = [sys.executable, script, tiny_model("llama")]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as parent:
        try:
            assert parent.stdout.readline() == b"False\n"
            [child] = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
        try:
            # The child holds the other end of standard error for as long as it lives.
            assert parent.communicate(timeout=60) == (b"", b"")
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()
