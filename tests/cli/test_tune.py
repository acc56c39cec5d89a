"""`redline tune` on a card whose launches do nothing, with a made-up clock."""

import json
import shutil
from contextlib import nullcontext

import pytest
import torch

from redline.cli import tune
from redline.cli.main import main
from redline.kernels import tuning
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.gemm.table import load_tiles, read_table, user_table
from redline.kernels.ops.gemm.tiles import candidate_tiles, default_tile
from redline.worker import trial
from tests.kernels.cards import SPARK


class ClockedRuntime(Runtime):
    """A launch takes as long as its kernel has threads."""

    def __init__(self):
        super().__init__(torch.device("cpu"), SPARK)
        self.clock = 0
        self.timings_left = float("inf")

    def _load(self, kernels):
        self._functions.update(zip(kernels, kernels, strict=True))

    def _encode(self, tensor_map):
        return None

    def _start(self, function, blocks, threads, shared, values):
        self.clock += threads

    def microseconds(self, run, replays=1):
        self.timings_left -= 1
        if self.timings_left < 0:
            raise KeyboardInterrupt
        self.seal()
        start = self.clock
        run()
        return self.clock - start


@pytest.fixture
def runtime(monkeypatch, tmp_path):
    runtime = ClockedRuntime()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(tune, "open_gpu", lambda index: nullcontext(GpuKernels(runtime)))
    monkeypatch.setattr(tuning, "GraphTimer", lambda: runtime)
    monkeypatch.setattr(trial, "buckets", lambda largest: [1, 64])
    return runtime


@pytest.fixture
def model(tiny_model, tmp_path):
    shutil.copy(tiny_model("qwen3_moe") / "config.json", tmp_path)
    return str(tmp_path)


@pytest.mark.slow
def test_serving_gets_the_fastest_tiles(runtime, model, capsys):
    overrides = "--json-model-override-args", '{"num_experts": 16}'
    assert main(["tune", model, "--quantization", "FP8", *overrides, "--json"]) == 0
    document, tiles = json.loads(capsys.readouterr().out), load_tiles(SPARK)
    assert document["table"] == str(user_table(SPARK)) and document["mean_gain"] > 0
    assert len(document["choices"]) == len(tiles)
    assert {(each.format, each.experts) for each in tiles if each.experts} == {("fp8", 16)}
    for gemm, tile in tiles.items():
        rivals = default_tile(gemm, SPARK), *candidate_tiles(gemm, SPARK)
        assert tile.build(gemm).threads == min(each.build(gemm).threads for each in rivals)


def test_a_layout_is_tuned_for_a_ranks_share(runtime, model):
    assert main(["tune", model, "--tensor-parallel-size", "4", "--ep", "2"]) == 0
    routed = {(each.experts, each.rows, each.k) for each in load_tiles(SPARK) if each.experts}
    assert routed == {(4, 128, 256), (4, 256, 64)}


@pytest.mark.slow
def test_another_output_is_named_with_how_to_use_it(runtime, model, tmp_path, capsys):
    path = tmp_path / "new" / "tiles.json"
    assert main(["tune", model, "--output", str(path)]) == 0
    out = capsys.readouterr().out
    assert f"Wrote {len(read_table(path))} tiles to {path}." in out and "time saved" in out
    assert f"Serving reads {user_table(SPARK)}" in out and not user_table(SPARK).exists()


@pytest.mark.slow
def test_an_interrupted_run_keeps_what_it_found(runtime, model):
    runtime.timings_left = 100
    assert main(["tune", model]) == 130
    assert {gemm.tokens for gemm in load_tiles(SPARK)} == {1}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--output", "config.json"], "not a readable tuning table"),
        (["--output", "config.json/tiles.json"], "could not write"),
        (["--output", ""], "is not a file"),
        (["--tp", "3"], "cannot divide this model"),
        (["--quantization", "int3"], "--quantization must be one of"),
        (["--dense-format", "int3"], "--dense-format must be one of"),
        (["--json-model-override-args", "{"], "must be a JSON object"),
    ],
)
def test_bad_input_is_reported_before_the_work(runtime, model, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(model)
    monkeypatch.setattr(trial, "tuning_workloads", lambda *_: pytest.fail("the work began"))
    assert main(["tune", model, *flags]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
