"""A serving process under signals, and with a standard error that nobody reads."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.api.limits.test_overload import until
from tests.api.served import PATIENCE
from tests.parallel.ports import free_port

SERVE = sys.executable, "-m", "redline", "serve"
SMALL = "--device", "cpu", "--max-total-tokens", 4096, "--context-length", 512
OWNED = "import os, subprocess, sys\nfrom redline.engine.process.lifetime import own_process\n"
LINES = 40_000
FLOOD = f"""
own_process()
child = "import os\\nfor n in range({LINES}): os.write(2, b'line %d %s\\\\n' % (n, b'x' * 70))"
subprocess.run([sys.executable, "-c", child], check=True)
print("last words", file=sys.stderr)
print("finished", flush=True)
"""


@contextmanager
def started(*command, **streams):
    """Gives a process that leads a session, and kills what is left of that session afterwards."""
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def script(text, **streams):
    return started(sys.executable, "-c", OWNED + text, stdout=subprocess.PIPE, **streams)


def assert_stops_cleanly(process, number):
    process.send_signal(number)
    assert process.wait(PATIENCE) == 0
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_an_unread_pipe_blocks_no_child_and_gets_the_last_lines_and_a_count_of_the_rest():
    with script(FLOOD, stderr=subprocess.PIPE) as process:
        assert process.wait(PATIENCE) == 0
        log = process.stderr.read().decode()
    kept = [int(number) for number in re.findall(r"^line (\d+) x{70}$", log, re.M)]
    dropped = sum(map(int, re.findall(r"\] (\d+) log lines were dropped", log)))
    assert dropped and len(kept) + dropped == LINES
    assert kept == sorted(kept) and kept[-1] == LINES - 1 and log.endswith("last words\n")


def test_a_pipe_without_a_reader_stops_nothing():
    with script(FLOOD, stderr=subprocess.PIPE) as process:
        process.stderr.close()
        assert (process.stdout.read(), process.wait()) == (b"finished\n", 0)


def test_a_closed_standard_error_is_not_taken_over_by_a_socket():
    text = "own_process()\nimport socket\nprint(socket.socket().fileno())\nsys.stderr.write('a')"
    # A shell closes it. `preexec_fn` would fork this process, which may have mapped too much.
    command = "sh", "-c", 'exec "$@" 2>&-', "sh", sys.executable, "-c", OWNED + text
    with started(*command, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.read()) > 2 and process.wait() == 0


def test_a_terminal_still_looks_like_one_and_gets_every_line():
    ours, theirs = pty.openpty()
    with script("own_process()\nprint(os.isatty(2), file=sys.stderr)", stderr=theirs) as process:
        assert process.wait(PATIENCE) == 0
        assert os.read(ours, 100) == b"True\r\n"
    os.close(ours), os.close(theirs)


def test_an_exit_ends_orphaned_grandchildren_but_not_the_shells_own_helper():
    text = """
helper = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
own_process()
orphan = subprocess.check_output("sleep 600 > /dev/null & echo $!", shell=True)
print(helper.pid, int(orphan))
"""
    with script(text) as process:
        helper, orphan = map(int, process.stdout.readline().split())
        assert process.wait(PATIENCE) == 0
        assert psutil.pid_exists(helper) and not psutil.pid_exists(orphan)


@pytest.mark.parametrize(
    ("number", "program"),
    [(signal.SIGTERM, SERVE), (signal.SIGINT, (sys.executable, "-m", "redline.launch_server"))],
    ids=["SIGTERM", "SIGINT"],
)
def test_a_signal_during_the_imports_gives_status_0_and_leaves_no_process(
    tiny_model, number, program
):
    flags = "--model-path", tiny_model("llama"), "--port", 0
    with started(*program, *flags, stderr=subprocess.PIPE) as process:
        until(psutil.Process(process.pid).children)
        assert_stops_cleanly(process, number)
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize("node", [0, 1])
def test_a_signal_while_the_model_is_being_found_gives_status_0(tmp_path, node):
    os.mkfifo(tmp_path / "config.json")
    nodes = "--tp", 2, "--nnodes", 2, "--node-rank", node, "--dist-init-addr", "127.0.0.1:1"
    with (
        started(*SERVE, tmp_path, "--port", 0, *nodes) as process,
        open(tmp_path / "config.json", "w"),  # opens once the server is reading it
    ):
        assert_stops_cleanly(process, signal.SIGTERM)


@pytest.mark.slow
def test_a_signal_while_ranks_import_torch_leaves_no_rank_on_either_node(tiny_model):
    flags = tiny_model("qwen3_moe"), *SMALL, "--port", 0, "--tp", 2, "--nnodes", 2
    flags += "--dist-init-addr", f"127.0.0.1:{free_port()}"
    with started(*SERVE, *flags) as first:
        until(lambda: len(psutil.Process(first.pid).children(recursive=True)) == 2)
        with started(*SERVE, *flags, "--node-rank", 1) as second:
            until(psutil.Process(second.pid).children)
            psutil.Process(second.pid).children()[0].suspend()  # so that it cannot end by itself
            assert_stops_cleanly(first, signal.SIGTERM)
            assert_stops_cleanly(second, signal.SIGINT)


@pytest.mark.slow
def test_a_server_whose_log_is_not_read_serves_on(tiny_model):
    port, body = free_port(), {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 400}}
    body["sampling_params"]["ignore_eos"] = True
    flags = tiny_model("llama"), *SMALL, "--port", port, "--decode-log-interval", 1
    with (
        started(*SERVE, *flags, stderr=subprocess.PIPE) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        while b"ready to roll" not in (line := process.stderr.readline()):
            assert line
        for _ in range(3):  # each logs about as much as a pipe holds
            assert http.post("/generate", json=body).status_code == 200
        assert_stops_cleanly(process, signal.SIGTERM)
        assert process.stderr.read().endswith(b"The server has stopped.\n")
