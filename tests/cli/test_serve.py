"""How `redline serve` starts and ends."""

import contextlib
import gzip
import os
import shutil
import signal
import socket
import sys
import tempfile

import psutil
import pytest
from safetensors.torch import load_file, save_file

from redline.cli.main import main
from tests.api.scripted import event, events
from tests.api.served import PATIENCE, Served

ENDLESS = {
    "input_ids": [1, 2],
    "stream": True,
    "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True},
}


def last_event_after(served, blow):
    with served.http.stream("POST", "/generate", json=ENDLESS) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        blow()
        *_, last, done = lines
    assert done == "data: [DONE]"
    return event(last)


def test_a_taken_port_is_reported_before_the_model_is_looked_at(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", str(tmp_path), "--port", str(port)]) == 2
    assert f"port {port} on 127.0.0.1 is already in use" in capsys.readouterr().err


def test_a_core_that_still_waits_for_its_launch_ends_with_the_front_end(tmp_path):
    os.mkfifo(tmp_path / "config.json")
    served = Served(tmp_path)
    with open(tmp_path / "config.json", "w"):  # opens once the front end is reading it
        cores = psutil.Process(served.process.pid).children()
        served.process.kill()
    assert served.wait() == -signal.SIGKILL  # the core holds the log too
    assert len(cores) == 1 and "Traceback" not in served.log


@contextlib.contextmanager
def held_stream(served, tokens):
    """A stream that is accepted, and cannot end before the core that comes with it is resumed."""
    [core] = psutil.Process(served.process.pid).children()
    core.suspend()
    body = ENDLESS | {"sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}}
    try:
        with served.http.stream("POST", "/generate", json=body) as response:
            yield response, core
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            core.resume()


def test_ctrl_c_ends_the_streams_and_leaves_no_process(tiny_model):
    with Served(tiny_model("llama")) as served:
        with held_stream(served, 8) as (response, core):
            os.killpg(served.process.pid, signal.SIGINT)
            [last] = events(response)
        assert (last["error"]["code"], last["message"]) == (503, "the server is shutting down")
        assert served.wait() == 0
    assert not psutil.wait_procs([core], timeout=30)[1]
    assert "Traceback" not in served.log and "--api-key" not in served.log


def test_sigterm_drains_and_systemd_hears_of_each_stage(tiny_model, monkeypatch):
    with (
        tempfile.TemporaryDirectory() as folder,  # a socket's path must be short
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
    ):
        systemd.bind(f"{folder}/notify")
        systemd.settimeout(PATIENCE)
        monkeypatch.setenv("NOTIFY_SOCKET", f"{folder}/notify")
        with Served(tiny_model("llama"), "--drain-timeout", PATIENCE) as served:
            assert systemd.recv(4096).decode() == f"READY=1\nSTATUS=Serving on {served.url}"
            with held_stream(served, 8) as (response, core):
                os.killpg(served.process.pid, signal.SIGTERM)
                assert systemd.recv(4096) == b"STOPPING=1"
                for refused in served.http.get("/health"), served.http.post("/generate"):
                    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
                assert served.http.get("/metrics").status_code == 200
                core.resume()
                last = events(response)[-1]
            assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 8}
            assert served.wait() == 0
    assert not psutil.wait_procs([core], timeout=30)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "signals"), [(0, 1), (1, 1), (PATIENCE, 2)])
def test_a_drain_ends_at_its_timeout_or_a_second_signal(tiny_model, seconds, signals):
    with Served(tiny_model("llama"), "--drain-timeout", seconds) as served:
        with held_stream(served, 8) as (response, _):
            served.process.terminate()
            if signals == 2:
                served.read_until("Draining 1 request")
                served.process.terminate()
            assert [last["message"] for last in events(response)] == ["the server is shutting down"]
        assert served.wait() == 0


def test_a_server_of_dummy_weights_serves_ids_and_dies_with_its_core(tiny_model, tmp_path):
    shutil.copy(tiny_model("llama") / "config.json", tmp_path)
    flags = ["--model-path", tmp_path, "--load-format", "dummy"]
    with Served(*flags, program=[sys.executable, "-m", "redline.launch_server"]) as served:
        assert "Serving token ids only" in served.log
        *phases, total = served.http.get("/server_info").json()["startup_seconds"].items()
        assert [name for name, _ in phases] == ["prepare", "imports", "device", "weights", "cache"]
        assert total == ("total", pytest.approx(sum(seconds for _, seconds in phases), abs=0.01))
        assert f"Started in {total[1]:.1f} s: prepare " in served.log
        children = psutil.Process(served.process.pid).children()
        last = last_event_after(served, lambda: [child.kill() for child in children])
        assert "stopped unexpectedly" in last["error"]["message"]
        assert served.wait() == 1
    assert served.log.splitlines()[-1].startswith("redline serve: the engine stopped")


def test_a_checkpoint_that_the_core_refuses_is_bad_input(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    tensors = load_file(tiny_model("llama") / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    served = Served(folder)
    try:
        assert served.wait() == 2
    finally:
        served.stop()
    assert "model.norm.weight" in served.log.splitlines()[-1]
    assert "Traceback" not in served.log


@pytest.mark.slow
def test_an_sglang_line_serves_profiles_and_exits_when_its_core_hangs(tiny_model, tmp_path):
    flags = (
        f"--attention-backend fa3 --api-key sesame --watchdog-timeout 15 --profile-dir {tmp_path}"
    )
    program = [sys.executable, "-m", "redline.launch_server", "--model-path", tiny_model("llama")]
    with Served(*flags.split(), program=program) as served:
        served.http.headers["Authorization"] = "Bearer sesame"
        assert served.http.post("/stop_profile").status_code == 400
        started = served.http.post("/start_profile", json={"start_step": 1, "num_steps": 2})
        assert served.http.post("/start_profile").status_code == 400
        served.http.post("/generate", json=ENDLESS | {"sampling_params": {"min_new_tokens": 128}})
        [trace] = tmp_path.iterdir()
        assert str(trace) in started.text and b"traceEvents" in gzip.decompress(trace.read_bytes())
        [core] = psutil.Process(served.process.pid).children()
        assert "--watchdog-timeout" in last_event_after(served, core.suspend)["error"]["message"]
        assert served.wait() == 1
    assert "--attention-backend fa3 has no effect" in served.log and "sesame" not in served.log
