"""The tuning of a first start, on a card whose launches do nothing, with a made-up clock."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from redline.kernels import first_tuning, tuning
from redline.kernels.first_tuning import tune_new_card
from redline.kernels.ops.gemm.table import load_tiles, update_table, user_table
from redline.kernels.ops.gemm.tiles import default_tile
from redline.spec.model_config import read_shape
from redline.worker.config import WorkerConfig
from redline.worker.trial import usual_workloads
from tests.cli.test_tune import ClockedRuntime
from tests.kernels.cards import H100, SPARK


class SlowCompiler(ClockedRuntime):
    """Only compiling takes seconds."""

    seconds = seconds_a_kernel = 0.0

    def _load(self, kernels):
        self.seconds += self.seconds_a_kernel * sum(each.name == "gemm" for each in kernels)
        super()._load(kernels)

    def seal(self):
        pass


@pytest.fixture
def runtime(monkeypatch, tmp_path):
    runtime = SlowCompiler()
    for name in "XDG_DATA_HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(tuning, "GraphTimer", lambda: runtime)
    monkeypatch.setattr(tuning.os, "sched_getaffinity", lambda _: range(4))
    for module in tuning, first_tuning:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: runtime.seconds))
    return runtime


@pytest.fixture
def workloads(tiny_model):
    folder = tiny_model("qwen3_moe")
    sizes = {"rows": 16, "pages": 8, "context": 256, "step_tokens": 128 + 16}
    config = WorkerConfig(
        folder=folder, shape=read_shape(folder), device="cpu", cache_dtype="bfloat16", **sizes
    )
    return partial(usual_workloads, config=config)


def never(kernels):
    pytest.fail("it tuned")


@pytest.mark.slow
def test_the_usual_steps_are_tuned_once_and_the_users_own_tiles_stay(runtime, workloads):
    tune_new_card(runtime, "one model", workloads)
    tiles = load_tiles(SPARK)
    assert {gemm.tokens for gemm in tiles} == {1, 8, 128}
    tune_new_card(runtime, "one model", never)
    own = {gemm: default_tile(gemm, SPARK) for gemm in tiles}
    assert own != tiles
    update_table(user_table(SPARK), SPARK, own)
    tune_new_card(runtime, "another with the same GEMMs", workloads)
    assert load_tiles(SPARK) == own


@pytest.mark.slow
def test_a_slow_compiler_leaves_tiles_out_rather_than_take_over_a_minute(runtime, workloads):
    runtime.seconds_a_kernel = 1.0
    tune_new_card(runtime, "model", workloads)
    assert 50 < runtime.seconds <= 60 and 0 < len(load_tiles(SPARK)) < 15
    tune_new_card(runtime, "model", never)


def test_a_card_with_a_shipped_table_is_not_tuned(runtime):
    runtime.card = H100._replace(name="NVIDIA H200")
    tune_new_card(runtime, "model", never)
    assert not user_table(runtime.card).parent.exists()


def test_a_damaged_table_or_a_full_card_only_warns(runtime, caplog):
    def too_large(kernels):
        raise torch.OutOfMemoryError("CUDA out of memory")

    tune_new_card(runtime, "model", too_large)
    user_table(SPARK).write_text("{")
    tune_new_card(runtime, "model", never)
    assert "out of memory" in caplog.text and "not a readable tuning table" in caplog.text
    assert user_table(SPARK).read_text() == "{"
