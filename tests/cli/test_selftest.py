"""The self-test as a command and at a first start, on the emulator."""

import json
from contextlib import nullcontext

import pytest
import torch

from benchmarks.harness.shapes import random_shape
from redline.cli import gpu as cli_gpu
from redline.cli import selftest
from redline.cli.main import main
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.selftest import attention, checks, first_start, results, run
from redline.kernels.selftest.checks import CHECKS
from redline.kernels.selftest.first_start import check_new_card
from redline.spec.errors import EngineError
from redline.spec.hardware import Gpu, Hardware
from redline.worker.config import WorkerConfig
from redline.worker.start import start_worker
from tests.kernels.cards import H100, H200, SPARK
from tests.kernels.gpu_kernels import open_kernels
from tests.kernels.test_gpu import TINY

QWEN3 = random_shape("fp8")


@pytest.fixture
def gpu(pytestconfig, monkeypatch, tmp_path):
    kernels = open_kernels("emulated-sm120", pytestconfig)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(selftest, "open_gpu", lambda index: nullcontext(kernels))
    monkeypatch.setattr(checks, "CHECKS", (checks.check_norm, checks.check_embedding))
    for module in results, first_start:
        monkeypatch.setattr(module, "SHORT", TINY)
    return kernels


def spoil_gather(kernels):
    gather = kernels.gather
    kernels.gather = lambda *arguments: gather(*arguments) * 1.01


def test_sound_kernels_pass(gpu, capsys):
    assert main(["selftest", "--short"]) == 0
    _, _, *rows, verdict = capsys.readouterr().out.splitlines()
    assert rows and all(row.endswith(" ok") for row in rows)
    assert verdict == f"All {len(rows)} checks passed."


def test_a_wrong_kernel_and_a_broken_one_are_both_found(gpu, capsys):
    def refuse(*arguments):
        raise EngineError("a CUDA call failed")

    spoil_gather(gpu)
    gpu.add_norm = refuse
    assert main(["selftest", "--short", "--json"]) == 1
    document = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    failed = [check["name"] for check in document["checks"] if not check["passed"]]
    assert failed == ["norm (EngineError: a CUDA call failed)", "gather"]
    assert not document["passed"]


def fill_new_memory(monkeypatch, byte):
    def filled(make):
        def allocate(*arguments, **options):
            tensor = make(*arguments, **options)
            tensor.untyped_storage().fill_(byte)
            return tensor

        return allocate

    for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
        monkeypatch.setattr(owner, name, filled(getattr(owner, name)))


@pytest.mark.parametrize(
    "junk", [0xFF, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 1, 0x80))]
)
def test_the_dry_run_finds_every_kernel_whatever_the_outputs_hold(gpu, monkeypatch, junk):
    """On a GPU, a check that indexed by such an output would also lose the context."""
    fill_new_memory(monkeypatch, junk)
    batches, started = [], set()
    load = gpu.runtime._load
    gpu.runtime._load = lambda kernels: (batches.append(kernels), load(kernels))
    gpu.runtime._start = lambda kernel, *arguments: started.add(kernel)
    run.compile_checks(gpu, TINY, CHECKS)
    assert not [each.name for each in run.run_checks(gpu, TINY, CHECKS) if "Error" in each.name]
    assert started and list(map(set, batches)) == [started]


@pytest.mark.parametrize("command", [["selftest"], ["tune", "some/model"]], ids=lambda c: c[0])
@pytest.mark.parametrize(
    ("gpus", "flags", "cause"),
    [
        ((), [], "no GPU is visible"),
        ((Gpu("NVIDIA A100", (8, 0), 2**36),), [], "compute capability 8.0"),
        ((Gpu("NVIDIA H100", (9, 0), 2**36),), ["--base-gpu-id", "1"], "last visible GPU"),
        ((), ["--base-gpu-id", "-1"], "--base-gpu-id must be an integer from 0"),
        ((), ["--sort"], "--sort"),
    ],
)
def test_without_a_usable_gpu_there_is_one_line(monkeypatch, capsys, command, gpus, flags, cause):
    monkeypatch.setattr(cli_gpu, "probe_hardware", lambda **_: Hardware(2**34, gpus))
    assert main([*command, *flags, "--json"]) == 2
    out, err = capsys.readouterr()
    assert not out and cause in err and err.count("\n") == 1


def test_a_pass_is_remembered_for_one_card_and_one_set_of_sources(gpu, monkeypatch, tmp_path):
    for version in "old", "new":
        (tmp_path / version).mkdir()
        (tmp_path / version / "gather.cu").write_text(version)
    monkeypatch.setattr(first_start, "SOURCES", tmp_path / "old")
    check_new_card(gpu, QWEN3)
    spoil_gather(gpu)
    check_new_card(gpu, QWEN3)
    for target, name, value in (
        (gpu.runtime, "card", SPARK),
        (gpu.runtime, "card", SPARK),  # a failure is not remembered
        (first_start, "SOURCES", tmp_path / "new"),
    ):
        with monkeypatch.context() as patch, pytest.raises(EngineError, match=": gather;"):
            patch.setattr(target, name, value)
            check_new_card(gpu, QWEN3)


def test_a_model_is_not_stopped_by_the_kernels_of_another(gpu, monkeypatch):
    monkeypatch.setattr(checks, "CHECKS", (checks.check_embedding, attention.check_kda))
    gpu.delta_net = None
    check_new_card(gpu, QWEN3)
    with pytest.raises(EngineError, match="kda"):
        check_new_card(gpu, random_shape("fp8", "GLM-5.3-Flash"))


def test_only_cards_that_we_have_run_go_unchecked(gpu):
    spoil_gather(gpu)
    for gpu.runtime.card in H100, H200:
        check_new_card(gpu, QWEN3)
    gpu.runtime.card = H200._replace(name="NVIDIA GH200 480GB")
    with pytest.raises(EngineError, match="failed on NVIDIA GH200"):
        check_new_card(gpu, QWEN3)


def test_a_failure_stops_a_worker_before_it_reads_weights(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(Runtime, "open", lambda device: gpu.runtime)
    for module in checks, results:
        monkeypatch.setattr(module, "same_bits", lambda a, b: not torch.equal(a, b))
    sizes = {"rows": 1, "pages": 1, "context": 64, "step_tokens": 64}
    config = WorkerConfig(
        folder=tmp_path, shape=random_shape("fp8"), device="cuda:0",
        cache_dtype="bfloat16", **sizes,
    )  # fmt: skip
    with pytest.raises(EngineError, match=r"self-test failed on emulated SM120: norm.* more;"):
        start_worker(config)
